"""What a tensor's name says of it, by the conventions of PyTorch, Flax, Equinox and Haiku."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W\d_]+")
# `wq` is a weight, and `bq` its bias.
_GLUED = re.compile(r"([wb])([qkvoi]|qkv|kv)|([qkvo]|qkv)(proj)")


def _table(spellings: dict[str, str]) -> dict[str, str]:
    meanings = {}
    for meaning, words in spellings.items():
        meanings.update(dict.fromkeys(words.split(), meaning))
    return meanings


_KINDS = _table(
    {
        "weight": "weight weights kernel w scale gamma g embedding",
        "bias": "bias biases b beta offset shift",
        "mean": "mean",
        "var": "var variance",
    }
)
# Tensors of these kinds go wherever the weight beside them goes.
FOLLOWERS = frozenset({"bias", "mean", "var"})

# Each spelling stands for the words on its left. Those of "" say nothing.
_SYNONYMS = _table(
    {
        "": "model module modules params param batch stats layer layers block blocks blk h stage "
        "stages transformer self running moving ema average dense linear lin proj projection c "
        "relu general einsum net backbone orig mod res resnet resblocks d",
        "q": "query queries",
        "k": "key keys",
        "v": "value values",
        "q k v": "qkv",
        "k v": "kv",
        "out": "o output outputs down",
        "in": "i up input inputs",
        "mlp in": "intermediate",
        "gate": "gating",
        "attn": "attention att sa mha mhsa",
        "cross attn": "xattn crossattention",
        "mlp": "ffn ff ffw feedforward feed forward",
        "norm": "ln layernorm rmsnorm rms bn batchnorm gn groupnorm normalization",
        "conv": "convolution convs",
        "embed": "emb embd embeds embedding embeddings embedder",
        "token": "tok tokens word words vocab",
        "token embed": "wte shared",
        "pos embed": "wpe posembed",
        "pos": "position positions positional",
        "rel": "relative",
        "rel pos": "relpos",
        "type": "segment",
        "head": "classifier logits unembed unembedding readout lm",
        "cls": "class",
        "shortcut": "downsample skip residual",
        "stem": "init initial root",
        "encoder": "enc",
        "decoder": "dec",
        "pre": "before",
        "post": "after",
        "final": "f last",
        "expert": "experts",
    }
)
_PHRASES = {
    "encoder decoder attn": "cross attn",
    "encoder attn": "cross attn",
    "multi head dot product attn": "attn",
    "multi head attn": "attn",
    "token type": "type",
    "down sample": "shortcut",
}
# Two names that each have words of one of these sets, and not the same, are of different tensors.
_RIVALS = (
    frozenset({"q", "k", "v"}),
    frozenset({"encoder", "decoder"}),
    frozenset({"token", "pos", "type"}),
    frozenset({"text", "vision"}),
    frozenset({"mu", "nu"}),
)
_TRANSPOSED_CONVS = frozenset({"transpose", "transposed", "deconv", "upconv", "convtr", "ups"})
# Where in a block a part runs, and where in that part a layer does.
_PARTS = {"cross": 2, "attn": 1, "mlp": 3}
_STEPS = {"pre": -2, "gate": -1, "q": -1, "k": 1, "v": 2, "post": 3, "out": 3, "final": 4}


class Meaning(NamedTuple):
    """What a name says.

    Attributes:
        kind: `"weight"`, one of `FOLLOWERS`, or empty.
        kind_word: How the name spells its kind, such as `"kernel"`.
        words: The other words, each in one spelling, and in order.
        layer: The name without its kind, which a weight shares with its bias.
        own_name: The last key of `layer` as it is spelled, which tells `o_proj` from `down_proj`.
    """

    kind: str
    kind_word: str
    words: tuple[str, ...]
    layer: str
    own_name: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def _split(key: str) -> tuple[str, ...]:
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(key)):
        glued = _GLUED.fullmatch(word)
        words += filter(None, glued.groups()) if glued else [word]
    return tuple(words)


def meaning_of(path: str) -> Meaning:
    keys = path.split("/")
    # Haiku keeps a batch norm's mean as `mean_ema/average`.
    if keys[-1] == "average" and len(keys) > 1:
        keys.pop()
    # Linen keeps a layer's parameters and its statistics in two trees.
    parents = [key for key in keys[:-1] if key not in ("params", "batch_stats", "~")]
    leaf = list(_split(keys[-1]))
    kind_word = next((word for word in reversed(leaf) if word in _KINDS), "")
    if kind_word and kind_word != "embedding":
        leaf.remove(kind_word)
    words: list[str] = []
    for spelled in [*map(_split, parents), tuple(leaf)]:
        words += _in_one_spelling(spelled)
    if kind_word in ("scale", "gamma"):
        words.append("norm")
    rest = [word for word in leaf if word not in ("running", "moving", "ema")]
    layer = "/".join([word for key in parents for word in _split(key)] + rest)
    own_name = tuple(rest) if rest or not parents else _split(parents[-1])
    kind = _KINDS.get(kind_word, "")
    return Meaning(kind, kind_word, tuple(dict.fromkeys(words)), layer, own_name)


@functools.lru_cache(maxsize=4096)
def _in_one_spelling(spelled: tuple[str, ...]) -> tuple[str, ...]:
    """The words of one key. A phrase does not span keys: `encoder/attn` is no `encoder_attn`."""
    text = " "
    for word in spelled:
        meaning = _SYNONYMS.get(word, word)
        if meaning and not word.isdigit():
            text += meaning + " "
    for phrase, meaning in _PHRASES.items():
        text = text.replace(f" {phrase} ", f" {meaning} ")
    return tuple(text.split())


def has_word(meaning: Meaning, word: str) -> bool:
    return word in meaning.words or any(_are_alike(word, x) for x in meaning.words)


def _are_alike(word: str, other: str) -> bool:
    """Whether one is short for the other, or has a letter wrong, missing or out of turn."""
    shorter, longer = sorted([word, other], key=len)
    if len(shorter) < 3:
        return False
    if shorter in longer:
        return True
    if len(longer) < 5 or len(longer) > len(shorter) + 1 or shorter[0] != longer[0]:
        return False
    at = next(at for at, letter in enumerate(shorter) if letter != longer[at])
    if len(longer) > len(shorter):
        return shorter[at:] == longer[at + 1 :]
    are_swapped = shorter[at : at + 2] == longer[at : at + 2][::-1]
    end = at + 2 if are_swapped else at + 1
    return shorter[end:] == longer[end:]


def are_rivals(words: Sequence[str], others: Sequence[str]) -> bool:
    for rivals in _RIVALS:
        ours, theirs = rivals.intersection(words), rivals.intersection(others)
        if ours and theirs and ours.isdisjoint(theirs):
            return True
    return False


def running_order(words: Sequence[str]) -> tuple[int, int]:
    """A key that sorts a block's layers as they run: `input_norm`, `attn_norm`, `final_norm`."""
    step = next((_STEPS[word] for word in reversed(words) if word in _STEPS), 0)
    for word, part in _PARTS.items():
        if word in words:
            return part, step
    return (4 if step > 2 else 0), step


def may_be_transposed_conv(meaning: Meaning) -> bool:
    return not _TRANSPOSED_CONVS.isdisjoint(meaning.words)


def is_table(meaning: Meaning) -> bool:
    """Whether it is looked up by rows, and so is laid out alike in every framework."""
    if meaning.kind_word == "kernel" or "patch" in meaning.words:
        return False
    return "embed" in meaning.words

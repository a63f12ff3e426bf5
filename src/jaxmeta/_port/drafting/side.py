"""`Side`: what a tensor's neighbours in its own model or file say of it."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from .series import Dims, Entry, Series, shared_keys
from .words import FOLLOWERS, running_order

# PyTorch and Equinox put a `weight`'s outputs first. Flax and Haiku put them last.
_OUTPUTS_FIRST = {"weight": True, "weights": True, "kernel": False, "w": False}
_MOST_WITNESSES = 64


class Side:
    """All tensors of a model or of a file, of which `unpaired` still seek a partner."""

    def __init__(self, entries: Sequence[Entry], unpaired: Iterable[Entry]) -> None:
        self.entries = entries
        self.unpaired = dict.fromkeys(unpaired)
        self._weights: dict[object, Entry] = {}
        biases = {}
        for entry in entries:
            kind = entry.meaning.kind
            if kind == "bias":
                biases[self._layer(entry)] = entry
            elif kind not in FOLLOWERS:
                self._weights.setdefault(self._layer(entry), entry)
        # For each spelling of "weight", the matrices whose biases show which dim is the outputs.
        self._witnesses: dict[str, dict[str, bool]] = {}
        self._shown: dict[Entry, bool] = {}
        for layer, bias in biases.items():
            weight = self._weights.get(layer)
            if weight is not None and (shown := _shown_by(bias.shape, weight.shape)) is not None:
                self._shown[weight] = shown
                witnesses = self._witnesses.setdefault(weight.meaning.kind_word, {})
                if len(witnesses) < _MOST_WITNESSES:
                    witnesses.setdefault("".join(weight.texts), shown)
        families = {entry.texts: entry.meaning.words for entry in entries}
        counts = collections.Counter(word for words in families.values() for word in words)
        # A word that is in every name, as a model's own name is, tells little.
        self.rarity = {}
        for word, count in counts.items():
            self.rarity[word] = 0.3 + math.log(len(families) / count)

    def _layer(self, entry: Entry) -> object:
        return entry.meaning.layer, entry.numbers

    def weight_beside(self, entry: Entry) -> Entry | None:
        return self._weights.get(self._layer(entry))

    def shows_outputs_first(self, entry: Entry) -> bool | None:
        """What the tensor's own bias shows, or else that of the nearest tensor of its kind."""
        if entry in self._shown:
            return self._shown[entry]
        kind_word = entry.meaning.kind_word
        if kind_word == "kernel":
            return False
        witnesses = self._witnesses.get(kind_word)
        if not witnesses:
            return None
        name = "".join(entry.texts)
        return witnesses[max(witnesses, key=lambda x: len(shared_keys(x, name)))]

    def has_outputs_first(self, entry: Entry) -> bool | None:
        shown = self.shows_outputs_first(entry)
        return _OUTPUTS_FIRST.get(entry.meaning.kind_word) if shown is None else shown


def _shown_by(bias: Dims | None, weight: Dims | None) -> bool | None:
    """Whether the outputs come first. A stack of layers has the same axis before both shapes."""
    if not bias or not weight or len(weight) != len(bias) + 1 or len(bias) > 2:
        return None
    if weight[-2] == weight[-1] or weight[:-2] != bias[:-1] or bias[-1] not in weight[-2:]:
        return None
    return bias[-1] == weight[-2]


def namesakes(model: Sequence[Entry], stored: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Pairs whose names say the same, whatever their shapes."""

    def sense(entry: Entry) -> object:
        meaning = entry.meaning
        return meaning.kind, meaning.own_name, frozenset(meaning.words) - {"norm"}, entry.numbers

    by_sense = {sense(entry): entry for entry in stored} if model else {}
    for entry in model:
        if sense(entry) in by_sense:
            yield entry, by_sense[sense(entry)]


def places_among_peers(found: Iterable[Series]) -> dict[Series, tuple[int, int]]:
    """For each series, its place in running order among those that look the same, and their count.

    That pairs `ln_1` and `ln_2` with `input_layernorm` and `post_attention_layernorm`.
    """
    peers: dict[object, list[Series]] = {}
    for series in found:
        words = series.meaning.words
        block = series.first.texts[0] if len(series.columns) > 0 else ""
        tower = ("encoder" in words, "decoder" in words)
        kind = series.meaning.kind if series.meaning.kind in FOLLOWERS else ""
        key = (block, tower, kind, series.shapes[0], len(series.rows))
        peers.setdefault(key, []).append(series)
    places = {}
    for group in peers.values():
        group.sort(key=lambda x: (running_order(x.meaning.words), x.first.numbers))
        for place, series in enumerate(group):
            places[series] = (place, len(group))
    return places

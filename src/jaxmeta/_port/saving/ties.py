"""A revision's tied tensors: one that the rules leave out follows the one that they write.

A checkpoint may hold both an embedding and the head that is tied to it. If the head were copied
from the original, it would go stale, and transformers would then untie the two.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from ..._files.encodings.model_config import model_config
from ..._files.source import Source, StoredTensor
from ..._meta.placement import box_of, shape_of
from ..._meta.shapes import static
from ..matching.match import Match, RuleUse
from ..moving import cutting

_HEADS = "lm_head|decoder|proj_out|embed_out|output_projection|vocab_projector|predictions"
_EMBEDDINGS = r"embed\w*|\w*embeddings?|wte|shared"
_MAY_BE_TIED = re.compile(rf"(?:\A|[./])(?:{_HEADS}|{_EMBEDDINGS})(?:[./](?:weight|bias))?\Z")
_LM_HEAD = re.compile(r"(?:\A|[./])lm_head(?:[./]weight)?\Z")


def with_ties_written(match: Match, original: Source) -> Match:
    """The match, in which each unused tensor that is tied to a written one is written too."""
    unused = [tensor for tensor in match.unused if _may_be_tied(tensor)]
    if not unused:
        return match
    written = {tensor.key for tensor in match.named}
    candidates = [x for x in original.tensors if x.key in written and _may_be_tied(x)]
    is_tied = _config_says_tied(original)
    uses: list[RuleUse] = []
    named: list[StoredTensor] = []
    for tensor in unused:
        partner = _partner_of(tensor, candidates, is_tied)
        if partner is None:
            continue
        for use in match.uses:
            for index, stored in use.stored.items():
                if stored.key == partner.key:
                    named.append(stored._replace(key=tensor.key))
                    uses.append(dataclasses.replace(use, stored={index: named[-1]}))
    tied = {tensor.key for tensor in named}
    return dataclasses.replace(
        match,
        uses=(*match.uses, *uses),
        named=(*match.named, *named),
        unused=tuple(tensor for tensor in match.unused if tensor.key not in tied),
    )


def _may_be_tied(tensor: StoredTensor) -> bool:
    return tensor.meta.ndim in (1, 2) and bool(_MAY_BE_TIED.search(tensor.key))


def _config_says_tied(original: Source) -> bool | None:
    """Older configs are silent where the model's default holds, which is mostly to tie."""
    config = model_config(original)
    for settings in (config, config.section("text_config")):
        is_tied = settings.get("tie_word_embeddings")
        if isinstance(is_tied, bool):
            return is_tied
    return None


def _partner_of(
    tensor: StoredTensor, candidates: Sequence[StoredTensor], is_tied: bool | None
) -> StoredTensor | None:
    alike = [other for other in candidates if other.meta.shape == tensor.meta.shape]
    for other in alike:
        is_of_head = _LM_HEAD.search(tensor.key) or _LM_HEAD.search(other.key)
        if is_of_head and is_tied is False:
            continue
        if (is_of_head and is_tied and len(alike) == 1) or _are_equal(tensor, other):
            return other
    return None


def _are_equal(tensor: StoredTensor, other: StoredTensor) -> bool:
    """No sample would do: tables that were tuned apart still agree on tokens that are not used."""
    dtype = tensor.read_dtype
    if dtype != other.read_dtype or not tensor.meta.size:
        return False
    whole = box_of((), static(tensor.meta.shape))
    with tensor.open() as read, other.open() as read_other:
        for box in cutting.split_box(whole, cutting.MAX_BOX_BYTES // dtype.itemsize):
            values, other_values = np.empty(shape_of(box), dtype), np.empty(shape_of(box), dtype)
            read(box, values)
            read_other(box, other_values)
            if values.tobytes() != other_values.tobytes():
                return False
    return True

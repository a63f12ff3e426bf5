"""The values of one box of a file: from the model's shards, and for the rest from the original."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..._build.casting import cast_array
from ..._files.source import StoredTensor
from ..._meta.errors import MetaError, located
from ..._meta.host import HostArray
from ..._meta.placement import Box, volume
from ..._meta.tensor import known_dtype
from ..matching.match import Match
from ..moving.converting import converted, first_of_repeats, is_verbatim, transfer
from ..moving.cutting import BoxCopy, StoredBox
from ..moving.execute import Scratch
from ..rules.views import array_view
from .plan import SavePlan
from .schedule import ShardKey

_PATHS_SHOWN = 4


class ModelPart(NamedTuple):
    """A box of one of the model's tensors, and its values."""

    box: Box
    values: HostArray


def fill_box(
    tensor: StoredTensor,
    stored_box: StoredBox,
    parts: Mapping[ShardKey, ModelPart],
    plan: SavePlan,
    scratch: Scratch,
) -> HostArray:
    """A row-major array in `scratch`, or the model's own memory if that is the box as it is."""
    box, copies = stored_box
    stored = scratch.array(box, known_dtype(tensor.meta))
    is_shared = tensor.key in plan.shared_keys
    if not _is_covered(stored_box, stored, is_shared):
        _read_original(tensor, box, stored)
    for copy in copies:
        source, target = _in_model(copy, parts), copy.in_stored(stored, box)
        if (
            len(copies) == 1
            and not is_shared
            and is_verbatim(target, source, stored.size, copy.rule)
        ):
            return source
        # Of the elements that repeat, any one will do here.
        distinct = first_of_repeats(target)
        try:
            transfer(source[distinct], target[distinct], copy.rule, is_saving=True)
        except MetaError as error:
            raise located(
                plan.match.both_names(copy.model_box.position, tensor.key), error
            ) from None
    if is_shared:
        bits = f"u{stored.itemsize}"
        for copy in copies:
            own = converted(_in_model(copy, parts), stored.dtype, copy.rule, is_saving=True)
            if not np.array_equal(own.view(bits), copy.in_stored(stored, box).view(bits)):
                raise located(tensor.key, _divergence(tensor.key, plan.match))
    return stored


def _in_model(copy: BoxCopy, parts: Mapping[ShardKey, ModelPart]) -> HostArray:
    box, values = parts[copy.model_box.position, copy.model_box.box]
    return array_view(values, box, copy.pair.model, copy.block)


def _is_covered(stored_box: StoredBox, stored: HostArray, is_shared: bool) -> bool:
    """Whether the model has all of a box's elements."""
    # The copies of a shared tensor overlap, so their count of elements proves nothing.
    if not is_shared:
        return sum([volume(copy.block) for copy in stored_box.copies]) == stored.size
    covered = np.zeros(stored.shape, bool)
    for copy in stored_box.copies:
        copy.in_stored(covered, stored_box.box)[...] = True
    return bool(covered.all())


def _read_original(tensor: StoredTensor, box: Box, out: HostArray) -> None:
    """Fills `out` from the checkpoint that this one is a revision of, or else with zeros."""
    if tensor.data is None:
        out.reshape(-1).view(np.uint8).fill(0)
        return
    with tensor.open() as read:
        if tensor.read_dtype == out.dtype:
            read(box, out)
            return
        values = np.empty(out.shape, tensor.read_dtype)
        read(box, values)
    try:
        out[...] = cast_array(values, out.dtype, with_index=False)
    except MetaError as error:
        raise located(tensor.key, error) from None


def _divergence(key: str, match: Match) -> MetaError:
    paths = []
    for use in match.uses:
        if any(tensor.key == key for tensor in use.stored.values()):
            paths += [match.model.paths[position] for position in use.model.values()]
    return MetaError(
        f"its tied or repeated copies in {' and '.join(paths[:_PATHS_SHOWN])} have diverged; "
        "make them equal, or save them apart by other rules"
    )

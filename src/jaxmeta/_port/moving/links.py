"""Links: one set of axes, laid over a stored tensor and over the model's by strides."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..rules.fitting import Fit
from ..rules.pieces import Piece, paired_pieces

Block: TypeAlias = Box  # a start and a stop for each of a link's axes
Terms: TypeAlias = tuple[tuple[int, int], ...]  # axes with their steps, the steps descending
Dims: TypeAlias = tuple[tuple[int, Terms], ...]  # for each dim of a tensor, an offset and terms


class Link(NamedTuple):
    """A piece of the tensor at one slot of a rule's stored names, and its place in the model's.

    An axis that one side lacks is a variable of that side's name, or else repeats the data.
    """

    stored_slot: int
    model_slot: int
    whole: Block
    stored: Dims
    model: Dims
    stacked: tuple[int, ...]
    unstacked: tuple[int, ...]
    repeats: bool


def links_of(fit: Fit, stacked: Sequence[str], unstacked: Sequence[str]) -> list[Link]:
    links = []
    for stored, model in paired_pieces(fit.pattern, fit.sizes):
        names = dict.fromkeys([*stored.axes, *model.axes])
        kept = [x for x in names if fit.sizes[x] != 1 or x in stacked or x in unstacked]
        numbers = {name: number for number, name in enumerate(kept)}
        if all(fit.sizes[name] for name in kept):
            links.append(
                Link(
                    stored.slot,
                    model.slot,
                    tuple((0, fit.sizes[name]) for name in kept),
                    _dims_of(stored, numbers),
                    _dims_of(model, numbers),
                    tuple(numbers[name] for name in stacked),
                    tuple(numbers[name] for name in unstacked),
                    repeats=not set(kept) <= {*stored.axes, *stacked},
                )
            )
    return links


def _dims_of(piece: Piece, numbers: dict[str, int]) -> Dims:
    return tuple(
        (offset, tuple((numbers[axis], step) for axis, step in steps if axis in numbers))
        for offset, steps in piece.dims
    )


def volume(box: Box) -> int:
    return math.prod([stop - start for start, stop in box])


def pinned(block: Block, axes: Sequence[int], index: Sequence[int]) -> Block:
    """`block` with one value for each of these axes."""
    if not axes:
        return block
    ranges = list(block)
    for axis, at in zip(axes, index, strict=True):
        ranges[axis] = at, at + 1
    return tuple(ranges)


def _extent(terms: Terms, block: Block) -> tuple[int, int]:
    low, high = 0, 1
    for axis, step in terms:
        start, stop = block[axis]
        low, high = low + start * step, high + (stop - 1) * step
    return low, high


@functools.lru_cache(maxsize=4096)
def bounds(dims: Dims, block: Block) -> Box:
    """The smallest box of a tensor that holds a block."""
    extents = ((offset, _extent(terms, block)) for offset, terms in dims)
    return tuple([(offset + low, offset + high) for offset, (low, high) in extents])


@functools.lru_cache(maxsize=4096)
def clipped(dims: Dims, block: Block, box: Box) -> list[Block]:
    """The blocks that make up what of `block` lies within a box of the tensor."""
    blocks = [block]
    for (offset, terms), (low, high) in zip(dims, box, strict=True):
        blocks = [x for each in blocks for x in _within(terms, each, low - offset, high - offset)]
    return blocks


def _within(terms: Terms, block: Block, low: int, high: int) -> list[Block]:
    first, last = _extent(terms, block)
    if low <= first and last <= high:
        return [block]
    if last <= low or high <= first:
        return []
    (axis, step), inner = terms[0], terms[1:]
    first, last = _extent(inner, block)
    # The inner axes span less than a step, so the box cuts through at most one index at each end.
    whole_from, whole_to = -((first - low) // step), (high - last) // step + 1
    start, stop = block[axis]
    found = []
    if (kept := (max(start, whole_from), min(stop, whole_to)))[0] < kept[1]:
        found.append((*block[:axis], kept, *block[axis + 1 :]))
    for at in {whole_from - 1, whole_to}:
        if start <= at < stop:
            found += _within(inner, pinned(block, [axis], [at]), low - at * step, high - at * step)
    return found


def intervals(offset: int, terms: Terms, block: Block, least_gap: int) -> Iterator[tuple[int, int]]:
    """The indices of one dim that a block has, with the gaps shorter than `least_gap` filled."""
    if terms:
        (axis, step), inner = terms[0], terms[1:]
        first, last = _extent(inner, block)
        start, stop = block[axis]
        if stop - start == 1 or step - (last - first) >= least_gap:
            for at in range(start, stop):
                yield from intervals(offset + at * step, inner, block, least_gap)
            return
    first, last = _extent(terms, block)
    yield offset + first, offset + last


def view(array: HostArray, box: Box, dims: Dims, block: Block) -> HostArray:
    """A block's elements, with a dim for each axis, in an array that holds one box of a tensor."""
    shape, strides, first, skipped = _geometry(array.strides, box, dims, block)
    if array.flags.c_contiguous:
        return np.ndarray(shape, array.dtype, array, skipped, strides)
    # `as_strided` goes by the name of a dtype, which not all of ml_dtypes' have.
    corner = array[tuple(slice(at, None) for at in first)].view(f"V{array.itemsize}")
    return np.lib.stride_tricks.as_strided(corner, shape, strides).view(array.dtype)


@functools.lru_cache(maxsize=4096)
def _geometry(units: tuple[int, ...], box: Box, dims: Dims, block: Block) -> tuple[Any, ...]:
    """A view's shape and strides, and its first element's index and distance in bytes."""
    strides, first, skipped = [0] * len(block), [], 0
    for (offset, terms), (low, _), unit in zip(dims, box, units, strict=True):
        for axis, step in terms:
            strides[axis] = step * unit
            offset += block[axis][0] * step
        first.append(offset - low)
        skipped += (offset - low) * unit
    return tuple([stop - start for start, stop in block]), tuple(strides), tuple(first), skipped

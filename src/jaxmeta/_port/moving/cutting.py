"""Cutting what is needed of a stored tensor into boxes, each of which is read or written whole."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ..._files.source import StoredTensor
from ..._meta.host import HostArray
from ..._meta.placement import Box, volume
from ..._meta.shapes import static
from ..rules.rule import Rule
from ..rules.views import ViewPair, array_view, blocks_within, bounding_box, intervals
from .schedule import ModelBox

# Each thread has this much memory for the box that it works on.
MAX_BOX_BYTES = 2**22
# A shorter gap between two needed ranges is read too. On a disk it is in the same pages anyway,
# and on a store another request takes as long as this many more bytes.
LEAST_GAP_BYTES = 2**12
LEAST_REMOTE_GAP_BYTES = 2**20
# If each copy has at least this much, it gets a box of its own, which can be read straight into
# its shard. Smaller copies are read together, and dealt out from there.
LEAST_DIRECT_BYTES = 2**16

_Range: TypeAlias = tuple[int, int]


class BoxCopy(NamedTuple):
    """Elements to copy between one stored tensor and one `ModelBox`: a block of a view pair."""

    pair: ViewPair
    block: Box
    model_box: ModelBox

    @property
    def rule(self) -> Rule:
        return self.model_box.use.rule.rule

    def in_model(self, values: HostArray) -> HostArray:
        """Its elements, as a view of the values of its `ModelBox`."""
        return array_view(values, self.model_box.box, self.pair.model, self.block)

    def in_stored(self, values: HostArray, box: Box) -> HostArray:
        """Its elements in the same order, as a view of the values of a stored `box`."""
        return array_view(values, box, self.pair.stored, self.block)


class StoredBox(NamedTuple):
    """A box of a stored tensor, and the copies that lie within it."""

    box: Box
    copies: Sequence[BoxCopy]


def cut(tensor: StoredTensor, copies: Sequence[BoxCopy], *, is_remote: bool) -> Iterator[StoredBox]:
    """Boxes of up to `MAX_BOX_BYTES` in the file's order, which hold each copy's elements once."""
    shape, itemsize = static(tensor.meta.shape), tensor.read_dtype.itemsize
    whole = tuple([(0, size) for size in shape])
    # Most tensors are small, and are wanted whole.
    if volume(whole) * itemsize <= MAX_BOX_BYTES and _are_as_large_as(copies, whole):
        yield StoredBox(whole, copies)
        return
    bounds = [bounding_box(copy.pair.stored, copy.block) for copy in copies]
    least_gap_bytes = LEAST_REMOTE_GAP_BYTES if is_remote else LEAST_GAP_BYTES
    needed = _needed_ranges(shape, itemsize, copies, bounds, least_gap_bytes)
    if shape:
        row_ranges = [box[0] for box in bounds]
        fewest_rows = min(stop - start for start, stop in row_ranges)
        if fewest_rows * math.prod(shape[1:]) * itemsize >= LEAST_DIRECT_BYTES:
            needed[0] = _split_at_edges(needed[0], row_ranges)
    for region in itertools.product(*needed):
        for box in split_box(region, MAX_BOX_BYTES // itemsize):
            if inside := copies_within(box, copies, bounds):
                yield StoredBox(box, inside)


def split_box(box: Box, max_elements: int) -> Iterator[Box]:
    """`box` in parts of up to `max_elements`, each a whole number of the longest rows that fit."""
    if volume(box) <= max_elements:
        yield box
        return
    (start, stop), row = box[0], box[1:]
    rows = max(max_elements // volume(row), 1)
    for first in range(start, stop, rows):
        for part_of_row in split_box(row, max_elements):
            yield (first, min(first + rows, stop)), *part_of_row


def _are_as_large_as(copies: Sequence[BoxCopy], box: Box) -> bool:
    """Whether copies that lie in a box have just as many elements, and so most likely fill it."""
    return sum([volume(copy.block) for copy in copies if not copy.pair.repeats]) == volume(box)


def _needed_ranges(
    shape: tuple[int, ...],
    itemsize: int,
    copies: Sequence[BoxCopy],
    bounds: list[Box],
    least_gap_bytes: int,
) -> list[list[_Range]]:
    """For each dim, the ranges of it that the copies have, with the short gaps filled in."""
    hull = hull_of(bounds)
    has_no_gaps = _are_as_large_as(copies, hull)
    needed = []
    for dim, (size, (start, stop)) in enumerate(zip(shape, hull, strict=True)):
        bytes_per_index = math.prod(shape[dim + 1 :]) * itemsize
        least_gap = -(-least_gap_bytes // bytes_per_index)
        ranges = [(start, stop)]
        if not has_no_gaps:
            wanted: list[_Range] = []
            for copy in copies:
                wanted += intervals(copy.pair.stored.dims[dim], copy.block, least_gap)
            ranges = _merge_gaps(wanted, least_gap)
        # If the unread end of one row and the unread start of the next are short, read them too.
        has_several_rows = volume(hull[:dim]) > 1
        if has_several_rows and size - stop + start < least_gap:
            ranges[0] = 0, ranges[0][1]
            ranges[-1] = ranges[-1][0], size
        needed.append(ranges)
    return needed


def hull_of(boxes: list[Box]) -> Box:
    """The smallest box that holds all of these."""
    hull = []
    for ranges in zip(*boxes, strict=True):
        starts, stops = zip(*ranges, strict=True)
        hull.append((min(starts), max(stops)))
    return tuple(hull)


def _merge_gaps(ranges: Iterable[_Range], least_gap: int) -> list[_Range]:
    merged: list[_Range] = []
    for start, stop in sorted(ranges):
        if merged and start - merged[-1][1] < least_gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def _split_at_edges(ranges: list[_Range], others: list[_Range]) -> list[_Range]:
    """`ranges`, split wherever one of the `others` starts or stops."""
    edges = sorted(set(itertools.chain.from_iterable(others)))
    split: list[_Range] = []
    for start, stop in ranges:
        inner_edges = [edge for edge in edges if start < edge < stop]
        split += itertools.pairwise([start, *inner_edges, stop])
    return split


def copies_within(box: Box, copies: Sequence[BoxCopy], bounds: list[Box]) -> list[BoxCopy]:
    """The part of each copy that lies in a box. `bounds` has the box that holds each whole copy."""
    inside = []
    for copy, bound in zip(copies, bounds, strict=True):
        # Most copies lie in other rows, which is quick to see.
        if box and (bound[0][1] <= box[0][0] or box[0][1] <= bound[0][0]):
            continue
        for block in blocks_within(copy.pair.stored, copy.block, box):
            inside.append(BoxCopy(copy.pair, block, copy.model_box))
    return inside

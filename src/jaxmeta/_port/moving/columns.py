"""Shards that lie side by side along a later dim than the first, which are filled as one box.

A [4,6] tensor that is split by columns over three devices has shards of [4,2]. The host holds them
as one array of [3,4,2], so a stored tensor needs one plan and one copy, and not one for each shard.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ..._build.shards import may_share_memory
from ..._meta.host import HostArray
from ..._meta.placement import Box, volume
from ..rules.views import StridedDim, StridedView, ViewPair, array_view, blocks_within


class Columns(NamedTuple):
    """Boxes of one size, each of which starts along `dim` where the one before stops."""

    dim: int
    boxes: tuple[Box, ...]

    @property
    def hull(self) -> Box:
        first, last, dim = self.boxes[0], self.boxes[-1], self.dim
        return (*first[:dim], (first[dim][0], last[dim][1]), *first[dim + 1 :])


@functools.lru_cache(maxsize=1024)
def joined(
    boxes: tuple[Box, ...], itemsize: int, max_bytes: int
) -> list[tuple[Box, Columns | None]]:
    """Fewer boxes for the same elements. Each that stands for several comes with its `Columns`."""
    runs: list[Columns] = []
    for box in boxes:
        nbytes = volume(box) * itemsize
        if runs and may_share_memory(nbytes) and (len(runs[-1].boxes) + 1) * nbytes <= max_bytes:
            run = runs[-1]
            dim = _dim_of_step(run.boxes[-1], box)
            if dim is not None and (dim == run.dim or len(run.boxes) == 1):
                runs[-1] = Columns(dim, (*run.boxes, box))
                continue
        runs.append(Columns(0, (box,)))
    return [(run.hull, run) if len(run.boxes) > 1 else (run.boxes[0], None) for run in runs]


def _dim_of_step(before: Box, box: Box) -> int | None:
    """The later dim along which `box` is `before` moved by its own width, if there is one."""
    for dim in range(1, len(box)):
        start, stop = before[dim]
        if box == (*before[:dim], (stop, 2 * stop - start), *before[dim + 1 :]):
            return dim
    return None


def views_by_column(
    columns: Columns, pair: ViewPair, block: Box, stored: HostArray, box: Box, values: HostArray
) -> Iterator[tuple[HostArray, HostArray]]:
    """A block's elements as views of `stored`, which holds `box`, and of the columns' `values`."""
    axis = _evenly_split_axis(columns, pair.model, block)
    if axis is None:
        for column, column_values in zip(columns.boxes, values, strict=True):
            for part in blocks_within(pair.model, block, column):
                source = array_view(stored, box, pair.stored, part)
                yield source, array_view(column_values, column, pair.model, part)
        return
    # The block shrinks to the first column's share, and gains a last axis that counts the columns.
    count = len(columns.boxes)
    start, stop = block[axis]
    share = (stop - start) // count
    stored_view, model_view = _with_column_axis(pair, axis, share)
    block = (*block[:axis], (start, start + share), *block[axis + 1 :], (0, count))
    source = array_view(stored, box, stored_view, block)
    yield source, array_view(values, ((0, count), *columns.boxes[0]), model_view, block)


def _evenly_split_axis(columns: Columns, view: StridedView, block: Box) -> int | None:
    """The outermost axis of the columns' dim, if the block has as much of it in each column."""
    steps = view.dims[columns.dim].steps
    if not steps:
        return None
    axis, step = steps[0]
    start, stop = block[axis]
    low, high = columns.hull[columns.dim]
    spans_them = (stop - start) * step == high - low
    return axis if spans_them and (stop - start) % len(columns.boxes) == 0 else None


@functools.lru_cache(maxsize=1024)
def _with_column_axis(pair: ViewPair, axis: int, share: int) -> tuple[StridedView, StridedView]:
    """Both views with one more axis, whose step leads on by a column, or by `share` of `axis`."""
    new_axis = len(pair.axes)
    stored_dims = []
    for dim in pair.stored.dims:
        to_next_column = [(new_axis, share * step) for other, step in dim.steps if other == axis]
        stored_dims.append(StridedDim(dim.offset, (*to_next_column, *dim.steps)))
    model_dims = (StridedDim(0, ((new_axis, 1),)), *pair.model.dims)
    return pair.stored._replace(dims=tuple(stored_dims)), pair.model._replace(dims=model_dims)

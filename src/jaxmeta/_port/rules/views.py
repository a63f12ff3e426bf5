"""Strided views, which lay one set of axes over a stored tensor and over the model's.

Take the pattern `(h k) d -> d h k` with h=2, k=3 and d=5. Its axes are numbered 0, 1 and 2. The
element at (h, k, d) has the index `[3 * h + k, d]` in the stored tensor and `[d, h, k]` in the
model's. A `StridedView` holds the formula of one side. Loading copies from the stored side's view
to the model's, and saving copies the other way.

A *block* is a `Box` of the axes, with a start and a stop for each axis. A `box` is one of a tensor.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._meta.host import HostArray
from ..._meta.placement import Box
from .fitting import Fit
from .parts import PatternPart, paired_parts, shared_numbers
from .patterns import Axis, Concatenation, Product, TensorPattern, size_of
from .rule import ParsedRule
from .templates import RuleVariables


class StridedDim(NamedTuple):
    """The index along one dim of a tensor: `offset`, plus each axis's value times its step.

    `steps` has an (axis, step) for each axis in the dim, with the largest step first.
    """

    offset: int
    steps: tuple[tuple[int, int], ...]


class StridedView(NamedTuple):
    """Where the axes lie in a tensor. `listed` is its index in the rule's list of names."""

    listed: int
    dims: tuple[StridedDim, ...]


class ViewPair(NamedTuple):
    """The same elements in a stored tensor and in the model's. Each term of a `+` gives one pair.

    Attributes:
        stored: Where the elements lie in the stored tensor.
        model: Where they lie in the model's.
        axes: The block that holds all of them.
        stacked: The axis of each variable that only the stored name has. Its value picks the
            stored tensor, in the order of `NameIndex.numbers`.
        unstacked: Likewise for each variable that only the model's path has.
        repeats: Whether a stored element has several places in the model.
    """

    stored: StridedView
    model: StridedView
    axes: Box
    stacked: tuple[int, ...]
    unstacked: tuple[int, ...]
    repeats: bool


def view_pairs(fit: Fit, rule: ParsedRule) -> list[ViewPair]:
    """The views by which a rule moves data at these sizes. A part with no elements has none."""
    return list(_view_pairs(fit, rule.variables))


@functools.lru_cache(maxsize=4096)
def _view_pairs(fit: Fit, variables: RuleVariables) -> tuple[ViewPair, ...]:
    pairs = []
    for stored, model in paired_parts(fit.pattern):
        if all(fit.axis_sizes[axis] for axis in stored.axes + model.axes):
            pairs.append(_view_pair(fit, variables, stored, model))
    return tuple(pairs)


def _view_pair(
    fit: Fit, variables: RuleVariables, stored: PatternPart, model: PatternPart
) -> ViewPair:
    sizes = fit.axis_sizes
    stacked = list(map(Axis, variables.stacked))
    unstacked = list(map(Axis, variables.unstacked))
    same_as_stored = shared_numbers(stored, model)
    indices: dict[Axis, int] = {}
    block: list[tuple[int, int]] = []
    repeats = False
    for axis in dict.fromkeys(stored.axes + model.axes):
        # An axis of size 1 moves nothing, but a variable's is still needed to pick a tensor.
        if sizes[axis] == 1 and axis not in stacked and axis not in unstacked:
            continue
        if axis in same_as_stored:
            indices[axis] = indices[same_as_stored[axis]]
            continue
        indices[axis] = len(block)
        block.append((0, sizes[axis]))
        if axis not in stored.axes and axis not in stacked:
            repeats = True
    return ViewPair(
        stored=_strided_view(fit.pattern.stored[stored.listed], stored, sizes, indices),
        model=_strided_view(fit.pattern.model[model.listed], model, sizes, indices),
        axes=tuple(block),
        stacked=tuple(indices[axis] for axis in stacked),
        unstacked=tuple(indices[axis] for axis in unstacked),
        repeats=repeats,
    )


def _strided_view(
    tensor: TensorPattern, part: PatternPart, sizes: Mapping[Axis, int], indices: Mapping[Axis, int]
) -> StridedView:
    """Where a part lies in its tensor. `indices` numbers the axes that the view is to have."""
    chosen_terms = iter(part.terms)

    def lay_out(product: Product, unit: int) -> StridedDim:
        """`unit` is the step of the product's last factor."""
        offset = 0
        steps: list[tuple[int, int]] = []
        for position, factor in enumerate(product):
            step = unit * size_of(product[position + 1 :], sizes)
            if isinstance(factor, Concatenation):
                chosen = next(chosen_terms)
                skipped = sum(size_of(term, sizes) for term in factor.terms[:chosen])
                inner = lay_out(factor.terms[chosen], step)
                offset += skipped * step + inner.offset
                steps += inner.steps
            elif factor in indices:
                steps.append((indices[factor], step))
        return StridedDim(offset, tuple(steps))

    return StridedView(part.listed, tuple(lay_out(dim, 1) for dim in tensor.dims))


def pin_axes(block: Box, axes: Sequence[int], values: Sequence[int]) -> Box:
    """`block`, narrowed to one value on each of these axes."""
    if not axes:
        return block
    ranges = list(block)
    for axis, value in zip(axes, values, strict=True):
        ranges[axis] = (value, value + 1)
    return tuple(ranges)


@functools.lru_cache(maxsize=4096)
def bounding_box(view: StridedView, block: Box) -> Box:
    """The smallest box of the tensor that holds a block."""
    return tuple([_extent(dim.offset, dim.steps, block) for dim in view.dims])


@functools.lru_cache(maxsize=4096)
def blocks_within(view: StridedView, block: Box, box: Box) -> tuple[Box, ...]:
    """The elements of `block` that lie within a box of the tensor, as disjoint blocks."""
    blocks = [block]
    for dim, (low, high) in zip(view.dims, box, strict=True):
        clipped = []
        for candidate in blocks:
            clipped += _clip(dim.steps, candidate, low - dim.offset, high - dim.offset)
        blocks = clipped
    return tuple(blocks)


def intervals(dim: StridedDim, block: Box, least_gap: int) -> Iterator[tuple[int, int]]:
    """Ascending ranges of one dim that cover a block. They may touch, and are not merged.

    A range is not divided at gaps shorter than `least_gap`, as listing each element would be slow.
    """
    if dim.steps:
        axis, step = dim.steps[0]
        inner = dim.steps[1:]
        inner_start, inner_stop = _extent(0, inner, block)
        gap = step - (inner_stop - inner_start)
        start, stop = block[axis]
        if stop - start == 1 or gap >= least_gap:
            for value in range(start, stop):
                yield from intervals(StridedDim(dim.offset + value * step, inner), block, least_gap)
            return
    yield _extent(dim.offset, dim.steps, block)


def array_view(array: HostArray, box: Box, view: StridedView, block: Box) -> HostArray:
    """A block's elements with a dim for each axis, as a view of `array`, which holds `box`."""
    shape, strides, first_index, first_byte = _geometry(array.strides, box, view, block)
    if array.flags.c_contiguous:
        return np.ndarray(shape, array.dtype, array, first_byte, strides)
    corner = array[tuple(slice(start, None) for start in first_index)]
    # `as_strided` looks a dtype up by its name, which fails for some of ml_dtypes'.
    as_bytes = corner.view(f"V{array.itemsize}")
    return np.lib.stride_tricks.as_strided(as_bytes, shape, strides).view(array.dtype)


def _extent(offset: int, steps: Sequence[tuple[int, int]], block: Box) -> tuple[int, int]:
    """The start and the stop of the indices that a block has along one dim."""
    low = offset
    high = offset + 1
    for axis, step in steps:
        start, stop = block[axis]
        low += start * step
        high += (stop - 1) * step
    return low, high


def _clip(steps: Sequence[tuple[int, int]], block: Box, low: int, high: int) -> list[Box]:
    """The blocks of `block` whose indices along one dim are in `range(low, high)`."""
    block_low, block_high = _extent(0, steps, block)
    if low <= block_low and block_high <= high:
        return [block]
    if block_high <= low or high <= block_low:
        return []
    axis, step = steps[0]
    inner = steps[1:]
    inner_low, inner_high = _extent(0, inner, block)
    # For these values of the outermost axis, all of the inner axes are within the range.
    whole_start = -((inner_low - low) // step)
    whole_stop = (high - inner_high) // step + 1
    start, stop = block[axis]
    blocks = []
    kept = (max(start, whole_start), min(stop, whole_stop))
    if kept[0] < kept[1]:
        blocks.append((*block[:axis], kept, *block[axis + 1 :]))
    # The inner axes span at most one step, so each end of the range cuts at most one more value.
    for value in {whole_start - 1, whole_stop}:
        if start <= value < stop:
            row = pin_axes(block, [axis], [value])
            blocks += _clip(inner, row, low - value * step, high - value * step)
    return blocks


class _ArrayGeometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first_index: tuple[int, ...]
    first_byte: int


@functools.lru_cache(maxsize=4096)
def _geometry(
    array_strides: tuple[int, ...], box: Box, view: StridedView, block: Box
) -> _ArrayGeometry:
    # An axis that is in no dim keeps a stride of 0, and so repeats the elements.
    strides = [0] * len(block)
    first_index = []
    first_byte = 0
    for dim, (box_start, _), array_stride in zip(view.dims, box, array_strides, strict=True):
        index = dim.offset - box_start
        for axis, step in dim.steps:
            strides[axis] = step * array_stride
            index += block[axis][0] * step
        first_index.append(index)
        first_byte += index * array_stride
    shape = tuple([stop - start for start, stop in block])
    return _ArrayGeometry(shape, tuple(strides), tuple(first_index), first_byte)

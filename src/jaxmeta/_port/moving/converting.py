"""Copying between two views of the same elements, with a rule's cast, scale and offset."""

import functools
import itertools
import math
from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from ..._build.casting import cast_array, is_plain_cast
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.errors import MetaError
from ..._meta.host import HostArray
from ..rules.rule import Rule, has_arithmetic

# A copy of fewer elements is left to NumPy as it is.
LEAST_PLANNED_ELEMENTS = 2**12
# NumPy's innermost loop costs as much to start as to run over this many elements.
SHORTEST_LOOP = 8
# Elements that lie this far apart are each in a cache line of their own, as in a transpose.
CACHE_LINE_BYTES = 64
# Such a copy goes in bands of up to this many rows, whose cache lines then serve the next columns.
BAND_ROWS = 256
# Rows that lie a multiple of this apart compete for the same few places in the cache.
CROWDED_STRIDE_BYTES = 1024
# ml_dtypes copies its elements one call at a time, so they go as plain bits.
_PLAIN_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {16: np.dtype("V16")}


def is_verbatim(stored: HostArray, model: HostArray, box_size: int, rule: Rule) -> bool:
    """Whether two views of a copy are the same bytes, and are all of a stored box of that size.

    Then the box needs no copy: it can be read into the model's memory, or written from there.
    """
    return (
        stored.size == box_size
        and stored.flags.c_contiguous
        and model.flags.c_contiguous
        and not _changes_values(stored.dtype, model.dtype, rule)
    )


def transfer(source: HostArray, target: HostArray, rule: Rule, *, is_saving: bool) -> None:
    is_large = target.size >= LEAST_PLANNED_ELEMENTS
    crowded_axis = _crowded_axis(source, target) if is_large else None
    goes_straight = is_large and _run_alike(source, target)
    if _changes_values(source.dtype, target.dtype, rule):
        # A plain cast is left to the first copy that is made anyway, if that runs along rows.
        is_copied_along_rows = goes_straight or crowded_axis is not None
        if has_arithmetic(rule) or not (
            is_copied_along_rows and is_plain_cast(source, target.dtype)
        ):
            source = converted(source, target.dtype, rule, is_saving=is_saving)
    if crowded_axis is not None:
        source = _spread_out(source, crowded_axis, target.dtype)
    if goes_straight or not is_large:
        _copy(source, target)
        return
    bits = _PLAIN_BITS[target.itemsize]
    source, target = source.view(bits), target.view(bits)
    for index in _passes(target.shape, target.strides, source.strides):
        target[index] = source[index]


def _copy(source: HostArray, target: HostArray) -> None:
    """If the dtypes differ, the cast must be a plain one."""
    if source.dtype == target.dtype:
        bits = _PLAIN_BITS[target.itemsize]
        target.view(bits)[...] = source.view(bits)
    elif source.dtype == np.float32 and target.dtype == as_dtype("bfloat16"):
        _round_to_bfloat16(source.view(np.uint32), target.view(np.uint16))
    else:
        with np.errstate(invalid="ignore"):
            target[...] = source


def _round_to_bfloat16(source: HostArray, target: HostArray) -> None:
    """Rounds the bits of finite floats half to even, as ml_dtypes does, but many at a time."""
    bits = source >> 16
    bits &= 1
    bits += source
    bits += 0x7FFF
    bits >>= 16
    target[...] = bits


def _run_alike(source: HostArray, target: HostArray) -> bool:
    """Whether both have long unbroken rows along the same axis, which NumPy copies well."""
    for axis, size in enumerate(target.shape):
        if size >= SHORTEST_LOOP and target.strides[axis] == target.itemsize:
            return bool(source.strides[axis] == source.itemsize)
    return False


def _crowded_axis(source: HostArray, target: HostArray) -> int | None:
    """The axis that a transpose walks along, if its steps are such as rows of 4,096 floats make."""
    long_axes = [axis for axis, size in enumerate(target.shape) if size >= SHORTEST_LOOP]
    if len(long_axes) < 2 or 0 in source.strides:
        return None
    inner = min(long_axes, key=target.strides.__getitem__)
    return None if source.strides[inner] % CROWDED_STRIDE_BYTES else inner


def _spread_out(values: HostArray, axis: int, dtype: DType) -> HostArray:
    """A copy with a spare cache line after each step along `axis`, and otherwise in that order."""
    others = [other for other in range(values.ndim) if other != axis]
    order = [axis, *sorted(others, key=lambda other: -abs(values.strides[other]))]
    in_order = values.transpose(order)
    row_size = in_order[0].size
    rows = np.empty((len(in_order), row_size + CACHE_LINE_BYTES // dtype.itemsize), dtype)
    copy = rows[:, :row_size].reshape(in_order.shape)
    _copy(in_order, copy)
    return copy.transpose(np.argsort(order).tolist())


def converted(values: HostArray, dtype: DType, rule: Rule, *, is_saving: bool) -> HostArray:
    """`values` in `dtype`, after the rule's arithmetic. Only a float may round."""
    distinct = values[first_of_repeats(values)]
    if has_arithmetic(rule):
        distinct = _scaled(distinct, dtype, rule, is_saving=is_saving)
    # An index within this view would mean nothing to the user.
    return np.broadcast_to(cast_array(distinct, dtype, with_index=False), values.shape)


def first_of_repeats(view: HostArray) -> tuple[slice | EllipsisType, ...]:
    """The index that keeps one element along each axis on which a view only repeats."""
    return *[slice(None) if stride else slice(1) for stride in view.strides], ...


def _changes_values(source: DType, target: DType, rule: Rule) -> bool:
    return source != target or has_arithmetic(rule)


def _scaled(values: HostArray, dtype: DType, rule: Rule, *, is_saving: bool) -> HostArray:
    """`values * scale + offset` for loading, and the inverse for saving."""
    working = _working_dtype(values.dtype, dtype, rule)
    with np.errstate(all="ignore"):
        scale, offset = np.array(rule.scale, working), np.array(rule.offset, working)
        result: HostArray = values.astype(working)
        # An offset of 0 is skipped, since adding it would turn -0.0 into 0.0.
        if is_saving:
            if rule.offset:
                result -= offset
            result /= scale
        else:
            result *= scale
            if rule.offset:
                result += offset
        if not np.isfinite(result).all():
            overflowed = np.isfinite(values.astype(working)) & ~np.isfinite(result)
            if overflowed.any():
                raise MetaError(
                    f"the value {values[overflowed][0]} overflows by the scale and the offset"
                )
    return result


def _working_dtype(source: DType, target: DType, rule: Rule) -> DType:
    """Single precision, unless either side has more or a factor is near the end of its range."""
    if traits(target).kind == "complex":
        single, double = as_dtype("complex64"), as_dtype("complex128")
    else:
        single, double = as_dtype("float32"), as_dtype("float64")
    if max(source.itemsize, target.itemsize) > single.itemsize:
        return double
    for factor in (rule.scale, rule.offset):
        if factor != 0 and not 1e-30 < abs(factor) < 1e30:
            return double
    return single


@functools.lru_cache(maxsize=1024)
def _passes(
    shape: tuple[int, ...], target_strides: tuple[int, ...], source_strides: tuple[int, ...]
) -> list[tuple[slice | int, ...]]:
    """The indices to copy in turn, which keep NumPy's loops long and their reads in the cache."""
    choices: list[Sequence[slice | int]] = [[slice(None)] for _ in shape]
    # NumPy's innermost loop runs along the axis on which the target's elements are nearest.
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    axes.sort(key=target_strides.__getitem__)
    if len(axes) >= 2:
        inner, outer = axes[:2]
        numpy_joins_them = (
            target_strides[outer] == target_strides[inner] * shape[inner]
            and source_strides[outer] == source_strides[inner] * shape[inner]
        )
        if shape[inner] < SHORTEST_LOOP and not numpy_joins_them:
            choices[inner] = range(shape[inner])
            inner = outer
        if abs(source_strides[inner]) >= CACHE_LINE_BYTES:
            choices[inner] = _bands(shape[inner])
    return list(itertools.product(*choices))


def _bands(size: int) -> list[slice]:
    """Slices of about equal length, none over `BAND_ROWS`, that cover a dim."""
    rows = math.ceil(size / math.ceil(size / BAND_ROWS))
    return [slice(start, start + rows) for start in range(0, size, rows)]

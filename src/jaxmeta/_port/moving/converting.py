"""Copying between two views of a block, with the cast and the arithmetic that a rule calls for."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ..._build.casting import cast_array
from ..._meta.dtypes import DType, traits
from ..._meta.errors import MetaError
from ..._meta.host import HostArray
from ..rules.rule import Rule

# A transpose goes in bands of this many rows, whose cache lines then serve the next columns too.
_BAND = 256
# NumPy's innermost loop costs as much to start as to run over this many elements.
_SHORTEST_LOOP = 8
# ml_dtypes copies its elements one call at a time, so they go as plain bits.
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {16: np.dtype("V16")}


def changes_values(source: DType, target: DType, rule: Rule) -> bool:
    return source != target or rule.scale != 1 or rule.offset != 0


def transfer(source: HostArray, target: HostArray, rule: Rule, *, is_saving: bool) -> None:
    if changes_values(source.dtype, target.dtype, rule):
        source = converted(source, target.dtype, rule, is_saving=is_saving)
    _copy(source, target)


def converted(values: HostArray, dtype: DType, rule: Rule, *, is_saving: bool) -> HostArray:
    """`values` in `dtype`. A float may round, and nothing else may change."""
    repeated = values
    values = values[*(slice(None if stride else 1) for stride in values.strides), ...]
    if rule.scale != 1 or rule.offset != 0:
        values = _scaled(values, dtype, rule, is_saving=is_saving)
    # An index would be one within this block, which means nothing to the caller.
    return np.broadcast_to(cast_array(values, dtype, with_index=False), repeated.shape)


def _scaled(values: HostArray, dtype: DType, rule: Rule, *, is_saving: bool) -> HostArray:
    kind, factors = traits(dtype).kind, [abs(x) for x in (rule.scale, rule.offset) if x]
    is_wide = max(values.itemsize, dtype.itemsize) > (8 if kind == "complex" else 4)
    is_wide = is_wide or not 1e-30 < min(factors) <= max(factors) < 1e30
    working: Any = ((np.float32, np.float64), (np.complex64, np.complex128))[kind == "complex"][
        is_wide
    ]
    with np.errstate(all="ignore"):
        result = values.astype(working)
        # Adding an offset of 0 would turn -0.0 into 0.0.
        if is_saving and rule.offset:
            result -= working(rule.offset)
        (np.divide if is_saving else np.multiply)(result, working(rule.scale), out=result)
        if not is_saving and rule.offset:
            result += working(rule.offset)
        if not np.isfinite(result).all():
            lost = np.isfinite(values.astype(working)) & ~np.isfinite(result)
            if lost.any():
                raise MetaError(
                    f"the value {values[lost][0]} overflows by the scale and the offset"
                )
    return result


def _copy(source: HostArray, target: HostArray) -> None:
    bits = _BITS[target.itemsize]
    source, target = source.view(bits), target.view(bits)
    for index in _passes(target.shape, target.strides, source.strides):
        target[index] = source[index]


@functools.lru_cache(maxsize=1024)
def _passes(sizes: tuple[int, ...], into: tuple[int, ...], out_of: tuple[int, ...]) -> list[Any]:
    """The parts to copy in turn, which keep NumPy's loops long and their reads cached."""
    axes = sorted((axis for axis, size in enumerate(sizes) if size > 1), key=into.__getitem__)
    if len(axes) < 2 or math.prod(sizes) < 2**12:
        return [...]
    index: list[Any] = [[slice(None)] for _ in sizes]
    inner, outer = axes[:2]
    is_one_loop = all(x[outer] == x[inner] * sizes[inner] for x in (into, out_of))
    if sizes[inner] < _SHORTEST_LOOP and not is_one_loop:
        index[inner], inner = range(sizes[inner]), outer
    if abs(out_of[inner]) >= 64:
        bands = -(-sizes[inner] // _BAND)
        rows = -(-sizes[inner] // bands)
        index[inner] = [slice(at, at + rows) for at in range(0, sizes[inner], rows)]
    return list(itertools.product(*index))

"""The stored values that a sample may have, by a meta's bounds, dtype and scales."""

import math
from typing import TypeAlias

import ml_dtypes
import numpy as np

from ..._meta.bounds import Bound
from ..._meta.dtypes import DType, as_dtype, integer_range, traits
from ..._meta.errors import MetaError
from ..._meta.host import HostArray
from ..._meta.quant import QuantParams, stored_range
from ..._meta.tensor import TensorMeta, known_dtype
from ..._quant.arithmetic import scale_and_zero_point, working_dtype
from .draws import Distribution, DrawLimits, FloatLimits, IntegerLimits

_Numbers: TypeAlias = float | HostArray
# The direction from a bound into the range: up from the lower, and down from the upper.
_UP, _DOWN = 1, -1


def distribution_of(meta: TensorMeta, shape: tuple[int, ...]) -> tuple[Distribution, DrawLimits]:
    """How to draw a tensor's stored values, and their limits, which broadcast to `shape`."""
    row = traits(known_dtype(meta))
    if row.kind == "complex":
        return Distribution(as_dtype("complex128" if row.bits > 64 else "complex64")), None
    return real_distribution_of(meta, shape)


def real_distribution_of(
    meta: TensorMeta, shape: tuple[int, ...]
) -> tuple[Distribution, IntegerLimits | FloatLimits]:
    """`distribution_of` for a tensor that is not complex, and so has limits."""
    dtype = known_dtype(meta)
    low, high = meta.bounds or (None, None)
    if meta.quant is not None:
        low, high = _stored_bounds(meta, meta.quant, shape)
    if traits(dtype).kind == "float":
        return _for_floats(dtype, low, high)
    return _for_integers(dtype, low, high)


def _for_integers(dtype: DType, low: Bound, high: Bound) -> tuple[Distribution, IntegerLimits]:
    if traits(dtype).kind == "key":
        dtype = as_dtype("uint32")  # a key is drawn as its data
    dtype_low, dtype_high = integer_range(dtype)
    stem = "int" if dtype_low < 0 else "uint"
    working = as_dtype(f"{stem}{max(traits(dtype).bits, 32)}")
    least = np.asarray(dtype_low if low is None else low)
    most = np.asarray(dtype_high if high is None else high)
    return Distribution(working), IntegerLimits(least.astype(working), most.astype(working))


def _for_floats(dtype: DType, low: Bound, high: Bound) -> tuple[Distribution, FloatLimits]:
    working = working_dtype(dtype)
    low = np.asarray(-math.inf if low is None else low, np.float64)
    high = np.asarray(math.inf if high is None else high, np.float64)
    # Equal bounds that the dtype lacks, such as (0.1, 0.1), stand for the nearest that it has.
    nearest = _nearest(low, dtype)
    least = np.where(low == high, nearest, _nearest_inside(low, dtype, _UP))
    most = np.where(low == high, nearest, _nearest_inside(high, dtype, _DOWN))
    # XLA takes a subnormal number for 0, which may be outside the bounds, or outside the dtype.
    tiny = float(ml_dtypes.finfo(working).tiny)
    least = np.where(least > 0, np.maximum(least, tiny), least)
    most = np.where(most < 0, np.minimum(most, -tiny), most)
    _require_some_value(least, most, dtype)

    finite_bounds = np.isfinite(low).astype(int) + np.isfinite(high)
    distribution = Distribution(
        working,
        has_normal=bool(np.any(finite_bounds == 0)),
        has_exponential=bool(np.any(finite_bounds == 1)),
        has_uniform=bool(np.any(finite_bounds == 2)),
    )
    limits = FloatLimits(
        low.astype(working), high.astype(working), least.astype(working), most.astype(working)
    )
    return distribution, limits


def _nearest(values: HostArray, dtype: DType) -> HostArray:
    """The nearest finite values of a float dtype, as float64."""
    info = ml_dtypes.finfo(dtype)
    clipped: HostArray = np.clip(values, float(info.min), float(info.max))
    return clipped.astype(dtype).astype(np.float64)


def _nearest_inside(bound: HostArray, dtype: DType, inward: int) -> HostArray:
    """The finite value of a float dtype that is nearest to a bound, and does not break it."""
    nearest = _nearest(bound, dtype)
    bits = traits(dtype).bits
    if bits > 8:
        with np.errstate(over="ignore"):
            neighbor = np.nextafter(nearest.astype(dtype), np.array(inward * math.inf, dtype))
    else:
        # Such a dtype may have no infinity to step toward, and has few enough values to list.
        values = np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float64)
        values = np.unique(values[np.isfinite(values)])
        index = np.searchsorted(values, nearest) + inward
        neighbor = values[np.clip(index, 0, len(values) - 1)]
    is_outside = (nearest - bound) * inward < 0
    return np.where(is_outside, neighbor.astype(np.float64), nearest)


def _stored_bounds(
    meta: TensorMeta, quant: QuantParams, shape: tuple[int, ...]
) -> tuple[_Numbers, _Numbers]:
    """The least and the greatest stored value whose real value is within the meta's bounds."""
    dtype = known_dtype(meta)
    least: _Numbers
    most: _Numbers
    least, most = stored_range(dtype, quant.bits, quant.narrow)
    if meta.bounds is None:
        return least, most
    low, high = meta.bounds
    working, is_float = working_dtype(quant.scale.dtype), traits(dtype).kind == "float"
    scale, zero_point = scale_and_zero_point(np, meta, shape)
    scale, zero_point = scale.astype(np.float64), zero_point.astype(np.float64)

    def stored_inside(bound: _Numbers, inward: int) -> HostArray:
        exact = np.clip(bound / scale + zero_point, -(2.0**40), 2.0**40)
        if is_float:
            nearest = _nearest(exact, dtype)
            neighbor = _nearest_inside(np.nextafter(nearest, inward * math.inf), dtype, inward)
            # The dtype's last value has no neighbor. An infinity then leaves no value in range.
            neighbor = np.where(neighbor == nearest, inward * math.inf, neighbor)
        else:
            nearest = np.rint(exact)
            neighbor = nearest + inward
        # The bound must hold for the real value as `dequantize` computes it, in the working dtype.
        with np.errstate(over="ignore"):
            real = (nearest - zero_point).astype(working) * scale.astype(working)
        is_outside = (real.astype(np.float64) - bound) * inward < 0
        return np.where(is_outside, neighbor, nearest)

    if low is not None:
        least = np.maximum(stored_inside(low, _UP), least)
    if high is not None:
        most = np.minimum(stored_inside(high, _DOWN), most)
    _require_some_value(least, most, dtype)
    return least, most


def _require_some_value(least: _Numbers, most: _Numbers, dtype: DType) -> None:
    if np.any(least > most):
        raise MetaError(f"no value of {dtype} lies within the bounds; widen them, or the dtype")

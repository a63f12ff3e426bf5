"""The stored values that a sample may have, by a meta's bounds, dtype and scales."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from ..._meta.dtypes import DType, as_dtype, integer_range, traits
from ..._meta.encoding import spread
from ..._meta.errors import MetaError
from ..._meta.host import HostArray
from ..._meta.quant import stored_range
from ..._meta.tensor import TensorMeta
from ..._quant.arithmetic import working_dtype
from .draws import Law


def law_of(meta: TensorMeta, shape: tuple[Any, ...]) -> tuple[Law, list[HostArray]]:
    """How to draw, and the limits to draw with, each of which broadcasts to `shape`.

    An integer's are its ends. A float's are its bounds, and then the last values within them.
    """
    dtype, row = meta.dtype, traits(meta.dtype)
    low, high = meta.bounds or (None, None)
    if meta.quant is not None:
        low, high = _stored_ends(meta, shape)
    if row.kind == "complex":
        return Law(as_dtype("complex128" if row.bits > 64 else "complex64")), []
    if row.kind != "float":
        least, most = (0, 2**32 - 1) if row.kind == "key" else integer_range(dtype)
        working = as_dtype(f"{'int' if least else 'uint'}{64 if most >= 2**32 else 32}")
        ends = least if low is None else low, most if high is None else high
        return Law(working), [np.asarray(end).astype(working) for end in ends]
    working = working_dtype(dtype)
    low, high = (
        np.float64(-math.inf if low is None else low),
        np.float64(math.inf if high is None else high),
    )
    least, most = _inward(low, dtype, 1), _inward(high, dtype, -1)
    # A single value that the dtype lacks stands for the nearest that it has.
    least, most = (np.where(low == high, _nearest(low, dtype), end) for end in (least, most))
    # XLA takes a subnormal number for 0, which may be outside the bounds, or outside the dtype.
    tiny = float(np.finfo(working).tiny)
    least = np.where(least > 0, np.maximum(least, tiny), least)
    most = np.where(most < 0, np.minimum(most, -tiny), most)
    _require_some(least, most, dtype)
    finite = np.isfinite(low).astype(int) + np.isfinite(high)
    forms = frozenset(("open", "half", "closed")[count] for count in np.unique(finite))
    return Law(working, forms), [np.asarray(x).astype(working) for x in (low, high, least, most)]


def _nearest(values: Any, dtype: DType) -> Any:
    limits = ml_dtypes.finfo(dtype)
    return np.clip(values, float(limits.min), float(limits.max)).astype(dtype).astype(np.float64)


def _inward(bound: Any, dtype: DType, direction: int) -> Any:
    """The finite value of the dtype that is nearest to a bound, on its inner side."""
    nearest = _nearest(bound, dtype)
    if traits(dtype).bits > 8:
        with np.errstate(over="ignore"):
            beside = np.nextafter(nearest.astype(dtype), np.array(direction * math.inf, dtype))
    else:
        every = np.arange(2 ** traits(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float64)
        every = np.unique(every[np.isfinite(every)])
        beside = every[np.clip(np.searchsorted(every, nearest) + direction, 0, len(every) - 1)]
    return np.where((nearest - bound) * direction < 0, beside.astype(np.float64), nearest)


def _stored_ends(meta: Any, shape: tuple[Any, ...]) -> tuple[Any, Any]:
    """The least and the greatest stored value whose real value is within the bounds."""
    dtype, quant = meta.dtype, meta.quant
    ends: list[Any] = list(stored_range(dtype, quant.bits, quant.narrow))
    if meta.bounds is None:
        return ends[0], ends[1]
    working, is_float = working_dtype(quant.scale.dtype), traits(dtype).kind == "float"
    scale, point = (
        spread(np, meta, field, shape).astype(np.float64) for field in ("scale", "zero_point")
    )
    for side, (bound, direction) in enumerate(zip(meta.bounds, (1, -1), strict=True)):
        if bound is None:
            continue
        exact = np.clip(bound / scale + point, -(2.0**40), 2.0**40)
        stored = _nearest(exact, dtype) if is_float else np.rint(exact)
        # It is the product in the working dtype that must lie within the bound.
        with np.errstate(over="ignore"):
            real = (stored - point).astype(working) * scale.astype(working)
        is_outside = (real.astype(np.float64) - bound) * direction < 0
        if is_float:
            inner = _inward(np.nextafter(stored, direction * math.inf), dtype, direction)
            inner = np.where(inner == stored, direction * math.inf, inner)
        else:
            inner = stored + direction
        extreme = np.maximum if direction > 0 else np.minimum
        ends[side] = extreme(np.where(is_outside, inner, stored), ends[side])
    _require_some(ends[0], ends[1], dtype)
    return ends[0], ends[1]


def _require_some(least: Any, most: Any, dtype: DType) -> None:
    if np.any(least > most):
        raise MetaError(f"no value of {dtype} lies within the bounds; widen them, or the dtype")

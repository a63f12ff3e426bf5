"""Bounds: the least and the greatest value of a tensor, each a number, an array or `None`."""

import math
from collections.abc import Callable, Hashable
from typing import TypeAlias

import jax
import ml_dtypes
import numpy as np

from .dtypes import DType, as_dtype, dtype_name, integer_range, traits
from .errors import MetaError
from .host import HostArray, read_only, to_numpy
from .shapes import Shape, format_shape, require_broadcast

Bound: TypeAlias = int | float | HostArray | None
Bounds: TypeAlias = tuple[Bound, Bound]
_ORDERED_KINDS = ("bool", "int", "float")
_MAX_VALUES_SHOWN = 4


def as_bounds(
    bounds: object, shape: Shape | None, dtype: DType | None, *, is_quantized: bool
) -> Bounds | None:
    """`bounds`, validated and in normal form."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"bounds is a pair (low, high), found {bounds!r:.80}")
    if bounds[0] is None and bounds[1] is None:
        return None
    if is_quantized:
        # The bounds are real values, which the stored dtype need not hold.
        dtype = as_dtype("float64")
    if dtype is not None and traits(dtype).kind not in _ORDERED_KINDS:
        raise MetaError(f"{dtype_name(dtype)} has no order, so it takes no bounds")
    low = _as_bound(bounds[0], shape, dtype)
    high = _as_bound(bounds[1], shape, dtype)
    _require_order(low, high)
    return low, high


def _require_order(low: Bound, high: Bound) -> None:
    least = -math.inf if low is None else low
    most = math.inf if high is None else high
    try:
        is_reversed = np.any(least > most) or np.any(least == math.inf) or np.any(most == -math.inf)
    except ValueError:
        raise MetaError("the two bounds do not broadcast to one shape") from None
    if is_reversed:
        raise MetaError(f"the bounds {format_bounds((low, high))} are reversed, so no value fits")


def _as_bound(bound: object, shape: Shape | None, dtype: DType | None) -> Bound:
    if bound is None:
        return None
    if isinstance(bound, jax.core.Tracer):
        raise MetaError("bounds are static, and this one is traced")
    values = to_numpy(bound)
    is_for_floats = dtype is not None and traits(dtype).kind == "float"
    if isinstance(bound, list | tuple) and values.dtype.kind == "f" and not is_for_floats:
        # NumPy turns a list of large and small ints into float64, which rounds the large ones.
        values = np.array(bound, object)
    if not _are_real_numbers(values):
        raise TypeError(f"a bound is a real number, an array of them or None, found {bound!r:.80}")
    require_broadcast("a bound", values.shape, shape)
    if not values.size:
        return None
    if values.dtype.isbuiltin == 2:  # One of ml_dtypes' types.
        values = values.astype(np.float64)
    if np.any(values != values):
        raise MetaError("a bound cannot be NaN; None leaves it open")
    if dtype is None:
        dtype = _widest_dtype_for(values)
    if traits(dtype).kind == "float":
        return _normal_form(_as_floats(values, dtype))
    return _normal_form(_as_integers(values, dtype))


def _are_real_numbers(values: HostArray) -> bool:
    if values.dtype == object:
        return all(isinstance(value, int | float | np.number) for value in values.flat)
    return traits(as_dtype(values)).kind in _ORDERED_KINDS


def _widest_dtype_for(values: HostArray) -> DType:
    """The dtype to validate a bound against, when the tensor's own is unknown."""
    are_ints = values.dtype.kind in "biu" or all(isinstance(value, int) for value in values.flat)
    if not are_ints:
        return as_dtype("float64")
    return as_dtype("int64" if values.max() < 2**63 else "uint64")


def _as_floats(values: HostArray, dtype: DType) -> HostArray:
    limits = ml_dtypes.finfo(dtype)
    # A dtype's greatest value, as it is printed, may be slightly too large, and still round to it.
    slack = 1 + min(float(limits.eps) / 4, 1e-6)
    finite = values[(values != math.inf) & (values != -math.inf)]
    for extreme in _extremes(finite):
        if extreme != 0 and not float(limits.min) * slack <= extreme <= float(limits.max) * slack:
            raise MetaError(f"the bound {extreme} is outside {limits.dtype}; None leaves it open")
    return values.astype(np.float64)


def _as_integers(values: HostArray, dtype: DType) -> HostArray:
    low, high = integer_range(dtype)
    for extreme in _extremes(values):
        if not low <= extreme <= high:
            raise MetaError(
                f"the bound {extreme} is outside {dtype}'s {low} to {high}; None leaves it open"
            )
    if values.dtype.kind in "fO" and np.any(values % 1):
        raise MetaError(f"a bound of {dtype} is a whole number, found {values[values % 1 != 0][0]}")
    return values.astype(np.int64 if high < 2**63 else np.uint64)


def _extremes(values: HostArray) -> list[float]:
    """The least and the greatest value as Python numbers, which compare exactly."""
    if not values.size:
        return []
    return [np.asarray(values.min()).item(), np.asarray(values.max()).item()]


def _normal_form(values: HostArray) -> Bound:
    """One number if all are the same, so that equal bounds are equal however they were given."""
    if np.all(values == values.flat[0]):
        number: float = values.flat[0].item()
        return number
    # Adding 0 turns -0.0 into 0.0.
    return read_only(values + 0)


def map_bounds(bounds: Bounds | None, fn: Callable[[HostArray], HostArray]) -> Bounds | None:
    """`bounds`, with `fn` applied to each that is an array."""
    if bounds is None:
        return None
    low, high = bounds
    if isinstance(low, np.ndarray):
        low = fn(low)
    if isinstance(high, np.ndarray):
        high = fn(high)
    return low, high


def narrowed(bounds: Bounds | None, shape: Shape | None, dtype: DType | None) -> Bounds | None:
    """`bounds`, clipped to the range of a narrower dtype. Infinite ones stay."""
    if bounds is None or dtype is None:
        return bounds
    if traits(dtype).kind == "float":
        limits = ml_dtypes.finfo(dtype)
        least, most = float(limits.min), float(limits.max)
    else:
        least, most = integer_range(dtype)
    low, high = bounds
    if low is not None:
        low = np.where((low < least) & (low != -math.inf), least, low)
    if high is not None:
        high = np.where((high > most) & (high != math.inf), most, high)
    return as_bounds((low, high), shape, dtype, is_quantized=False)


def identity_of(bounds: Bounds | None) -> Hashable:
    """A key on which equal bounds agree. Arrays themselves cannot be hashed."""
    if bounds is None:
        return None
    return tuple(map(_identity_of_bound, bounds))


def _identity_of_bound(bound: Bound) -> Hashable:
    if isinstance(bound, np.ndarray):
        return bound.shape, bound.tobytes()
    return bound


def format_bounds(bounds: Bounds) -> str:
    low, high = bounds
    return f"({_format_bound(low)}, {_format_bound(high)})"


def _format_bound(bound: Bound) -> str:
    if not isinstance(bound, np.ndarray):
        return str(bound)
    if bound.size <= _MAX_VALUES_SHOWN:
        return str(bound.tolist())
    return f"<{format_shape(bound.shape)} from {bound.min()} to {bound.max()}>"

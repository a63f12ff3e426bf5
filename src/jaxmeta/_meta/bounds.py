"""Bounds: the least and the greatest value of a tensor, each a number, an array or `None`."""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import ml_dtypes
import numpy as np

from .dtypes import DType, as_dtype, dtype_name, integer_range, traits
from .errors import MetaError
from .host import HostArray, read_only, to_numpy
from .shapes import Shape, format_shape, require_broadcast

Bound: TypeAlias = int | float | HostArray | None
Bounds: TypeAlias = tuple[Bound, Bound]
_SHOWN = 4


def as_bounds(bounds: Any, shape: Shape | None, dtype: DType, *, is_real: bool) -> Bounds | None:
    """`bounds`, validated and in normal form. Those that are `is_real` need not suit the dtype."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"bounds is a pair (low, high), found {bounds!r:.80}")
    if bounds[0] is None and bounds[1] is None:
        return None
    kind = "float" if is_real else None if dtype is None else traits(dtype).kind
    if kind not in ("bool", "int", "float", None):
        raise MetaError(f"{dtype_name(dtype)} has no order, so it takes no bounds")
    low, high = (
        x if x is None else _as_bound(x, shape, None if is_real else dtype, kind) for x in bounds
    )
    least, most = -math.inf if low is None else low, math.inf if high is None else high
    try:
        is_reversed = np.any(least > most) or np.any(least == math.inf) or np.any(most == -math.inf)
    except ValueError:
        raise MetaError("the two bounds do not broadcast to one shape") from None
    if is_reversed:
        raise MetaError(f"the bounds {format_bounds((low, high))} are reversed, so no value fits")
    return low, high


def _as_bound(bound: Any, shape: Shape | None, dtype: DType, kind: str | None) -> Any:
    if isinstance(bound, jax.core.Tracer):
        raise MetaError("bounds are static, and this one is traced")
    values = to_numpy(bound)
    if isinstance(bound, list | tuple) and values.dtype.kind == "f" and kind != "float":
        # NumPy turns a list of large and small ints into float64.
        values = np.array(bound, object)
    if values.dtype != object and traits(as_dtype(values)).kind not in ("bool", "int", "float"):
        raise TypeError(f"a bound is a real number, an array of them or None, found {bound!r:.80}")
    require_broadcast("a bound", values.shape, shape)
    if not values.size:
        return None
    if values.dtype.isbuiltin == 2:
        values = values.astype(np.float64)
    if values.dtype == object and not all(
        isinstance(x, int | float | np.number) for x in values.flat
    ):
        raise TypeError(f"a bound is a real number, an array of them or None, found {bound!r:.80}")
    if np.any(values != values):
        raise MetaError("a bound cannot be NaN; None leaves it open")
    if kind is None:
        is_whole = values.dtype.kind in "biu" or all(isinstance(x, int) for x in values.flat)
        dtype = as_dtype(
            "float64" if not is_whole else "int64" if values.max() < 2**63 else "uint64"
        )
    if dtype is None or traits(dtype).kind == "float":
        return _normal(_as_floats(values, dtype))
    return _normal(_as_integers(values, dtype))


def _as_floats(values: Any, dtype: DType) -> Any:
    limits = ml_dtypes.finfo(dtype or np.float64)
    # The greatest value as it is printed may be a little more, and rounds back.
    slack = 1 + min(float(limits.eps) / 4, 1e-6)
    for extreme in _finite_extremes(values):
        if not float(limits.min) * slack <= extreme <= float(limits.max) * slack and extreme != 0:
            raise MetaError(f"the bound {extreme} is outside {limits.dtype}; None leaves it open")
    return values.astype(np.float64)


def _as_integers(values: Any, dtype: DType) -> Any:
    low, high = integer_range(dtype)
    for extreme in np.asarray(values.min()).item(), np.asarray(values.max()).item():
        if not low <= extreme <= high:
            raise MetaError(
                f"the bound {extreme} is outside {dtype}'s {low} to {high}; None leaves it open"
            )
    if values.dtype.kind in "fO" and np.any(values % 1):
        raise MetaError(f"a bound of {dtype} is a whole number, found {values[values % 1 != 0][0]}")
    return values.astype(np.int64 if high < 2**63 else np.uint64)


def _finite_extremes(values: Any) -> list[Any]:
    finite = values[(values != math.inf) & (values != -math.inf)]
    return [np.asarray(x).item() for x in (finite.min(), finite.max())] if finite.size else []


def _normal(values: Any) -> Any:
    """One number if all are the same, so that equal bounds are equal however they were given."""
    if np.all(values == values.flat[0]):
        return values.flat[0].item()
    # Adding 0 turns -0.0 into 0.0.
    return read_only(values + 0)


def map_bounds(bounds: Bounds | None, fn: Callable[[Any], Any]) -> Bounds | None:
    """`bounds`, with `fn` applied to each that is an array."""
    if bounds is None:
        return None
    low, high = (fn(x) if isinstance(x, np.ndarray) else x for x in bounds)
    return low, high


def narrowed(bounds: Bounds | None, shape: Shape | None, dtype: DType) -> Bounds | None:
    """The part of `bounds` that a narrower dtype of their kind has."""
    if bounds is None or dtype is None:
        return bounds
    least: float
    if traits(dtype).kind == "float":
        least, most = float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    else:
        least, most = integer_range(dtype)
    low, high = bounds
    if low is not None:
        low = np.where((low < least) & (low != -math.inf), least, low)
    if high is not None:
        high = np.where((high > most) & (high != math.inf), most, high)
    return as_bounds((low, high), shape, dtype, is_real=False)


def identity_of(bounds: Bounds | None) -> Hashable:
    return map_bounds(bounds, lambda array: (array.shape, array.tobytes()))


def format_bounds(bounds: Bounds) -> str:
    def shown(array: Any) -> str:
        if array.size <= _SHOWN:
            return str(array.tolist())
        return f"<{format_shape(array.shape)} from {array.min()} to {array.max()}>"

    return "({}, {})".format(*map_bounds(bounds, shown) or ())

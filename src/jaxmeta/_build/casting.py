"""Numbers cast to a dtype, or refused where the cast would change them."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import ml_dtypes
import numpy as np

from .._meta.dtypes import STRING, DType, as_dtype, integer_range, traits
from .._meta.errors import MetaError
from .._meta.host import HostArray, as_text, to_numpy

SCALARS = (float, int, str, np.generic, numbers.Number)
_WIDEST = {"bool": np.int64, "int": np.int64, "float": np.float64, "complex": np.complex128}


def scalar_if_possible(value: Any) -> Any:
    """The scalar in a concrete array of shape (), and any other value as it is."""
    if getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer):
        return to_numpy(value)[()]
    return value


@functools.lru_cache(maxsize=64)
def scalar_caster(dtype: DType) -> Callable[[Any], Any]:
    """`cast_checked` for one dtype, with a short cut for a Python number that is well in range."""
    kind = traits(dtype).kind
    low: float
    high: float
    if kind == "int":
        accepted: tuple[type, ...] = (int,)
        low, high = integer_range(dtype)
    elif kind == "float" and traits(dtype).bits >= 16:
        accepted = (int, float)
        high = min(float(ml_dtypes.finfo(dtype).max), 2.0**53)
        low = -high
    else:
        return lambda value: cast_checked(value, dtype)[()]
    make = dtype.type

    def cast(value: Any) -> Any:
        if type(value) in accepted and low <= value <= high:
            return make(value)
        return cast_checked(value, dtype)[()]

    return cast


def cast_checked(value: Any, dtype: DType) -> HostArray:
    """A new array of `value` in `dtype`. A float may round, and nothing else may change."""
    row = traits(dtype)
    if dtype is STRING:
        return as_text(value)
    source = _as_numbers(value, exact=row.kind in ("int", "bool"))
    if row.kind == "complex":
        part = ml_dtypes.finfo(dtype).dtype
        parts = _cast_float(source.real, part), _cast_float(source.imag, part)
        return np.stack(parts, axis=-1).view(dtype)[..., 0]
    if source.dtype.kind == "c":
        _refuse(source.imag != 0, source, f"is complex, and {dtype} is not")
        source = source.real
    if row.kind == "float":
        return _cast_float(source, dtype)
    if row.kind == "float0":
        _refuse(source != 0, source, "cannot be held by float0, which only has zeros")
        return np.zeros(source.shape, dtype)
    return _cast_integer(source, dtype)


def cast_array(values: HostArray, dtype: DType) -> HostArray:
    """`cast_checked` for an array of the dtype's kind, which is quick if all is well in range."""
    if values.size and not _holds_all(dtype, as_dtype(values)):
        if values.dtype.isbuiltin == 2:
            # ml_dtypes' own reductions are slow.
            values = values.astype(np.float32 if traits(values.dtype).kind == "float" else np.int8)
        low, high = _safe_range(dtype)
        if (
            values.dtype.kind == "c"
            or not low <= values.min().item() <= values.max().item() <= high
        ):
            return cast_checked(values, dtype)
    if values.dtype.isbuiltin == dtype.isbuiltin == 2 and values.dtype != dtype:
        # Not every pair of ml_dtypes' types has a cast.
        values = values.astype(np.float32)
    with np.errstate(invalid="ignore"):
        return values.astype(dtype, copy=False)


@functools.lru_cache(maxsize=1024)
def _holds_all(target: DType, source: DType) -> bool:
    """Whether no value of `source` can be out of `target`'s range."""
    row = traits(target)
    if row.kind == "int":
        (low, high), (least, most) = integer_range(target), integer_range(source)
        return low <= least and most <= high
    if target is source:
        return True
    # Only the wider floats are sure to have infinities, NaN, a zero and a sign.
    return row.bits >= 16 and float(ml_dtypes.finfo(source).max) <= float(
        ml_dtypes.finfo(target).max
    )


@functools.lru_cache(maxsize=64)
def _safe_range(dtype: DType) -> tuple[float, float]:
    if traits(dtype).kind == "int":
        return integer_range(dtype)
    info = ml_dtypes.finfo(dtype)
    return float(info.min), float(info.max)


def _as_numbers(value: Any, *, exact: bool) -> HostArray:
    """`value` in one of NumPy's widest types, or as Python ints where those would lose digits."""
    try:
        source = to_numpy(value)
    except jax.errors.TracerArrayConversionError:
        raise TypeError("a sequence of tracers is no array; stack them with jnp.stack") from None
    except MetaError:
        raise
    except ValueError as error:
        raise MetaError(f"the values do not form an array: {error}") from None
    if source.dtype.kind in "SUTMm":
        raise TypeError(f"expected numbers, found {value!r:.80}")
    # NumPy turns a list of large ints and floats into float64.
    if (
        exact
        and source.dtype.kind == "f"
        and not hasattr(value, "dtype")
        and (abs(source) >= 2**53).any()
    ):
        source = np.asarray(value, dtype=object)
    if source.dtype == object:
        return _from_objects(source, exact=exact)
    if source.dtype.kind == "u" or source.dtype == np.longdouble:
        return source
    return source.astype(_WIDEST[traits(as_dtype(source)).kind])


def _from_objects(source: HostArray, *, exact: bool) -> HostArray:
    items = [to_numpy(item).item() if hasattr(item, "dtype") else item for item in source.flat]
    for item in items:
        if not isinstance(item, numbers.Number):
            raise TypeError(f"expected numbers, found {item!r:.80}")
    is_complex = any(isinstance(item, complex) for item in items)
    try:
        rounded = np.array(items, complex if is_complex else float).reshape(source.shape)
    except OverflowError:
        raise MetaError("a value is too large for any dtype") from None
    if not exact or is_complex or not np.isfinite(rounded).all():
        return rounded
    return np.array(items, dtype=object).reshape(source.shape)


def _cast_integer(source: HostArray, dtype: DType) -> HostArray:
    if source.dtype.kind in "fO":
        with np.errstate(invalid="ignore"):
            _refuse(source % 1 != 0, source, f"is no whole number, which {dtype} needs")
    low, high = integer_range(dtype)
    # `high + 1` is a power of two, so it is exact as a float too.
    _refuse((source < low) | (source >= high + 1), source, f"is outside {dtype}'s {low} to {high}")
    return source.astype(np.int64 if low else np.uint64).astype(dtype)


def _cast_float(source: HostArray, dtype: DType) -> HostArray:
    if source.dtype.kind != "f":
        source = source.astype(np.float64)
    info = ml_dtypes.finfo(dtype)
    largest = float(info.max)
    # Types without an infinity saturate, so overflow does not show in the result.
    overflow = largest + 2.0 ** (math.frexp(largest)[1] - 2 - int(info.nmant))
    with np.errstate(all="ignore"):
        result = source.astype(dtype)
        stored = result.astype(np.float64)
    is_finite = np.isfinite(source)
    too_large = (abs(source) >= overflow) | (~np.isfinite(stored) & (abs(source) > largest))
    _refuse(is_finite & too_large, source, f"is beyond {dtype}'s greatest value, {largest:g}")
    kept = np.where(is_finite & (source != 0), np.isfinite(stored), stored == source)
    _refuse(~kept & ~(np.isnan(source) & np.isnan(stored)), source, f"does not exist in {dtype}")
    return result


def _refuse(is_bad: Any, source: HostArray, reason: str) -> None:
    if np.any(is_bad):
        index = tuple(np.argwhere(is_bad)[0].tolist())
        place = f" at index {list(index)}" if index else ""
        raise MetaError(f"the value {source[index]}{place} {reason}; change it, or the dtype")

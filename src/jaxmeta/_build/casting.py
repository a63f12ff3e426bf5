"""Casting numbers to a dtype, and refusing those that the cast would change."""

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
# Up to here, float64 holds every integer.
_EXACT_IN_FLOAT64 = 2.0**53


def scalar_if_possible(value: object) -> object:
    """The scalar in a concrete array of shape (), and any other value as it is."""
    if getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer):
        return to_numpy(value)[()]
    return value


@functools.lru_cache(maxsize=64)
def scalar_caster(dtype: DType) -> Callable[[object], np.generic]:
    """`cast_checked` for scalars of one dtype. It is quick for a Python number well in range."""

    def cast_slowly(value: object) -> np.generic:
        scalar: np.generic = cast_checked(value, dtype).flat[0]
        return scalar

    kind = traits(dtype).kind
    low: float
    high: float
    if kind == "int":
        quick_types: tuple[type, ...] = (int,)
        low, high = integer_range(dtype)
    elif kind == "float" and traits(dtype).bits >= 16:
        quick_types = (int, float)
        high = min(float(ml_dtypes.finfo(dtype).max), _EXACT_IN_FLOAT64)
        low = -high
    else:
        return cast_slowly
    scalar_type: Callable[..., np.generic] = dtype.type

    def cast_scalar(value: Any) -> np.generic:
        if type(value) in quick_types and low <= value <= high:
            return scalar_type(value)
        return cast_slowly(value)

    return cast_scalar


def cast_checked(value: object, dtype: DType, *, with_index: bool = True) -> HostArray:
    """A new array of `value` in `dtype`. A float may round, and any other change is an error.

    `with_index` says whether that error gives the index of the element at fault.
    """
    if dtype is STRING:
        return as_text(value)
    kind = traits(dtype).kind
    source = _as_numbers(value, exact=kind in ("int", "bool"))
    if kind == "complex":
        part_dtype = ml_dtypes.finfo(dtype).dtype
        real = _cast_float(source.real, part_dtype, with_index)
        imaginary = _cast_float(source.imag, part_dtype, with_index)
        return np.stack([real, imaginary], axis=-1).view(dtype)[..., 0]
    if source.dtype.kind == "c":
        _refuse(source.imag != 0, source, f"is complex, and {dtype} is not", with_index)
        source = source.real
    if kind == "float":
        return _cast_float(source, dtype, with_index)
    if kind == "float0":
        _refuse(source != 0, source, "cannot be held by float0, which only has zeros", with_index)
        return np.zeros(source.shape, dtype)
    return _cast_integer(source, dtype, with_index)


def is_plain_cast(values: HostArray, dtype: DType) -> bool:
    """Whether NumPy's own cast does for these values what `cast_array` would."""
    if _is_from_ml_dtypes(values.dtype):
        return not _is_from_ml_dtypes(dtype) and _holds_all(dtype, as_dtype(values))
    return _holds_all(dtype, as_dtype(values)) or _is_in_range(values, dtype)


def cast_array(values: HostArray, dtype: DType, *, with_index: bool = True) -> HostArray:
    """`cast_checked` for an array of the same kind as `dtype`. It is quick if all is in range."""
    if values.size and not _holds_all(dtype, as_dtype(values)):
        if _is_from_ml_dtypes(values.dtype):
            # ml_dtypes' own reductions are slow.
            values = values.astype(np.float32 if traits(values.dtype).kind == "float" else np.int8)
        if not _is_in_range(values, dtype):
            return cast_checked(values, dtype, with_index=with_index)
    if _is_from_ml_dtypes(values.dtype) and _is_from_ml_dtypes(dtype) and values.dtype != dtype:
        # Not every pair of ml_dtypes' types has a cast.
        values = values.astype(np.float32)
    with np.errstate(invalid="ignore"):
        return values.astype(dtype, copy=False)


def _is_from_ml_dtypes(dtype: DType) -> bool:
    return dtype.isbuiltin == 2


@functools.lru_cache(maxsize=1024)
def _holds_all(target: DType, source: DType) -> bool:
    """Whether no value of `source` can be out of `target`'s range."""
    if traits(target).kind == "int":
        target_low, target_high = integer_range(target)
        source_low, source_high = integer_range(source)
        return target_low <= source_low and source_high <= target_high
    if target is source:
        return True
    # A float of under 16 bits may lack infinities, NaN, a zero or a sign.
    if traits(target).bits < 16:
        return False
    return float(ml_dtypes.finfo(source).max) <= float(ml_dtypes.finfo(target).max)


def _is_in_range(values: HostArray, dtype: DType) -> bool:
    """Whether all values are real, finite and between the dtype's least and greatest."""
    if values.dtype.kind == "c":
        return False
    low, high = _finite_range(dtype)
    return bool(low <= values.min().item() <= values.max().item() <= high)


@functools.lru_cache(maxsize=64)
def _finite_range(dtype: DType) -> tuple[float, float]:
    if traits(dtype).kind == "int":
        return integer_range(dtype)
    info = ml_dtypes.finfo(dtype)
    return float(info.min), float(info.max)


def _as_numbers(value: object, *, exact: bool) -> HostArray:
    """`value` in one of NumPy's widest types or, where `exact` needs it, as Python ints."""
    try:
        source = to_numpy(value)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            "a sequence of tracers is not an array; stack them with jnp.stack"
        ) from None
    except MetaError:
        raise
    except ValueError as error:
        raise MetaError(f"the values do not form an array: {error}") from None
    if source.dtype.kind in "SUTMm":  # text, dates and durations
        raise TypeError(f"expected numbers, found {value!r:.80}")
    # NumPy turns a list that mixes ints and floats into float64, in which large ints lose digits.
    is_inferred_float = source.dtype.kind == "f" and not hasattr(value, "dtype")
    if exact and is_inferred_float and (abs(source) >= _EXACT_IN_FLOAT64).any():
        source = np.asarray(value, dtype=object)
    if source.dtype == object:
        return _from_objects(source, exact=exact)
    if source.dtype.kind == "u" or source.dtype == np.longdouble:
        return source
    return source.astype(_WIDEST[traits(as_dtype(source)).kind])


def _from_objects(source: HostArray, *, exact: bool) -> HostArray:
    items = []
    for item in source.flat:
        if hasattr(item, "dtype"):
            item = to_numpy(item).item()
        if not isinstance(item, numbers.Number):
            raise TypeError(f"expected numbers, found {item!r:.80}")
        items.append(item)
    is_complex = any(isinstance(item, complex) for item in items)
    try:
        rounded = np.array(items, complex if is_complex else float).reshape(source.shape)
    except OverflowError:
        raise MetaError("a value is too large for any dtype") from None
    if not exact or is_complex or not np.isfinite(rounded).all():
        return rounded
    return np.array(items, dtype=object).reshape(source.shape)


def _cast_integer(source: HostArray, dtype: DType, with_index: bool) -> HostArray:
    if source.dtype.kind in "fO":
        with np.errstate(invalid="ignore"):
            is_fractional = source % 1 != 0
        _refuse(is_fractional, source, f"is not a whole number, which {dtype} needs", with_index)
    low, high = integer_range(dtype)
    # `high + 1` is a power of two, so it is exact as a float too.
    is_outside = (source < low) | (source >= high + 1)
    _refuse(is_outside, source, f"is outside {dtype}'s {low} to {high}", with_index)
    return source.astype(np.int64 if low else np.uint64).astype(dtype)


def _cast_float(source: HostArray, dtype: DType, with_index: bool) -> HostArray:
    if source.dtype.kind != "f":
        source = source.astype(np.float64)
    with np.errstate(all="ignore"):
        result = source.astype(dtype)
        stored = result.astype(np.float64)
    is_finite = np.isfinite(source)

    # A type without an infinity saturates, so its result does not show an overflow. That begins
    # half a step above the largest value.
    info = ml_dtypes.finfo(dtype)
    largest = float(info.max)
    half_step = 2.0 ** (math.frexp(largest)[1] - 2 - int(info.nmant))
    became_infinite = ~np.isfinite(stored) & (abs(source) > largest)
    overflows = is_finite & ((abs(source) >= largest + half_step) | became_infinite)
    _refuse(overflows, source, f"is beyond {dtype}'s greatest value, {largest:g}", with_index)

    # An ordinary number may round, but 0, an infinity and NaN must stay what they are.
    is_kept = np.where(is_finite & (source != 0), np.isfinite(stored), stored == source)
    is_lost = ~is_kept & ~(np.isnan(source) & np.isnan(stored))
    _refuse(is_lost, source, f"does not exist in {dtype}", with_index)
    return result


def _refuse(is_bad: HostArray, source: HostArray, reason: str, with_index: bool) -> None:
    """Raises for the first element of `source` at which `is_bad` is true, if there is one."""
    if not np.any(is_bad):
        return
    index = tuple(np.argwhere(is_bad)[0].tolist())
    subject = f"the value {source[index]}"
    if index and with_index:
        subject += f" at index {list(index)}"
    raise MetaError(f"{subject} {reason}; change it, or the dtype")

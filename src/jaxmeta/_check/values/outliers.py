"""The values of one array that break its limits: finding them, and saying where they are."""

import functools
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._meta.arrays import HostArray
from ..._meta.bounds import Bounds
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.encoding import from_storage, spread
from ..._meta.errors import locating
from ..._meta.shapes import require_broadcast
from ..._meta.tensor import TensorMeta
from ..report import ExplainedMismatch, Mismatch
from .bits import ranks_of
from .elements import (
    Integer,
    Numbers,
    computable,
    count_true,
    first_true,
    format_index,
    numbers_of,
)
from .limits import ValueLimits, limits_of


class BoundedTensor(NamedTuple):
    """What a report needs to know of an array, which has `size` values besides any padding."""

    path: str
    bounds: Bounds | None
    limits: ValueLimits
    size: int


class BoundedArray(NamedTuple):
    tensor: BoundedTensor
    array: Numbers


class Outliers(NamedTuple):
    """How many values break the limits, and the first that does."""

    number: Integer
    place: Sequence[Integer]
    value: Numbers


def bounded_arrays(leaves: Iterable[tuple[str, TensorMeta, object]]) -> list[BoundedArray]:
    """Takes paths, metas and arrays, and gives those that have something to check."""
    bounded = []
    for path, meta, leaf in leaves:
        with locating(path):
            if item := _with_limits(path, meta, leaf):
                bounded.append(item)
    return bounded


def _with_limits(path: str, meta: TensorMeta, leaf: object) -> BoundedArray | None:
    array = numbers_of(leaf)
    # A Python number takes the meta's dtype, if both are floats or both are integers.
    if (
        isinstance(leaf, int | float | complex)
        and meta.dtype is not None
        and traits(meta.dtype).kind == traits(as_dtype(array)).kind
    ):
        array = array.astype(meta.dtype)
    dtype = as_dtype(array)
    if dtype is not meta.dtype:
        meta = meta.replace(dtype=dtype, sharding=None, quant=None, weak_type=False)
    if 0 in array.shape:
        return None
    limits = limits_of(meta)
    if limits is None:
        return None
    size = array.size
    if limits.encoding is not None and meta.layout is not None:
        unpadded = functools.partial(from_storage, jnp, limits.encoding)
        size = jax.eval_shape(unpadded, jax.ShapeDtypeStruct(array.shape, bool)).size
    return BoundedArray(BoundedTensor(path, meta.bounds, limits, size), array)


def real_values(
    xp: ModuleType, encoding: TensorMeta | None, stored: Numbers, real_dtype: DType
) -> Numbers:
    """The values without their padding and, if they are quantized, as `real_dtype`."""
    values = stored.astype(computable(as_dtype(stored)), copy=False)
    if encoding is None:
        return values
    values = from_storage(xp, encoding, values)
    if encoding.quant is None:
        return values
    scale = spread(xp, encoding, "scale", values.shape).astype(real_dtype)
    zero_point = spread(xp, encoding, "zero_point", values.shape).astype(real_dtype)
    real: Numbers = (values.astype(real_dtype) - zero_point) * scale
    return real


def outside(xp: ModuleType, values: Numbers, low: Numbers, high: Numbers) -> Numbers:
    """A mask of the values that break the limits, as a NaN always does."""
    low, high = _with_rank_of(xp, values, low), _with_rank_of(xp, values, high)
    if values.dtype.kind == "c":
        values = xp.maximum(abs(values.real), abs(values.imag))
    elif values.dtype.kind == "f" and xp is jnp:
        values, low, high = (ranks_of(jnp.asarray(floats)) for floats in (values, low, high))
    return ~((low <= values) & (values <= high))


def _with_rank_of(xp: ModuleType, values: Numbers, limit: Numbers) -> Numbers:
    # The user may have made JAX refuse to promote ranks.
    require_broadcast("a bound", limit.shape, values.shape)
    padded: Numbers = xp.reshape(limit, (1,) * (values.ndim - limit.ndim) + limit.shape)
    return padded


def is_any_outside(limits: ValueLimits, *arrays: Numbers) -> jax.Array:
    """For one array, or for several that have one device and the same limits for each element."""
    flag: jax.Array = _is_any_outside(limits.encoding, arrays, limits.low, limits.high)
    return flag


@jax.jit
def _is_any_outside(
    encoding: TensorMeta | None, arrays: Sequence[Numbers], low: Numbers, high: Numbers
) -> jax.Array:
    joined = arrays[0]
    if len(arrays) > 1:
        joined = jax.lax.concatenate([array.ravel() for array in arrays], 0)
    return jnp.any(outside(jnp, real_values(jnp, encoding, joined, low.dtype), low, high))


def find_outliers(limits: ValueLimits, array: Numbers) -> Outliers:
    """For a JAX array, the devices may still be computing the result."""
    if isinstance(array, jax.Array):
        found: Outliers = _find_compiled(jnp, limits.encoding, array, limits.low, limits.high)
        return found
    return _find(np, limits.encoding, array, limits.low, limits.high)


def _find(
    xp: ModuleType, encoding: TensorMeta | None, stored: Numbers, low: Numbers, high: Numbers
) -> Outliers:
    values = real_values(xp, encoding, stored, low.dtype)
    mask = outside(xp, values, low, high)
    place, (value,) = first_true(xp, mask, values)
    return Outliers(count_true(xp, mask), place, value)


_find_compiled = jax.jit(_find, static_argnums=0)


def report_outliers(tensor: BoundedTensor, outliers: Outliers) -> ExplainedMismatch:
    path, bounds, limits, size = tensor
    # `[()]` gives NumPy's scalar, which prints with no more digits than its dtype has.
    value = outliers.value[()]
    low, high = _limit_at(limits.low, outliers.place), _limit_at(limits.high, outliers.place)
    low_bound, high_bound = bounds or (None, None)
    if low_bound is not None and high_bound is not None:
        expected = f"values from {low!s} to {high!s}"
    elif low_bound is not None:
        expected = f"finite values of at least {low!s}"
    elif high_bound is not None:
        expected = f"finite values of at most {high!s}"
    else:
        expected = "finite values"
    text = (
        f"expected {expected}, found {int(outliers.number):,} of {size:,} outside: "
        f"first {value!s}{format_index(outliers.place)}"
    )
    return ExplainedMismatch(Mismatch(path, "values", bounds, value.item()), text)


def _limit_at(limit: HostArray, place: Sequence[Integer]) -> object:
    """The element of a limit that broadcasts to this place."""
    index = []
    for coordinate, size in zip(place[len(place) - limit.ndim :], limit.shape, strict=True):
        index.append(0 if size == 1 else int(coordinate))
    return limit[tuple(index)]

"""Whether arrays' values lie within their limits: a fast yes or no, and a report of where not."""

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._meta.arrays import HostArray
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.encoding import from_storage, spread
from ..._meta.errors import MetaError, locating
from ..._meta.placement import is_offloaded
from ..._meta.settings import needs_own_settings, own_settings
from ..._meta.shapes import require_broadcast
from ..._meta.tensor import TensorMeta
from ..report import ExplainedMismatch, Mismatch
from .elements import (
    Integer,
    Numbers,
    computable,
    count_true,
    first_true,
    format_index,
    in_device_memory,
    numbers_of,
)
from .limits import LimitGroups, ValueLimits, group_by_limits, limits_of

# Starting a program costs more than its work on this few elements, so such arrays share one.
_MAX_POOLED_SIZE = 2**12
_MAX_POOLED_ARRAYS = 512
_HOST_TYPES = (np.ndarray, np.generic)
_shape = operator.attrgetter("shape")


def are_within(groups: LimitGroups, arrays: Sequence[Numbers]) -> bool:
    """Whether every array is within its limits. This waits for the devices at most once."""
    pools: list[tuple[ValueLimits, list[jax.Array]]] = []
    for limits, positions in groups:
        on_devices = []
        for position in positions:
            array = arrays[position]
            if not isinstance(array, _HOST_TYPES):
                on_devices.append(array)
            elif not _is_within_on_host(limits, array):
                return False
        if not on_devices:
            continue
        for pool in _pooled(on_devices, limits):
            if isinstance(pool, list):
                pools.append((limits, pool))
            elif not _is_within_on_host(limits, pool):
                return False
    if not pools:
        return True
    flags = []
    with own_settings() if needs_own_settings() else contextlib.nullcontext():
        for limits, pool in pools:
            flags.append(_is_any_outside(limits.encoding, pool, limits.low, limits.high))
    return not any(jax.device_get(flags))


def _is_within_on_host(limits: ValueLimits, array: HostArray) -> bool:
    if limits.scalars is None or not array.size:
        real = _real_values(np, limits.encoding, array, limits.low.dtype)
        return not _outside(np, real, limits.low, limits.high).any()
    low, high = limits.scalars
    # If there is a NaN, it is both the minimum and the maximum, and fails these comparisons.
    if array.size > _MAX_POOLED_SIZE:
        return bool(low <= array.min().item() and array.max().item() <= high)
    # `argmin` starts sooner than `min`, but copies an array that is read-only or strided.
    return bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)


def _pooled(arrays: list[jax.Array], limits: ValueLimits) -> Iterator[list[jax.Array] | HostArray]:
    """The arrays in pools: each a list for one program to check, or its elements on the host."""
    largest_pooled = _MAX_POOLED_SIZE if limits.is_uniform else -1
    small = arrays
    # Asking each array for its size is slow, and a tree has few distinct shapes.
    if max(map(math.prod, set(map(_shape, arrays)))) > largest_pooled:
        small = []
        for array in arrays:
            if array.size > largest_pooled:
                yield [in_device_memory(array)]
            else:
                small.append(array)
    for start in range(0, len(small), _MAX_POOLED_ARRAYS):
        batch = small[start : start + _MAX_POOLED_ARRAYS]
        elements = _joined_on_host(batch) if limits.scalars else None
        if elements is None:
            yield from _pooled_by_device(batch)
        else:
            yield elements


def _joined_on_host(buffers: list[Any]) -> HostArray | None:
    """The elements of JAX arrays that each lie on one CPU device, or `None` for other arrays.

    Only those arrays have Python's buffer protocol. Reading them so needs no compiling.
    """
    try:
        return np.frombuffer(b"".join(buffers), buffers[0].dtype)
    except TypeError:
        return None


def _pooled_by_device(arrays: list[jax.Array]) -> Iterator[list[jax.Array]]:
    by_sharding = collections.defaultdict(list)
    for array in arrays:
        by_sharding[array.sharding].append(array)
    for sharding, pool in by_sharding.items():
        if sharding.num_devices == 1 and not is_offloaded(sharding):
            yield pool
        else:
            for array in pool:
                yield [in_device_memory(array)]


@jax.jit
def _is_any_outside(
    encoding: TensorMeta | None, arrays: list[jax.Array], low: Numbers, high: Numbers
) -> jax.Array:
    joined = arrays[0]
    if len(arrays) > 1:
        joined = jax.lax.concatenate([array.ravel() for array in arrays], 0)
    return jnp.any(_outside(jnp, _real_values(jnp, encoding, joined, low.dtype), low, high))


def _real_values(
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


def _outside(xp: ModuleType, values: Numbers, low: Numbers, high: Numbers) -> Numbers:
    """A mask of the values that break the limits, as a NaN always does."""
    low, high = _with_rank_of(xp, values, low), _with_rank_of(xp, values, high)
    if values.dtype.kind == "c":
        values = xp.maximum(abs(values.real), abs(values.imag))
    return ~((low <= values) & (values <= high))


def _with_rank_of(xp: ModuleType, values: Numbers, limit: Numbers) -> Numbers:
    # The user may have made JAX refuse to promote ranks.
    require_broadcast("a bound", limit.shape, values.shape)
    padded: Numbers = xp.reshape(limit, (1,) * (values.ndim - limit.ndim) + limit.shape)
    return padded


class _BoundedArray(NamedTuple):
    path: str
    meta: TensorMeta
    limits: ValueLimits
    array: Numbers


class _Outliers(NamedTuple):
    """How many of `size` values break the limits, and the first that does, with its own limits."""

    number: Integer
    size: Integer
    place: Sequence[Integer]
    value: Numbers
    low: Numbers
    high: Numbers


def bounds_mismatches(leaves: Iterable[tuple[str, TensorMeta, object]]) -> list[ExplainedMismatch]:
    """Takes paths, metas and arrays, and gives a mismatch for each array that breaks its limits."""
    bounded = []
    for path, meta, leaf in leaves:
        with locating(path):
            if item := _with_limits(path, meta, leaf):
                bounded.append(item)

    # An error here is raised again below, where it gains its path.
    with contextlib.suppress(MetaError):
        groups = group_by_limits(enumerate(item.limits for item in bounded))
        if are_within(groups, [item.array for item in bounded]):
            return []

    started = []
    for path, _, limits, array in bounded:
        find = _find_outliers_compiled if isinstance(array, jax.Array) else _find_outliers_on_host
        with locating(path), own_settings():
            started.append(find(limits.encoding, array, limits.low, limits.high))
    mismatches = []
    for item, outliers in zip(bounded, jax.device_get(started), strict=True):
        if outliers.number:
            mismatches.append(_report(item.path, item.meta, outliers))
    return mismatches


def _with_limits(path: str, meta: TensorMeta, leaf: object) -> _BoundedArray | None:
    """`None` if there is nothing to check."""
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
    if not array.size:
        return None
    limits = limits_of(meta)
    if limits is None:
        return None
    return _BoundedArray(path, meta, limits, array)


def _find_outliers(
    xp: ModuleType, encoding: TensorMeta | None, stored: Numbers, low: Numbers, high: Numbers
) -> _Outliers:
    values = _real_values(xp, encoding, stored, low.dtype)
    mask = _outside(xp, values, low, high)
    place, (value, low, high) = first_true(xp, mask, values, low, high)
    return _Outliers(count_true(xp, mask), mask.size, place, value, low, high)


_find_outliers_on_host = functools.partial(_find_outliers, np)
_find_outliers_compiled = jax.jit(functools.partial(_find_outliers, jnp))


def _report(path: str, meta: TensorMeta, outliers: _Outliers) -> ExplainedMismatch:
    # `[()]` gives NumPy's scalar, which prints with no more digits than its dtype has.
    value, low, high = outliers.value[()], outliers.low[()], outliers.high[()]
    low_bound, high_bound = meta.bounds or (None, None)
    if low_bound is not None and high_bound is not None:
        expected = f"values from {low!s} to {high!s}"
    elif low_bound is not None:
        expected = f"finite values of at least {low!s}"
    elif high_bound is not None:
        expected = f"finite values of at most {high!s}"
    else:
        expected = "finite values"
    text = (
        f"expected {expected}, found {int(outliers.number):,} of {int(outliers.size):,} outside: "
        f"first {value!s}{format_index(outliers.place)}"
    )
    return ExplainedMismatch(Mismatch(path, "values", meta.bounds, value.item()), text)

"""Whether arrays' values lie within their limits: a fast yes or no, and a report of where not."""

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..._meta.arrays import HostArray
from ..._meta.errors import MetaError, locating
from ..._meta.placement import is_offloaded
from ..._meta.settings import needs_own_settings, own_settings
from ..report import ExplainedMismatch
from .elements import Numbers
from .limits import LimitGroups, ValueLimits, group_by_limits
from .outliers import (
    BoundedArray,
    Outliers,
    find_outliers,
    is_any_outside,
    outside,
    real_values,
    report_outliers,
)
from .pacing import Results

# Starting a program costs more than its work on this few elements, so such arrays share one.
MAX_POOLED_SIZE = 2**12
_MAX_POOLED_ARRAYS = 512
_HOST_TYPES = (np.ndarray, np.generic)
_shape = operator.attrgetter("shape")


def are_within(groups: LimitGroups, arrays: Sequence[Numbers], are_small: bool = False) -> bool:
    """Whether every array is within its limits.

    Asking each array for its class and size is slow. It is spared if the caller knows that they
    `are_small`: that none has more than `MAX_POOLED_SIZE` elements.
    """
    pools: list[tuple[ValueLimits, list[jax.Array]]] = []
    for limits, positions in groups:
        if are_small and limits.scalars and 1 < len(positions) <= _MAX_POOLED_ARRAYS:
            elements = _joined_on_host([arrays[position] for position in positions])
            if elements is not None:
                if not _is_within_on_host(limits, elements):
                    return False
                continue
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
    flags: Results[jax.Array] = Results()
    with own_settings() if needs_own_settings() else contextlib.nullcontext():
        for limits, pool in pools:
            flags.start(functools.partial(is_any_outside, limits), *pool)
    return not any(flags.fetch())


def _is_within_on_host(limits: ValueLimits, array: HostArray) -> bool:
    if limits.scalars is None or not array.size:
        real = real_values(np, limits.encoding, array, limits.low.dtype)
        return not outside(np, real, limits.low, limits.high).any()
    low, high = limits.scalars
    # If there is a NaN, it is both the minimum and the maximum, and fails these comparisons.
    if array.size > MAX_POOLED_SIZE:
        return bool(low <= array.min().item() and array.max().item() <= high)
    # `argmin` starts sooner than `min`, but copies an array that is read-only or strided.
    return bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)


def _pooled(arrays: list[jax.Array], limits: ValueLimits) -> Iterator[list[jax.Array] | HostArray]:
    """The arrays in pools: each a list for one program to check, or its elements on the host."""
    largest_pooled = MAX_POOLED_SIZE if limits.is_uniform else -1
    small = arrays
    # Asking each array for its size is slow, and a tree has few distinct shapes.
    if max(map(math.prod, set(map(_shape, arrays)))) > largest_pooled:
        small = []
        for array in arrays:
            if array.size > largest_pooled:
                yield [array]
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
    """The elements of arrays that each lie in one piece on the host, or `None` for other arrays.

    Of JAX's arrays, only those on one CPU device have Python's buffer protocol.
    Reading them so needs no compiling.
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
                yield [array]


def bounds_mismatches(bounded: Sequence[BoundedArray]) -> list[ExplainedMismatch]:
    """A mismatch for each array that breaks its limits."""
    # An error here is raised again below, where it gains its path.
    with contextlib.suppress(MetaError):
        groups = group_by_limits(enumerate(tensor.limits for tensor, _ in bounded))
        if are_within(groups, [array for _, array in bounded]):
            return []

    found: Results[Outliers] = Results()
    for tensor, array in bounded:
        with locating(tensor.path), own_settings():
            found.start(functools.partial(find_outliers, tensor.limits), array)
    mismatches = []
    for (tensor, _), outliers in zip(bounded, found.fetch(), strict=True):
        if outliers.number:
            mismatches.append(report_outliers(tensor, outliers))
    return mismatches

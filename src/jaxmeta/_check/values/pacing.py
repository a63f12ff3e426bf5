"""Starting a program for each of many arrays, with a bound on what the devices hold meanwhile."""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np

from ..._meta.placement import for_computing, is_offloaded, platform_of
from ..._meta.settings import own_settings
from .elements import Numbers

T = TypeVar("T")

# A device holds copies of this many bytes at most, or else those for one result.
MAX_COPIED_BYTES = 2**28


class Results(Generic[T]):
    """Results that devices may still be computing. It waits as seldom as is safe."""

    def __init__(self) -> None:
        self._started: list[T] = []
        self._fetched: list[T] = []
        self._copied_bytes = 0

    def start(self, compute: Callable[..., T], *arrays: Numbers) -> None:
        """Calls `compute` with the arrays in device memory, where alone JAX can compute on them."""
        nbytes = sum(map(_offloaded_bytes, arrays))
        on_host = [array for array in arrays if isinstance(array, np.ndarray)]
        if len(on_host) < len(arrays):
            # NumPy's arrays follow JAX's to their devices.
            nbytes += sum(array.nbytes for array in on_host)
        if nbytes and self._copied_bytes + nbytes > MAX_COPIED_BYTES:
            self.fetch()
        self._copied_bytes += nbytes
        self._started.append(compute(*map(_in_device_memory, arrays)))
        if any(map(_spans_cpus, arrays)):
            # JAX 0.10's CPU backend deadlocks when many programs with collectives are queued.
            jax.block_until_ready(self._started[-1])

    def fetch(self) -> list[T]:
        """All results so far, in order and on the host. The copies that they needed are freed."""
        self._fetched += jax.device_get(self._started)
        self._started, self._copied_bytes = [], 0
        return self._fetched


def _spans_cpus(array: Numbers) -> bool:
    if not isinstance(array, jax.Array):
        return False
    return array.sharding.num_devices > 1 and platform_of(array.sharding) == "cpu"


def _offloaded_bytes(array: Numbers) -> int:
    """The bytes that a copy takes on each device, or 0 if none is needed."""
    if not isinstance(array, jax.Array) or not is_offloaded(array.sharding):
        return 0
    return max(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize, 1)


def _in_device_memory(array: Numbers) -> Numbers:
    if not isinstance(array, jax.Array) or not is_offloaded(array.sharding):
        return array
    with own_settings():
        copy: jax.Array = jax.device_put(array, for_computing(array.sharding))
    return copy

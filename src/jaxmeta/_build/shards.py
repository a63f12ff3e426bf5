"""Placing an array shard by shard, so that it is never whole on the host or on one device."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from .._meta.arrays import LibraryArray
from .._meta.dtypes import DType
from .._meta.host import HostArray
from .._meta.placement import Box, box_of
from .._meta.settings import explicit_transfers, stated_dtypes
from .placing import Target, finish, host_shape, landing, place

# JAX on the CPU takes over memory that is so aligned, and copies any other.
_ALIGNMENT = 64
# Shards that follow each other in memory are allocated and filled as one box, up to this size.
MAX_JOINED_BYTES = 2**26
# Shards of fewer bytes are joined even if that leaves them unaligned, as their copy costs little.
SMALL_SHARD_BYTES = 2**12


def aligned(shape: Sequence[int], dtype: DType, *, zeroed: bool = False) -> HostArray:
    allocate = np.zeros if zeroed else np.empty
    memory = allocate(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    address = memory.__array_interface__["data"][0]
    return np.ndarray(shape, dtype, memory, offset=-address % _ALIGNMENT)


class _Shard(NamedTuple):
    """A box of an array, and the devices of this process that each hold a copy of it."""

    box: Box
    devices: list[jax.Device]


def boxes_of(target: Target) -> Iterable[Box]:
    """The boxes of an array that this process must fill, and then give to an `Assembly`."""
    return _shards_by_box(target).keys()


@functools.lru_cache(maxsize=1024)
def _shards_by_box(target: Target) -> Mapping[Box, list[_Shard]]:
    shape = host_shape(target)
    if target.sharding is None:
        return {box_of((), shape): []}
    devices = collections.defaultdict(list)
    for device, index in target.sharding.addressable_devices_indices_map(shape).items():
        devices[box_of(index, shape)].append(device)
    shard_bytes = math.prod(target.sharding.shard_shape(target.shape)) * target.dtype.itemsize
    max_joined = 1
    if may_share_memory(shard_bytes):
        max_joined = MAX_JOINED_BYTES // shard_bytes
    runs: list[list[_Shard]] = []
    for box in sorted(devices):
        if not runs or len(runs[-1]) >= max_joined or not _follows(box, runs[-1][-1].box):
            runs.append([])
        runs[-1].append(_Shard(box, devices[box]))
    return {_box_around(run): run for run in runs}


def may_share_memory(shard_bytes: int) -> bool:
    """Whether shards of this size lose nothing by lying one after another in one allocation."""
    return shard_bytes > 0 and (shard_bytes % _ALIGNMENT == 0 or shard_bytes < SMALL_SHARD_BYTES)


def _follows(box: Box, previous: Box) -> bool:
    """Whether a box has the rows right after another's, and is otherwise the same."""
    return box[1:] == previous[1:] and box[0][0] == previous[0][1]


def _box_around(run: list[_Shard]) -> Box:
    first, last = run[0].box, run[-1].box
    return tuple([(start, stop) for (start, _), (_, stop) in zip(first, last, strict=True)])


class Assembly:
    """An array whose boxes arrive from the host, all at once or a few at a time.

    It keeps their memory, or copies from it later, so nothing else may write there.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._shards = _shards_by_box(target)
        self._boxes_to_come = len(self._shards)
        self._sent: list[jax.Array] = []
        self._array: LibraryArray | None = None

    def add(self, boxes: Mapping[Box, HostArray]) -> list[jax.Array]:
        """Sends boxes on their way. The host holds them until the returned arrays are ready."""
        self._boxes_to_come -= len(boxes)
        sharding = landing(self._target)
        with explicit_transfers(), stated_dtypes():
            if sharding is None:
                (whole,) = boxes.values()
                self._array = place(whole, self._target)
                return [self._array] if isinstance(self._array, jax.Array) else []
            if len(boxes) == len(self._shards):
                return [self._send_all(boxes, sharding)]
            return self._send_some(boxes, sharding)

    def array(self) -> LibraryArray:
        if not self._shards:
            # All of it is on the devices of other processes.
            self.add({})
        if self._array is None:
            raise RuntimeError(f"{self._boxes_to_come} boxes of the array were never added")
        return self._array

    def _send_all(self, boxes: Mapping[Box, HostArray], sharding: Sharding) -> jax.Array:
        """One call for all shards is several times as fast as one for each."""
        by_corner = {}
        for shard, values in self._split(boxes):
            by_corner[tuple([start for start, _ in shard.box])] = values

        def values_at(index: tuple[slice, ...] | None) -> HostArray:
            return by_corner[tuple([part.start or 0 for part in index or ()])]

        shape = host_shape(self._target)
        is_key = len(shape) > len(self._target.shape)
        dtype = np.uint32 if is_key else self._target.dtype
        landed = jax.make_array_from_callback(shape, sharding, values_at, dtype)
        self._array = finish(landed, self._target)
        return landed

    def _send_some(self, boxes: Mapping[Box, HostArray], sharding: Sharding) -> list[jax.Array]:
        sent = []
        for shard, values in self._split(boxes):
            for device in shard.devices:
                on_device = jax.sharding.make_single_device_sharding(
                    device, memory_kind=sharding.memory_kind
                )
                sent.append(jax.device_put(values, on_device))
        self._sent += sent
        if self._boxes_to_come == 0:
            shape = host_shape(self._target)
            landed = jax.make_array_from_single_device_arrays(shape, sharding, self._sent)
            self._array = finish(landed, self._target)
        return sent

    def _split(self, boxes: Mapping[Box, HostArray]) -> Iterator[tuple[_Shard, HostArray]]:
        """Each shard within these boxes, with its values."""
        for box, values in boxes.items():
            shards = self._shards[box]
            if len(shards) == 1:
                yield shards[0], values
                continue
            rows = len(values) // len(shards)
            for number, shard in enumerate(shards):
                yield shard, values[number * rows : (number + 1) * rows]

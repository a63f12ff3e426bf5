"""Placing an array shard by shard, so that it is never whole on the host or on one device."""

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._meta.dtypes import DType
from .._meta.host import HostArray
from .._meta.placement import Box, box_of
from .._meta.settings import explicit_transfers, stated_dtypes
from .placing import Target, finish, host_shape, landing, place

# JAX on the CPU takes over memory that is so aligned, and copies any other.
_ALIGNMENT = 64
# Shards that follow each other in memory are filled as one, up to this size.
MAX_JOINED_BYTES = 2**26


def aligned(shape: Sequence[int], dtype: DType, *, zeroed: bool = False) -> HostArray:
    nbytes = math.prod(shape) * dtype.itemsize
    memory = (np.zeros if zeroed else np.empty)(nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % _ALIGNMENT)


class _Shard(NamedTuple):
    box: Box
    devices: list[Any]


@functools.lru_cache(maxsize=1024)
def _shards_by_part(target: Target) -> Mapping[Box, list[_Shard]]:
    """This process's distinct shards, each with the devices that hold a copy."""
    shape = host_shape(target)
    if target.sharding is None:
        return {box_of((), shape): []}
    devices = collections.defaultdict(list)
    for device, index in target.sharding.addressable_devices_indices_map(shape).items():
        devices[box_of(index, shape)].append(device)
    nbytes = math.prod(target.sharding.shard_shape(target.shape)) * target.dtype.itemsize
    is_joinable = nbytes and (nbytes % _ALIGNMENT == 0 or nbytes < 2**12)
    runs: list[list[_Shard]] = []
    for shard in itertools.starmap(_Shard, sorted(devices.items())):
        last = runs[-1][-1].box if runs and is_joinable else None
        follows = last and last[1:] == shard.box[1:] and last[0][1] == shard.box[0][0]
        if not follows or (len(runs[-1]) + 1) * nbytes > MAX_JOINED_BYTES:
            runs.append([])
        runs[-1].append(shard)
    return {
        tuple((a, b) for (a, _), (_, b) in zip(run[0].box, run[-1].box, strict=True)): run
        for run in runs
    }


class Assembly:
    """An array whose parts arrive from the host, all at once or a few at a time.

    `boxes` are the parts that this process needs. It keeps their memory or copies from it later,
    so nothing else may write there.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.array = target, None
        self.boxes = _shards_by_part(target)
        self._waiting = len(self.boxes)
        self._sent: list[Any] = []

    def add(self, parts: Mapping[Box, HostArray]) -> list[Any]:
        """Sends the parts on their way, and gives what to wait for before they are free."""
        with explicit_transfers(), stated_dtypes():
            return self._send(parts)

    def _send(self, parts: Mapping[Box, HostArray]) -> list[Any]:
        target = self.target
        shape, sharding = host_shape(target), landing(target)
        self._waiting -= len(parts)
        if sharding is None:
            (whole,) = parts.values()
            self.array = place(whole, target)
            return [self.array] if target.library == "jax" else []
        shards = [
            (
                shard,
                values[shard.box[0][0] - box[0][0] : shard.box[0][1] - box[0][0]]
                if box
                else values,
            )
            for box, values in parts.items()
            for shard in self.boxes[box]
        ]
        if len(parts) == len(self.boxes):
            by_start = {tuple([start for start, _ in shard.box]): x for shard, x in shards}
            landed = jax.make_array_from_callback(
                shape,
                sharding,
                lambda index: by_start[tuple([part.start or 0 for part in index or ()])],
                np.uint32 if len(shape) > len(target.shape) else target.dtype,
            )
            self.array = finish(landed, target)
            return [landed]
        single = functools.partial(
            jax.sharding.make_single_device_sharding, memory_kind=sharding.memory_kind
        )
        sent = [
            jax.device_put(x, single(device)) for shard, x in shards for device in shard.devices
        ]
        self._sent += sent
        if not self._waiting:
            landed = jax.make_array_from_single_device_arrays(shape, sharding, self._sent)
            self.array = finish(landed, target)
        return sent

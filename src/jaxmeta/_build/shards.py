"""Placing an array shard by shard, so that it is never whole on the host or on one device."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax

from .._meta.host import HostArray
from .._meta.placement import Box, box_of
from .placing import Target, finish, host_shape, landing, place


@functools.lru_cache(maxsize=1024)
def devices_by_box(target: Target) -> Mapping[Box, list[Any]]:
    """The distinct parts that this process holds, each with the devices that hold a copy."""
    shape = host_shape(target)
    if target.sharding is None:
        return {tuple((0, size) for size in shape): []}
    devices = collections.defaultdict(list)
    for device, index in target.sharding.addressable_devices_indices_map(shape).items():
        devices[box_of(index, shape)].append(device)
    return dict(sorted(devices.items()))


class Assembly:
    """An array whose parts arrive from the host, all at once or a few at a time.

    It keeps their memory or copies from it later, so nothing else may write there.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.array = target, None
        self._waiting = len(devices_by_box(target))
        self._shards: list[Any] = []

    def add(self, parts: Mapping[Box, HostArray]) -> list[Any]:
        """Sends the parts on their way, and gives what to wait for before they are free."""
        target, devices = self.target, devices_by_box(self.target)
        shape, sharding = host_shape(target), landing(target)
        self._waiting -= len(parts)
        if sharding is None:
            (values,) = parts.values()
            self.array = place(values, target)
            return [self.array] if target.library == "jax" else []
        if len(parts) == len(devices):
            dtype = jax.numpy.uint32 if len(shape) > len(target.shape) else target.dtype
            whole = jax.make_array_from_callback(
                shape, sharding, lambda index: parts[box_of(index, shape)], dtype
            )
            self.array = finish(whole, target)
            return [whole]
        single = functools.partial(
            jax.sharding.make_single_device_sharding, memory_kind=sharding.memory_kind
        )
        sent = [jax.device_put(parts[box], single(x)) for box in parts for x in devices[box]]
        self._shards += sent
        if not self._waiting:
            whole = jax.make_array_from_single_device_arrays(shape, sharding, self._shards)
            self.array = finish(whole, target)
        return sent

"""The shards of the arrays to save: which processes hold each, and a part of one on the host."""

import collections
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from ..._meta.arrays import Shaped, is_concrete, is_torch
from ..._meta.dtypes import traits
from ..._meta.host import HostArray, fetch
from ..._meta.placement import Box, box_of, index_within, is_offloaded, platform_of, shape_of
from ..._meta.processes import Team
from ..._meta.settings import own_settings
from ..._meta.shapes import static
from ..._meta.tensor import TensorMeta, known_dtype
from ..in_memory import shards_of

# The processes that hold a shard. `None` stands for all, each of which has the array for itself.
Holders: TypeAlias = tuple[int, ...] | None


def held_by_one(arrays: Mapping[str, Shaped | complex], team: Team) -> frozenset[str]:
    """The paths of arrays that lie on one process's devices. All processes call it together.

    To that process, such an array looks like one that each has for itself.
    """
    if team.is_alone:
        return frozenset()
    is_whole = {path: _is_whole_here(arrays[path]) for path in sorted(arrays)}
    # If the paths differ too, so will the plans, and that is an error.
    if team.all_agree(_digest_of(is_whole)) or not team.all_agree(_digest_of(list(is_whole))):
        return frozenset()
    return frozenset(path for path in is_whole if not team.all_agree(str(is_whole[path])))


class ShardedArray:
    """One of the model's tensors. `on_host` has its shape and dtype there."""

    def __init__(
        self, array: Shaped | complex, on_host: TensorMeta, *, is_held_by_one: bool
    ) -> None:
        self.dtype = known_dtype(on_host)
        self._array = array
        self._own_shards = shards_of(array)
        self.is_on_cpu = is_concrete(array) and platform_of(array.sharding) == "cpu"
        self.is_whole_here = _is_whole_here(array) and not is_held_by_one
        self.holders: Mapping[Box, Holders]
        if is_concrete(array) and not self.is_whole_here:
            self.holders = _holders_of(array.sharding, array.shape, static(on_host.shape))
        else:
            self.holders = dict.fromkeys(self._own_shards)

    def digest(self) -> str:
        """A digest of the values of an array that is whole in this process."""
        digest = hashlib.sha256()
        for shard, fetch_shard in sorted(self._own_shards.items()):
            digest.update(repr(shard).encode())
            digest.update(fetch_shard().ravel().view(np.uint8).data)
        return digest.hexdigest()

    def fetch(self, shard: Box, part: Box) -> HostArray:
        """A part of one of this process's shards. Only that part leaves an accelerator."""
        array = self._array
        if part == shard:
            return self._own_shards[shard]()
        # A CPU's shard is viewed whole at no cost.
        if is_concrete(array) and not self.is_on_cpu and _can_be_sliced(array):
            return _slice_on_device(array, shard, part)
        if isinstance(array, np.ndarray) or is_torch(array):
            return fetch(array[index_within(part, shard)])
        return self._own_shards[shard]()[index_within(part, shard)]


def _is_whole_here(array: Shaped | complex) -> bool:
    return not is_concrete(array) or array.is_fully_addressable


def _digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@functools.lru_cache(maxsize=1024)
def _holders_of(
    sharding: Sharding, shape: tuple[int, ...], host_shape: tuple[int, ...]
) -> Mapping[Box, Holders]:
    processes = collections.defaultdict(set)
    device: jax.Device
    for device, index in sharding.devices_indices_map(shape).items():
        processes[box_of(index, host_shape)].add(device.process_index)
    return {box: tuple(sorted(processes[box])) for box in sorted(processes)}


def _can_be_sliced(array: jax.Array) -> bool:
    """JAX cannot slice in a host's memory, and a key has one dim more on the host."""
    return not is_offloaded(array.sharding) and traits(array.dtype).kind != "key"


def _slice_on_device(array: jax.Array, shard: Box, part: Box) -> HostArray:
    for own in array.addressable_shards:
        if box_of(own.index, array.shape) == shard:
            starts = [start - first for (start, _), (first, _) in zip(part, shard, strict=True)]
            # The starts are arguments, so all layers of a stack share one program.
            with own_settings():
                return fetch(jax.lax.dynamic_slice(own.data, starts, shape_of(part)))
    raise RuntimeError(f"this process does not hold the shard {shard}")

"""Which part of a sharded array this process holds, for `local=True`."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from ..._meta.errors import MetaError
from ..._meta.placement import Box, box_of, count_ways, splits_of


class ProcessShare(NamedTuple):
    """Leading dim i is cut into `total[i]` shards, of which this process holds `held[i]`."""

    held: tuple[int, ...]
    total: tuple[int, ...]

    @staticmethod
    def under(sharding: Sharding) -> ProcessShare:
        if not isinstance(sharding, NamedSharding) or sharding.is_fully_addressable:
            return WHOLE
        total = _shard_counts(sharding)
        boxes = parts_by_process(sharding).get(jax.process_index(), frozenset())
        held = [len(set(along_dim)) for along_dim in zip(*boxes, strict=True)]
        return ProcessShare(tuple(held), total)

    def whole_shape(self, local_shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = list(local_shape)
        for axis in range(min(len(shape), len(self.held))):
            if shape[axis] % self.held[axis]:
                raise MetaError(
                    f"axis {axis} of the data has size {shape[axis]}, which does not divide "
                    f"evenly among this process's {self.held[axis]} shards"
                )
            shape[axis] = shape[axis] * self.total[axis] // self.held[axis]
        return tuple(shape)

    def local_shape(self, whole_shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = list(whole_shape)
        for axis in range(len(self.held)):
            shape[axis] = shape[axis] * self.held[axis] // self.total[axis]
        return tuple(shape)

    def whole_count(self, local_count: int) -> int | None:
        """The whole array's number of elements, if `local_count` divides among the held shards."""
        if local_count % math.prod(self.held):
            return None
        return local_count * math.prod(self.total) // math.prod(self.held)

    def local_count(self, whole_count: int) -> int:
        return whole_count * math.prod(self.held) // math.prod(self.total)


WHOLE = ProcessShare((), ())


@functools.lru_cache(maxsize=256)
def parts_by_process(sharding: Sharding) -> Mapping[int, frozenset[Box]]:
    """The shards that each process holds, as boxes of an array in which a shard is one element."""
    counts = _shard_counts(sharding)
    parts = collections.defaultdict(set)
    device: jax.Device
    for device, index in sharding.devices_indices_map(counts).items():
        parts[device.process_index].add(box_of(index, counts))
    return {process: frozenset(parts[process]) for process in sorted(parts)}


def twins_under(sharding: Sharding) -> tuple[int, ...]:
    """The processes that hold just the shards that this one holds, itself among them."""
    parts, own = parts_by_process(sharding), jax.process_index()
    return tuple([process for process in parts if parts[process] == parts.get(own)]) or (own,)


def _shard_counts(sharding: Sharding) -> tuple[int, ...]:
    if not isinstance(sharding, NamedSharding):
        return ()
    splits = splits_of(sharding.spec, len(sharding.spec))
    return tuple([count_ways(sharding.mesh, axes) for axes in splits])

"""Which part of a sharded array this process holds, for `from_data(local=True)`."""

from __future__ import annotations

import math
from typing import NamedTuple

from jax.sharding import NamedSharding, Sharding

from ..._meta.errors import MetaError
from ..._meta.placement import box_of, splits_of


class ProcessShare(NamedTuple):
    """Leading dim i is cut into `total[i]` shards, of which this process holds `held[i]`."""

    held: tuple[int, ...]
    total: tuple[int, ...]

    @staticmethod
    def under(sharding: Sharding) -> ProcessShare:
        if not isinstance(sharding, NamedSharding) or sharding.is_fully_addressable:
            return WHOLE
        total = []
        for axes in splits_of(sharding.spec, len(sharding.spec)):
            total.append(math.prod(sharding.mesh.shape[axis] for axis in axes))
        # In an array of the shape `total`, each shard is one element.
        indices = sharding.addressable_devices_indices_map(tuple(total)).values()
        boxes = [box_of(index, total) for index in indices]
        held = [len(set(along_dim)) for along_dim in zip(*boxes, strict=True)]
        return ProcessShare(tuple(held), tuple(total))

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

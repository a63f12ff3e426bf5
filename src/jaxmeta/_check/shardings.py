"""Whether two tensors are placed alike."""

import functools

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from .._meta.arrays import is_concrete
from .._meta.placement import is_abstract, is_offloaded, memory_kind_of, pending_sums, splits_of

_PLACE_BOTH = "place both alike with jax.device_put"


@functools.lru_cache(maxsize=1024)
def same_placement(left: Sharding, right: Sharding, is_traced: bool = False) -> bool:
    """Whether both split a tensor alike, and on the same devices if both name their devices."""
    if memory_kind_of(left) != memory_kind_of(right) or pending_sums(left) != pending_sums(right):
        return False
    named = [sharding for sharding in (left, right) if isinstance(sharding, NamedSharding)]
    if not is_abstract(left) and not is_abstract(right):
        rank = max((len(sharding.spec) for sharding in named), default=0)
        return left.is_equivalent_to(right, rank)
    if left.num_devices != right.num_devices or len(named) < 2:
        return left.num_devices == right.num_devices == 1
    ignored_axes: set[object] = set()
    if is_traced:
        # A tracer does not know its splits along Auto axes, and has none along Manual ones.
        for sharding in named:
            ignored_axes.update(sharding.mesh.auto_axes, sharding.mesh.manual_axes)
    return _real_splits(named[0], ignored_axes) == _real_splits(named[1], ignored_axes)


def _real_splits(sharding: NamedSharding, ignored_axes: set[object]) -> list[list[tuple[str, int]]]:
    """For each dim up to the last split one, the name and size of the mesh axes that split it."""
    sizes = sharding.mesh.shape
    dims = []
    for axes in splits_of(sharding.spec):
        kept = []
        for axis in axes:
            if sizes[axis] > 1 and axis not in ignored_axes:
                kept.append((axis, sizes[axis]))
        dims.append(kept)
    while dims and not dims[-1]:
        dims.pop()
    return dims


def why_jit_tells_apart(left: object, right: object) -> str | None:
    """Why the placement of two real arrays would make `jit` trace or compile again, if it would."""
    on_devices = []
    on_host_count = 0
    for leaf in (left, right):
        if is_concrete(leaf):
            on_devices.append(leaf)
        elif isinstance(leaf, np.ndarray | np.generic | int | float | complex):
            on_host_count += 1
    if not on_devices or len(on_devices) + on_host_count < 2:
        return None

    first = jax.typeof(on_devices[0]).sharding
    if on_host_count:
        # To `jit`, all values on the host are placed as a Python number is.
        second = jax.typeof(0).sharding
        if first.mesh != second.mesh or is_offloaded(on_devices[0].sharding):
            return f"one is on the host; {_PLACE_BOTH}"
    else:
        second = jax.typeof(on_devices[1]).sharding
        if on_devices[0].committed != on_devices[1].committed:
            return f"only one is committed to its devices; {_PLACE_BOTH}"
        if first.mesh != second.mesh:
            return "the meshes' axes or their types differ"
    if splits_of(first.spec) != splits_of(second.spec):
        return "the splits along Explicit axes are part of an array's type"
    return None

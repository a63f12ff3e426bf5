"""From metas to the exact types of the arrays to make, with all that cannot be made refused."""

import collections
import math
import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Literal, TypeAlias

import jax
from jax.extend.core import find_top_trace
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from .._meta import placement
from .._meta.arrays import ArraySpec
from .._meta.dtypes import DType, convert_dtype, require_held, traits
from .._meta.errors import MetaError, format_bytes
from .._meta.symbolic import buildable_shape
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta

Library: TypeAlias = Literal["jax", "numpy", "torch"]
Verb: TypeAlias = Literal["zeros", "ones", "full", "data"]
_LIBRARIES: dict[str, Library] = {
    "jax": "jax",
    "jax.numpy": "jax",
    "numpy": "numpy",
    "torch": "torch",
}
# Far beyond any cluster, and still short of overflowing XLA's arithmetic, which aborts.
_MAX_BYTES = 2**56

with jax.core.eval_context():
    _EAGER = type(find_top_trace(()))


def is_tracing() -> bool:
    return type(find_top_trace(())) is not _EAGER


def library_of(xp: Any) -> Library:
    if xp is None:
        return "jax"
    if not isinstance(xp, ModuleType) or xp.__name__ not in _LIBRARIES:
        raise TypeError(f"xp is one of the modules jax.numpy, numpy and torch, found {xp!r}")
    return _LIBRARIES[xp.__name__]


def default_device() -> Any:
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def require_dtype(dtype: DType, verb: Verb, library: Library) -> None:
    """Refuses a dtype that `library` cannot make such an array of."""
    if dtype is None:
        raise MetaError("the dtype is unknown; state it with .replace(dtype=...)")
    row = traits(dtype)
    if library != "jax":
        convert_dtype(dtype, library)
    if library == "torch" and row.bits < 8:
        raise MetaError(f"PyTorch names {row.name} but cannot fill it")
    if library == "jax" and not row.buildable:
        raise MetaError(f"XLA cannot build {row.name}; use xp=numpy, or a wider dtype")
    if library == "jax":
        require_held(dtype)
    if row.kind == "key" and verb in ("ones", "full"):
        raise MetaError("PRNG keys cannot be filled, as all would be equal; use jax.random.split")
    if row.kind in ("string", "float0") and verb == "ones":
        raise MetaError(f"{row.name} has no value 1")


def resolve(
    tree: TreeMeta, verb: Verb, library: Library, device: Any, *, skip_unsupported: bool = False
) -> list[ArraySpec | None]:
    """The type of each array to make, or `None` for one that is skipped."""
    override = placement.find_device(device) if library == "jax" else None
    is_traced = library == "jax" and is_tracing()
    fallback = None
    if library == "jax" and not is_traced and not any(meta.sharding for meta in tree._metas):
        # A tree that places some leaves describes the others as uncommitted, so they stay so.
        mesh = jax.sharding.get_mesh()
        fallback = None if mesh.empty else NamedSharding(mesh, PartitionSpec())
    resolved: dict[ArraySpec, ArraySpec | None] = {}

    def resolve_one(meta: TensorMeta) -> ArraySpec | None:
        try:
            require_dtype(meta.dtype, verb, library)
        except MetaError:
            if skip_unsupported:
                return None
            raise
        shape = buildable_shape(meta.storage_shape)
        extent = math.prod(dim or 1 for dim in shape if isinstance(dim, int))
        if extent * meta.dtype.itemsize > _MAX_BYTES:
            raise MetaError(
                f"{meta} spans {_both(extent * meta.dtype.itemsize)}: no machine holds that"
            )
        sharding = override or meta.sharding or fallback
        if traits(meta.dtype).kind in ("string", "float0"):
            sharding = None
        if sharding is not None and library == "jax":
            placement.shard_shape(sharding, meta.storage_shape)
            placement.require_whole_values(sharding)
            sharding = _within_trace(sharding, meta) if is_traced else require_real(sharding)
        return ArraySpec(shape, meta.dtype, sharding, meta.weak_type)

    def remembered(_: str, meta: TensorMeta) -> ArraySpec | None:
        if meta._spec not in resolved:
            resolved[meta._spec] = resolve_one(meta)
        return resolved[meta._spec]

    return tree._each(remembered)


def require_real(sharding: Sharding) -> Sharding:
    if placement.is_abstract(sharding):
        raise MetaError(
            "an abstract mesh has no devices to allocate on; call .shard(mesh) with a real mesh"
        )
    return sharding


def _within_trace(sharding: Sharding, meta: TensorMeta) -> Sharding | None:
    """`sharding`, as code inside `shard_map` may state it."""
    ambient = jax.sharding.get_abstract_mesh()
    if not ambient.manual_axes or not isinstance(sharding, NamedSharding):
        return sharding
    used = {axis for axes in placement.splits_of(sharding.spec) for axis in axes}
    if manual := sorted(used.intersection(ambient.manual_axes)):
        raise MetaError(
            f"inside shard_map a meta describes one shard, yet this one is split over {manual}; "
            f"use .replace(shape={placement.shard_shape(sharding, meta.shape)}, sharding=None)"
        )
    return None if ambient.are_all_axes_manual else placement.remesh(sharding, ambient)


def require_room(specs: Iterable[ArraySpec | None], library: Library = "jax") -> None:
    """Refuses arrays that exceed the memory, where the system might kill the process instead."""
    needs: collections.Counter[Any] = collections.Counter()
    for spec, count in collections.Counter(filter(None, specs)).items():
        sharding = spec.sharding if library == "jax" else None
        shape = sharding.shard_shape(spec.shape) if sharding else spec.shape
        nbytes = count * math.prod(shape) * spec.dtype.itemsize
        if library != "jax":
            needs[None] += nbytes
            continue
        bits = traits(spec.dtype).bits
        for device in sharding.addressable_devices if sharding else [default_device()]:
            on_host = device.platform == "cpu" or placement.is_offloaded(sharding)
            needs[None if on_host else device] += nbytes * bits // 8 if 0 < bits < 8 else nbytes
    for device, nbytes in needs.items():
        limit = (
            _host_memory() if device is None else (device.memory_stats() or {}).get("bytes_limit")
        )
        if limit and nbytes > limit:
            raise MetaError(
                f"the arrays need {_both(nbytes)} on {device or 'the host'}, which has "
                f"{format_bytes(limit)}; shard them over more devices, or make them smaller"
            )


def _host_memory() -> int | None:
    # Windows has no sysconf, and needs none: it refuses an allocation that it cannot back.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else None


def _both(nbytes: int) -> str:
    rounded, exact = format_bytes(nbytes), f"{nbytes:,} B"
    return exact if rounded == exact else f"{rounded} ({exact})"

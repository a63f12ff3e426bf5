"""From metas to the targets of the arrays to make, with all that cannot be made refused."""

import math
from types import ModuleType
from typing import Any, Literal, TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from .._meta import placement
from .._meta.arrays import ArraySpec
from .._meta.dtypes import DType, convert_dtype, require_buildable, traits
from .._meta.errors import MetaError
from .._meta.flat import FlatTree
from .._meta.settings import is_tracing
from .._meta.symbolic import buildable_shape, varying_here
from .._meta.tensor import TensorMeta, array_spec
from .memory import rounded_and_exact
from .placing import Library, Target

Verb: TypeAlias = Literal["zeros", "ones", "full", "data"]
_LIBRARIES: dict[str, Library] = {
    "jax": "jax",
    "jax.numpy": "jax",
    "numpy": "numpy",
    "torch": "torch",
}
# Far beyond any cluster, and still short of overflowing XLA's arithmetic, which aborts.
_MAX_BYTES = 2**56


def library_of(xp: Any) -> Library:
    if xp is None:
        return "jax"
    if not isinstance(xp, ModuleType) or xp.__name__ not in _LIBRARIES:
        raise TypeError(f"xp is one of the modules jax.numpy, numpy and torch, found {xp!r}")
    return _LIBRARIES[xp.__name__]


def require_dtype(dtype: DType, verb: Verb, library: Library) -> None:
    """Refuses a dtype that `library` cannot make such an array of."""
    if dtype is None:
        raise MetaError("the dtype is unknown; state it with .replace(dtype=...)")
    row = traits(dtype)
    if library != "jax":
        convert_dtype(dtype, library)
    if library == "torch" and row.bits < 8:
        raise MetaError(f"PyTorch names {row.name} but cannot fill it")
    if library == "jax":
        require_buildable(dtype)
    if row.kind == "key" and verb in ("ones", "full"):
        raise MetaError("PRNG keys cannot be filled, as all would be equal; use jax.random.split")
    if row.kind in ("string", "float0") and verb == "ones":
        raise MetaError(f"{row.name} has no value 1")


def resolve(
    flat: FlatTree, verb: Verb, library: Library, device: Any, *, skip_unsupported: bool = False
) -> list[Target | None]:
    """The target for each tensor, or `None` for one that is skipped."""
    override = placement.find_device(device) if library == "jax" else None
    is_traced = library == "jax" and is_tracing()
    fallback = None
    if library == "jax" and not is_traced and not any(meta.sharding for meta in flat.metas):
        # A tree that places some leaves describes the others as uncommitted, so they stay so.
        mesh = jax.sharding.get_mesh()
        fallback = None if mesh.empty else NamedSharding(mesh, PartitionSpec())
    if library == "numpy":
        _require_host(device)
    resolved: dict[ArraySpec, Target | None] = {}

    def resolve_one(meta: TensorMeta) -> Target | None:
        try:
            require_dtype(meta.dtype, verb, library)
        except MetaError:
            if skip_unsupported:
                return None
            raise
        shape = buildable_shape(meta.storage_shape)
        nbytes = math.prod(dim or 1 for dim in shape if isinstance(dim, int)) * meta.dtype.itemsize
        if nbytes > _MAX_BYTES:
            raise MetaError(f"{meta} spans {rounded_and_exact(nbytes)}: no machine holds that")
        if library == "torch":
            return Target(shape, meta.dtype, "torch", device=_torch_device(device, meta.sharding))
        if library == "numpy" or traits(meta.dtype).kind in ("string", "float0"):
            return Target(shape, meta.dtype, "numpy")
        sharding = override or meta.sharding or fallback
        if sharding is not None:
            placement.shard_shape(sharding, meta.storage_shape)
            placement.require_whole_values(sharding)
            sharding = _within_trace(sharding, meta) if is_traced else require_real(sharding)
        return Target(
            shape, meta.dtype, "jax", sharding, meta.weak_type, varying=varying_here(meta)
        )

    def remembered(_: str, meta: TensorMeta) -> Target | None:
        spec = array_spec(meta)
        if spec not in resolved:
            resolved[spec] = resolve_one(meta)
        return resolved[spec]

    return flat.each(remembered)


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


def _require_host(device: Any) -> None:
    name = (
        device if isinstance(device, str) else placement.platform_of(placement.as_sharding(device))
    )
    if device is not None and name not in ("cpu", "cpu:0"):
        raise MetaError(f"NumPy's arrays live on the host, and cannot go to {device}")


def _torch_device(device: Any, sharding: Any) -> Any:
    """PyTorch's device for a `device=` argument or, without one, for a meta's sharding."""
    import torch

    if not isinstance(device, str | torch.device):
        target = placement.as_sharding(device) or sharding
        if target is None:
            return torch.get_default_device()
        if target.num_devices > 1 or placement.platform_of(target) is None:
            raise MetaError(
                'a PyTorch tensor cannot be sharded; choose its place with device="cpu"'
            )
        (only,) = target.device_set
        device = "cpu" if only.platform == "cpu" else f"{only.platform}:{only.local_hardware_id}"
    try:
        found = torch.device(str(device).lower().replace("gpu", "cuda"))
        torch.empty(0, device=found)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MetaError(f"device {str(device)!r} is absent from PyTorch: {error}") from None
    return found

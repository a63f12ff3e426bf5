"""Turning each meta into the `Target` of the array to make, or refusing it."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Literal, TypeAlias, overload

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from .._meta import placement
from .._meta.arrays import ArraySpec
from .._meta.dtypes import DType, convert_dtype, require_buildable, traits
from .._meta.errors import MetaError
from .._meta.flat import FlatTree
from .._meta.settings import is_tracing
from .._meta.symbolic import buildable_shape, varying_here
from .._meta.tensor import TensorMeta, array_spec, error_about, known_dtype
from .._meta.types import DeviceLike
from .memory import rounded_and_exact
from .placing import Library, Target

if TYPE_CHECKING:
    import torch

    # A `device=` argument. With `xp=torch`, it may be one of PyTorch's devices.
    DeviceOption: TypeAlias = DeviceLike | torch.device | None
else:
    DeviceOption = DeviceLike | None

# What the array is made for: one of the three constructors, or values from elsewhere.
Verb: TypeAlias = Literal["zeros", "ones", "full", "data"]
_LIBRARIES: dict[str, Library] = {
    "jax": "jax",
    "jax.numpy": "jax",
    "numpy": "numpy",
    "torch": "torch",
}
# Far beyond any cluster, and still short of overflowing XLA's arithmetic, which aborts.
_MAX_BYTES = 2**56


def library_of(xp: object) -> Library:
    if xp is None:
        return "jax"
    if not isinstance(xp, ModuleType) or xp.__name__ not in _LIBRARIES:
        raise TypeError(f"xp is one of the modules jax.numpy, numpy and torch, found {xp!r}")
    return _LIBRARIES[xp.__name__]


def require_dtype(dtype: DType, verb: Verb, library: Library) -> None:
    """Refuses a dtype that `library` cannot make such an array of."""
    row = traits(dtype)
    if library == "jax":
        require_buildable(dtype)
    else:
        convert_dtype(dtype, library)
    if library == "torch" and row.bits < 8:
        raise MetaError(
            f"PyTorch cannot fill a tensor of {row.name}; use a dtype of 8 bits or more"
        )
    if row.kind == "key" and verb in ("ones", "full"):
        raise MetaError("PRNG keys cannot be filled, as all would be equal; use jax.random.split")
    if row.kind in ("string", "float0") and verb == "ones":
        raise MetaError(f"{row.name} has no value 1")


@overload
def resolve(flat: FlatTree, verb: Verb, library: Library, device: DeviceOption) -> list[Target]: ...
@overload
def resolve(
    flat: FlatTree, verb: Verb, library: Library, device: DeviceOption, *, skip_unsupported: bool
) -> list[Target | None]: ...
def resolve(
    flat: FlatTree,
    verb: Verb,
    library: Library,
    device: DeviceOption,
    *,
    skip_unsupported: bool = False,
) -> list[Target] | list[Target | None]:
    """The target for each tensor, or `None` for one whose dtype is unsupported and skipped."""
    override = fallback = None
    is_traced = False
    if library == "jax":
        override = placement.find_device(device)
        is_traced = is_tracing()
        if not is_traced:
            fallback = sharding_for_unplaced(flat)
    elif library == "numpy":
        _require_host(device)

    def resolve_one(meta: TensorMeta) -> Target | None:
        try:
            dtype = known_dtype(meta)
            require_dtype(dtype, verb, library)
        except MetaError:
            if skip_unsupported:
                return None
            raise
        shape = buildable_shape(meta.storage_shape)
        _require_possible_size(meta, shape, dtype)
        if library == "torch":
            return Target(shape, dtype, "torch", device=_torch_device(device, meta.sharding))
        if library == "numpy" or traits(dtype).kind in ("string", "float0"):
            return Target(shape, dtype, "numpy")
        sharding = override or meta.sharding or fallback
        if sharding is not None:
            placement.shard_shape(sharding, meta.storage_shape)  # refuses an uneven split
            placement.require_whole_values(sharding)
            sharding = _within_trace(sharding, meta) if is_traced else require_real(sharding)
        return Target(shape, dtype, "jax", sharding, meta.weak_type, varying=varying_here(meta))

    targets_by_spec: dict[ArraySpec, Target | None] = {}

    def resolve_once(_: str, meta: TensorMeta) -> Target | None:
        spec = array_spec(meta)
        if spec not in targets_by_spec:
            targets_by_spec[spec] = resolve_one(meta)
        return targets_by_spec[spec]

    return flat.each(resolve_once)


def require_real(sharding: Sharding) -> Sharding:
    if placement.is_abstract(sharding):
        raise MetaError(
            "an abstract mesh has no devices to allocate on; call .shard(mesh) with a real mesh"
        )
    return sharding


def sharding_for_unplaced(flat: FlatTree) -> Sharding | None:
    """Replication over the mesh of `jax.set_mesh`, if there is one and no tensor is placed."""
    if any(meta.sharding for meta in flat.metas):
        # A tree that places some leaves describes the others as uncommitted, so they stay so.
        return None
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else NamedSharding(mesh, PartitionSpec())


def _require_possible_size(meta: TensorMeta, shape: tuple[int, ...], dtype: DType) -> None:
    nbytes = dtype.itemsize
    for dim in shape:
        # XLA multiplies the other dims of an empty array too.
        if isinstance(dim, int) and dim > 0:
            nbytes *= dim
    if nbytes > _MAX_BYTES:
        size = rounded_and_exact(nbytes)
        raise error_about(meta, f"would take {size}, more than any machine holds; check its shape")


def _within_trace(sharding: Sharding, meta: TensorMeta) -> Sharding | None:
    """`sharding` in the form that is allowed inside a `shard_map`, if one is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes or not isinstance(sharding, NamedSharding):
        return sharding
    split_axes: set[str] = set().union(*placement.splits_of(sharding.spec))
    manual_splits = sorted(split_axes.intersection(mesh.manual_axes))
    if manual_splits:
        shard_shape = placement.shard_shape(sharding, meta.shape)
        raise MetaError(
            "inside shard_map a meta describes one shard, yet this one is split over "
            f"{manual_splits}; use .replace(shape={shard_shape}, sharding=None)"
        )
    if mesh.are_all_axes_manual:
        return None
    return placement.remesh(sharding, mesh)


def _require_host(device: DeviceOption) -> None:
    if device is None:
        return
    if isinstance(device, str):
        is_host = device in ("cpu", "cpu:0")
    else:
        is_host = placement.platform_of(placement.as_sharding(device)) == "cpu"
    if not is_host:
        raise MetaError(f"NumPy's arrays live on the host, and cannot go to {device}")


def _torch_device(device: DeviceOption, meta_sharding: Sharding | None) -> torch.device:
    """PyTorch's device for a `device=` argument or, without one, for a meta's sharding."""
    import torch

    if isinstance(device, str | torch.device):
        name = str(device)
    else:
        sharding = placement.as_sharding(device) or meta_sharding
        if sharding is None:
            return torch.get_default_device()
        name = _name_of_only_device(sharding)
    try:
        torch_device = torch.device(name.lower().replace("gpu", "cuda"))
        torch.empty(0, device=torch_device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MetaError(f"device {name!r} is absent from PyTorch: {error}") from None
    return torch_device


def _name_of_only_device(sharding: Sharding) -> str:
    if sharding.num_devices > 1 or placement.platform_of(sharding) is None:
        raise MetaError('a PyTorch tensor cannot be sharded; choose its place with device="cpu"')
    (device,) = placement.devices_of(sharding)
    if device.platform == "cpu":
        return "cpu"
    return f"{device.platform}:{device.local_hardware_id}"

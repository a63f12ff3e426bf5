"""Where a tensor lives: devices, meshes, partition specs and memory kinds."""

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias, overload

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from .errors import MetaError
from .shapes import Shape, format_shape, variadic_axis

Splits: TypeAlias = tuple[tuple[str, ...], ...]  # for each dim, the mesh axes that split it
Box: TypeAlias = tuple[tuple[int, int], ...]  # for each dim, a start and a stop
_MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


def as_sharding(placement: object) -> Sharding | None:
    if placement is None or isinstance(placement, Sharding):
        return placement
    if isinstance(placement, jax.Device):
        sharding: Sharding = jax.sharding.make_single_device_sharding(placement)
        return sharding
    hint = "; a spec needs its mesh: NamedSharding(mesh, spec)"
    raise TypeError(
        f"expected a Sharding or a Device, found {placement!r}"
        + (hint if isinstance(placement, PartitionSpec) else "")
    )


def find_device(device: object) -> Sharding | None:
    """The sharding for a `device=` argument, which may be a name such as `"gpu:1"`."""
    if not isinstance(device, str):
        return as_sharding(device)
    platform, colon, index = device.lower().partition(":")
    if not platform or (colon and not index.isdecimal()):
        raise MetaError(f'bad device {device!r}; write "cpu", "gpu", "tpu" or "gpu:1"')
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        raise MetaError(
            f"device {device!r} is absent: JAX finds no {platform} here, "
            f"and runs on {jax.default_backend()}"
        ) from None
    if int(index or 0) >= len(devices):
        raise MetaError(f"device {device!r} is absent: the last is {platform}:{len(devices) - 1}")
    return as_sharding(devices[int(index or 0)])


def is_abstract(sharding: Sharding | None) -> bool:
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)


def devices_of(sharding: Sharding) -> list[jax.Device]:
    return sorted(sharding.device_set, key=lambda device: device.id)


def platform_of(sharding: Sharding | None) -> str | None:
    if sharding is None or is_abstract(sharding):
        return None
    return str(devices_of(sharding)[0].platform)


def is_offloaded(sharding: Sharding | None) -> bool:
    """Whether the memory is the host's, and not the device's own."""
    return sharding is not None and sharding.memory_kind not in (None, "device")


@overload
def for_computing(sharding: Sharding) -> Sharding: ...
@overload
def for_computing(sharding: None) -> None: ...
def for_computing(sharding: Sharding | None) -> Sharding | None:
    """`sharding` in the devices' own memory. Nothing is computed in the host's, not even a copy."""
    return sharding.with_memory_kind("device") if is_offloaded(sharding) else sharding


def as_memory_kind(kind: str) -> str:
    if kind not in _MEMORY_KINDS:
        raise MetaError(f"a memory kind is {' or '.join(map(repr, _MEMORY_KINDS))}, found {kind!r}")
    return kind


def memory_kind_of(sharding: Sharding | None) -> str:
    return (sharding.memory_kind if sharding else None) or "device"


def pending_sums(placed: Sharding | PartitionSpec | None) -> tuple[frozenset[str], ...]:
    """The unreduced and the reduced mesh axes of a sharding or a spec."""
    spec = getattr(placed, "spec", placed)
    return tuple(frozenset(getattr(spec, kind, ())) for kind in ("unreduced", "reduced"))


def require_whole_values(placed: Sharding | PartitionSpec | None) -> None:
    if any(pending_sums(placed)):
        raise MetaError(
            "a spec with unreduced or reduced axes can be described and checked, but not built, "
            "planned or stored; give the meta a plain spec"
        )


def splits_of(spec: Iterable[Any], rank: int = 0) -> Splits:
    """`spec` in one spelling, with no more trailing unsplit dims than `rank` calls for."""
    splits = []
    for entry in getattr(spec, "partitions", spec):
        if entry is PartitionSpec.UNCONSTRAINED:
            raise MetaError(f"{spec} leaves a dim unconstrained, so it describes no array")
        splits.append(() if entry is None else entry if isinstance(entry, tuple) else (entry,))
    while splits and not splits[-1]:
        splits.pop()
    return (*splits, *[()] * (rank - len(splits)))


def spec_of(splits: Iterable[tuple[str, ...]]) -> PartitionSpec:
    return PartitionSpec(
        *(axes[0] if len(axes) == 1 else axes or None for axes in splits_of(splits))
    )


def even_splits(mesh: Mesh | AbstractMesh, splits: Splits, shape: Shape | None) -> Splits:
    """`splits`, less those that do not divide their dim."""
    sizes = dict(enumerate((shape or ())[: variadic_axis(shape or ())]))
    return tuple(
        ()
        if type(size := sizes.get(dim)) is int and size % math.prod(mesh.shape[a] for a in axes)
        else axes
        for dim, axes in enumerate(splits)
    )


def respec(sharding: NamedSharding, splits: Iterable[tuple[str, ...]]) -> NamedSharding:
    spec = sharding.spec.update(partitions=tuple(spec_of(splits)))
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def remesh(sharding: NamedSharding, mesh: Mesh | AbstractMesh) -> NamedSharding:
    memory_kind = sharding.memory_kind if is_offloaded(sharding) else None
    return NamedSharding(mesh, sharding.spec, memory_kind=memory_kind)


def portable(sharding: Sharding | None) -> Sharding | None:
    """What is left of a sharding without its devices."""
    if not isinstance(sharding, NamedSharding):
        return None
    mesh = sharding.mesh
    return remesh(sharding, AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types))


@functools.lru_cache(maxsize=1024)
def identity_of(sharding: Sharding) -> Hashable:
    """A key on which `P("d")` and `P("d", None)` agree."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    return (
        sharding.mesh,
        splits_of(sharding.spec),
        pending_sums(sharding),
        memory_kind_of(sharding),
    )


@functools.lru_cache(maxsize=4096)
def shard_shape(sharding: Sharding, shape: Shape | None) -> Shape | None:
    """One device's part of `shape`, as far as its dims are known. Refuses an uneven split."""
    if shape is None:
        return None
    if not isinstance(sharding, NamedSharding):
        if not all(isinstance(dim, int) for dim in shape):
            return shape
        try:
            return tuple(sharding.shard_shape(shape))  # type: ignore[arg-type]
        except ValueError as error:
            raise MetaError(str(error)) from None
    known = shape[: variadic_axis(shape)]
    splits = splits_of(sharding.spec, len(known))
    if len(known) == len(shape) and len(sharding.spec) > len(shape):
        raise MetaError(
            f"{format_spec(sharding.spec)} has {len(sharding.spec)} entries, "
            f"but shape {format_shape(shape)} has {len(shape)} dims"
        )
    dims = list(shape)
    for axis, (dim, mesh_axes) in enumerate(zip(known, splits, strict=False)):
        ways = math.prod(sharding.mesh.shape[name] for name in mesh_axes)
        if isinstance(dim, int):
            if dim % ways:
                raise MetaError(
                    f"dim {axis} of {format_shape(shape)} is {dim}, which mesh axis "
                    f"{' × '.join(map(repr, mesh_axes))} cannot split {ways} ways; "
                    "pad the dim, or split another"
                )
            dims[axis] = dim // ways
    return tuple(dims)


def volume(box: Box) -> int:
    """The number of elements in a box."""
    return math.prod([stop - start for start, stop in box])


def box_of(index: Sequence[slice] | None, shape: Sequence[int]) -> Box:
    """The box of a shard's index, which may leave out the last dims."""
    slices = (*(index or ()), *[slice(None)] * len(shape))
    return tuple([part.indices(size)[:2] for part, size in zip(slices, shape, strict=False)])


def format_spec(spec: PartitionSpec) -> str:
    return f"P({', '.join(map(repr, getattr(spec, 'partitions', spec)))})"


def format_sharding(sharding: Sharding | None, *, with_mesh: bool = True) -> str:
    if sharding is None:
        return "unplaced"
    if isinstance(sharding, NamedSharding):
        text = format_spec(spec_of(splits_of(sharding.spec)))
        if any(pending_sums(sharding)):
            text = str(sharding.spec)
        if with_mesh:
            text += f" on {format_mesh(sharding.mesh)}"
    else:
        text = ", ".join(f"{device.platform}:{device.id}" for device in devices_of(sharding))
    return f"{text} in {sharding.memory_kind}" if is_offloaded(sharding) else text


def format_mesh(mesh: Mesh | AbstractMesh) -> str:
    return f"mesh({', '.join(f'{name}={size}' for name, size in mesh.shape.items())})"


def fullest_device(loads: Iterable[tuple[Sharding | None, int]], kind: str | None = None) -> int:
    """The most bytes on one device, perhaps in one kind of memory, given each sharding's."""
    by_sharding: collections.Counter[Sharding | None] = collections.Counter()
    for sharding, nbytes in loads:
        by_sharding[sharding] += nbytes
    everywhere = 0
    by_device: collections.Counter[Any] = collections.Counter()
    for sharding, nbytes in by_sharding.items():
        if kind not in (None, memory_kind_of(sharding)):
            continue
        if sharding is None or is_abstract(sharding):
            everywhere += nbytes
        else:
            by_device.update(dict.fromkeys(sharding.device_set, nbytes))
    return everywhere + max(by_device.values(), default=0)

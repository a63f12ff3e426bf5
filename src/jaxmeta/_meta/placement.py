"""Where a tensor lives: devices, meshes, partition specs and memory kinds."""

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from types import EllipsisType
from typing import TypeAlias, overload

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from .errors import MetaError
from .shapes import Shape, format_shape, is_static, leading_dims

SpecEntry: TypeAlias = str | tuple[str, ...] | None  # the mesh axes of one dim, as `P` takes them
Splits: TypeAlias = tuple[tuple[str, ...], ...]  # for each dim, the mesh axes that split it
Box: TypeAlias = tuple[tuple[int, int], ...]  # for each dim, a start and a stop
_MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


def as_sharding(placement: object) -> Sharding | None:
    if placement is None or isinstance(placement, Sharding):
        return placement
    if isinstance(placement, jax.Device):
        sharding: Sharding = jax.sharding.make_single_device_sharding(placement)
        return sharding
    message = f"expected a Sharding or a Device, found {placement!r}"
    if isinstance(placement, PartitionSpec):
        message += "; a spec needs its mesh: NamedSharding(mesh, spec)"
    raise TypeError(message)


def find_device(device: object) -> Sharding | None:
    """The sharding for a `device=` argument, which may be a name such as `"gpu:1"`."""
    if not isinstance(device, str):
        return as_sharding(device)
    platform, colon, digits = device.lower().partition(":")
    if not platform or (colon and not digits.isdecimal()):
        raise MetaError(f'bad device {device!r}; write "cpu", "gpu", "tpu" or "gpu:1"')
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        raise MetaError(
            f"device {device!r} is absent: JAX finds no {platform} here, "
            f"and runs on {jax.default_backend()}"
        ) from None
    index = int(digits or 0)
    if index >= len(devices):
        raise MetaError(f"device {device!r} is absent: the last is {platform}:{len(devices) - 1}")
    return as_sharding(devices[index])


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
    """`sharding` in the devices' own memory, since JAX cannot compute or copy in the host's."""
    if sharding is not None and is_offloaded(sharding):
        return sharding.with_memory_kind("device")
    return sharding


def as_memory_kind(kind: str) -> str:
    if kind not in _MEMORY_KINDS:
        raise MetaError(f"a memory kind is {' or '.join(map(repr, _MEMORY_KINDS))}, found {kind!r}")
    return kind


def memory_kind_of(sharding: Sharding | None) -> str:
    if sharding is None:
        return "device"
    return sharding.memory_kind or "device"


def pending_sums(placed: Sharding | PartitionSpec | None) -> tuple[frozenset[str], ...]:
    """The unreduced and the reduced mesh axes of a sharding or a spec."""
    spec = getattr(placed, "spec", placed)
    return frozenset(getattr(spec, "unreduced", ())), frozenset(getattr(spec, "reduced", ()))


def require_whole_values(placed: Sharding | PartitionSpec | None) -> None:
    if any(pending_sums(placed)):
        raise MetaError(
            "a spec with unreduced or reduced axes can be described and checked, but not built, "
            "planned or stored; give the meta a plain spec"
        )


def entries_of(spec: Iterable[SpecEntry]) -> Iterable[SpecEntry]:
    """Each dim's entry. Newer JAX refuses to iterate over a spec that has unreduced axes."""
    return getattr(spec, "partitions", spec)


def is_unconstrained(entry: object) -> bool:
    return entry is PartitionSpec.UNCONSTRAINED


def splits_of(spec: Iterable[SpecEntry], rank: int = 0) -> Splits:
    """Each dim's mesh axes as a tuple, so that equivalent specs give equal results.

    `P("d")` and `P(("d",), None)` both give `(("d",),)`. Unsplit dims at the end are dropped, and
    then added until there are `rank` dims.
    """
    splits: list[tuple[str, ...]] = []
    for entry in entries_of(spec):
        if is_unconstrained(entry):
            raise MetaError(f"{spec} leaves a dim unconstrained, so it describes no array")
        if entry is None:
            splits.append(())
        elif isinstance(entry, tuple):
            splits.append(entry)
        else:
            splits.append((entry,))
    while splits and not splits[-1]:
        splits.pop()
    splits += [()] * (rank - len(splits))
    return tuple(splits)


def spec_of(splits: Iterable[tuple[str, ...]]) -> PartitionSpec:
    entries: list[SpecEntry] = []
    for axes in splits_of(splits):
        if len(axes) == 1:
            entries.append(axes[0])
        else:
            entries.append(axes or None)
    return PartitionSpec(*entries)


def count_ways(mesh: Mesh | AbstractMesh, axes: Iterable[str]) -> int:
    """The number of parts that these mesh axes cut a dim into."""
    return math.prod(map(mesh.shape.__getitem__, axes))


def even_splits(mesh: Mesh | AbstractMesh, splits: Splits, shape: Shape | None) -> Splits:
    """`splits`, less those that do not divide their dim."""
    even = list(splits)
    for axis, (dim, mesh_axes) in enumerate(zip(leading_dims(shape or ()), splits, strict=False)):
        if type(dim) is int and dim % count_ways(mesh, mesh_axes):
            even[axis] = ()
    return tuple(even)


def respec(sharding: NamedSharding, splits: Iterable[tuple[str, ...]]) -> NamedSharding:
    spec = sharding.spec.update(partitions=tuple(spec_of(splits)))
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def remesh(sharding: NamedSharding, mesh: Mesh | AbstractMesh) -> NamedSharding:
    memory_kind = sharding.memory_kind if is_offloaded(sharding) else None
    return NamedSharding(mesh, sharding.spec, memory_kind=memory_kind)


def portable(sharding: Sharding | None) -> Sharding | None:
    """A sharding that another machine can read: on an abstract mesh, or none for one device."""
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
        if not is_static(shape):
            return shape
        try:
            return tuple(sharding.shard_shape(shape))
        except ValueError as error:
            raise MetaError(str(error)) from None
    known = leading_dims(shape)
    splits = splits_of(sharding.spec, len(known))
    if len(known) == len(shape) and len(sharding.spec) > len(shape):
        raise MetaError(
            f"{format_spec(sharding.spec)} has {len(sharding.spec)} entries, "
            f"but shape {format_shape(shape)} has {len(shape)} dims"
        )
    dims = list(shape)
    for axis, (dim, mesh_axes) in enumerate(zip(known, splits, strict=False)):
        ways = count_ways(sharding.mesh, mesh_axes)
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


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def overlap_of(first: Box, second: Box) -> Box | None:
    """What two boxes of one tensor have in common, if anything."""
    overlap = []
    for (start, stop), (other_start, other_stop) in zip(first, second, strict=True):
        common = max(start, other_start), min(stop, other_stop)
        if common[0] >= common[1]:
            return None
        overlap.append(common)
    return tuple(overlap)


def index_within(part: Box, box: Box) -> tuple[slice | EllipsisType, ...]:
    """The index of `part` in an array that holds `box`. It gives a view, even of a scalar."""
    index = []
    for (start, stop), (first, _) in zip(part, box, strict=True):
        index.append(slice(start - first, stop - first))
    return *index, ...


def box_of(index: Sequence[slice] | None, shape: Sequence[int]) -> Box:
    """The box of a shard's index, which may leave out the last dims."""
    slices = list(index or ())
    slices += [slice(None)] * len(shape)
    return tuple([part.indices(size)[:2] for part, size in zip(slices, shape, strict=False)])


def format_spec(spec: PartitionSpec) -> str:
    return f"P({', '.join(map(repr, entries_of(spec)))})"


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
    if is_offloaded(sharding):
        text += f" in {sharding.memory_kind}"
    return text


def format_mesh(mesh: Mesh | AbstractMesh) -> str:
    sizes = [f"{name}={size}" for name, size in mesh.shape.items()]
    return f"mesh({', '.join(sizes)})"


def fullest_device(loads: Iterable[tuple[Sharding | None, int]], kind: str | None = None) -> int:
    """The bytes on the device that holds the most, in all memories or in one `kind`.

    Each of `loads` is a tensor's sharding, and the bytes that it puts on each of its devices.
    """
    by_sharding: collections.Counter[Sharding | None] = collections.Counter()
    for sharding, nbytes in loads:
        by_sharding[sharding] += nbytes
    everywhere = 0
    by_device: collections.Counter[jax.Device] = collections.Counter()
    for sharding, nbytes in by_sharding.items():
        if kind not in (None, memory_kind_of(sharding)):
            continue
        if sharding is None or is_abstract(sharding):
            everywhere += nbytes
        else:
            by_device.update(dict.fromkeys(sharding.device_set, nbytes))
    return everywhere + max(by_device.values(), default=0)

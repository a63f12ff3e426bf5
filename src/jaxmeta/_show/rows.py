"""What a table or a tree says of its tensors: the cells of a row, and the notes below."""

import heapq
from collections.abc import Hashable, Iterable, Sequence

from jax.sharding import NamedSharding, Sharding

from .._meta.bounds import format_bounds
from .._meta.dtypes import dtype_name
from .._meta.errors import format_bytes
from .._meta.placement import format_mesh, format_sharding, splits_of
from .._meta.shapes import format_shape
from .._meta.tensor import TensorMeta
from .._meta.value import per_value
from .sizes import Tally, counted, known_sizes
from .table import Cells

HEADER = ("path", "dtype", "shape", "sharding", "elements", "bytes", "per device")
_REPLICATED_SHOWN = 3


def shared(metas: Iterable[TensorMeta]) -> list[TensorMeta]:
    """One meta in place of all that differ only in name, so that it is measured only once."""
    first_alike: dict[Hashable, TensorMeta] = {}
    result = []
    for meta in metas:
        key = meta.shape, meta.dtype, meta.sharding, meta.layout, id(meta.quant), id(meta.bounds)
        result.append(first_alike.setdefault(key, meta))
    return result


@per_value
def type_cells(meta: TensorMeta) -> Cells:
    """The dtype, shape and sharding. Tensors that have the same can share a row."""
    dtype = dtype_name(meta.dtype)
    if meta.quant:
        dtype += " quantized"
    if meta.bounds:
        dtype += f" in {format_bounds(meta.bounds)}"
    shape = format_shape(meta.shape)
    if meta.layout:
        shape += f" {meta.layout}"
    return dtype, shape, format_sharding(meta.sharding, with_mesh=False)


@per_value
def _tensor_cells(meta: TensorMeta) -> Cells:
    """One tensor's row, without its path."""
    return *type_cells(meta), *size_cells(Tally([meta]))


def repeated_cells(metas: Sequence[TensorMeta]) -> Cells:
    """The row of tensors that have the same `type_cells`."""
    if len(metas) == 1:
        return _tensor_cells(metas[0])
    dtype, shape, sharding = type_cells(metas[0])
    return dtype, f"{len(metas):,} × {shape}", sharding, *size_cells(Tally(metas))


def subtree_cells(metas: Sequence[TensorMeta]) -> Cells:
    tally = Tally(metas)
    dtype = tally.common(lambda meta: type_cells(meta)[0])
    sharding = tally.common(lambda meta: type_cells(meta)[2])
    return dtype, counted(tally.count, "tensor"), sharding, *size_cells(tally)


def size_cells(tally: Tally) -> Cells:
    return tally.elements(), tally.nbytes(), tally.per_device()


def notes_on(paths: Sequence[str], metas: Sequence[TensorMeta]) -> list[str]:
    meshes = set()
    replicating: set[Sharding] = set()
    for sharding in {meta.sharding for meta in metas}:
        if isinstance(sharding, NamedSharding):
            meshes.add(format_mesh(sharding.mesh))
            if _replicates(sharding):
                replicating.add(sharding)

    replicated = []
    unknown_count = 0
    for path, meta in zip(paths, metas, strict=True):
        nbytes = known_sizes(meta).nbytes
        if nbytes is None:
            unknown_count += 1
        elif nbytes and meta.sharding in replicating:
            replicated.append((path, nbytes))

    notes = []
    if meshes:
        notes.append(f"Sharded on {' and '.join(sorted(meshes))}.")
    if replicated:
        largest = heapq.nlargest(_REPLICATED_SHOWN, replicated, key=lambda item: item[1])
        listing = ", ".join(f"{path} ({format_bytes(nbytes)})" for path, nbytes in largest)
        notes.append(f"Largest of {len(replicated):,} replicated: {listing}.")
    if unknown_count:
        total = len(metas)
        notes.append(f"? stands for unknown sizes: {unknown_count:,} of {total:,} tensors.")
    notes.append("Logical bytes of state: a device may pad them, and a step needs more.")
    return notes


def _replicates(sharding: NamedSharding) -> bool:
    """Whether each of several devices holds the whole tensor."""
    for axes in splits_of(sharding.spec):
        for axis in axes:
            if sharding.mesh.shape[axis] != 1:
                return False
    return sharding.num_devices > 1

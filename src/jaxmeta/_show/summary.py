"""`summary`: what a tree's tensors are, and the memory that they take."""

import collections
import heapq
from collections.abc import Iterable

from jax.sharding import NamedSharding, Sharding

from .._meta.bounds import format_bounds
from .._meta.dtypes import dtype_name
from .._meta.errors import MetaError, format_bytes
from .._meta.flat import FlatTree
from .._meta.graph import GraphMeta
from .._meta.placement import format_mesh, format_sharding, is_offloaded, splits_of
from .._meta.shapes import as_int, format_shape
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .._meta.types import PyTree
from .._meta.value import per_value
from .operations import operations_table
from .sizes import Tally, counted, known_sizes
from .table import Cells, SummaryTable

_HEADER = ("path", "dtype", "shape", "sharding", "elements", "bytes", "per device")
_REPLICATED_SHOWN = 3


def summary(metas: PyTree, *, depth: int | None = None) -> SummaryTable:
    """A table of tensors and their logical bytes, or of a graph's operations.

    Args:
        metas: A meta, a tree of metas and arrays, or a `GraphMeta`.
        depth: How many keys of a path, or scopes of a name, to show. What is deeper shares a row.

    Returns:
        A table to print, or to show in a notebook.

    Raises:
        MetaError: `depth` is negative.

    >>> print(jm.summary({"w": jm.TensorMeta((256, 4), "float32")}))
    path   dtype    shape     sharding  elements    bytes  per device
    -----  -------  --------  --------  --------  -------  ----------
    w      float32  [256,4]   unplaced     1,024  4.0 KiB     4.0 KiB
    -----  -------  --------  --------  --------  -------  ----------
    total  float32  1 tensor               1,024  4.0 KiB     4.0 KiB
    Logical bytes of state: a device may pad them, and a step needs more.
    """
    if depth is not None and as_int(depth, "depth is an int") < 0:
        raise MetaError(f"depth cannot be negative, found {depth}")
    if isinstance(metas, GraphMeta):
        return operations_table(metas, depth)
    tree = flat_view(metas)
    return SummaryTable(_HEADER, [_rows(tree, depth), _totals(tree)], _notes(tree), numbers=3)


def _rows(tree: FlatTree, depth: int | None) -> list[Cells]:
    # A folded row's key is its label. Any other row's is its tensor's index, as paths may repeat.
    groups: dict[str | int, list[TensorMeta]] = collections.defaultdict(list)
    for index, (path, meta) in enumerate(zip(tree.paths, tree.metas, strict=True)):
        keys = path.split("/")
        if depth is not None and len(keys) > depth:
            groups["/".join([*keys[:depth], "*"])].append(meta)
        else:
            groups[index].append(meta)
    rows: list[Cells] = []
    for key, metas in groups.items():
        if isinstance(key, int):
            rows.append((tree.paths[key] or "(root)", *_cells(metas[0])))
        else:
            tally = Tally(metas)
            dtype, sharding = tally.common(_dtype), tally.common(_sharding)
            rows.append((key, dtype, counted(tally.count, "tensor"), sharding, *_sizes(tally)))
    return rows


@per_value
def _cells(meta: TensorMeta) -> Cells:
    """One tensor's row, without its path."""
    shape = format_shape(meta.shape)
    if meta.layout:
        shape += f" {meta.layout}"
    return _dtype(meta), shape, _sharding(meta), *_sizes(Tally([meta]))


def _totals(tree: FlatTree) -> list[Cells]:
    by_dtype = collections.defaultdict(list)
    on_devices = []
    offloaded = []
    for meta in tree.metas:
        by_dtype[dtype_name(meta.dtype)].append(meta)
        if is_offloaded(meta.sharding):
            offloaded.append(meta)
        else:
            on_devices.append(meta)

    rows = []
    if len(by_dtype) > 1:
        for dtype in sorted(by_dtype):
            rows.append(_total_row("", dtype, by_dtype[dtype]))
        rows.append(_total_row("total", "", tree.metas))
    else:
        rows.append(_total_row("total", next(iter(by_dtype), ""), tree.metas))
    if offloaded:
        rows.append(_total_row("on devices", "", on_devices))
        rows.append(_total_row("offloaded to host", "", offloaded))
    return rows


def _total_row(label: str, dtype: str, metas: Iterable[TensorMeta]) -> Cells:
    tally = Tally(metas)
    return label, dtype, counted(tally.count, "tensor"), "", *_sizes(tally)


def _notes(tree: FlatTree) -> list[str]:
    meshes = set()
    replicating: set[Sharding] = set()
    for sharding in {meta.sharding for meta in tree.metas}:
        if isinstance(sharding, NamedSharding):
            meshes.add(format_mesh(sharding.mesh))
            if _replicates(sharding):
                replicating.add(sharding)

    replicated = []
    unknown_count = 0
    for path, meta in zip(tree.paths, tree.metas, strict=True):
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
        total = len(tree.metas)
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


def _dtype(meta: TensorMeta) -> str:
    text = dtype_name(meta.dtype)
    if meta.quant:
        text += " quantized"
    if meta.bounds:
        text += f" in {format_bounds(meta.bounds)}"
    return text


def _sharding(meta: TensorMeta) -> str:
    return format_sharding(meta.sharding, with_mesh=False)


def _sizes(tally: Tally) -> Cells:
    return tally.elements(), tally.nbytes(), tally.per_device()

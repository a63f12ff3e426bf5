"""`summary`: what a tree's tensors are, and the memory that they take."""

import collections
import heapq
from typing import Any

from jax.sharding import NamedSharding

from .._meta.bounds import format_bounds
from .._meta.dtypes import dtype_name
from .._meta.errors import MetaError, format_bytes
from .._meta.flat import FlatTree
from .._meta.graph import GraphMeta
from .._meta.placement import format_mesh, format_sharding, is_offloaded, splits_of
from .._meta.shapes import as_int, format_shape
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .._meta.value import per_value
from .operations import operations_table
from .sizes import Tally, known_size
from .table import Row, SummaryTable

_HEADER = ("path", "dtype", "shape", "sharding", "elements", "bytes", "per device")
_REPLICATED_SHOWN = 3


def summary(metas: Any, *, depth: int | None = None) -> SummaryTable:
    """A table of tensors and their logical bytes, or of a graph's operations.

    Args:
        metas: A meta, a tree of metas and arrays, or a `GraphMeta`.
        depth: Folds all that lies deeper than this many keys, or scopes, into one row.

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


def _rows(tree: FlatTree, depth: int | None) -> list[Row]:
    groups: dict[Any, list[TensorMeta]] = collections.defaultdict(list)
    for index, (path, meta) in enumerate(zip(tree.paths, tree.metas, strict=True)):
        keys = path.split("/")
        is_folded = depth is not None and len(keys) > depth
        groups[("/".join([*keys[:depth], "*"]), None) if is_folded else (path, index)].append(meta)
    rows = []
    for (path, index), group in groups.items():
        if index is None:
            tally = Tally(group)
            rows.append(
                (path, tally.common(_dtype), _count(tally), tally.common(_sharding), *_sizes(tally))
            )
        else:
            rows.append((path or "(root)", *_cells(group[0])))
    return list(rows)


@per_value
def _cells(meta: TensorMeta) -> Row:
    shape = " ".join(filter(None, (format_shape(meta.shape), meta.layout)))
    return _dtype(meta), shape, _sharding(meta), *_sizes(Tally([meta]))


def _totals(tree: FlatTree) -> list[Row]:
    by_dtype = collections.defaultdict(list)
    for meta in tree.metas:
        by_dtype[dtype_name(meta.dtype)].append(meta)
    groups = [("", name, metas) for name, metas in sorted(by_dtype.items()) if len(by_dtype) > 1]
    groups.append(("total", "" if groups else "".join(by_dtype), list(tree.metas)))
    if offloaded := [meta for meta in tree.metas if is_offloaded(meta.sharding)]:
        groups.append(("on devices", "", [m for m in tree.metas if not is_offloaded(m.sharding)]))
        groups.append(("offloaded to host", "", offloaded))
    tallies = [(label, dtype, Tally(metas)) for label, dtype, metas in groups]
    return [(label, dtype, _count(tally), "", *_sizes(tally)) for label, dtype, tally in tallies]


def _notes(tree: FlatTree) -> list[str]:
    shardings = {meta.sharding for meta in tree.metas}
    meshes = {format_mesh(s.mesh) for s in shardings if isinstance(s, NamedSharding)}
    notes = [f"Sharded on {' and '.join(sorted(meshes))}."] if meshes else []
    replicated = {
        s
        for s in shardings
        if isinstance(s, NamedSharding)
        and s.num_devices > 1
        and all(s.mesh.shape[axis] == 1 for axes in splits_of(s.spec) for axis in axes)
    }
    sizes = [
        (path, known_size(meta, "nbytes"), meta)
        for path, meta in zip(tree.paths, tree.metas, strict=True)
    ]
    copies = [(path, size) for path, size, meta in sizes if size and meta.sharding in replicated]
    if largest := heapq.nlargest(_REPLICATED_SHOWN, copies, key=lambda item: item[1]):
        listing = ", ".join(f"{path} ({format_bytes(size)})" for path, size in largest)
        notes.append(f"Largest of {len(copies):,} replicated: {listing}.")
    if unknown := sum(size is None for _, size, _ in sizes):
        notes.append(f"? stands for unknown sizes: {unknown:,} of {len(sizes):,} tensors.")
    return [*notes, "Logical bytes of state: a device may pad them, and a step needs more."]


def _dtype(meta: TensorMeta) -> str:
    text = dtype_name(meta.dtype) + (" quantized" if meta.quant else "")
    return f"{text} in {format_bounds(meta.bounds)}" if meta.bounds else text


def _sharding(meta: TensorMeta) -> str:
    return format_sharding(meta.sharding, with_mesh=False)


def _count(tally: Tally) -> str:
    return f"{tally.count:,} tensor{'' if tally.count == 1 else 's'}"


def _sizes(tally: Tally) -> Row:
    return tally.elements(), tally.nbytes(), tally.per_device()

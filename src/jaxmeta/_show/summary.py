"""`summary`: what a tree's tensors are, and the memory that they take."""

import collections
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from .._meta.dtypes import dtype_name
from .._meta.errors import MetaError
from .._meta.folding import folds_of, natural_order
from .._meta.graph import GraphMeta
from .._meta.placement import is_offloaded
from .._meta.shapes import as_int
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .._meta.types import PyTree
from .operations import operations_table
from .rows import (
    HEADER,
    notes_on,
    repeated_cells,
    shared,
    size_cells,
    subtree_cells,
)
from .sizes import Tally, counted, known_bytes
from .table import Cells, SummaryTable


class _Row(NamedTuple):
    label: str
    metas: list[TensorMeta]
    is_subtree: bool

    def cells(self) -> Cells:
        return subtree_cells(self.metas) if self.is_subtree else repeated_cells(self.metas)


def summary(
    metas: PyTree,
    *,
    depth: int | None = None,
    fold: bool = False,
    sort: Literal["bytes"] | None = None,
) -> SummaryTable:
    """A table of tensors and their logical bytes, or of a graph's operations.

    Args:
        metas: A meta, a tree of metas and arrays, or a `GraphMeta`.
        depth: How many keys of a path, or scopes of a name, to show. What is deeper shares a row.
        fold: Whether rows that differ only in the numbers in their names, as those of repeated
            layers do, become one row with their totals.
        sort: `"bytes"` puts the largest first. Otherwise the order is the tree's, with layer 2
            before layer 10, or the graph's.

    Returns:
        A table to print, or to show in a notebook.

    Raises:
        MetaError: `depth` is negative, or `sort` is neither `"bytes"` nor `None`.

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
    if sort not in (None, "bytes"):
        raise MetaError(f'sort is "bytes" or None, found {sort!r}')
    if isinstance(metas, GraphMeta):
        return operations_table(metas, depth, fold=fold, by_bytes=sort == "bytes")
    tree = flat_view(metas)
    order = natural_order(tree.paths)
    paths = [tree.paths[index] for index in order]
    tensors = shared(tree.metas[index] for index in order)
    rows = _rows(paths, tensors, depth)
    if fold:
        rows = _folded(rows)
    if sort == "bytes":
        rows.sort(key=lambda row: known_bytes(row.metas), reverse=True)
    body: list[Cells] = [(row.label, *row.cells()) for row in rows]
    sections = [body, _totals(tensors)]
    return SummaryTable(HEADER, sections, notes_on(paths, tensors), numbers=3)


def _rows(paths: Sequence[str], metas: Sequence[TensorMeta], depth: int | None) -> list[_Row]:
    rows = []
    subtrees: dict[str, _Row] = {}
    for path, meta in zip(paths, metas, strict=True):
        keys = path.split("/")
        if depth is None or len(keys) <= depth:
            rows.append(_Row(path or "(root)", [meta], is_subtree=False))
            continue
        label = "/".join([*keys[:depth], "*"])
        if label not in subtrees:
            subtrees[label] = _Row(label, [], is_subtree=True)
            rows.append(subtrees[label])
        subtrees[label].metas.append(meta)
    return rows


def _folded(rows: Sequence[_Row]) -> list[_Row]:
    folded = []
    for label, indices in folds_of([row.label for row in rows], [row.cells() for row in rows]):
        metas = []
        for index in indices:
            metas += rows[index].metas
        folded.append(_Row(label, metas, rows[indices[0]].is_subtree))
    return folded


def _totals(metas: Sequence[TensorMeta]) -> list[Cells]:
    by_dtype = collections.defaultdict(list)
    on_devices = []
    offloaded = []
    for meta in metas:
        by_dtype[dtype_name(meta.dtype)].append(meta)
        if is_offloaded(meta.sharding):
            offloaded.append(meta)
        else:
            on_devices.append(meta)

    rows = []
    if len(by_dtype) > 1:
        for dtype in sorted(by_dtype):
            rows.append(_total_row("", dtype, by_dtype[dtype]))
        rows.append(_total_row("total", "", metas))
    else:
        rows.append(_total_row("total", next(iter(by_dtype), ""), metas))
    if offloaded:
        rows.append(_total_row("on devices", "", on_devices))
        rows.append(_total_row("offloaded to host", "", offloaded))
    return rows


def _total_row(label: str, dtype: str, metas: Iterable[TensorMeta]) -> Cells:
    tally = Tally(metas)
    return label, dtype, counted(tally.count, "tensor"), "", *size_cells(tally)

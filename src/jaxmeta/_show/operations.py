"""The table of a graph's operations."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._meta.dtypes import dtype_name
from .._meta.flops import total
from .._meta.graph import GraphMeta, OperationMeta
from .._meta.shapes import format_shape
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .sizes import Tally
from .table import Row, SummaryTable

_HEADER = ("order", "name", "type", "inputs", "outputs", "output bytes", "FLOPs")
_TENSORS_SHOWN = 4
# A slash inside a transformation's brackets, as in jvp(a/b), parts no scopes.
_SCOPE_BREAK = re.compile(r"/(?![^(]*\))")


def operations_table(graph: GraphMeta, depth: int | None) -> SummaryTable:
    rows = list(_rows(graph, "") if depth is None else _folded_rows(graph, depth))
    ends = _types(flat_view(graph.inputs).metas), _types(flat_view(graph.outputs).metas)
    last = ("", "total", _count(graph.operations), *ends, *_costs(graph.operations))
    constants = Tally(flat_view(graph.constants).metas)
    notes = [
        f"Constants: {constants.count:,}, taking {constants.nbytes()}.",
        "Output bytes are logical, and are not all held at once; ? stands for an unknown size.",
        "FLOPs are those of matrix products and convolutions; a subgraph's rows are for one run.",
    ]
    return SummaryTable(_HEADER, [rows, [last]], notes, numbers=2)


def _rows(graph: GraphMeta, prefix: str) -> Iterator[Row]:
    for operation in graph.operations:
        yield _row(operation, prefix)
        for index, body in enumerate(operation.subgraphs):
            yield from _rows(body, f"{prefix}{operation.order}.{index}.")


def _row(operation: OperationMeta, prefix: str = "") -> Row:
    sides = _types(operation.inputs), _types(operation.outputs)
    order = f"{prefix}{operation.order}"
    return order, operation.name, operation.type, *sides, *_costs([operation])


def _folded_rows(graph: GraphMeta, depth: int) -> Iterator[Row]:
    groups: dict[Any, list[OperationMeta]] = collections.defaultdict(list)
    readers: dict[Any, set[Any]] = collections.defaultdict(set)
    for operation in graph.operations:
        scopes = _SCOPE_BREAK.split(operation.name.strip("/"))
        key = "/".join([*scopes[:depth], "*"]) if len(scopes) > depth else id(operation)
        groups[key].append(operation)
        for meta in filter(None, operation.inputs):
            readers[meta.name].add(key)
    for meta in flat_view(graph.outputs).metas:
        readers[meta.name].add(None)
    for key, group in groups.items():
        if not isinstance(key, str):
            yield _row(group[0])
            continue
        # A scope's inputs and outputs are the tensors that cross its edge.
        made = {meta.name: meta for operation in group for meta in operation.outputs if meta}
        read = {meta.name: meta for operation in group for meta in operation.inputs if meta}
        inputs = [meta for name, meta in read.items() if name not in made and not meta.const]
        outputs = [meta for name, meta in made.items() if readers[name] - {key}]
        orders = f"{group[0].order}-{group[-1].order}"
        yield orders, key, _count(group), _types(inputs), _types(outputs), *_costs(group)


def _types(metas: Sequence[TensorMeta | None]) -> str:
    shown = [
        "-" if meta is None else dtype_name(meta.dtype) + format_shape(meta.shape)
        for meta in metas[:_TENSORS_SHOWN]
    ]
    rest = len(metas) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def _count(operations: Sequence[OperationMeta]) -> str:
    return f"{len(operations):,} operation{'' if len(operations) == 1 else 's'}"


def _costs(operations: Sequence[OperationMeta]) -> tuple[str, str]:
    return _bytes(operations), _flops(operations)


def _flops(operations: Sequence[OperationMeta]) -> str:
    counts = [operation.flops for operation in operations if operation.flops is not None]
    known = counts[0] if len(counts) == 1 else total(counts)
    text = f"{known:,}" if isinstance(known, int) else known or "?"
    if len(counts) == len(operations):
        return text
    return f"{text} + ?" if known else "?"


def _bytes(operations: Iterable[OperationMeta]) -> str:
    return Tally(meta for operation in operations for meta in operation.outputs if meta).nbytes()

"""The table of a graph's operations."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._meta.dtypes import dtype_name
from .._meta.flops import total
from .._meta.folding import folds_of
from .._meta.graph import GraphMeta, OperationMeta
from .._meta.shapes import format_shape
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .sizes import Tally, counted, known_bytes
from .table import Cells, SummaryTable

_HEADER = ("order", "name", "type", "inputs", "outputs", "output bytes", "FLOPs")
_TENSORS_SHOWN = 4
# A slash inside a transformation's brackets, as in jvp(a/b), does not separate scopes.
_SCOPE_BREAK = re.compile(r"/(?![^(]*\))")


class _OperationRow(NamedTuple):
    order: str
    name: str
    type: str
    inputs: str
    outputs: str
    operations: Sequence[OperationMeta]

    def cells(self) -> Cells:
        nbytes, flops = Tally(_outputs(self.operations)).nbytes(), _flops(self.operations)
        return self.order, self.name, self.type, self.inputs, self.outputs, nbytes, flops


def operations_table(
    graph: GraphMeta, depth: int | None, *, fold: bool, by_bytes: bool
) -> SummaryTable:
    rows = list(_rows(graph, "") if depth is None else _scope_rows(graph, depth))
    if fold:
        rows = _folded(rows)
    if by_bytes:
        rows.sort(key=lambda row: known_bytes(_outputs(row.operations)), reverse=True)
    inputs, outputs = flat_view(graph.inputs).metas, flat_view(graph.outputs).metas
    total_row = _group_row("", "total", graph.operations, inputs, outputs)
    constants = Tally(flat_view(graph.constants).metas)
    notes = [
        f"Constants: {constants.count:,}, taking {constants.nbytes()}.",
        "Output bytes are logical, and are not all held at once; ? stands for an unknown size.",
        "FLOPs are those of matrix products and convolutions; a subgraph's rows are for one run.",
    ]
    sections = [[row.cells() for row in rows], [total_row.cells()]]
    return SummaryTable(_HEADER, sections, notes, numbers=2)


def _rows(graph: GraphMeta, prefix: str) -> Iterator[_OperationRow]:
    """A row for each operation. `3.1.0` is the first operation in subgraph 1 of operation 3."""
    for operation in graph.operations:
        yield _row(operation, prefix)
        for index, body in enumerate(operation.subgraphs):
            yield from _rows(body, f"{prefix}{operation.order}.{index}.")


def _scope_rows(graph: GraphMeta, depth: int) -> Iterator[_OperationRow]:
    """The rows, where operations that share their first `depth` scopes share one."""
    # A scope's key is its label, and any other row's is its operation's index.
    groups: dict[str | int, list[OperationMeta]] = collections.defaultdict(list)
    # For each tensor's name, the keys of the rows that read it.
    readers: dict[str | None, set[str | int]] = collections.defaultdict(set)
    for index, operation in enumerate(graph.operations):
        scopes = _SCOPE_BREAK.split(operation.name.strip("/"))
        key = "/".join([*scopes[:depth], "*"]) if len(scopes) > depth else index
        groups[key].append(operation)
        for meta in filter(None, operation.inputs):
            readers[meta.name].add(key)
    graph_outputs = {meta.name for meta in flat_view(graph.outputs).metas}

    for key, operations in groups.items():
        if isinstance(key, int):
            yield _row(operations[0])
            continue
        read: dict[str | None, TensorMeta] = {}
        made: dict[str | None, TensorMeta] = {}
        for operation in operations:
            for meta in filter(None, operation.inputs):
                read[meta.name] = meta
            for meta in filter(None, operation.outputs):
                made[meta.name] = meta
        # A scope's inputs and outputs are the tensors that cross its edge.
        inputs = []
        for name, meta in read.items():
            if name not in made and not meta.const:
                inputs.append(meta)
        outputs = []
        for name, meta in made.items():
            if name in graph_outputs or readers[name] - {key}:
                outputs.append(meta)
        orders = f"{operations[0].order}-{operations[-1].order}"
        yield _group_row(orders, key, operations, inputs, outputs)


def _row(operation: OperationMeta, prefix: str = "") -> _OperationRow:
    inputs, outputs = _types(operation.inputs), _types(operation.outputs)
    order = f"{prefix}{operation.order}"
    return _OperationRow(order, operation.name, operation.type, inputs, outputs, [operation])


def _group_row(
    orders: str,
    name: str,
    operations: Sequence[OperationMeta],
    inputs: Sequence[TensorMeta],
    outputs: Sequence[TensorMeta],
) -> _OperationRow:
    count = counted(len(operations), "operation")
    return _OperationRow(orders, name, count, _types(inputs), _types(outputs), operations)


def _folded(rows: Sequence[_OperationRow]) -> list[_OperationRow]:
    """One row for each that repeats, where it first runs."""
    # The dots of an order tell how deep in subgraphs its operation lies.
    kinds = [(row.order.count("."), row.cells()[2:]) for row in rows]
    by_first = {}
    for name, indices in folds_of([row.name for row in rows], kinds):
        first = rows[min(indices)]
        if len(indices) > 1:
            operations: list[OperationMeta] = []
            for index in indices:
                operations += rows[index].operations
            repeated = f"{len(indices):,} × {first.type}"
            first = _OperationRow(
                f"{first.order}, ...", name, repeated, first.inputs, first.outputs, operations
            )
        by_first[min(indices)] = first
    return [by_first[index] for index in sorted(by_first)]


def _types(metas: Sequence[TensorMeta | None]) -> str:
    shown = []
    for meta in metas[:_TENSORS_SHOWN]:
        shown.append("-" if meta is None else dtype_name(meta.dtype) + format_shape(meta.shape))
    text = ", ".join(shown)
    if len(metas) > len(shown):
        text += f" and {len(metas) - len(shown):,} more"
    return text


def _flops(operations: Sequence[OperationMeta]) -> str:
    counts = [operation.flops for operation in operations if operation.flops is not None]
    known = counts[0] if len(counts) == 1 else total(counts)
    if known is None:  # The sum is too long for an expression.
        return "?"
    text = f"{known:,}" if isinstance(known, int) else known
    if len(counts) == len(operations):
        return text
    return f"{text} + ?" if known else "?"


def _outputs(operations: Sequence[OperationMeta]) -> list[TensorMeta]:
    outputs: list[TensorMeta] = []
    for operation in operations:
        outputs.extend(filter(None, operation.outputs))
    return outputs

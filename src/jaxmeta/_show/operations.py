"""The table of a graph's operations."""

import collections
import re
from collections.abc import Iterator, Sequence

from .._meta.dtypes import dtype_name
from .._meta.flops import total
from .._meta.graph import GraphMeta, OperationMeta
from .._meta.shapes import format_shape
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .sizes import Tally, counted
from .table import Cells, SummaryTable

_HEADER = ("order", "name", "type", "inputs", "outputs", "output bytes", "FLOPs")
_TENSORS_SHOWN = 4
# A slash inside a transformation's brackets, as in jvp(a/b), does not separate scopes.
_SCOPE_BREAK = re.compile(r"/(?![^(]*\))")


def operations_table(graph: GraphMeta, depth: int | None) -> SummaryTable:
    rows = list(_rows(graph, "") if depth is None else _folded_rows(graph, depth))
    inputs, outputs = flat_view(graph.inputs).metas, flat_view(graph.outputs).metas
    total_row = _group_row("", "total", graph.operations, inputs, outputs)
    constants = Tally(flat_view(graph.constants).metas)
    notes = [
        f"Constants: {constants.count:,}, taking {constants.nbytes()}.",
        "Output bytes are logical, and are not all held at once; ? stands for an unknown size.",
        "FLOPs are those of matrix products and convolutions; a subgraph's rows are for one run.",
    ]
    return SummaryTable(_HEADER, [rows, [total_row]], notes, numbers=2)


def _rows(graph: GraphMeta, prefix: str) -> Iterator[Cells]:
    """A row for each operation. `3.1.0` is the first operation in subgraph 1 of operation 3."""
    for operation in graph.operations:
        yield _row(operation, prefix)
        for index, body in enumerate(operation.subgraphs):
            yield from _rows(body, f"{prefix}{operation.order}.{index}.")


def _folded_rows(graph: GraphMeta, depth: int) -> Iterator[Cells]:
    """The rows, where operations that share their first `depth` scopes share one."""
    # A folded row's key is its label, and any other row's is its operation's index.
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


def _row(operation: OperationMeta, prefix: str = "") -> Cells:
    return (
        f"{prefix}{operation.order}",
        operation.name,
        operation.type,
        _types(operation.inputs),
        _types(operation.outputs),
        _output_bytes([operation]),
        _flops([operation]),
    )


def _group_row(
    orders: str,
    name: str,
    operations: Sequence[OperationMeta],
    inputs: Sequence[TensorMeta],
    outputs: Sequence[TensorMeta],
) -> Cells:
    return (
        orders,
        name,
        counted(len(operations), "operation"),
        _types(inputs),
        _types(outputs),
        _output_bytes(operations),
        _flops(operations),
    )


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


def _output_bytes(operations: Sequence[OperationMeta]) -> str:
    outputs: list[TensorMeta] = []
    for operation in operations:
        outputs.extend(filter(None, operation.outputs))
    return Tally(outputs).nbytes()

"""An ONNX graph's nodes, in executing order."""

import graphlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...._meta.errors import ReadError

_GRAPH, _GRAPHS = 5, 10  # AttributeProto's types


class Node(NamedTuple):
    """A node's fields as plain values, since each access to a protobuf field is slow."""

    proto: Any
    name: str
    type: str
    domain: str
    inputs: list[str]
    outputs: list[str]
    bodies: list[tuple[Any, list["Node"]]]


def nodes_of(graph: Any) -> list[Node]:
    """The nodes. A graph that lists them out of order, as some tools write it, is sorted."""
    nodes = [
        Node(
            n,
            n.name,
            n.op_type,
            n.domain,
            n.input[:],
            n.output[:],
            [(g, nodes_of(g)) for g in subgraphs_of(n)],
        )
        for n in graph.node
    ]
    names = (text for n in nodes for text in (n.name, n.type, n.domain, *n.inputs, *n.outputs))
    values = itertools.chain(graph.input, graph.output, graph.initializer, [graph])
    require_text(itertools.chain(names, (value.name for value in values)))
    makers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    if all(
        makers.get(name, -1) < index for index, node in enumerate(nodes) for name in _reads(node)
    ):
        return nodes
    before = {
        i: [makers[name] for name in _reads(node) if name in makers] for i, node in enumerate(nodes)
    }
    try:
        ordered = [
            nodes[index].proto for index in graphlib.TopologicalSorter(before).static_order()
        ]
    except graphlib.CycleError:
        raise ReadError("its nodes form a cycle") from None
    graph.ClearField("node")
    graph.node.extend(ordered)
    return nodes_of(graph)


def _reads(node: Node) -> list[str]:
    """The node's inputs, and the outer tensors that its subgraphs use."""
    names = node.inputs
    for graph, nodes in node.bodies:
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in nodes for name in inner.outputs)
        names = names + [name for inner in nodes for name in _reads(inner) if name not in own]
    return names


def subgraphs_of(node: Any) -> Iterator[Any]:
    for entry in node.attribute:
        if entry.type == _GRAPH:
            yield entry.g
        elif entry.type == _GRAPHS:
            yield from entry.graphs


def require_text(names: Any) -> None:
    # For a string that is not UTF-8, protobuf gives bytes.
    if bytes in set(map(type, names)):
        raise ReadError("it is damaged: a name in it is not UTF-8")

"""An ONNX graph's nodes, in executing order."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ...._meta.errors import ReadError

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

STANDARD_DOMAINS = ("", "ai.onnx")
_GRAPH, _GRAPHS = 5, 10  # AttributeProto's types


class OnnxNode(NamedTuple):
    """A node's fields as plain values, since each access to a protobuf field is slow."""

    proto: NodeProto
    name: str
    type: str
    domain: str
    inputs: list[str]
    outputs: list[str]
    bodies: list[OnnxSubgraph]


class OnnxSubgraph(NamedTuple):
    """The body of a loop or a branch."""

    graph: GraphProto
    nodes: list[OnnxNode]


def nodes_of(graph: GraphProto) -> list[OnnxNode]:
    """The graph's nodes. If it lists them out of order, as some tools do, it is sorted in place."""
    nodes = [_read_node(proto) for proto in graph.node]
    require_text(_names_in(graph, nodes))

    producers = {}
    for index, node in enumerate(nodes):
        for name in node.outputs:
            producers[name] = index
    producers.pop("", None)  # An empty name is an optional output that was left out.
    if _is_sorted(nodes, producers):
        return nodes

    ordered = [nodes[index].proto for index in _executing_order(nodes, producers)]
    graph.ClearField("node")
    graph.node.extend(ordered)
    return nodes_of(graph)


def _read_node(proto: NodeProto) -> OnnxNode:
    bodies = []
    for graph in subgraphs_of(proto):
        bodies.append(OnnxSubgraph(graph, nodes_of(graph)))
    inputs, outputs = proto.input[:], proto.output[:]
    return OnnxNode(proto, proto.name, proto.op_type, proto.domain, inputs, outputs, bodies)


def _names_in(graph: GraphProto, nodes: list[OnnxNode]) -> list[str]:
    names = [graph.name]
    for value in (*graph.input, *graph.output, *graph.initializer):
        names.append(value.name)
    for node in nodes:
        names += (node.name, node.type, node.domain, *node.inputs, *node.outputs)
    return names


def _is_sorted(nodes: list[OnnxNode], producers: dict[str, int]) -> bool:
    for index, node in enumerate(nodes):
        for name in _tensors_read_by(node):
            if producers.get(name, -1) >= index:
                return False
    return True


def _executing_order(nodes: list[OnnxNode], producers: dict[str, int]) -> list[int]:
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for index, node in enumerate(nodes):
        sorter.add(index)
        for name in _tensors_read_by(node):
            if name in producers:
                sorter.add(index, producers[name])
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        raise ReadError("its nodes form a cycle") from None


def _tensors_read_by(node: OnnxNode) -> list[str]:
    """The node's inputs, and the outer tensors that its subgraphs use."""
    if not node.bodies:
        return node.inputs
    names = list(node.inputs)
    for body in node.bodies:
        local_names = {value.name for value in (*body.graph.input, *body.graph.initializer)}
        for inner in body.nodes:
            local_names.update(inner.outputs)
        for inner in body.nodes:
            for name in _tensors_read_by(inner):
                if name not in local_names:
                    names.append(name)
    return names


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == _GRAPH:
            yield attribute.g
        elif attribute.type == _GRAPHS:
            yield from attribute.graphs


def require_text(names: Iterable[str | bytes]) -> None:
    # Protobuf gives bytes for a string field that is not UTF-8.
    if bytes in set(map(type, names)):
        raise ReadError("it is damaged: a name in it is not UTF-8")

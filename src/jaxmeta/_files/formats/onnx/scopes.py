"""`GraphScope`: one graph of a model, with the constants that its nodes can name."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .nodes import OnnxNode
from .tensors import OnnxTensorReader

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, TensorProto


class ScopedConstant(NamedTuple):
    """An initializer or a `Constant` node's attribute, with its graph and its name there."""

    scope: GraphScope
    name: str
    proto: TensorProto | AttributeProto


class GraphScope:
    """A graph and its nodes, with a scope for each of its subgraphs.

    Attributes:
        outer: The scope of the graph around this one. Its constants are visible here too.
        opset: The version of the standard operator set that the model imports.
        constants: By name. An `Identity` node's output is another name for its input.
    """

    def __init__(
        self,
        graph: GraphProto,
        nodes: list[OnnxNode],
        opset: int,
        reader: OnnxTensorReader,
        outer: GraphScope | None = None,
    ) -> None:
        self.graph = graph
        self.nodes = nodes
        self.opset = opset
        self.reader = reader
        self.outer = outer
        self.constants: MutableMapping[str, ScopedConstant] = {}
        if outer is not None:
            self.constants = collections.ChainMap({}, outer.constants)
        self._add_constants()

        self._bodies: dict[int, list[GraphScope]] = {}  # by the `id` of their node
        for node in nodes:
            for body in node.bodies:
                inner = GraphScope(body.graph, body.nodes, opset, reader, outer=self)
                self._bodies.setdefault(id(node), []).append(inner)

    def _add_constants(self) -> None:
        for tensor in self.graph.initializer:
            self.constants[tensor.name] = ScopedConstant(self, tensor.name, tensor)
        for node in self.nodes:
            if node.type == "Identity" and node.inputs and node.inputs[0] in self.constants:
                for name in node.outputs:
                    self.constants[name] = self.constants[node.inputs[0]]
            elif node.type == "Constant" and node.proto.attribute:
                for name in node.outputs:
                    self.constants[name] = ScopedConstant(self, name, node.proto.attribute[0])

    def bodies_of(self, node: OnnxNode) -> list[GraphScope]:
        return self._bodies.get(id(node), [])

    def walk(self) -> Iterator[GraphScope]:
        """This scope, and all those inside it."""
        yield self
        for bodies in self._bodies.values():
            for body in bodies:
                yield from body.walk()

    def values_of(self, name: str) -> ArrayLike | None:
        """A constant's values, if the model's own file holds them."""
        import onnx

        if name not in self.constants:
            return None
        proto = self.constants[name].proto
        if isinstance(proto, onnx.TensorProto):
            return self.reader.embedded(proto)
        if proto.ref_attr_name:
            return None  # It is inside a function, and each call supplies its value.
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, int | float | list):
            return value
        if isinstance(value, onnx.TensorProto):
            return self.reader.embedded(value)
        return None

    def scalar(self, name: str) -> object:
        """The Python value of a constant that has one element, or `None`."""
        import onnx

        if name not in self.constants:
            return None
        proto = self.constants[name].proto
        if isinstance(proto, onnx.TensorProto) and math.prod(proto.dims) > 1:
            return None  # It is not worth reading.
        values = self.values_of(name)
        if values is None or np.size(values) != 1:
            return None
        return np.asarray(values).item()

"""Finding the scales and zero points that an ONNX graph stores."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._meta.errors import MetaError
from ..._meta.quant import QuantParams
from ..._meta.tensor import TensorMeta
from .nodes import Node

_EXTERNAL = 1  # TensorProto's data location
# The axis that a weight's scale varies along, by the operator that consumes the weight.
_WEIGHT_AXES = {"MatMulInteger": -1, "QLinearMatMul": -1, "ConvInteger": 0, "QLinearConv": 0}


class Stored(NamedTuple):
    scale: Any
    zero_point: Any
    axis: int | None
    block_size: int | None


class Scope:
    """A graph, its nodes and its quantized tensors, with a scope for each of its subgraphs."""

    def __init__(self, graph: Any, nodes: list[Node], outer: "Scope | None", opset: int) -> None:
        self.graph, self.nodes, self.opset = graph, nodes, opset
        own = {tensor.name: tensor for tensor in graph.initializer}
        self.tensors: Any = collections.ChainMap(own, outer.tensors) if outer else own
        for node in nodes:
            if node.type == "Identity" and node.inputs and node.inputs[0] in self.tensors:
                own.update(dict.fromkeys(node.outputs, self.tensors[node.inputs[0]]))
            elif node.type == "Constant" and node.proto.attribute:
                own.update(dict.fromkeys(node.outputs, node.proto.attribute[0]))
        self.quantized: dict[str, list[Stored]] = collections.defaultdict(list)
        for name, scale, point, axis, block_size in self._uses():
            values = self._values(scale), self._values(point) if point else np.int32(0)
            if values[0] is not None and values[1] is not None:
                self.quantized[name].append(Stored(*values, axis, block_size))
        self._children = {
            id(node): [Scope(*body, self, opset) for body in node.bodies]
            for node in nodes
            if node.bodies
        }

    def bodies_of(self, node: Node) -> list["Scope"]:
        return self._children.get(id(node), [])

    def walk(self) -> Iterator["Scope"]:
        yield self
        for children in self._children.values():
            for child in children:
                yield from child.walk()

    def scalar(self, name: str) -> Any:
        """The Python number that a constant of one element holds, or `None`."""
        values = self._values(name)
        return None if values is None or np.size(values) != 1 else np.asarray(values).item()

    def _uses(self) -> Iterator[tuple[str, str, str, int | None, int | None]]:
        """The names of a tensor, its scale and its zero point, then the axis and the block size."""
        seen = set()
        for node in self.nodes:
            if node.type in ("QuantizeLinear", "DequantizeLinear") and node.outputs:
                x, scale, point = (*node.inputs, "", "", "")[:3]
                given = {entry.name: entry.i for entry in node.proto.attribute}
                name = node.outputs[0] if node.type == "QuantizeLinear" else x
                seen.add(name)
                yield name, scale, point, given.get("axis", 1), given.get("block_size") or None
            elif node.type in ("QLinearConv", "QLinearMatMul") and len(node.inputs) >= 8:
                names = (*node.inputs[:6], *node.outputs[:1], *node.inputs[6:8], "")
                for start, axis in ((0, None), (3, _WEIGHT_AXES[node.type]), (6, None)):
                    seen.add(names[start])
                    yield names[start], names[start + 1], names[start + 2], axis, None
        # ONNX Runtime's dynamic quantization pairs them by name alone.
        paired = [n for n in self.tensors if n.endswith("_quantized") and n not in seen]
        users = {name: node.type for node in self.nodes for name in node.inputs} if paired else {}
        for name in paired:
            stem, axis = name.removesuffix("_quantized"), _WEIGHT_AXES.get(users.get(name, ""))
            yield name, f"{stem}_scale", f"{stem}_zero_point", axis, None

    def _values(self, name: str) -> Any:
        """A small tensor's values, if the file itself holds them."""
        from onnx import helper, numpy_helper

        tensor = self.tensors.get(name)
        if tensor is not None and not hasattr(tensor, "dims"):
            tensor = helper.get_attribute_value(tensor)
            if isinstance(tensor, int | float | list):
                return tensor
        if getattr(tensor, "data_location", _EXTERNAL) == _EXTERNAL:
            return None
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):
            return None


def with_quantization(meta: TensorMeta, uses: list[Stored]) -> TensorMeta:
    """`meta` with the parameters of its uses, if they are valid and agree."""
    try:
        found = [_parameters(use) for use in uses]
        return meta.replace(quant=found[0]) if all(q == found[0] for q in found) else meta
    except (MetaError, TypeError):
        return meta


def _parameters(use: Stored) -> QuantParams:
    if np.size(use.scale) == 1:
        return QuantParams(use.scale, use.zero_point)
    return QuantParams(use.scale, use.zero_point, axis=use.axis, block_size=use.block_size)

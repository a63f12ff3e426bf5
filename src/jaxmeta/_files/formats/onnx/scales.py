"""Finding the scales and zero points that an ONNX graph stores."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...._meta.errors import MetaError
from ...._meta.quant import QuantParams, is_plain_zero
from ...._meta.tensor import TensorMeta
from .nodes import Node
from .tensors import Values

# The axis that a weight's scale varies along, by the operator that consumes the weight.
_WEIGHT_AXES = {"MatMulInteger": -1, "QLinearMatMul": -1, "ConvInteger": 0, "QLinearConv": 0}


class Held(NamedTuple):
    """A tensor or a Constant's attribute, with its graph and the name that it has there."""

    scope: "Scope"
    name: str
    proto: Any


class Stored(NamedTuple):
    """`sources` are the constants that hold the scale and any zero point."""

    scale: Any
    zero_point: Any
    axis: int | None
    block_size: int | None
    sources: list[Held]


class Scope:
    """A graph, its nodes and its quantized tensors, with a scope for each of its subgraphs."""

    def __init__(
        self, graph: Any, nodes: list[Node], outer: "Scope | None", opset: int, values: Values
    ) -> None:
        self.graph, self.nodes, self.opset, self.values = graph, nodes, opset, values
        own = {tensor.name: Held(self, tensor.name, tensor) for tensor in graph.initializer}
        self.tensors: Any = collections.ChainMap(own, outer.tensors) if outer else own
        for node in nodes:
            if node.type == "Identity" and node.inputs and node.inputs[0] in self.tensors:
                own.update(dict.fromkeys(node.outputs, self.tensors[node.inputs[0]]))
            elif node.type == "Constant" and node.proto.attribute:
                own.update({x: Held(self, x, node.proto.attribute[0]) for x in node.outputs})
        self.quantized: dict[str, list[Stored]] = collections.defaultdict(list)
        for name, scale, point, axis, block_size in self._uses():
            found = self._values(scale), self._values(point) if point else np.int32(0)
            if found[0] is not None and found[1] is not None:
                sources = [self.tensors[source] for source in (scale, point) if source]
                self.quantized[name].append(Stored(*found, axis, block_size, sources))
        self._children = {
            id(node): [Scope(*body, self, opset, values) for body in node.bodies]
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
        if name in self.tensors and math.prod(getattr(self.tensors[name].proto, "dims", ())) > 1:
            return None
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
        """A constant's values, if the file itself holds them."""
        from onnx import AttributeProto, TensorProto, helper

        tensor = self.tensors[name].proto if name in self.tensors else None
        if isinstance(tensor, AttributeProto) and not tensor.ref_attr_name:
            tensor = helper.get_attribute_value(tensor)
            if isinstance(tensor, int | float | list):
                return tensor
        return self.values.embedded(tensor) if isinstance(tensor, TensorProto) else None


def with_quantization(meta: TensorMeta, uses: list[Stored]) -> TensorMeta:
    """`meta` with the parameters of its uses, if they are valid and agree."""
    try:
        found = [_parameters(use) for use in uses]
        return meta.replace(quant=found[0]) if all(q == found[0] for q in found) else meta
    except (MetaError, TypeError):
        return meta


def counted_with(meta: TensorMeta, uses: list[Stored]) -> list[tuple[Scope, str]]:
    """The constants whose bytes are part of those of `meta`, which `with_quantization` gave."""
    if meta.quant is None or not uses:
        return []
    sources = uses[0].sources[: 1 if is_plain_zero(meta.quant.zero_point) else 2]
    return [(source.scope, source.name) for source in sources]


def _parameters(use: Stored) -> QuantParams:
    if np.size(use.scale) == 1:
        return QuantParams(use.scale, use.zero_point)
    return QuantParams(use.scale, use.zero_point, axis=use.axis, block_size=use.block_size)

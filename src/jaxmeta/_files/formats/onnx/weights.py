"""Finding a model's weights, wherever it keeps them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ...._meta.naming import Namer
from ...._meta.paths import join
from ...source import StoredTensor
from ..protos.values import is_shape_like
from .nodes import OnnxNode, nodes_of, require_text
from .scopes import GraphScope
from .tensors import meta_of_tensor

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, SparseTensorProto, TensorProto

_NamedTensor: TypeAlias = "tuple[str, TensorProto | SparseTensorProto]"

_TENSOR, _TENSORS, _SPARSE_TENSOR, _SPARSE_TENSORS = 4, 9, 11, 12  # AttributeProto's types


class OnnxWeight(NamedTuple):
    """`name` is what its own graph calls it. The key of `stored` is unique in the whole model."""

    name: str
    stored: StoredTensor


def weights_in(model: ModelProto, main: GraphScope) -> dict[GraphScope, list[OnnxWeight]]:
    """The weights of the main graph, then of its subgraphs, the functions and the training."""
    weights: dict[GraphScope, list[OnnxWeight]] = {}
    # Users look up the main graph's tensors by name, so no other graph's weight may take one.
    main_names = [value.name for value in main.graph.input]
    for node in main.nodes:
        main_names += node.outputs
    unique = Namer(main_names)

    def add(scope: GraphScope, prefix: str, location: str) -> None:
        """A key is `prefix/name`. If that is taken, it is `location/name`, as `if/0/w`."""
        weights[scope] = []
        for name, tensor in dict(_tensors_in(scope)).items():
            require_text([name])
            key = join(prefix, name)
            if scope is main:
                unique.repeats.setdefault(key, 0)
            elif key in unique.repeats:
                key = unique(join(location, name))
            else:
                key = unique(key)
            meta = meta_of_tensor(tensor, key)
            stored = StoredTensor(key, meta, scope.reader.data(tensor, meta))
            weights[scope].append(OnnxWeight(name, stored))
        for node in scope.nodes:
            for index, body in enumerate(scope.bodies_of(node)):
                add(body, prefix, join(location, node.name or node.type, str(index)))

    add(main, prefix="", location="")
    for label, graph in _detached_graphs(model):
        scope = GraphScope(graph, nodes_of(graph), main.opset, main.reader)
        add(scope, prefix=label, location=label)
    return weights


def _detached_graphs(model: ModelProto) -> Iterator[tuple[str, GraphProto]]:
    """The functions and the training steps, which no node has as a subgraph."""
    import onnx

    for function in model.functions:
        require_text([function.name])
        graph = onnx.GraphProto(node=function.node)
        # The default of a function's attribute may be a weight too.
        graph.node.add(name="defaults", attribute=function.attribute_proto)
        yield function.name, graph
    for training in model.training_info:
        yield "training/initialization", training.initialization
        yield "training/algorithm", training.algorithm


def _tensors_in(scope: GraphScope) -> Iterator[_NamedTensor]:
    for tensor in scope.graph.initializer:
        yield tensor.name, tensor
    for sparse in scope.graph.sparse_initializer:
        yield sparse.values.name, sparse
    for order, node in enumerate(scope.nodes):
        if node.type != "ConstantOfShape":  # Its attribute is only the value to fill with.
            yield from _attribute_weights(node, order)


def _attribute_weights(node: OnnxNode, order: int) -> Iterator[_NamedTensor]:
    """Some exporters keep weights in attributes. The scalars and shapes there are not weights."""
    is_constant = node.type == "Constant" and any(node.outputs[:1])
    lists_are_tensors = is_constant or node.domain == "ai.onnx.ml"
    for attribute in node.proto.attribute:
        for suffix, tensor in _tensors_of(attribute, lists_are_tensors):
            if not tensor.dims or is_shape_like(meta_of_tensor(tensor, ""), "int64"):
                continue
            if is_constant:
                yield node.outputs[0], tensor
            else:
                owner = node.name or f"{node.type}_{order}"
                yield f"{owner}/{attribute.name}{suffix}", tensor


def _tensors_of(attribute: AttributeProto, lists_are_tensors: bool) -> list[_NamedTensor]:
    """An attribute's tensors, each with a suffix for its name, such as `"/0"` in a list of them."""
    kind = attribute.type
    if kind == _TENSOR:
        return [("", attribute.t)]
    if kind == _SPARSE_TENSOR:
        return [("", attribute.sparse_tensor)]
    if kind in (_TENSORS, _SPARSE_TENSORS):
        tensors = [*attribute.tensors, *attribute.sparse_tensors]
        return [(f"/{index}", tensor) for index, tensor in enumerate(tensors)]
    if lists_are_tensors and (attribute.floats or attribute.ints):
        return [("", _list_as_tensor(attribute))]
    return []


def _list_as_tensor(attribute: AttributeProto) -> TensorProto:
    import onnx

    floats, ints = attribute.floats, attribute.ints
    if floats:
        return onnx.TensorProto(
            dims=[len(floats)], data_type=onnx.TensorProto.FLOAT, float_data=floats
        )
    return onnx.TensorProto(dims=[len(ints)], data_type=onnx.TensorProto.INT64, int64_data=ints)

"""Finding a model's weights, wherever it keeps them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...._meta.naming import Namer
from ...._meta.paths import join
from ...source import StoredTensor
from ..protos.values import is_shape_like
from .nodes import nodes_of, require_text
from .scales import Scope
from .tensors import meta_of_tensor

# AttributeProto's types
_TENSOR, _TENSORS, _SPARSE, _SPARSES = 4, 9, 11, 12
_FLOAT, _INT64 = 1, 7  # TensorProto's


class Weight(NamedTuple):
    """`name` is the one that its own graph knows it by. The entry's key is unique in the model."""

    name: str
    entry: StoredTensor


def weights_in(model: Any, root: Scope) -> dict[Scope, list[Weight]]:
    """The weights of each graph, from the main one on, and of each function."""
    found: dict[Scope, list[Weight]] = {}
    # The main graph's names mean what they say, so a weight from elsewhere takes none of them.
    made = (name for node in root.nodes for name in node.outputs)
    unique = Namer([*(value.name for value in root.graph.input), *made])

    def add(scope: Scope, place: str, prefix: str) -> None:
        weights = found[scope] = []
        for name, tensor in dict(_tensors_in(scope)).items():
            require_text([name])
            key = join(prefix, name)
            if scope is not root:
                key = unique(join(place, name) if key in unique.repeats else key)
            unique.repeats.setdefault(key, 0)
            meta = meta_of_tensor(tensor, key)
            weights.append(Weight(name, StoredTensor(key, meta, scope.values.data(tensor, meta))))
        for node in scope.nodes:
            for index, body in enumerate(scope.bodies_of(node)):
                add(body, join(place, node.name or node.type, str(index)), prefix)

    add(root, "", "")
    for label, graph in _detached_graphs(model):
        add(Scope(graph, nodes_of(graph), None, root.opset, root.values), label, label)
    return found


def _detached_graphs(model: Any) -> Iterator[tuple[str, Any]]:
    """The functions and the training steps, which are no subgraph of any node."""
    for function in model.functions:
        require_text([function.name])
        graph = type(model.graph)(node=function.node)
        graph.node.add(name="defaults", attribute=function.attribute_proto)
        yield function.name, graph
    for training in model.training_info:
        yield "training/initialization", training.initialization
        yield "training/algorithm", training.algorithm


def _tensors_in(scope: Scope) -> Iterator[tuple[str, Any]]:
    yield from ((tensor.name, tensor) for tensor in scope.graph.initializer)
    yield from ((sparse.values.name, sparse) for sparse in scope.graph.sparse_initializer)
    # Some exporters keep weights in attributes, among the scalars and the shapes.
    for order, node in enumerate(scope.nodes):
        is_constant = node.type == "Constant" and any(node.outputs[:1])
        has_lists = is_constant or node.domain == "ai.onnx.ml"
        for entry in node.proto.attribute if node.type != "ConstantOfShape" else ():
            for suffix, tensor in _held_by(entry, has_lists):
                owner = node.name or f"{node.type}_{order}"
                name = node.outputs[0] if is_constant else f"{owner}/{entry.name}{suffix}"
                if tensor.dims and not is_shape_like(meta_of_tensor(tensor, ""), "int64"):
                    yield name, tensor


def _held_by(attribute: Any, has_lists: bool) -> list[tuple[str, Any]]:
    """An attribute's tensors, each with a suffix to its name. With `has_lists`, a list is one."""
    kind = attribute.type
    if kind in (_TENSOR, _SPARSE):
        return [("", attribute.t if kind == _TENSOR else attribute.sparse_tensor)]
    if kind in (_TENSORS, _SPARSES):
        tensors = [*attribute.tensors, *attribute.sparse_tensors]
        return [(f"/{index}", tensor) for index, tensor in enumerate(tensors)]
    if has_lists and (floats := attribute.floats):
        return [("", type(attribute.t)(dims=[len(floats)], data_type=_FLOAT, float_data=floats))]
    if has_lists and (ints := attribute.ints):
        return [("", type(attribute.t)(dims=[len(ints)], data_type=_INT64, int64_data=ints))]
    return []

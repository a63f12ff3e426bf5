"""From an ONNX file to its graph."""

import collections
import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._meta.dtypes import BY_NAME, BY_ONNX
from ..._meta.errors import ReadError, import_extra
from ..._meta.flops import total
from ..._meta.graph import GraphMeta, OperationMeta
from ..._meta.naming import Namer
from ..._meta.shapes import Dim
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered, assemble
from ..stored import Contents, Options
from .dim_names import dims_for
from .flops import flops_of
from .functions import Functions
from .nodes import nodes_of, require_text, subgraphs_of
from .scales import Scope, with_quantization

# Inference reads the values of small tensors only: shapes, axes and the like.
_LARGEST_KEPT = 1024
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_UNKNOWN = TensorMeta(None, None)


def read_file(path: Path, _: Options) -> Contents:
    onnx = import_extra("onnx", "onnx")
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ReadError("it is truncated, or is no ONNX model") from None
    # A cut between two fields still decodes, but the operator sets come after the graph.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise ReadError("it is truncated, or is no ONNX model: it lacks a graph or operator sets")

    scope = _scope_of(model)
    scopes = list(scope.walk())
    spellings = [
        dim.dim_param
        for each in scopes
        for value in (*each.graph.input, *each.graph.output, *each.graph.value_info)
        for dim in value.type.tensor_type.shape.dim
    ]
    require_text(spellings)
    # Inference gives up at an operator of a domain that the model has not imported.
    domains = {node.domain for each in scopes for node in each.nodes}
    for domain in sorted(domains - {"", *(entry.domain for entry in model.opset_import)}):
        model.opset_import.add(domain=domain, version=1)
    # Inference copies the whole model twice, so it gets none of the weights.
    for each in scopes:
        for tensor in each.graph.initializer:
            if math.prod(tensor.dims) > _LARGEST_KEPT:
                for field in _DATA_FIELDS:
                    tensor.ClearField(field)
    functions = Functions(model)
    types, opened = _Types(dims_for(spellings), functions), None
    if (copy := functions.opened_in(model)) is not None:
        copy_scope = _scope_of(copy)
        opened = types.graph(_inferred(copy), copy_scope, {}, None)
    return Contents.described(types.graph(_inferred(model), scope, {}, opened))


def _scope_of(model: Any) -> Scope:
    versions = (x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
    return Scope(model.graph, nodes_of(model.graph), None, max(versions, default=1))


def _inferred(model: Any) -> Any:
    """The graph with inferred types. If that fails, those that the file states are all there is."""
    from onnx import checker, shape_inference

    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    return model.graph


class _Types:
    """Turns inferred graphs into metas. A dim name that inference invented is an unknown dim."""

    def __init__(self, dims: dict[str, Dim], functions: Functions) -> None:
        self.dims, self.functions = dims, functions
        self.known: dict[bytes, TensorMeta] = {}

    def graph(
        self, graph: Any, scope: Scope, outer: Mapping[str, TensorMeta], opened: GraphMeta | None
    ) -> GraphMeta:
        """`opened` is the same graph, with each function's operations in place of its call."""
        tensors = self._tensors(graph, scope, outer)
        stored = [tensor.name for tensor in graph.initializer]
        stored += [sparse.values.name for sparse in graph.sparse_initializer]
        # Some exporters keep weights in Constant nodes, among the scalars and the int64 shapes.
        made = (
            tensors.get(name)
            for node in scope.nodes
            if node.type == "Constant"
            for name in node.outputs
        )
        stored += [
            meta.name for meta in made if meta and meta.shape and meta.dtype is not BY_NAME["int64"]
        ]
        visible = collections.ChainMap(tensors, outer)  # type: ignore[arg-type]

        def metas(names: list[str]) -> tuple[TensorMeta | None, ...]:
            return tuple(
                [
                    (tensors.get(n) or outer.get(n) or altered(_UNKNOWN, name=n)) if n else None
                    for n in names
                ]
            )

        names = [node.name for node in scope.nodes]
        unique, unclaimed = Namer(names), set(names) - {""}
        operations, start = [], 0
        for order, (node, name) in enumerate(zip(scope.nodes, names, strict=True)):
            is_call, twins = self.functions.is_call(node.proto), None
            if opened is not None:
                stop = start + self.functions.width(node.proto)
                twins, start = opened.operations[start:stop], stop
            bodies = []
            for at, inner in enumerate(scope.bodies_of(node)):
                body = list(subgraphs_of(graph.node[order]))[at]
                twin = twins[0].subgraphs[at] if twins and not is_call else None
                bodies.append(self.graph(body, inner, visible, twin))
            sides = metas(node.inputs), metas(node.outputs)
            if is_call:
                flops = None if twins is None else total(twin.flops for twin in twins)
            else:
                flops = flops_of(node, scope, *sides, bodies)
            operations.append(
                assemble(
                    OperationMeta,
                    inputs=sides[0],
                    outputs=sides[1],
                    name=name if name in unclaimed else unique(name or f"{node.type}_{order}"),
                    type=node.type,
                    order=order,
                    subgraphs=tuple(bodies),
                    flops=flops,
                )
            )
            unclaimed.discard(name)

        def tree(names: list[str]) -> Any:
            return collections.OrderedDict(zip(names, metas(names), strict=True))

        inputs = [value.name for value in graph.input if not tensors[value.name].const]
        outputs = [value.name for value in graph.output]
        return GraphMeta(
            tree(inputs), tree(outputs), operations, constants=tree(stored), name=graph.name or None
        )

    def _tensors(
        self, graph: Any, scope: Scope, outer: Mapping[str, TensorMeta]
    ) -> dict[str, TensorMeta]:
        tensors: dict[str, TensorMeta] = {}
        for value in (*graph.value_info, *graph.output, *graph.input):
            meta, name = self._type(value.type), value.name
            if meta.shape is not None or name not in tensors:
                tensors[name] = altered(meta, name=name)
        for node in scope.nodes:
            if node.type == "Constant" and node.outputs and node.outputs[0] in tensors:
                tensors[node.outputs[0]] = altered(tensors[node.outputs[0]], const=True)
        sparse = [(entry.values, entry.dims) for entry in graph.sparse_initializer]
        for tensor, dims in [*((tensor, tensor.dims) for tensor in graph.initializer), *sparse]:
            dtype = BY_ONNX.get(tensor.data_type)
            tensors[tensor.name] = TensorMeta(tuple(dims), dtype, name=tensor.name, const=True)
        for name, stored in scope.quantized.items():
            if plain := tensors.get(name) or outer.get(name):
                tensors[name] = with_quantization(plain, stored)
        return tensors

    def _type(self, proto: Any) -> TensorMeta:
        key = proto.SerializeToString()
        if key not in self.known:
            tensor = (
                proto.sparse_tensor_type
                if proto.HasField("sparse_tensor_type")
                else proto.tensor_type
            )
            shape = list(map(self._dim, tensor.shape.dim)) if tensor.HasField("shape") else None
            self.known[key] = TensorMeta(shape, BY_ONNX.get(tensor.elem_type))
        return self.known[key]

    def _dim(self, dim: Any) -> Dim:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return self.dims.get(dim.dim_param)

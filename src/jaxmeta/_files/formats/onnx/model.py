"""From an ONNX file to its graph."""

import collections
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...._meta.dtypes import BY_ONNX
from ...._meta.errors import ReadError, import_extra
from ...._meta.flops import total
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.naming import Namer
from ...._meta.shapes import Dim
from ...._meta.tensor import TensorMeta
from ...._meta.value import altered, assemble
from ...source import ReadOptions, Source
from ..protos.skimming import Skimmed
from .dim_names import clear_placeholders, dims_for
from .flops import flops_of
from .functions import Functions
from .nodes import nodes_of, subgraphs_of
from .scales import Scope, counted_with, with_quantization
from .tensors import SCHEMA, Values, meta_of_tensor
from .weights import Weight, weights_in

_UNKNOWN = TensorMeta(None, None)


def read_file(path: Path, options: ReadOptions) -> Source:
    onnx = import_extra("onnx", "onnx")
    skimmed = Skimmed(path, SCHEMA)
    model = skimmed.parse_into(onnx.ModelProto(), "model", "ONNX model")
    # A cut between two fields still decodes, but the operator sets come after the graph.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise ReadError("it is truncated, or is no ONNX model: it lacks a graph or operator sets")

    values = Values(skimmed, options.fetch_beside)
    scope = _scope_of(model, values)
    scopes, weights = list(scope.walk()), weights_in(model, scope)
    graphs = (each.graph for each in scopes)
    typed = [listed for g in graphs for listed in (g.input, g.output, g.value_info)]
    typed += [function.value_info for function in model.functions]
    dims = dims_for(clear_placeholders(value for listed in typed for value in listed))
    # Inference gives up at an operator of a domain that the model has not imported.
    domains = {node.domain for each in scopes for node in each.nodes}
    for domain in sorted(domains - {"", *(entry.domain for entry in model.opset_import)}):
        model.opset_import.add(domain=domain, version=1)
    functions, opened = Functions(model), None
    if (copy := functions.opened_in(model)) is not None:
        copy_scope = _scope_of(copy, values)
        opened = _Types(dims, functions, {}).graph(_inferred(copy), copy_scope, {}, None)
    graph = _Types(dims, functions, weights).graph(_inferred(model), scope, {}, opened)
    return Source([weight.entry for listed in weights.values() for weight in listed], graph)


def _scope_of(model: Any, values: Values) -> Scope:
    versions = (x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
    return Scope(model.graph, nodes_of(model.graph), None, max(versions, default=1), values)


def _inferred(model: Any) -> Any:
    """The graph with inferred types. If that fails, those that the file states are all there is."""
    from onnx import checker, shape_inference

    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    return model.graph


class _Types:
    """Turns inferred graphs into metas. A dim name that inference invented is an unknown dim."""

    def __init__(
        self, dims: dict[str, Dim], functions: Functions, weights: Mapping[Scope, list[Weight]]
    ) -> None:
        self.dims, self.functions, self.weights = dims, functions, weights
        self.quantized: dict[tuple[Scope, str], TensorMeta] = {}
        self.scales: set[tuple[Scope, str]] = set()
        self.known: dict[bytes, TensorMeta] = {}

    def graph(
        self, graph: Any, scope: Scope, outer: Mapping[str, TensorMeta], opened: GraphMeta | None
    ) -> GraphMeta:
        """`opened` is the same graph, with each function's operations in place of its call."""
        tensors = self._tensors(graph, scope, outer)
        for name, _ in self.weights.get(scope, ()):
            if name in tensors and tensors[name].quant:
                self.quantized[scope, name] = tensors[name]
                self.scales.update(counted_with(tensors[name], scope.quantized[name]))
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
        constants = self._constants(scope)
        return GraphMeta(
            tree(inputs), tree(outputs), operations, constants=constants, name=graph.name or None
        )

    def _constants(self, scope: Scope) -> Any:
        """A subgraph's own weights, or all the model's, less the scales that others count."""
        is_main = scope is next(iter(self.weights), None)
        constants = collections.OrderedDict()
        for owner in self.weights if is_main else [scope]:
            for name, entry in self.weights.get(owner, ()):
                if (owner, name) not in self.scales:
                    key = entry.key if is_main else name
                    meta = self.quantized.get((owner, name), entry.meta)
                    constants[key] = altered(meta, name=key)
        return constants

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
        tensors.update((x.name, meta_of_tensor(x, x.name)) for x in graph.initializer)
        for sparse in graph.sparse_initializer:
            tensors[sparse.values.name] = meta_of_tensor(sparse, sparse.values.name)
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

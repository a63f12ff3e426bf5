"""From an ONNX file to its graph and its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...._meta.errors import ReadError, import_extra
from ...source import ReadOptions, Source
from ..protos.skimming import SkimmedFile
from .dim_names import clear_placeholders, dims_for
from .functions import LocalFunctions
from .graphs import OnnxGraphConverter
from .nodes import STANDARD_DOMAINS, nodes_of
from .scopes import GraphScope
from .tensors import SCHEMA, OnnxTensorReader
from .weights import weights_in

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, ValueInfoProto


def read_file(path: Path, options: ReadOptions) -> Source:
    onnx = import_extra("onnx", "onnx")
    skimmed = SkimmedFile(path, SCHEMA)
    model: ModelProto = skimmed.parse_into(onnx.ModelProto(), "model", "an ONNX model")
    # A file that was cut between two fields still parses. The operator sets are stored after the
    # graph, so such a file lacks them.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise ReadError(
            "it is truncated, or is not an ONNX model: it lacks a graph or operator sets"
        )

    reader = OnnxTensorReader(skimmed, options.fetch_beside)
    main = _main_scope(model, reader)
    weights = weights_in(model, main)
    dims = dims_for(clear_placeholders(_typed_values(model, main)))
    _import_used_domains(model, main)

    functions = LocalFunctions(model)
    inlined_model = functions.inlined_model()
    inlined = None
    if inlined_model is not None:
        inlined_scope = _main_scope(inlined_model, reader)
        converter = OnnxGraphConverter(dims, functions, weights={})
        inlined = converter.convert(_infer_shapes(inlined_model), inlined_scope)
    converter = OnnxGraphConverter(dims, functions, weights)
    graph = converter.convert(_infer_shapes(model), main, inlined)

    tensors = []
    for weights_of_graph in weights.values():
        for weight in weights_of_graph:
            tensors.append(weight.stored)
    return Source(tensors, graph)


def _main_scope(model: ModelProto, reader: OnnxTensorReader) -> GraphScope:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    return GraphScope(model.graph, nodes_of(model.graph), max(versions, default=1), reader)


def _typed_values(model: ModelProto, main: GraphScope) -> Iterator[ValueInfoProto]:
    """Every value whose type the file states, in a graph or in a function."""
    for scope in main.walk():
        yield from scope.graph.input
        yield from scope.graph.output
        yield from scope.graph.value_info
    for function in model.functions:
        yield from function.value_info


def _import_used_domains(model: ModelProto, main: GraphScope) -> None:
    """Shape inference gives up at an operator whose domain the model has not imported."""
    used: set[str] = set()
    for scope in main.walk():
        used.update(node.domain for node in scope.nodes)
    imported = {entry.domain for entry in model.opset_import}
    for domain in sorted(used - imported - {""}):
        model.opset_import.add(domain=domain, version=1)


def _infer_shapes(model: ModelProto) -> GraphProto:
    """The graph with inferred types, or with only those that the file states if inference fails."""
    from onnx import checker, shape_inference

    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    return model.graph

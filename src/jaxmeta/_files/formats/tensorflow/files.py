"""From a frozen graph, a SavedModel or a folder of its versions to a `Source`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ...._meta.errors import ReadError, import_extra, suggestions
from ...._meta.graph import GraphMeta
from ...errors import reading
from ...file import require_file
from ...source import ReadOptions, Source, StoredTensor
from ..orbax.paths import StorePath
from ..protos.skimming import SkimmedFile
from .constants import (
    SCHEMA,
    constants_among,
    weights_among,
    weights_in_functions,
    with_placeholders,
)
from .graphs import ImportedGraphDef, NoGraphError
from .nodes import VARIABLE_TYPES, needed_nodes
from .variables import INDEX, variables_in

if TYPE_CHECKING:
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef

SAVED_MODEL = "saved_model.pb"
_DEFAULT_SIGNATURE = "serving_default"


def read_graph_def(path: Path, options: ReadOptions) -> Source:
    tf = import_extra("tensorflow", "tensorflow")
    skimmed = SkimmedFile(path, SCHEMA)
    definition = skimmed.parse_into(tf.compat.v1.GraphDef(), "graph", "a GraphDef")
    nodes = definition.node
    if not nodes or not all(node.name and node.op for node in nodes):
        raise ReadError("it is not a GraphDef: it has no nodes, or one with no name or type")
    try:
        graph = ImportedGraphDef(with_placeholders(skimmed, definition)).frozen_graph(path.stem)
    except NoGraphError:
        if options.needs_graph:
            raise
        graph = None
    tensors = list(constants_among(skimmed, nodes))
    tensors += weights_in_functions(skimmed, definition, nodes)
    return Source(tensors, graph)


def read_versions(folder: StorePath, options: ReadOptions) -> Source | None:
    """The highest of a folder's numbered versions, which is what TensorFlow Serving takes."""
    # TensorFlow's files are only read from this machine.
    if not isinstance(folder, Path) or (folder / SAVED_MODEL).exists():
        return None
    names_by_version: dict[int, list[str]] = {}
    has_model = False
    for child in folder.iterdir():
        if child.name.isdecimal() and child.is_dir():
            names_by_version.setdefault(int(child.name), []).append(child.name)
            has_model = has_model or (child / SAVED_MODEL).exists()
    if not has_model:
        return None

    newest = sorted(names_by_version[max(names_by_version)])
    if len(newest) > 1:
        raise ReadError(f"{' and '.join(newest)} are the same version; name one of them")
    file = folder / newest[0] / SAVED_MODEL
    if not file.exists():
        raise ReadError(f"its newest version, {newest[0]}, has no {SAVED_MODEL}; name an older one")
    with reading(file):
        require_file(file)
        return read_saved_model(file, options)


def read_saved_model(path: Path, options: ReadOptions) -> Source:
    import_extra("tensorflow", "tensorflow")
    from tensorflow.core.protobuf import saved_model_pb2

    skimmed = SkimmedFile(path, SCHEMA)
    model = skimmed.parse_into(saved_model_pb2.SavedModel(), "saved_model", "a SavedModel")
    # The one tagged "serve" is sorted last. It gives the weights, and wins a signature's name.
    meta_graphs = sorted(model.meta_graphs, key=lambda each: "serve" in each.meta_info_def.tags)
    if not meta_graphs or not meta_graphs[-1].graph_def.node:
        raise ReadError("it is truncated, or is not a SavedModel: it has no graph")
    try:
        graph = _signature_graph(skimmed, meta_graphs, options.signature)
    except NoGraphError:
        if options.needs_graph or options.signature is not None:
            raise
        graph = None
    if graph is not None and options.needs_graph:
        return Source.described(graph)

    served = meta_graphs[-1]
    constants = _constant_weights(skimmed, served)
    if (path.parent / INDEX).exists():
        return Source([*variables_in(path.parent), *constants], graph)
    has_variables = any(node.op in VARIABLE_TYPES for node in served.graph_def.node)
    if has_variables and served.HasField("saver_def"):
        raise ReadError(
            f"it has variables, but {INDEX} is missing; restore that file, "
            "or call read_graph, which does not need it"
        )
    return Source(constants, graph)


def _constant_weights(skimmed: SkimmedFile, meta_graph: MetaGraphDef) -> list[StoredTensor]:
    """The weights in the constants that any signature's outputs depend on."""
    output_names = []
    for signature in _signatures_of(meta_graph).values():
        for output in signature.outputs.values():
            output_names.append(output.name)
    nodes = needed_nodes(meta_graph.graph_def, output_names)
    weights = list(weights_among(skimmed, nodes))
    weights += weights_in_functions(skimmed, meta_graph.graph_def, nodes)
    return weights


def _signatures_of(meta_graph: MetaGraphDef) -> dict[str, SignatureDef]:
    """The model's signatures, without those that TensorFlow adds for its own use."""
    signatures = {}
    for name, signature in meta_graph.signature_def.items():
        if not name.startswith("__saved_model_"):
            signatures[name] = signature
    return signatures


def _signature_graph(
    skimmed: SkimmedFile, meta_graphs: list[MetaGraphDef], wanted: str | None
) -> GraphMeta:
    owners = {}
    for meta_graph in meta_graphs:
        for name in _signatures_of(meta_graph):
            owners[name] = meta_graph
    name = _choose_signature(list(owners), wanted)
    definition = owners[name].graph_def
    signature = owners[name].signature_def[name]

    imported = ImportedGraphDef(with_placeholders(skimmed, definition))
    declared = [*signature.inputs.values(), *signature.outputs.values()]
    nodes = needed_nodes(definition, [info.name for info in declared])
    return imported.signature_graph(signature, {node.name for node in nodes}, name)


def _choose_signature(names: list[str], wanted: str | None) -> str:
    if not names:
        raise NoGraphError("it has no signatures; save the model with signatures=")
    if wanted is None:
        if len(names) == 1:
            return names[0]
        wanted = _DEFAULT_SIGNATURE
    if wanted not in names:
        raise NoGraphError(
            f"it has no signature {wanted!r}; pass one of {sorted(names)} as signature="
            + suggestions(wanted, names)
        )
    return wanted

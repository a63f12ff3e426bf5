"""From a frozen graph, a SavedModel or a folder of its versions to the contents."""

from pathlib import Path
from typing import Any

from ...._meta.errors import ReadError, import_extra, suggestions
from ...._meta.graph import GraphMeta
from ...errors import reading
from ...file import require_file
from ...source import ReadOptions, Source
from ..protos.skimming import Skimmed
from .constants import SCHEMA, Constants, is_weight
from .graphs import NoGraphError, Reader, by_name, type_of
from .nodes import VARIABLES, needed_nodes
from .variables import INDEX, variables_in

SAVED_MODEL = "saved_model.pb"
_DEFAULT_SIGNATURE = "serving_default"


def read_graph_def(path: Path, options: ReadOptions) -> Source:
    tf = import_extra("tensorflow", "tensorflow")
    skimmed = Skimmed(path, SCHEMA)
    definition = skimmed.parse_into(tf.compat.v1.GraphDef(), "graph", "GraphDef")
    if not definition.node or not all(node.name and node.op for node in definition.node):
        raise ReadError("it is no GraphDef: it has no nodes, or one with no name or type")
    constants = Constants(tf, skimmed)
    try:
        graph = _frozen_graph(Reader(tf, constants.stand_in(definition)), path.stem)
    except NoGraphError:
        if options.needs_graph:
            raise
        graph = None
    nodes = definition.node
    return Source([*constants.among(nodes), *constants.in_functions(definition, nodes)], graph)


def _frozen_graph(reader: Reader, name: str) -> GraphMeta:
    operations = reader.graph.get_operations()
    # A GraphDef declares neither, so inputs are placeholders and outputs are what nothing reads.
    inputs = [op.outputs[0] for op in operations if type_of(op) == "Placeholder"]
    awaited = {before.name for op in operations for before in op.control_inputs}
    last = [op for op in operations if not any(tensor.consumers() for tensor in op.outputs)]
    outputs = [tensor for op in last if op.name not in awaited for tensor in op.outputs]
    return reader.convert(operations, by_name(inputs), by_name(outputs), name)


def read_versions(folder: Path, options: ReadOptions) -> Source | None:
    """The highest of a folder's numbered versions, which is what TensorFlow Serving takes."""
    if (folder / SAVED_MODEL).exists():
        return None
    versions = [child for child in folder.iterdir() if child.name.isdecimal() and child.is_dir()]
    if not any((version / SAVED_MODEL).exists() for version in versions):
        return None
    highest = max(int(version.name) for version in versions)
    newest = sorted(version.name for version in versions if int(version.name) == highest)
    if len(newest) > 1:
        raise ReadError(f"{' and '.join(newest)} are the same version; name one of them")
    file = folder / newest[0] / SAVED_MODEL
    if not file.exists():
        raise ReadError(f"its newest version, {newest[0]}, has no {SAVED_MODEL}; name an older one")
    with reading(file):
        require_file(file)
        return read_saved_model(file, options)


def read_saved_model(path: Path, options: ReadOptions) -> Source:
    tf = import_extra("tensorflow", "tensorflow")
    from tensorflow.core.protobuf import saved_model_pb2

    skimmed = Skimmed(path, SCHEMA)
    model = skimmed.parse_into(saved_model_pb2.SavedModel(), "saved_model", "SavedModel")
    # The one for serving comes last, and so prevails.
    meta_graphs = sorted(model.meta_graphs, key=lambda g: "serve" in g.meta_info_def.tags)
    if not meta_graphs or not meta_graphs[-1].graph_def.node:
        raise ReadError("it is truncated, or is no SavedModel: it has no graph")
    constants = Constants(tf, skimmed)
    try:
        graph = _signature_graph(constants, meta_graphs, options.signature)
    except NoGraphError:
        if options.needs_graph or options.signature is not None:
            raise
        graph = None
    if graph and options.needs_graph:
        return Source.described(graph)
    served = meta_graphs[-1]
    outputs = (x.name for entry in _signatures(served).values() for x in entry.outputs.values())
    nodes = needed_nodes(served.graph_def, outputs)
    stored = [*filter(is_weight, constants.among(nodes))]
    stored += constants.in_functions(served.graph_def, nodes)
    if (path.parent / INDEX).exists():
        return Source([*variables_in(tf, path.parent), *stored], graph)
    if served.HasField("saver_def") and any(x.op in VARIABLES for x in served.graph_def.node):
        raise ReadError(f"it has variables, and {INDEX} is missing; read_graph does without it")
    return Source(stored, graph)


def _signatures(meta_graph: Any) -> dict[str, Any]:
    entries = meta_graph.signature_def.items()
    return {key: entry for key, entry in entries if not key.startswith("__saved_model_")}


def _signature_graph(
    constants: Constants, meta_graphs: list[Any], signature: str | None
) -> GraphMeta:
    offered = {key: meta_graph for meta_graph in meta_graphs for key in _signatures(meta_graph)}
    if not offered:
        raise NoGraphError("it has no signatures; save the model with signatures=")
    if signature is None:
        signature = next(iter(offered)) if len(offered) == 1 else _DEFAULT_SIGNATURE
    if signature not in offered:
        raise NoGraphError(
            f"it has no signature {signature!r}; pass one of {sorted(offered)} as signature="
            + suggestions(signature, offered)
        )
    definition, entry = offered[signature].graph_def, offered[signature].signature_def[signature]
    reader = Reader(constants.tf, constants.stand_in(definition))
    inputs, outputs = reader.declared(entry.inputs), reader.declared(entry.outputs)
    ends = (info.name for info in (*entry.inputs.values(), *entry.outputs.values()))
    needed = {node.name for node in needed_nodes(definition, ends)}
    operations = [op for op in reader.graph.get_operations() if op.name in needed]
    return reader.convert(operations, inputs, outputs, signature, with_variables=True)

"""From a frozen graph or a SavedModel to its contents."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..._meta.errors import ReadError, import_extra, suggestions
from ..stored import Contents, Options
from .graphs import Reader, by_name

SAVED_MODEL = "saved_model.pb"
_DEFAULT_SIGNATURE = "serving_default"


def read_graph_def(path: Path, _: Options) -> Contents:
    tf = import_extra("tensorflow", "tensorflow")
    definition = _parse(tf.compat.v1.GraphDef(), path, "GraphDef")
    if not definition.node:
        raise ReadError("it is no GraphDef: it has no nodes")
    reader = Reader(tf, definition)
    operations = reader.graph.get_operations()
    # A GraphDef declares neither, so inputs are placeholders and outputs are what nothing reads.
    inputs = [op.outputs[0] for op in operations if op.type == "Placeholder"]
    awaited = {before.name for op in operations for before in op.control_inputs}
    last = [op for op in operations if not any(tensor.consumers() for tensor in op.outputs)]
    outputs = [tensor for op in last if op.name not in awaited for tensor in op.outputs]
    graph = reader.convert(operations, by_name(inputs), by_name(outputs), path.stem)
    return Contents.described(graph)


def read_saved_model(path: Path, options: Options) -> Contents:
    tf = import_extra("tensorflow", "tensorflow")
    from tensorflow.core.protobuf import saved_model_pb2

    model = _parse(saved_model_pb2.SavedModel(), path, "SavedModel")
    offered = {
        key: (meta_graph, entry)
        for meta_graph in sorted(model.meta_graphs, key=lambda g: "serve" in g.meta_info_def.tags)
        for key, entry in meta_graph.signature_def.items()
        if not key.startswith("__saved_model_")
    }
    if not offered:
        raise ReadError("it has no signatures; save the model with signatures=")
    signature = options.signature
    if signature is None:
        signature = next(iter(offered)) if len(offered) == 1 else _DEFAULT_SIGNATURE
    if signature not in offered:
        raise ReadError(
            f"it has no signature {signature!r}; pass one of {sorted(offered)} as signature="
            + suggestions(signature, offered)
        )
    meta_graph, entry = offered[signature]
    reader = Reader(tf, meta_graph.graph_def)
    inputs, outputs = reader.declared(entry.inputs), reader.declared(entry.outputs)
    needed = _ancestors(tensor.op for tensor in outputs.values() if tensor is not None)
    needed |= {tensor.op.name for tensor in inputs.values() if tensor is not None}
    operations = [op for op in reader.graph.get_operations() if op.name in needed]
    graph = reader.convert(operations, inputs, outputs, signature, with_variables=True)
    return Contents.described(graph)


def _parse(message: Any, path: Path, kind: str) -> Any:
    from google.protobuf.message import DecodeError

    try:
        message.ParseFromString(path.read_bytes())
    except DecodeError:
        raise ReadError(f"it is truncated, or is no {kind}") from None
    return message


def _ancestors(operations: Iterable[Any]) -> set[str]:
    waiting, found = list(operations), set()
    while waiting:
        operation = waiting.pop()
        if operation.name not in found:
            found.add(operation.name)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return found

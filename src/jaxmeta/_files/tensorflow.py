"""TensorFlow's frozen graphs and SavedModels."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .._meta.dtypes import BY_NAME
from .._meta.errors import ReadError, import_extra, suggestions
from .._meta.graph import GraphMeta, OperationMeta
from .._meta.tensor import TensorMeta
from .stored import Contents, Options

SAVED_MODEL = "saved_model.pb"
_DEFAULT_SIGNATURE = "serving_default"
_VARIABLES = ("VarHandleOp", "VariableV2")
_MAX_CALL_DEPTH = 64


def read_graph_def(path: Path, _: Options) -> Contents:
    tf = import_extra("tensorflow", "tensorflow")
    definition = _parse(tf.compat.v1.GraphDef(), path, "GraphDef")
    if not definition.node:
        raise ReadError("it is no GraphDef: it has no nodes")
    reader = _Reader(tf, definition)
    operations = reader.graph.get_operations()
    # A GraphDef declares neither, so inputs are placeholders and outputs are what nothing reads.
    inputs = [op.outputs[0] for op in operations if op.type == "Placeholder"]
    awaited = {before.name for op in operations for before in op.control_inputs}
    last = [op for op in operations if not any(tensor.consumers() for tensor in op.outputs)]
    outputs = [tensor for op in last if op.name not in awaited for tensor in op.outputs]
    graph = reader.convert(operations, _by_name(inputs), _by_name(outputs), path.stem)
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
    reader = _Reader(tf, meta_graph.graph_def)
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


def _by_name(tensors: Iterable[Any]) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in tensors}


def _ancestors(operations: Iterable[Any]) -> set[str]:
    waiting, found = list(operations), set()
    while waiting:
        operation = waiting.pop()
        if operation.name not in found:
            found.add(operation.name)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return found


class _Reader:
    """A GraphDef, imported for TensorFlow's shape inference, and never run."""

    def __init__(self, tf: Any, definition: Any) -> None:
        self.tf, self.graph = tf, tf.Graph()
        self.library = {
            function.signature.name: function for function in definition.library.function
        }
        self.functions: dict[str, GraphMeta | None] = {}
        self.depth = 0
        try:
            with self.graph.as_default():
                tf.import_graph_def(definition, name="")
        except (ValueError, tf.errors.OpError) as error:
            raise ReadError(f"TensorFlow cannot import its graph: {error}") from None

    def declared(self, infos: Any) -> dict[str, Any]:
        """A signature's tensors by key, with its shapes. A sparse or ragged one is `None`."""
        tensors: dict[str, Any] = dict.fromkeys(sorted(infos))
        for key, info in infos.items():
            if info.name:
                try:
                    tensors[key] = self.graph.get_tensor_by_name(info.name)
                    tensors[key].set_shape(self.tf.TensorShape(info.tensor_shape))
                except (KeyError, ValueError) as error:
                    raise ReadError(f"its signature does not fit its graph: {error}") from None
        return tensors

    def convert(
        self,
        operations: list[Any],
        inputs: Any,
        outputs: Any,
        name: str,
        with_variables: bool = False,
    ) -> GraphMeta:
        metas = {
            tensor.name: _meta(tensor.shape, tensor.dtype, tensor.name, op.type == "Const")
            for op in operations
            for tensor in op.outputs
        }
        constants = collections.OrderedDict((key, m) for key, m in metas.items() if m.const)
        for op in operations:
            if with_variables and op.type in _VARIABLES:
                shape = self.tf.TensorShape(op.get_attr("shape"))
                constants[op.name] = _meta(shape, op.get_attr("dtype"), op.name, True)
        converted = [
            OperationMeta(
                [metas[tensor.name] for tensor in op.inputs],
                [metas[tensor.name] for tensor in op.outputs],
                name=op.name,
                type=op.type,
                order=order,
                subgraphs=filter(None, map(self._function, _callees(op))) if self.library else (),
            )
            for order, op in enumerate(operations)
        ]

        def tree(tensors: dict[str, Any]) -> Any:
            return collections.OrderedDict(
                (key, TensorMeta(None, None, name=key) if tensor is None else metas[tensor.name])
                for key, tensor in tensors.items()
            )

        return GraphMeta(tree(inputs), tree(outputs), converted, constants=constants, name=name)

    def _function(self, name: str) -> GraphMeta | None:
        """The body of a function, or `None` where it calls itself."""
        # TensorFlow has no public way from a FunctionDef to a graph that does not load the model.
        from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

        if name in self.library and name not in self.functions:
            if self.depth == _MAX_CALL_DEPTH:
                raise ReadError(f"its functions nest over {_MAX_CALL_DEPTH} deep")
            self.functions[name] = None
            try:
                with self.graph.as_default():
                    body = function_def_to_graph(self.library[name])
            except (ValueError, KeyError, self.tf.errors.OpError) as error:
                raise ReadError(f"TensorFlow cannot import its function {name}: {error}") from None
            self.depth += 1
            ends = _by_name(body.inputs), _by_name(body.outputs)
            self.functions[name] = self.convert(body.get_operations(), *ends, name)
            self.depth -= 1
        return self.functions.get(name)


def _callees(operation: Any) -> Iterator[str]:
    yield operation.type
    for _, value in sorted(operation.node_def.attr.items()):
        yield from (function.name for function in (value.func, *value.list.func))


def _meta(shape: Any, dtype: Any, name: str, const: bool) -> TensorMeta:
    # A quantized type, such as qint8, is stored as the plain one.
    plain = BY_NAME.get(dtype.base_dtype.name.removeprefix("q"))
    return TensorMeta(
        None if shape.rank is None else shape.as_list(), plain, name=name, const=const
    )

"""From a GraphDef to its `GraphMeta`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING

from ...._meta.errors import ReadError
from ...._meta.flops import Flops, product
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.tensor import TensorMeta
from .flops import flops_of, inside_control_flow
from .nodes import VARIABLE_TYPES, WAS_CONSTANT, functions_in, meta_from, possible_callees

if TYPE_CHECKING:
    from tensorflow import Operation, Tensor
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

_MAX_CALL_DEPTH = 64


class NoGraphError(ReadError):
    """The file is valid and its tensors can be listed, but its graph cannot be described.

    For example, it has a custom operation, or several signatures of which none was chosen.
    """


class ImportedGraphDef:
    """A GraphDef that TensorFlow has imported in order to infer its shapes. It is never run."""

    def __init__(self, definition: GraphDef) -> None:
        import tensorflow as tf

        self._graph = tf.Graph()
        self._functions = functions_in(definition)
        self._converted_functions: dict[str, GraphMeta | None] = {}
        self._call_depth = 0
        try:
            with self._graph.as_default():
                tf.import_graph_def(definition, name="")
        except (ValueError, tf.errors.OpError) as error:
            self._require_known_types(definition.node)
            raise ReadError(f"TensorFlow cannot import its graph: {error}") from None

    def frozen_graph(self, name: str) -> GraphMeta:
        """The whole graph. Its inputs are the placeholders, and its outputs what nothing uses."""
        operations = self._graph.get_operations()
        control_dependencies = set()
        for operation in operations:
            for predecessor in operation.control_inputs:
                control_dependencies.add(predecessor.name)
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        for operation in operations:
            if _type_of(operation) == "Placeholder":
                inputs.append(operation.outputs[0])
            is_consumed = any(tensor.consumers() for tensor in operation.outputs)
            if not is_consumed and operation.name not in control_dependencies:
                outputs += operation.outputs
        return self._convert(operations, _by_name(inputs), _by_name(outputs), name)

    def signature_graph(self, signature: SignatureDef, needed: Set[str], name: str) -> GraphMeta:
        """The graph of one signature, which is made of the operations named in `needed`."""
        inputs = self._declared_tensors(signature.inputs)
        outputs = self._declared_tensors(signature.outputs)
        operations = [op for op in self._graph.get_operations() if op.name in needed]
        return self._convert(operations, inputs, outputs, name, with_variables=True)

    def _require_known_types(self, nodes: Iterable[NodeDef]) -> None:
        """Refuses a type of operation that TensorFlow lacks, in `nodes` or in any function."""
        import tensorflow as tf

        # `tf.raw_ops` lacks the hidden types, and those of libraries that the user has loaded.
        from tensorflow.python.framework import op_def_registry

        all_nodes = list(nodes)
        for function in self._functions.values():
            all_nodes += function.node_def
        types = {node.op for node in all_nodes} - self._functions.keys()
        unknown = [kind for kind in sorted(types) if op_def_registry.get(kind) is None]
        if unknown:
            raise NoGraphError(
                f"TensorFlow {tf.__version__} lacks its operations {', '.join(unknown)}; "
                "import the package that defines them first"
            ) from None

    def _declared_tensors(self, infos: Mapping[str, TensorInfo]) -> dict[str, Tensor | None]:
        """A signature's inputs or outputs, by key. A sparse or ragged one is `None`."""
        tensors: dict[str, Tensor | None] = dict.fromkeys(sorted(infos))
        for key, info in infos.items():
            if not info.name:
                continue
            try:
                tensors[key] = self._tensor_with_declared_shape(info)
            except (KeyError, ValueError) as error:
                raise ReadError(f"its signature does not fit its graph: {error}") from None
        return tensors

    def _tensor_with_declared_shape(self, info: TensorInfo) -> Tensor:
        import tensorflow as tf

        tensor = self._graph.get_tensor_by_name(info.name)
        declared = tf.TensorShape(info.tensor_shape)
        # Older releases wrote no dims for an unknown shape, which looks like a scalar's. So a
        # scalar is believed only if it was written out and the graph does not contradict it.
        may_be_scalar = info.HasField("tensor_shape") and tensor.shape.rank in (0, None)
        if declared.rank != 0 or may_be_scalar:
            tensor.set_shape(declared)
        return tensor

    def _convert(
        self,
        operations: list[Operation],
        inputs: Mapping[str, Tensor | None],
        outputs: Mapping[str, Tensor | None],
        name: str,
        with_variables: bool = False,
    ) -> GraphMeta:
        metas = {}
        constants = collections.OrderedDict()
        for operation in operations:
            is_constant = _type_of(operation) == "Const"
            for tensor in operation.outputs:
                meta = meta_from(tensor.shape, tensor.dtype, tensor.name, const=is_constant)
                metas[tensor.name] = meta
                if is_constant:
                    constants[tensor.name] = meta
        for operation in operations:
            if with_variables and operation.type in VARIABLE_TYPES:
                shape, dtype = operation.get_attr("shape"), operation.get_attr("dtype")
                constants[operation.name] = meta_from(shape, dtype, operation.name)

        conditional = inside_control_flow(operations)
        converted = []
        for order, operation in enumerate(operations):
            subgraphs, flops = self._subgraphs_and_flops(operation)
            if operation.name in conditional:
                flops = product(None, flops)
            converted.append(
                OperationMeta(
                    [metas[tensor.name] for tensor in operation.inputs],
                    [metas[tensor.name] for tensor in operation.outputs],
                    name=operation.name,
                    type=_type_of(operation),
                    order=order,
                    subgraphs=subgraphs,
                    flops=flops,
                )
            )
        return GraphMeta(
            _metas_of(inputs, metas),
            _metas_of(outputs, metas),
            converted,
            constants=constants,
            name=name,
        )

    def _subgraphs_and_flops(self, operation: Operation) -> tuple[list[GraphMeta], Flops]:
        subgraphs = []
        body_flops: list[Flops] = []
        if self._functions:  # `node_def` is costly, and a frozen graph seldom has functions.
            for name in possible_callees(operation.node_def):
                if name not in self._functions:
                    continue
                body = self._function_graph(name)
                if body is None:
                    body_flops.append(None)
                else:
                    subgraphs.append(body)
                    body_flops.append(body.flops)
        is_function = operation.type in self._functions
        return subgraphs, flops_of(operation, body_flops, is_function=is_function)

    def _function_graph(self, name: str) -> GraphMeta | None:
        """The body of a function, or `None` for a recursive call of it."""
        import tensorflow as tf

        # TensorFlow has no public way from a FunctionDef to a graph that does not load the model.
        from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

        if name in self._converted_functions:
            return self._converted_functions[name]
        if self._call_depth == _MAX_CALL_DEPTH:
            raise ReadError(f"its functions nest over {_MAX_CALL_DEPTH} deep")
        self._converted_functions[name] = None  # A recursive call finds this.
        try:
            with self._graph.as_default():
                body = function_def_to_graph(self._functions[name])
        except (ValueError, KeyError, tf.errors.OpError) as error:
            self._require_known_types(())
            raise ReadError(f"TensorFlow cannot import its function {name}: {error}") from None
        inputs, outputs = _by_name(body.inputs), _by_name(body.outputs)
        self._call_depth += 1
        graph = self._convert(body.get_operations(), inputs, outputs, name)
        self._call_depth -= 1
        self._converted_functions[name] = graph
        return graph


def _type_of(operation: Operation) -> str:
    """The type that the file gives it, before `with_placeholders` replaced the large constants."""
    if operation.type == "Placeholder" and WAS_CONSTANT in operation.node_def.attr:
        return "Const"
    return str(operation.type)


def _by_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in tensors}


def _metas_of(
    tensors: Mapping[str, Tensor | None], metas: Mapping[str, TensorMeta]
) -> Mapping[str, TensorMeta]:
    by_key = collections.OrderedDict()
    for key, tensor in tensors.items():
        if tensor is None:
            by_key[key] = TensorMeta(None, None, name=key)
        else:
            by_key[key] = metas[tensor.name]
    return by_key

"""From a GraphDef to its `GraphMeta`."""

import collections
from collections.abc import Iterable
from typing import Any

from ...._meta.errors import ReadError
from ...._meta.flops import product
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.tensor import TensorMeta
from .flops import flops_of, under_dataflow_control
from .nodes import VARIABLES, WAS_CONSTANT, callees, meta_from

_MAX_CALL_DEPTH = 64


class NoGraphError(ReadError):
    """The file is sound and its tensors can be listed, but it gives no one graph here."""


def type_of(operation: Any) -> str:
    is_stand_in = operation.type == "Placeholder" and WAS_CONSTANT in operation.node_def.attr
    return "Const" if is_stand_in else str(operation.type)


def by_name(tensors: Iterable[Any]) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in tensors}


class Reader:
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
            self._require_known_types(definition.node)
            raise ReadError(f"TensorFlow cannot import its graph: {error}") from None

    def _require_known_types(self, nodes: Iterable[Any]) -> None:
        """Of those nodes, and of the functions'."""
        # `tf.raw_ops` lacks the hidden types, and those of libraries that the user has loaded.
        from tensorflow.python.framework import op_def_registry

        inner = (node for function in self.library.values() for node in function.node_def)
        types = {node.op for node in (*nodes, *inner)} - self.library.keys()
        if lacking := sorted(kind for kind in types if op_def_registry.get(kind) is None):
            raise NoGraphError(
                f"TensorFlow {self.tf.__version__} lacks its operations {', '.join(lacking)}; "
                "import the package that defines them first"
            ) from None

    def declared(self, infos: Any) -> dict[str, Any]:
        """A signature's tensors by key, with its shapes. A sparse or ragged one is `None`."""
        tensors: dict[str, Any] = dict.fromkeys(sorted(infos))
        for key, info in infos.items():
            if info.name:
                try:
                    tensors[key] = self.graph.get_tensor_by_name(info.name)
                    shape = self.tf.TensorShape(info.tensor_shape)
                    # Older releases wrote no dims for a shape that they did not state.
                    if shape.rank != 0 or (
                        info.HasField("tensor_shape") and not tensors[key].shape.rank
                    ):
                        tensors[key].set_shape(shape)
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
            tensor.name: meta_from(
                self.tf, tensor.shape, tensor.dtype, tensor.name, type_of(op) == "Const"
            )
            for op in operations
            for tensor in op.outputs
        }
        constants = collections.OrderedDict((key, m) for key, m in metas.items() if m.const)
        for op in operations:
            if with_variables and op.type in VARIABLES:
                shape, dtype = op.get_attr("shape"), op.get_attr("dtype")
                constants[op.name] = meta_from(self.tf, shape, dtype, op.name)
        controlled, converted = under_dataflow_control(operations), []
        for order, op in enumerate(operations):
            names = callees(op.node_def) if self.library else ()
            bodies = [self._function(name) for name in names if name in self.library]
            counts = [None if body is None else body.flops for body in bodies]
            flops = flops_of(op, counts, is_function=op.type in self.library)
            converted.append(
                OperationMeta(
                    [metas[tensor.name] for tensor in op.inputs],
                    [metas[tensor.name] for tensor in op.outputs],
                    name=op.name,
                    type=type_of(op),
                    order=order,
                    subgraphs=filter(None, bodies),
                    flops=product(None, flops) if op.name in controlled else flops,
                )
            )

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

        if name not in self.functions:
            if self.depth == _MAX_CALL_DEPTH:
                raise ReadError(f"its functions nest over {_MAX_CALL_DEPTH} deep")
            self.functions[name] = None
            try:
                with self.graph.as_default():
                    body = function_def_to_graph(self.library[name])
            except (ValueError, KeyError, self.tf.errors.OpError) as error:
                self._require_known_types(())
                raise ReadError(f"TensorFlow cannot import its function {name}: {error}") from None
            self.depth += 1
            ends = by_name(body.inputs), by_name(body.outputs)
            self.functions[name] = self.convert(body.get_operations(), *ends, name)
            self.depth -= 1
        return self.functions[name]

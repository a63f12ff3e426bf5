"""What a GraphDef's nodes tell without being imported, even if TensorFlow lacks their types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ...._meta.dtypes import BY_NAME
from ...._meta.errors import ReadError
from ...._meta.tensor import TensorMeta

if TYPE_CHECKING:
    from tensorflow import DType, TensorShape
    from tensorflow.core.framework.function_pb2 import FunctionDef
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

VARIABLE_TYPES = ("VarHandleOp", "VariableV2", "Variable")
# The attribute of a placeholder that stands in for a large constant.
WAS_CONSTANT = "_jaxmeta_constant"


def functions_in(definition: GraphDef) -> dict[str, FunctionDef]:
    return {function.signature.name: function for function in definition.library.function}


def possible_callees(node: NodeDef) -> Iterator[str]:
    """Names to look up among the graph's functions: the node's type, and those in attributes."""
    yield node.op
    for _, attribute in sorted(node.attr.items()):
        yield attribute.func.name
        for function in attribute.list.func:
            yield function.name


def needed_nodes(definition: GraphDef, tensor_names: Iterable[str]) -> list[NodeDef]:
    """The nodes that those tensors depend on, their own included, in the file's order."""
    inputs_of = {node.name: node.input for node in definition.node}
    waiting = list(tensor_names)
    needed = set()
    while waiting:
        # An input is "node", "node:1" for a later output, or "^node" for a control dependency.
        name = waiting.pop().removeprefix("^").partition(":")[0]
        if name not in needed:
            needed.add(name)
            waiting += inputs_of.get(name, ())
    return [node for node in definition.node if node.name in needed]


def meta_from(
    shape: TensorShape | TensorShapeProto | list[int],
    dtype: DType | int,
    name: str,
    const: bool = True,
) -> TensorMeta:
    """`shape` and `dtype` are TensorFlow's objects, or the forms that they have in a file."""
    import tensorflow as tf

    try:
        tf_shape = tf.TensorShape(shape)
        tf_dtype = tf.as_dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ReadError(f"TensorFlow cannot describe {name}: {error}") from None
    # A quantized type, such as qint8, is stored as the plain one.
    plain_dtype = BY_NAME.get(tf_dtype.base_dtype.name.removeprefix("q"))
    return TensorMeta(dims_of(tf_shape), plain_dtype, name=name, const=const)


def dims_of(shape: TensorShape) -> tuple[int | None, ...] | None:
    if shape.rank is None:
        return None
    return tuple(shape.as_list())

"""What a GraphDef's nodes tell as they are, with no need for TensorFlow to know their types."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...._meta.dtypes import BY_NAME
from ...._meta.errors import ReadError
from ...._meta.tensor import TensorMeta

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
# The attribute of a placeholder that stands in for a large constant.
WAS_CONSTANT = "_jaxmeta_constant"


def callees(node: Any) -> Iterator[str]:
    """The names that may be those of functions which the node calls."""
    yield node.op
    for _, value in sorted(node.attr.items()):
        yield from (function.name for function in (value.func, *value.list.func))


def needed_nodes(definition: Any, tensors: Iterable[str]) -> list[Any]:
    """The nodes that make the tensors of those names, and all before them, in the file's order."""
    inputs = {node.name: node.input for node in definition.node}
    waiting, found = list(tensors), set()
    while waiting:
        name = waiting.pop().removeprefix("^").partition(":")[0]
        if name not in found:
            found.add(name)
            waiting += inputs.get(name, ())
    return [node for node in definition.node if node.name in found]


def meta_from(tf: Any, shape: Any, dtype: Any, name: str, const: bool = True) -> TensorMeta:
    """`shape` and `dtype` are TensorFlow's objects, or their forms in a file."""
    try:
        shape, dtype = tf.TensorShape(shape), tf.as_dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ReadError(f"TensorFlow cannot describe {name}: {error}") from None
    # A quantized type, such as qint8, is stored as the plain one.
    plain = BY_NAME.get(dtype.base_dtype.name.removeprefix("q"))
    return TensorMeta(
        None if shape.rank is None else shape.as_list(), plain, name=name, const=const
    )

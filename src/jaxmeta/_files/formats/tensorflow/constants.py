"""The values of a GraphDef's constants, found without importing it."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...._meta.dtypes import traits
from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...source import StoredTensor
from ..protos.skimming import Schema, Skimmed
from ..protos.values import Decoded, Located, is_loadable, is_shape_like
from .nodes import WAS_CONSTANT, callees, meta_from

# The numbers are those of TensorFlow's .proto files.
_TENSOR_CONTENT = 4
SCHEMA = Schema(
    {
        "saved_model": {2: "meta_graph"},
        "meta_graph": {2: "graph"},
        "graph": {1: "node", 2: "library"},
        "library": {1: "function"},
        "function": {3: "node"},
        "node": {5: "attribute"},
        "attribute": {2: "value"},
        "value": {8: "tensor"},
    },
    value_fields={_TENSOR_CONTENT},
    mark_field=_TENSOR_CONTENT,
)


class Constants:
    def __init__(self, tf: Any, skimmed: Skimmed) -> None:
        self.tf, self.skimmed = tf, skimmed

    def among(self, nodes: Iterable[Any], prefix: str = "") -> Iterator[StoredTensor]:
        for node in nodes:
            if node.op == "Const":
                if "value" not in node.attr:
                    raise ReadError(f"its constant {node.name!r} has no value")
                yield self._entry(f"{prefix}{node.name}:0", node.attr["value"].tensor)

    def in_functions(self, definition: Any, callers: Iterable[Any]) -> Iterator[StoredTensor]:
        """The weights of the functions that those nodes reach."""
        library = {function.signature.name: function for function in definition.library.function}
        waiting = list(callers) if library else []
        while waiting:
            for name in callees(waiting.pop()):
                if (function := library.pop(name, None)) is not None:
                    waiting += function.node_def
                    yield from filter(is_weight, self.among(function.node_def, f"{name}/"))

    def stand_in(self, definition: Any) -> Any:
        """A copy in which each constant whose values were skimmed is a placeholder."""
        copy = type(definition)()
        copy.CopyFrom(definition)
        for nodes in (copy.node, *(function.node_def for function in copy.library.function)):
            for node in nodes:
                if node.op == "Const" and "value" in node.attr:
                    tensor = node.attr["value"].tensor
                    if self.skimmed.gap(tensor.tensor_content):
                        node.op = "Placeholder"
                        node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
                        node.attr[WAS_CONSTANT].b = True
                        del node.attr["value"]
        return copy

    def _entry(self, key: str, tensor: Any) -> StoredTensor:
        meta = meta_from(self.tf, tensor.tensor_shape, tensor.dtype, key)
        path = self.skimmed.file.path
        if not is_loadable(meta):
            return StoredTensor(key, meta)
        gap = self.skimmed.gap(tensor.tensor_content)
        # TensorFlow gives each element a byte, however few bits it has.
        if gap and gap.values and traits(meta.dtype).bits >= 8:
            place = self.skimmed.file, gap.values.payload, gap.values.stop - gap.values.payload
            return StoredTensor(key, meta, Located(path, meta, lambda: place))
        return StoredTensor(
            key, meta, Decoded(path, meta, functools.partial(self._decoded, tensor))
        )

    def _decoded(self, tensor: Any) -> HostArray:
        gap = self.skimmed.gap(tensor.tensor_content)
        return plain_array(self.tf.make_ndarray(self.skimmed.fill(tensor, gap) if gap else tensor))


def is_weight(entry: StoredTensor) -> bool:
    """Whether a constant is more than one of the scalars, shapes and strings of any graph."""
    meta = entry.meta
    return is_loadable(meta) and meta.size > 1 and not is_shape_like(meta, "int32", "int64")


def plain_array(values: Any) -> HostArray:
    """TensorFlow gives a quantized dtype, such as qint8, as a record of the plain one."""
    array = np.asarray(values)
    return array[array.dtype.names[0]] if array.dtype.names else array

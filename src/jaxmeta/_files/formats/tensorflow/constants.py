"""The values of a GraphDef's constants, found without importing it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ...._meta.dtypes import traits
from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...._meta.tensor import known_dtype
from ...source import StoredTensor
from ..protos.skimming import SkimmedFile, SkimSchema
from ..protos.values import LazyRawTensor, LibraryDecodedTensor, is_loadable, is_shape_like
from .nodes import WAS_CONSTANT, functions_in, meta_from, possible_callees

if TYPE_CHECKING:
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.framework.tensor_pb2 import TensorProto

# The numbers of the fields in TensorFlow's .proto files.
_TENSOR_CONTENT = 4
SCHEMA = SkimSchema(
    routes={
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


def constants_among(
    skimmed: SkimmedFile, nodes: Iterable[NodeDef], prefix: str = ""
) -> Iterator[StoredTensor]:
    for node in nodes:
        if node.op != "Const":
            continue
        if "value" not in node.attr:
            raise ReadError(f"its constant {node.name!r} has no value")
        yield _stored_tensor(skimmed, f"{prefix}{node.name}:0", node.attr["value"].tensor)


def weights_among(
    skimmed: SkimmedFile, nodes: Iterable[NodeDef], prefix: str = ""
) -> Iterator[StoredTensor]:
    """The constants, without the scalars, shapes and strings that every graph has."""
    for constant in constants_among(skimmed, nodes, prefix):
        meta = constant.meta
        if is_loadable(meta) and meta.size > 1 and not is_shape_like(meta, "int32", "int64"):
            yield constant


def weights_in_functions(
    skimmed: SkimmedFile, definition: GraphDef, callers: Iterable[NodeDef]
) -> Iterator[StoredTensor]:
    """The weights of the functions that `callers` call, directly or through other functions."""
    unvisited = functions_in(definition)
    waiting = list(callers)
    while waiting and unvisited:
        for name in possible_callees(waiting.pop()):
            if name in unvisited:
                body = unvisited.pop(name).node_def
                waiting += body
                yield from weights_among(skimmed, body, prefix=f"{name}/")


def with_placeholders(skimmed: SkimmedFile, definition: GraphDef) -> GraphDef:
    """A copy that TensorFlow can import: each constant that lacks its values is a placeholder."""
    copy = type(definition)()
    copy.CopyFrom(definition)
    nodes = list(copy.node)
    for function in copy.library.function:
        nodes += function.node_def
    for node in nodes:
        if node.op != "Const" or "value" not in node.attr:
            continue
        tensor = node.attr["value"].tensor
        if skimmed.skipped(tensor.tensor_content):
            node.op = "Placeholder"
            node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
            node.attr[WAS_CONSTANT].b = True
            del node.attr["value"]
    return copy


def _stored_tensor(skimmed: SkimmedFile, key: str, tensor: TensorProto) -> StoredTensor:
    meta = meta_from(tensor.tensor_shape, tensor.dtype, key)
    if not is_loadable(meta):
        return StoredTensor(key, meta)
    path = skimmed.file.path
    skipped = skimmed.skipped(tensor.tensor_content)
    # TensorFlow gives an element of under 8 bits a whole byte, where a raw tensor packs them.
    if skipped and skipped.values and traits(known_dtype(meta)).bits >= 8:
        region = skimmed.region_of(skipped.values)
        return StoredTensor(key, meta, LazyRawTensor(path, meta, lambda: region))
    decode = functools.partial(_decode, skimmed, tensor)
    return StoredTensor(key, meta, LibraryDecodedTensor(path, meta, decode))


def _decode(skimmed: SkimmedFile, tensor: TensorProto) -> HostArray:
    import tensorflow as tf

    return plain_array(tf.make_ndarray(skimmed.with_values(tensor, tensor.tensor_content)))


def plain_array(values: ArrayLike) -> HostArray:
    """TensorFlow gives a quantized dtype, such as qint8, as a record with one plain field."""
    array = np.asarray(values)
    if array.dtype.names:
        return array[array.dtype.names[0]]
    return array

"""`from_json`."""

import collections
import math
from types import NoneType
from typing import Any, TypeAlias, TypeVar

import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from ...._meta.dtypes import as_dtype, integer_range, traits
from ...._meta.errors import ReadError, located, printable
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.host import HostArray
from ...._meta.placement import spec_of
from ...._meta.quant import QuantParams
from ...._meta.tensor import TensorMeta
from ...._meta.tree import TreeMeta, as_tree
from ...._meta.value import child_names
from .parsing import Json, parse_json, without_repeats
from .schema import FORMAT, MAX_NESTING, VERSIONS
from .validation import (
    as_list,
    as_object,
    as_text,
    checked_fields,
    require_item_types,
    require_type,
    tag_and_body,
)

R = TypeVar("R", OperationMeta, GraphMeta)

DocumentValue: TypeAlias = TensorMeta | TreeMeta | QuantParams | OperationMeta | GraphMeta
_META_TAGS = ("tensor", "quant", "tree", "operation", "graph")
_CONTAINER_TAGS = ("dict", "ordered_dict", "int_dict", "list", "tuple")
_NODE_TAGS = (*_META_TAGS, *_CONTAINER_TAGS, "scalar", "float", "complex")


def from_json(text: str | bytes) -> Any:
    """The meta that `to_json` wrote. Nothing in the text is imported or evaluated.

    Args:
        text: The JSON itself. `read` takes a path.

    Returns:
        A `TensorMeta`, `TreeMeta`, `QuantParams`, `OperationMeta` or `GraphMeta`.

    Raises:
        ReadError: The text is not valid, is of a newer version, or passes a limit.

    >>> jm.from_json(jm.to_json(jm.TensorMeta((2,), "int8")))
    TensorMeta((2,), 'int8')
    """
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"from_json takes text, found {type(text).__name__}; read takes a path")
    return from_document(parse_json(text))


def from_document(document: Json) -> DocumentValue:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ReadError(f'this JSON is not jaxmeta\'s: it lacks "format": "{FORMAT}"')
    # The version is checked before the fields, since a newer version may have other fields.
    _require_known_version(document.get("version"))
    root = checked_fields(document, "document")["value"]
    reader = _NodeReader()
    try:
        value = reader.read(root, depth=0)
    except (ValueError, TypeError, OverflowError) as error:
        raise located("/".join(reader.path), ReadError(printable(str(error)))) from None
    if not isinstance(value, DocumentValue):
        raise ReadError("value: expected a tensor, tree, quant, operation or graph")
    return value


def _require_known_version(version: Json) -> None:
    if type(version) is not int or version in VERSIONS:
        return
    message = f"it has format version {version}, and this jaxmeta reads 1 to {max(VERSIONS)}"
    if version > max(VERSIONS):
        message += "; upgrade jaxmeta"
    raise ReadError(message)


class _NodeReader:
    """Reads a node and all below it.

    `path` holds the keys that lead to the node being read. An error leaves it as it is, so that
    it then says where the error arose.
    """

    def __init__(self) -> None:
        self.path = ["value"]

    def read(self, node: Json, depth: int) -> object:
        if node is None:
            return None
        if depth > MAX_NESTING:
            self.path.clear()  # So long a path would bury the message.
            raise ReadError(f"the JSON nests over {MAX_NESTING} deep")
        tag, body = tag_and_body(node, _NODE_TAGS)
        match tag:
            case "tensor":
                return _read_tensor(body)
            case "quant":
                return _read_quant(body)
            case "tree":
                return as_tree(self.read(body, depth + 1), scalars=False)
            case "operation":
                return self._record(OperationMeta, tag, body, depth)
            case "graph":
                return self._record(GraphMeta, tag, body, depth)
            case "dict":
                return self._dict(body, depth)
            case "ordered_dict":
                return self._ordered_dict(body, depth)
            case "int_dict":
                return {_as_int_key(key): child for key, child in self._dict(body, depth).items()}
            case "list":
                return self._list(body, depth)
            case "tuple":
                return tuple(self._list(body, depth))
            case "float":
                return float(as_text(body, tag))
            case "complex":
                return complex(as_text(body, tag))
            case _:
                require_type(body, "scalar", str, bool, int, float)
                return body

    def _child(self, key: str, node: Json, parent_depth: int) -> object:
        self.path.append(key)
        child = self.read(node, parent_depth + 1)
        self.path.pop()
        return child

    def _list(self, body: Json, depth: int) -> list[object]:
        nodes = as_list(body, "a sequence")
        return [self._child(str(index), node, depth) for index, node in enumerate(nodes)]

    def _dict(self, body: Json, depth: int) -> dict[str, object]:
        nodes = as_object(body, "a dict")
        return {key: self._child(key, node, depth) for key, node in nodes.items()}

    def _ordered_dict(self, body: Json, depth: int) -> collections.OrderedDict[str, object]:
        pairs: list[tuple[str, object]] = []
        for entry in as_list(body, "ordered_dict"):
            children = self._dict(entry, depth)
            if len(children) != 1:
                raise ReadError(f"each entry of ordered_dict has one key, found {len(children)}")
            pairs.extend(children.items())
        return collections.OrderedDict(without_repeats(pairs))

    def _record(self, cls: type[R], kind: str, body: Json, depth: int) -> R:
        fields = checked_fields(body, kind)
        for name in child_names(cls):
            if isinstance(fields[name], list):
                self.path.append(name)
                fields[name] = self._list(fields[name], depth)
                self.path.pop()
            else:
                fields[name] = self._child(name, fields[name], depth)
        return cls(**fields)


def _as_int_key(key: str) -> int:
    if str(int(key)) != key:
        raise ReadError(f"the key {key!r} is not a plain integer")
    return int(key)


def _read_tensor(body: Json) -> TensorMeta:
    fields = checked_fields(body, "tensor")
    if fields["shape"] is not None:
        require_item_types(fields["shape"], "shape", int, str, NoneType)
        fields["shape"] = [... if dim == "..." else dim for dim in fields["shape"]]
    if "sharding" in fields:
        fields["sharding"] = _read_sharding(fields["sharding"])
    if "quant" in fields:
        fields["quant"] = _read_quant(fields["quant"])
    if "bounds" in fields:
        fields["bounds"] = [_read_bound(bound, depth=0) for bound in fields["bounds"]]
    return TensorMeta(**fields)


def _read_bound(bound: Json, depth: int) -> Json:
    """One side of `bounds`: `null` for open, a number, or nested lists of numbers."""
    if bound is None and depth == 0:
        return None
    if isinstance(bound, list) and depth < MAX_NESTING:
        return [_read_bound(item, depth + 1) for item in bound]
    if bound == "inf":
        return math.inf
    if bound == "-inf":
        return -math.inf
    require_type(bound, "a bound", int, float)
    return bound


def _read_sharding(body: Json) -> NamedSharding:
    fields = checked_fields(body, "sharding")
    names, sizes, kinds = fields["axis_names"], fields["axis_sizes"], fields["axis_types"]
    require_item_types(names, "axis_names", str)
    require_item_types(sizes, "axis_sizes", int)
    require_item_types(kinds, "axis_types", str)
    mesh = _mesh_of(names, sizes, kinds)

    require_item_types(fields["spec"], "spec", NoneType, str, list)
    splits = []
    used_axes: list[str] = []
    for entry in fields["spec"]:
        axes = _mesh_axes_in(entry)
        splits.append(axes)
        used_axes.extend(axes)
    if len(set(used_axes).intersection(names)) < len(used_axes):
        raise ReadError(f"spec may use each of {names} once, found {used_axes}")
    return NamedSharding(mesh, spec_of(splits), memory_kind=fields.get("memory_kind"))


def _mesh_of(names: list[str], sizes: list[int], kinds: list[str]) -> AbstractMesh:
    if not len(set(names)) == len(names) == len(sizes) == len(kinds):
        raise ReadError("each mesh axis needs a name of its own, a size and a type")
    if min(sizes, default=1) < 1 or math.prod(sizes) >= 2**31:
        raise ReadError(f"axis_sizes must be positive, and make under 2**31 devices; found {sizes}")
    axis_types = []
    for kind in kinds:
        if kind not in AxisType.__members__:
            raise ReadError(f"an axis type is Auto, Explicit or Manual, found {kind!r}")
        axis_types.append(AxisType[kind])
    return AbstractMesh(tuple(sizes), tuple(names), tuple(axis_types))


def _mesh_axes_in(spec_entry: str | list[Json] | None) -> tuple[str, ...]:
    if spec_entry is None:
        return ()
    if isinstance(spec_entry, str):
        return (spec_entry,)
    return tuple(as_text(axis, "each of spec") for axis in spec_entry)


def _read_quant(body: Json) -> QuantParams:
    fields = checked_fields(body, "quant")
    for name in ("scale", "zero_point"):
        if name in fields:
            fields[name] = _read_quant_values(fields[name], name)
    return QuantParams(**fields)


def _read_quant_values(node: Json, name: str) -> TensorMeta | HostArray:
    """A scale or a zero point, which is either given or only described."""
    tag, body = tag_and_body(node, ("array", "tensor"))
    if tag == "array":
        return _read_array(body)
    if isinstance(body, dict) and "quant" in body:
        raise ReadError(f"the {name} cannot be quantized itself")
    return _read_tensor(body)


def _read_array(body: Json) -> HostArray:
    fields = checked_fields(body, "array")
    shape, values = fields["shape"], fields["values"]
    require_item_types(shape, "shape", int)
    dtype = as_dtype(fields["dtype"])
    is_integer = traits(dtype).kind == "int"
    number_types = (int,) if is_integer else (int, float)
    require_item_types(values, "values", *number_types)
    if min(shape, default=0) < 0 or math.prod(shape) != len(values):
        raise ReadError(f"shape {shape} does not hold {len(values):,} values")

    if is_integer:
        lowest, highest = integer_range(dtype)
        if values and (min(values) < lowest or max(values) > highest):
            raise ReadError(f"a value is outside {dtype}'s range")
        return np.array(values, dtype).reshape(shape)
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(dtype).reshape(shape)

"""`from_json`."""

import collections
import json
import math
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from ...._meta.dtypes import as_dtype, integer_range, traits
from ...._meta.errors import MetaError, ReadError, located, printable, suggestions
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.placement import spec_of
from ...._meta.quant import QuantParams
from ...._meta.tensor import TensorMeta
from ...._meta.tree import as_tree
from ...._meta.value import child_names, is_value
from .parsing import parse_json, without_repeats
from .schema import FORMAT, MAX_NESTING, SCHEMAS, VERSIONS

_WORDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    NoneType: "null",
}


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


def from_document(document: Any) -> Any:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ReadError(f'this JSON is not jaxmeta\'s: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version not in VERSIONS:
        advice = "; upgrade jaxmeta" if version > max(VERSIONS) else ""
        raise ReadError(
            f"it has format version {version}, and this jaxmeta reads 1 to {max(VERSIONS)}{advice}"
        )
    node, trail = _fields(document, "document")["value"], ["value"]
    try:
        value = _node(node, trail, 0)
    except (ValueError, TypeError, OverflowError) as error:
        raise located("/".join(trail), ReadError(printable(str(error)))) from None
    if not is_value(value):
        raise ReadError("value: expected a tensor, tree, quant, operation or graph")
    return value


def _typed(value: Any, label: str, *types: type) -> Any:
    if type(value) not in types:
        wanted = " or ".join(_WORDS[kind] for kind in types)
        found = _WORDS[type(value)] if isinstance(value, dict | list) else json.dumps(value)[:40]
        raise ReadError(f"{label} must be {wanted}, found {found}")
    return value


def _each_typed(values: list[Any], label: str, *types: type) -> list[Any]:
    return [_typed(value, f"each of {label}", *types) for value in values]


def _fields(value: Any, kind: str) -> dict[str, Any]:
    required, optional = SCHEMAS[kind]
    for key, item in _typed(value, kind, dict).items():
        types = required.get(key) or optional.get(key)
        if types is None:
            raise ReadError(f"{kind} has no field {key!r}{suggestions(key, required | optional)}")
        _typed(item, key, *types)
    if missing := [key for key in required if key not in value]:
        raise ReadError(f"{kind} lacks the field {missing[0]!r}")
    return dict(value)


def _tagged(node: Any, tags: Any) -> tuple[str, Any]:
    if len(_typed(node, "a node", dict)) != 1 or next(iter(node)) not in tags:
        raise ReadError(f"a node has one key of {', '.join(tags)}; found {list(node)[:4]}")
    return next(iter(node.items()))  # type: ignore[no-any-return]


def _node(node: Any, trail: list[str], depth: int) -> Any:
    """`trail` holds the keys that lead here. After an error, it leads to the place of that."""
    if node is None:
        return None
    if depth > MAX_NESTING:
        trail.clear()
        raise ReadError(f"the JSON nests over {MAX_NESTING} deep")

    def child(value: Any, key: Any = None) -> Any:
        length = len(trail)
        trail.extend([] if key is None else [str(key)])
        found = _node(value, trail, depth + 1)
        del trail[length:]
        return found

    tag, body = _tagged(node, _READERS)
    return _READERS[tag](body, child)


def _tensor(body: Any) -> TensorMeta:
    fields = _fields(body, "tensor")
    if fields["shape"]:
        dims = _each_typed(fields["shape"], "shape", int, str, NoneType)
        fields["shape"] = [... if dim == "..." else dim for dim in dims]
    for key, read in (("sharding", _sharding), ("quant", _quant), ("bounds", _bounds)):
        if key in fields:
            fields[key] = read(fields[key])
    return TensorMeta(**fields)


def _bounds(body: list[Any]) -> list[Any]:
    def read(bound: Any, depth: int) -> Any:
        if isinstance(bound, list) and depth < MAX_NESTING:
            return [read(item, depth + 1) for item in bound]
        return float(bound) if bound in ("inf", "-inf") else _typed(bound, "a bound", int, float)

    return [None if bound is None else read(bound, 0) for bound in body]


def _sharding(body: Any) -> NamedSharding:
    fields = _fields(body, "sharding")
    names = _each_typed(fields["axis_names"], "axis_names", str)
    sizes = _each_typed(fields["axis_sizes"], "axis_sizes", int)
    kinds = _each_typed(fields["axis_types"], "axis_types", str)
    if not len(set(names)) == len(names) == len(sizes) == len(kinds):
        raise ReadError("each mesh axis needs a name of its own, a size and a type")
    if min(sizes, default=1) < 1 or math.prod(sizes) >= 2**31:
        raise ReadError(f"axis_sizes must be positive, and make under 2**31 devices; found {sizes}")
    if unknown := set(kinds) - AxisType.__members__.keys():
        raise ReadError(f"an axis type is Auto, Explicit or Manual, found {unknown.pop()!r}")
    entries = _each_typed(fields["spec"], "spec", NoneType, str, list)
    splits = [
        tuple(_each_typed([e] if isinstance(e, str) else e or [], "spec", str)) for e in entries
    ]
    used = [axis for axes in splits for axis in axes]
    if len(set(used).intersection(names)) < len(used):
        raise ReadError(f"spec may use each of {names} once, found {used}")
    mesh = AbstractMesh(tuple(sizes), tuple(names), tuple(AxisType[kind] for kind in kinds))
    return NamedSharding(mesh, spec_of(splits), memory_kind=fields.get("memory_kind"))


def _quant(body: Any) -> QuantParams:
    fields = _fields(body, "quant")
    for key in fields.keys() & {"scale", "zero_point"}:
        tag, values = _tagged(fields[key], ("array", "tensor"))
        if tag == "tensor" and isinstance(values, dict) and "quant" in values:
            raise ReadError(f"the {key} cannot be quantized itself")
        fields[key] = _tensor(values) if tag == "tensor" else _array(values)
    return QuantParams(**fields)


def _array(body: Any) -> Any:
    fields = _fields(body, "array")
    shape, dtype = _each_typed(fields["shape"], "shape", int), as_dtype(fields["dtype"])
    is_integer = traits(dtype).kind == "int"
    values = _each_typed(fields["values"], "values", int, *([] if is_integer else [float]))
    if min(shape, default=0) < 0 or math.prod(shape) != len(values):
        raise ReadError(f"shape {shape} does not hold {len(values):,} values")
    if (
        is_integer
        and values
        and not (integer_range(dtype)[0] <= min(values) and max(values) <= integer_range(dtype)[1])
    ):
        raise MetaError(f"a value is outside {dtype}'s range")
    with np.errstate(over="ignore"):
        return np.array(values, dtype if is_integer else np.float64).astype(dtype).reshape(shape)


def _record(cls: Any, kind: str, body: Any, child: Callable[..., Any]) -> Any:
    fields = _fields(body, kind)
    for name in child_names(cls):
        part = fields[name]
        is_many = isinstance(part, list)
        fields[name] = (
            [child(x, f"{name}/{i}") for i, x in enumerate(part)] if is_many else child(part, name)
        )
    return cls(**fields)


def _items(body: Any, child: Callable[..., Any]) -> list[tuple[str, Any]]:
    return [(key, child(value, key)) for key, value in _typed(body, "a dict", dict).items()]


def _ordered_dict(body: Any, child: Callable[..., Any]) -> Any:
    entries = [_items(entry, child) for entry in _typed(body, "ordered_dict", list)]
    if any(len(entry) != 1 for entry in entries):
        raise ReadError("each entry of ordered_dict has one key")
    return collections.OrderedDict(without_repeats([entry[0] for entry in entries]))


def _elements(body: Any, child: Callable[..., Any]) -> list[Any]:
    return [child(value, index) for index, value in enumerate(_typed(body, "a sequence", list))]


def _int_key(key: str) -> int:
    if str(int(key)) != key:
        raise ReadError(f"the key {key!r} is not a plain integer")
    return int(key)


_READERS: dict[str, Callable[[Any, Callable[..., Any]], Any]] = {
    "tensor": lambda body, _: _tensor(body),
    "quant": lambda body, _: _quant(body),
    "tree": lambda body, child: as_tree(child(body), scalars=False),
    "operation": lambda body, child: _record(OperationMeta, "operation", body, child),
    "graph": lambda body, child: _record(GraphMeta, "graph", body, child),
    "dict": lambda body, child: dict(_items(body, child)),
    "ordered_dict": _ordered_dict,
    "int_dict": lambda body, child: {_int_key(key): value for key, value in _items(body, child)},
    "list": _elements,
    "tuple": lambda body, child: tuple(_elements(body, child)),
    "scalar": lambda body, _: _typed(body, "scalar", str, bool, int, float),
    "float": lambda body, _: float(_typed(body, "float", str)),
    "complex": lambda body, _: complex(_typed(body, "complex", str)),
}

"""`to_json`."""

import collections
import json
import math
import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from ...._meta.bounds import Bounds
from ...._meta.dtypes import as_dtype, dtype_name, traits
from ...._meta.errors import MetaError, ReadError, format_bytes
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.paths import path_text
from ...._meta.placement import is_offloaded, require_whole_values, spec_of, splits_of
from ...._meta.quant import QuantParams, is_plain_zero
from ...._meta.shapes import is_variadic
from ...._meta.tensor import TensorMeta
from ...._meta.tree import TreeMeta, collision, flat_view, tree_of
from ...._meta.value import changed_fields, child_names, is_value, static_names
from .reader import from_json
from .schema import FORMAT, MAX_LENGTH, MAX_NESTING


class _Line(dict[str, Any]):
    """An object that is written on one line, so that a changed tensor is one changed line."""


class _Newer(dict[str, Any]):
    """An object that format version 1 cannot hold."""


def to_json(meta: Any) -> str:
    """Versioned JSON, which `from_json` reads back.

    Args:
        meta: Any meta, or a tree of metas and arrays. A real mesh is stored as an abstract one,
            and a custom container as a dict.

    Returns:
        ASCII text with a line for each tensor. The same meta always gives the same text.

    Raises:
        MetaError: A scale is traced, or `from_json` could not read the text back.

    >>> print(jm.to_json(jm.TensorMeta(("batch", 3), "bf16")))
    {
      "format": "jaxmeta",
      "version": 1,
      "value": {"tensor": {"shape": ["batch", 3], "dtype": "bfloat16"}}
    }
    """
    value = _node(meta if is_value(meta) else tree_of(flat_view(meta)), 0)
    text = _write({"format": FORMAT, "version": 1 + _is_newer(value), "value": value}, "\n") + "\n"
    if len(text) > MAX_LENGTH:
        raise MetaError(f"the JSON would pass from_json's limit of {format_bytes(MAX_LENGTH)}")
    try:
        from_json(text)
    except ReadError as error:
        raise MetaError(f"from_json could not read this back: {error}") from None
    return text


def _is_newer(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value, _Newer) or any(map(_is_newer, value.values()))
    return isinstance(value, list) and any(_is_newer(x) for x in value if isinstance(x, dict))


def _write(value: Any, indent: str) -> str:
    if isinstance(value, _Line) or not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    inner = indent + "  "
    if isinstance(value, list):
        return f"[{','.join(inner + _write(item, inner) for item in value)}{indent}]"
    items = (f"{inner}{json.dumps(key)}: {_write(item, inner)}" for key, item in value.items())
    return f"{{{','.join(items)}{indent}}}"


def _node(value: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise MetaError(f"it nests over {MAX_NESTING} deep, which is from_json's limit")
    depth += 1
    if isinstance(value, TensorMeta):
        return _Line(tensor=_tensor(value))
    if isinstance(value, QuantParams):
        return _Line(quant=_quant(value))
    if isinstance(value, TreeMeta):
        return {"tree": _node(value.tree, depth)}
    if isinstance(value, OperationMeta | GraphMeta):
        fields = {name: getattr(value, name) for name in static_names(type(value))}
        if fields.get("flops") == 0:
            del fields["flops"]
        for name in child_names(type(value)):
            part = getattr(value, name)
            is_many = isinstance(part, tuple)
            fields[name] = [_node(x, depth) for x in part] if is_many else _node(part, depth)
        kind = "graph" if isinstance(value, GraphMeta) else "operation"
        return {kind: _Newer(fields) if "flops" in fields else fields}
    if type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return _Line(scalar=value)
    if type(value) in (float, complex):
        return _Line({type(value).__name__: repr(value)})
    if value is None or jax.tree_util.all_leaves([value]):
        return None
    return _container(value, depth)


def _container(value: Any, depth: int) -> Any:
    keyed, _ = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    children = [_node(child, depth) for _, child in keyed]
    if type(value) in (list, tuple):
        return {type(value).__name__: children}
    if isinstance(value, getattr(sys.modules.get("flax.nnx"), "Variable", ())):
        return children[0]
    keys = [path_text(keys) for keys, _ in keyed]
    if len(set(keys)) < len(keys):
        raise collision(collections.Counter(keys).most_common(1)[0][0])
    items = zip(keys, children, strict=True)
    if type(value) is collections.OrderedDict:
        # A list, since tools feel free to sort an object's keys.
        return {"ordered_dict": [{key: child} for key, child in items]}
    has_int_keys = type(value) is dict and value and all(type(key) is int for key in value)
    return {"int_dict" if has_int_keys else "dict": dict(items)}


def _tensor(meta: TensorMeta) -> dict[str, Any]:
    if meta.quant is not None:
        meta.replace()  # refuses scales that `vmap` has stacked, which could not be read back
    fields = changed_fields(meta)
    if not isinstance(meta.sharding, NamedSharding):
        fields.pop("sharding", None)
    for name, write in (("sharding", _sharding), ("quant", _quant), ("bounds", _bounds)):
        if name in fields:
            fields[name] = write(fields[name])
    is_newer = any(isinstance(dim, str) and is_variadic(dim) for dim in meta.shape or ())
    return (_Newer if is_newer or meta.bounds else dict)(
        shape=meta.shape and ["..." if dim is ... else dim for dim in meta.shape],
        dtype=None if meta.dtype is None else dtype_name(meta.dtype),
        **fields,
    )


def _bounds(bounds: Bounds) -> list[Any]:
    def spelled(bound: Any) -> Any:
        if isinstance(bound, list):
            return list(map(spelled, bound))
        return repr(bound) if bound in (math.inf, -math.inf) else bound

    return [spelled(np.asarray(bound).tolist()) for bound in bounds]


def _sharding(sharding: NamedSharding) -> dict[str, Any]:
    require_whole_values(sharding)
    mesh = sharding.mesh
    if not all(isinstance(name, str) for name in mesh.axis_names):
        raise MetaError(f"JSON holds mesh axes that are named by a str, found {mesh.axis_names}")
    return {
        "axis_names": mesh.axis_names,
        "axis_sizes": list(map(int, mesh.axis_sizes)),
        "axis_types": [kind.name for kind in mesh.axis_types],
        "spec": list(spec_of(splits_of(sharding.spec))),
        **({"memory_kind": sharding.memory_kind} if is_offloaded(sharding) else {}),
    }


def _quant(quant: QuantParams) -> dict[str, Any]:
    fields = changed_fields(quant)
    if is_plain_zero(quant.zero_point):
        fields.pop("zero_point", None)
    else:
        fields["zero_point"] = _values(quant.zero_point)
    return {"scale": _values(quant.scale), **fields}


def _values(values: Any) -> dict[str, Any]:
    if isinstance(values, TensorMeta):
        return {"tensor": _tensor(values)}
    if isinstance(values, jax.core.Tracer):
        raise MetaError("a traced scale has no values to store; call to_json outside jit")
    array, row = np.asarray(values), traits(as_dtype(values))
    # A float64 holds every narrower float exactly, and its text reads back exactly.
    numbers = (array.astype(np.float64) if row.kind == "float" else array).ravel().tolist()
    if not all(map(math.isfinite, numbers)):
        raise MetaError("JSON holds only finite scales and zero points")
    return {"array": {"shape": array.shape, "dtype": row.name, "values": numbers}}

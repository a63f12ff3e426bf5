"""`to_json`."""

import collections
import json
import math
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding

from ...._meta.dtypes import as_dtype, dtype_name, traits
from ...._meta.errors import MetaError, ReadError, format_bytes
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.paths import path_text
from ...._meta.placement import is_offloaded, require_whole_values, spec_of, splits_of
from ...._meta.quant import QuantParams, is_plain_zero
from ...._meta.shapes import Shape, is_variadic
from ...._meta.tensor import TensorMeta
from ...._meta.tree import TreeMeta, collision, flat_view, tree_of
from ...._meta.types import PyTree
from ...._meta.value import changed_fields, child_names, is_value, static_names
from .parsing import Json
from .reader import from_json
from .schema import FORMAT, MAX_LENGTH, MAX_NESTING


class _OneLineObject(dict[str, object]):
    """An object that is written on one line, so that a changed tensor is one changed line."""


def to_json(meta: PyTree) -> str:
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
    if not is_value(meta):
        meta = tree_of(flat_view(meta))
    builder = _NodeBuilder()
    root = builder.node(meta, depth=0)
    text = _format({"format": FORMAT, "version": builder.version, "value": root}, indent="") + "\n"
    if len(text) > MAX_LENGTH:
        raise MetaError(f"the JSON would pass from_json's limit of {format_bytes(MAX_LENGTH)}")
    try:
        from_json(text)
    except ReadError as error:
        raise MetaError(f"from_json could not read this back: {error}") from None
    return text


def _format(value: object, indent: str) -> str:
    """Like `json.dumps(value, indent=2)`, except that a `_OneLineObject` is not broken up."""
    if isinstance(value, _OneLineObject) or not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    inner = indent + "  "
    lines = []
    if isinstance(value, list):
        opening, closing = "[", "]"
        for item in value:
            lines.append(inner + _format(item, inner))
    else:
        opening, closing = "{", "}"
        for key, item in value.items():
            lines.append(f"{inner}{json.dumps(key)}: {_format(item, inner)}")
    body = ",\n".join(lines)
    return f"{opening}\n{body}\n{indent}{closing}"


class _NodeBuilder:
    """Turns metas into nodes that `json.dumps` takes.

    `version` is the oldest version of the format that can hold all the nodes built so far.
    """

    def __init__(self) -> None:
        self.version = 1

    def _needs_version(self, version: int) -> None:
        self.version = max(self.version, version)

    def node(self, value: object, depth: int) -> object:
        if depth > MAX_NESTING:
            raise MetaError(f"the tree nests over {MAX_NESTING} deep, which is from_json's limit")
        if isinstance(value, TensorMeta):
            return _OneLineObject(tensor=self._tensor(value))
        if isinstance(value, QuantParams):
            return _OneLineObject(quant=self._quant(value))
        if isinstance(value, TreeMeta):
            return {"tree": self.node(value.tree, depth + 1)}
        if isinstance(value, OperationMeta):
            return {"operation": self._record(value, depth)}
        if isinstance(value, GraphMeta):
            return {"graph": self._record(value, depth)}
        if type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return _OneLineObject(scalar=value)
        if type(value) in (float, complex):
            return _OneLineObject({type(value).__name__: repr(value)})
        if value is None or jax.tree_util.all_leaves([value]):
            return None  # JSON cannot hold any other leaf, such as a function.
        return self._container(value, depth)

    def _record(self, record: OperationMeta | GraphMeta, depth: int) -> dict[str, object]:
        fields = {name: getattr(record, name) for name in static_names(type(record))}
        if isinstance(record, OperationMeta):
            if record.flops == 0:
                del fields["flops"]
            else:
                self._needs_version(2)
        for name in child_names(type(record)):
            child = getattr(record, name)
            if isinstance(child, tuple):
                fields[name] = [self.node(item, depth + 1) for item in child]
            else:
                fields[name] = self.node(child, depth + 1)
        return fields

    def _container(self, container: object, depth: int) -> object:
        # A treedef lacks the keys of a custom container, so the rebuilt one is opened for them.
        entries, _ = jax.tree.flatten_with_path(container, lambda child: child is not container)
        children = [self.node(child, depth + 1) for _, child in entries]
        if type(container) in (list, tuple):
            return {type(container).__name__: children}
        if isinstance(container, getattr(sys.modules.get("flax.nnx"), "Variable", ())):
            return children[0]

        keys = [path_text(key_path) for key_path, _ in entries]
        by_key = dict(zip(keys, children, strict=True))
        if len(by_key) < len(keys):
            repeated, _ = collections.Counter(keys).most_common(1)[0]
            raise collision(repeated)
        if type(container) is collections.OrderedDict:
            # It is written as a list, since other tools may sort an object's keys.
            return {"ordered_dict": [{key: child} for key, child in by_key.items()]}
        if type(container) is dict and set(map(type, container)) == {int}:
            return {"int_dict": by_key}
        return {"dict": by_key}

    def _tensor(self, meta: TensorMeta) -> dict[str, object]:
        if meta.quant is not None:
            # Validating again refuses scales that `vmap` has stacked, which could not be read back.
            meta.replace()
        fields: dict[str, object] = {"shape": None, "dtype": None, **changed_fields(meta)}
        if meta.shape is not None:
            fields["shape"] = self._shape(meta.shape)
        if meta.dtype is not None:
            fields["dtype"] = dtype_name(meta.dtype)
        if isinstance(meta.sharding, NamedSharding):
            fields["sharding"] = _sharding_fields(meta.sharding)
        else:
            fields.pop("sharding", None)
        if meta.quant is not None:
            fields["quant"] = self._quant(meta.quant)
        if meta.bounds is not None:
            self._needs_version(2)
            fields["bounds"] = [_spell_infinities(np.asarray(b).tolist()) for b in meta.bounds]
        return fields

    def _shape(self, shape: Shape) -> list[Json]:
        dims: list[Json] = []
        for dim in shape:
            if dim is ...:
                dims.append("...")
                continue
            if isinstance(dim, str) and is_variadic(dim):
                self._needs_version(2)
            dims.append(dim)
        return dims

    def _quant(self, quant: QuantParams) -> dict[str, object]:
        fields: dict[str, object] = {"scale": None, **changed_fields(quant)}
        if is_plain_zero(quant.zero_point):
            fields.pop("zero_point", None)
        else:
            fields["zero_point"] = self._quant_values(quant.zero_point)
        fields["scale"] = self._quant_values(quant.scale)
        return fields

    def _quant_values(self, values: object) -> dict[str, object]:
        """A scale or a zero point, which is either given or only described."""
        if isinstance(values, TensorMeta):
            return {"tensor": self._tensor(values)}
        if isinstance(values, jax.core.Tracer):
            raise MetaError("a traced scale has no values to store; call to_json outside jit")
        array = np.asarray(values)
        dtype = traits(as_dtype(values))
        if dtype.kind == "float":
            # A float64 holds every narrower float exactly, and its text reads back exactly.
            array = array.astype(np.float64)
        numbers = array.ravel().tolist()
        if not all(map(math.isfinite, numbers)):
            raise MetaError("JSON holds only finite scales and zero points")
        return {"array": {"shape": array.shape, "dtype": dtype.name, "values": numbers}}


def _spell_infinities(bound: Json) -> Json:
    """JSON has no number for an infinity, so a bound has `"inf"` or `"-inf"` in its place."""
    if isinstance(bound, list):
        return [_spell_infinities(item) for item in bound]
    if bound in (math.inf, -math.inf):
        return repr(bound)
    return bound


def _sharding_fields(sharding: NamedSharding) -> dict[str, object]:
    require_whole_values(sharding)
    mesh = sharding.mesh
    if not all(isinstance(name, str) for name in mesh.axis_names):
        raise MetaError(f"to_json needs each mesh axis's name to be a str, found {mesh.axis_names}")
    fields: dict[str, object] = {
        "axis_names": mesh.axis_names,
        "axis_sizes": list(map(int, mesh.axis_sizes)),
        "axis_types": [kind.name for kind in mesh.axis_types],
        "spec": list(spec_of(splits_of(sharding.spec))),
    }
    if is_offloaded(sharding):
        fields["memory_kind"] = sharding.memory_kind
    return fields

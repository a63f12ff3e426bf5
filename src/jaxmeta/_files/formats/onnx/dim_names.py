"""From the names that a file gives its dims to names that a meta can have."""

from __future__ import annotations

import re
from collections.abc import Iterable, Set
from typing import TYPE_CHECKING

from ...._meta.errors import MetaError
from ...._meta.naming import Namer
from ...._meta.shapes import Dim, as_dim, dim_names
from .nodes import require_text

if TYPE_CHECKING:
    from onnx import TensorShapeProto, TypeProto, ValueInfoProto

_LONGEST_DIM_NAME = 200
# Names that exporters give to every dim that they do not know.
_PLACEHOLDER = re.compile(r"none|null|unk|unknown|undefined|dyn|dynamic|-\d+|[\W_]*", re.IGNORECASE)


def clear_placeholders(values: Iterable[ValueInfoProto]) -> list[str]:
    """Unsets each dim that only means "unknown", and returns the names of the other dims.

    Otherwise shape inference would compute sizes from a -1, and take two dims that are both
    called `None` to be equal.
    """
    names = []
    for value in values:
        for dim in _dims_of(value.type):
            name = dim.dim_param
            require_text([name])
            if dim.dim_value < 0 or (name and _PLACEHOLDER.fullmatch(name)):
                dim.ClearField("value")
            elif name:
                names.append(name)
    return names


def _dims_of(value_type: TypeProto) -> Iterable[TensorShapeProto.Dimension]:
    dims: Iterable[TensorShapeProto.Dimension] = ()
    match value_type.WhichOneof("value"):
        case "tensor_type":
            dims = value_type.tensor_type.shape.dim
        case "sparse_tensor_type":
            dims = value_type.sparse_tensor_type.shape.dim
        case "sequence_type":
            dims = _dims_of(value_type.sequence_type.elem_type)
        case "optional_type":
            dims = _dims_of(value_type.optional_type.elem_type)
        case "map_type":
            dims = _dims_of(value_type.map_type.value_type)
    return dims


def dims_for(file_names: Iterable[str]) -> dict[str, Dim]:
    """A valid dim for each of the file's dim names. Different names stay different."""
    ordered = sorted(set(file_names))
    identifiers = set(filter(_is_valid_name, ordered))
    unique = Namer(identifiers)
    dims: dict[str, Dim] = {}
    for name in ordered:
        if name in identifiers:
            dims[name] = name
        else:
            dims[name] = _as_expression(name, identifiers) or unique(_as_identifier(name))
    return dims


def _is_valid_name(name: str) -> bool:
    return name.isidentifier() and len(name) <= _LONGEST_DIM_NAME


def _as_expression(text: str, known_names: Set[str]) -> str | None:
    """`text` as an expression over the file's other dims, if it is one.

    `"past + 1"` is one if the file has a dim `past`. `"batch-size"` is just a name, unless the
    file has both a `batch` and a `size`.
    """
    try:
        dim = as_dim(text)
        if isinstance(dim, str) and not dim.isidentifier() and dim_names([dim]) <= known_names:
            return dim
    except MetaError:
        pass
    return None


def _as_identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text[:_LONGEST_DIM_NAME], flags=re.ASCII).strip("_")
    return name if name.isidentifier() else f"dim_{name}"

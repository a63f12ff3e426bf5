"""From the names that a file gives its dims to names that a meta can have."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...._meta.errors import MetaError
from ...._meta.naming import Namer
from ...._meta.shapes import Dim, as_dim, dim_names
from .nodes import require_text

_LONGEST_DIM_NAME = 200
# What exporters call every dim that they do not know.
_PLACEHOLDER = re.compile(r"none|null|unk|unknown|undefined|dyn|dynamic|-\d+|[\W_]*", re.IGNORECASE)


def clear_placeholders(values: Iterable[Any]) -> list[str]:
    """Unsets the values' dims that stand for unknown, and gives the names of the others.

    Inference would compute sizes from a -1, and take two dims called `None` to be equal.
    """
    spellings = []
    for value in values:
        for dim in _dims_of(value.type):
            require_text([spelling := dim.dim_param])
            if dim.dim_value < 0 or (spelling and _PLACEHOLDER.fullmatch(spelling)):
                dim.ClearField("value")
            elif spelling:
                spellings.append(spelling)
    return spellings


def _dims_of(type_proto: Any) -> Iterator[Any]:
    kind = type_proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        yield from getattr(type_proto, kind).shape.dim
    elif kind in ("sequence_type", "optional_type"):
        yield from _dims_of(getattr(type_proto, kind).elem_type)
    elif kind == "map_type":
        yield from _dims_of(type_proto.map_type.value_type)


def dims_for(spellings: Iterable[str]) -> dict[str, Dim]:
    """A dim for each name that a file gives one. Different names stay different."""
    ordered = sorted(set(spellings))
    plain = {name for name in ordered if name.isidentifier() and len(name) <= _LONGEST_DIM_NAME}
    unique = Namer(plain)

    def dim_for(spelling: str) -> Dim:
        if spelling in plain:
            return spelling
        try:
            dim = as_dim(spelling)
            # "past + 1" is an expression if the file has a dim "past", and "batch-size" is none.
            if isinstance(dim, str) and not dim.isidentifier() and dim_names([dim]) <= plain:
                return dim
        except MetaError:
            pass
        name = re.sub(r"\W+", "_", spelling[:_LONGEST_DIM_NAME], flags=re.ASCII).strip("_")
        return unique(name if name.isidentifier() else f"dim_{name}")

    return {spelling: dim_for(spelling) for spelling in ordered}

"""From the names that a file gives its dims to names that a meta can have."""

import re
from collections.abc import Iterable

from ..._meta.errors import MetaError
from ..._meta.naming import Namer
from ..._meta.shapes import Dim, as_dim, dim_names

_LONGEST_DIM_NAME = 200


def dims_for(spellings: Iterable[str]) -> dict[str, Dim]:
    """A dim for each name that a file gives one. Different names stay different."""
    ordered = sorted(set(spellings))
    plain = {name for name in ordered if name.isidentifier() and len(name) <= _LONGEST_DIM_NAME}
    unique = Namer(plain)

    def dim_for(spelling: str) -> Dim:
        if spelling in plain:
            return spelling
        if spelling == "-1" or not any(map(str.isalnum, spelling)):
            return None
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

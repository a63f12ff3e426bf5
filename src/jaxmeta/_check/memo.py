"""Remembering the small inputs that passed, so that a repeat check is one look-up."""

import operator
from typing import Any

import jax

MAX_LEAVES = 32
MAX_ENTRIES = 128

flatten = jax.tree_util.default_registry.flatten
_shape_and_dtype = operator.attrgetter("shape", "dtype")


def signature(value: Any) -> Any:
    """The structure, shapes and dtypes of `value`, or `None` if a leaf is no array."""
    try:
        leaves, treedef = flatten(value)
        return treedef, *map(_shape_and_dtype, leaves)
    except AttributeError:
        return None


class Memo(dict[Any, Any]):
    """Outcomes by signature. It is bounded, since a loader may give a new length every time."""

    def remember(self, key: Any, outcome: Any) -> None:
        if key is None or len(key) > MAX_LEAVES:
            return
        if all(type(size) is int for shape, _ in key[1:] for size in shape):
            if len(self) >= MAX_ENTRIES:
                self.clear()
            self[key] = outcome

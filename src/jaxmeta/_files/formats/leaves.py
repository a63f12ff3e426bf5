"""The tensors and the numbers among the nested Python values that a training run saved."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._meta.arrays import is_number
from ..._meta.errors import ReadError, locating
from ..._meta.host import HostArray, to_numpy
from ..._meta.placement import Box
from ..._meta.tensor import TensorMeta, meta_of
from ..._meta.tree import as_tree
from ..._meta.value import altered
from ..errors import reading
from ..nesting import MAX_KEYS, nest
from ..source import RANDOM, Access, ReadBox, Source, StoredTensor, TensorData

MAX_VALUES = 10**6


class Leaf(NamedTuple):
    meta: TensorMeta
    data: TensorData | None = None


class InMemory(NamedTuple):
    """A NumPy array or a PyTorch tensor that the format's library has read already."""

    array: Any

    @property
    def access(self) -> Access:
        return RANDOM

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        def read(box: Box, out: HostArray) -> None:
            out[...] = to_numpy(self.array[*(slice(*span) for span in box), ...])

        yield read


class Unloadable(NamedTuple):
    """In place of values that cannot be had, the reason."""

    path: Path
    reason: str

    @property
    def access(self) -> Access:
        return RANDOM

    def open(self) -> contextlib.AbstractContextManager[ReadBox]:
        with reading(self.path):
            raise ReadError(self.reason)


def contents_in(root: Any, leaf_of: Callable[[str, Any], Leaf | None]) -> Source:
    """`leaf_of` gets each key and value that is no Python number, and passes with `None`."""
    stored: dict[str, StoredTensor] = {}
    shown = []
    for key, value in _flattened(root):
        with locating(key):
            leaf = _number(value) if is_number(value) else leaf_of(key, value)
        if leaf is None:
            continue
        if key in stored:
            raise ReadError(f"two of its values have the name {key!r}")
        stored[key] = StoredTensor(key, altered(leaf.meta, name=key or None), leaf.data)
        # A number is described as JAX would take it, and is still loaded with all its digits.
        shown.append((key, meta_of(value) if is_number(value) else leaf.meta))
    is_lone = list(stored) == [""] and _children(root) is None
    return Source(list(stored.values()), as_tree(shown[0][1]) if is_lone else nest(shown))


def require_bounded(count: int, depth: int) -> None:
    if depth > MAX_KEYS:
        raise ReadError(f"it nests over {MAX_KEYS} deep")
    if count > MAX_VALUES:
        raise ReadError(f"it holds over {MAX_VALUES:,} values")


def _flattened(root: Any) -> list[tuple[str, Any]]:
    # A few bytes of a pickle can make a list hold itself, or hold another a billion times.
    found, pending, count = [], [("", root, 0)], 0
    while pending:
        key, node, depth = pending.pop()
        children = _children(node)
        if children is None:
            found.append((key, node))
            continue
        count += len(children)
        require_bounded(count, depth + 1)
        prefix = f"{key}/" if depth else ""
        pending += [(f"{prefix}{name}", child, depth + 1) for name, child in reversed(children)]
    return found


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, Leaf | type) or hasattr(type(node), "shape"):
        return None
    if isinstance(node, list | tuple):
        return list(enumerate(node))
    # An object of a class that the user has told PyTorch to allow may hold tensors too.
    return list(vars(node).items()) if hasattr(node, "__dict__") else None


def _number(value: complex) -> Leaf | None:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return None  # It fits no tensor, as a random generator's state of 128 bits does not.
    array = np.asarray(value)
    return Leaf(meta_of(array), InMemory(array))

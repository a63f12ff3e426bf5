"""The tensors and the numbers among the nested Python values that a training run saved."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..._meta.arrays import is_number
from ..._meta.errors import ReadError, locating
from ..._meta.tensor import TensorMeta, meta_of
from ..._meta.tree import as_tree
from ..._meta.value import altered
from ..nesting import MAX_KEYS, nest
from ..source import Source, StoredTensor
from .preloaded import PreloadedTensor

MAX_VALUES = 10**6


class _NestedValue(NamedTuple):
    key: str
    value: object
    depth: int


def source_of(root: object, tensor_of: Callable[[str, object], StoredTensor | None]) -> Source:
    """The source of what a file holds: `{"opt": [w], "step": 3}` has `opt/0` and `step`.

    `tensor_of(key, value)` is called for each leaf that is no Python number. It gives the leaf's
    tensor, or `None` for a leaf that is left out, such as a string.
    """
    tensors: dict[str, StoredTensor] = {}
    shown: dict[str, TensorMeta] = {}
    flags = {}
    for key, value, _ in _leaves_of(root):
        if type(value) is bool:
            flags[key] = value
        with locating(key):
            tensor = _number(key, value) if is_number(value) else tensor_of(key, value)
        if tensor is None:
            continue
        if key in tensors:
            raise ReadError(f"two of its values have the name {key!r}")
        tensors[key] = tensor._replace(meta=altered(tensor.meta, name=key or None))
        # `read` shows a number as JAX would take it, such as a weak int32. It is stored with all
        # its digits, as int64.
        shown[key] = meta_of(value) if is_number(value) else tensor.meta
    is_lone_tensor = list(tensors) == [""] and _children(root) is None
    if is_lone_tensor:
        return Source([tensors[""]], as_tree(shown[""]))
    return Source(list(tensors.values()), nest(shown.items()), flags=flags)


def require_bounded(count: int, depth: int) -> None:
    if depth > MAX_KEYS:
        raise ReadError(f"it nests over {MAX_KEYS} deep")
    if count > MAX_VALUES:
        raise ReadError(f"it holds over {MAX_VALUES:,} values")


def _leaves_of(root: object) -> list[_NestedValue]:
    leaves = []
    pending = [_NestedValue("", root, 0)]
    count = 0
    while pending:
        node = pending.pop()
        children = _children(node.value)
        if children is None:
            leaves.append(node)
            continue
        # A few bytes of a pickle can make a list hold itself, or hold another a billion times.
        count += len(children)
        require_bounded(count, node.depth + 1)
        prefix = f"{node.key}/" if node.depth else ""
        for name, child in reversed(children):
            pending.append(_NestedValue(f"{prefix}{name}", child, node.depth + 1))
    return leaves


def _children(node: object) -> list[tuple[object, object]] | None:
    """A container's keys and values, or `None` for a leaf. Whatever has a shape is a leaf."""
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, type) or hasattr(type(node), "shape"):
        return None
    if isinstance(node, list | tuple):
        return list(enumerate(node))
    # An object of a class that the user has told PyTorch to allow may hold tensors too.
    if hasattr(node, "__dict__"):
        return list(vars(node).items())
    return None


def _number(key: str, value: object) -> StoredTensor | None:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return None  # No dtype holds it. A random generator's state has 128 bits, for one.
    array = np.asarray(value)
    return StoredTensor(key, meta_of(array), PreloadedTensor(array))

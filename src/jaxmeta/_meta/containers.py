"""Refusing containers that are not pytrees.

JAX takes an unregistered dataclass, say, for one leaf. The tensors in it would then be left out of
every count, check and checkpoint without a word.
"""

import collections
import enum
import functools
import inspect
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Set, ValuesView

import jax
import numpy as np

from .arrays import is_array, is_tensor
from .errors import MetaError, located
from .imported import imported_class
from .value import Value

_ATOMS = (str, bytes, bytearray, int, float, complex, range, memoryview, enum.Enum)
_CODE = (type, types.ModuleType, functools.partial)
# Their objects, such as meshes, compiled functions and loggers, hold none of the user's tensors.
_LIBRARIES = ("jax", "jaxlib", "logging")


def require_no_hidden_tensors(paths: Iterable[str], leaves: Iterable[object]) -> None:
    for path, leaf in zip(paths, leaves, strict=True):
        if isinstance(leaf, Value) or is_array(leaf):
            continue
        reason = _objection(leaf)
        if reason is not None:
            raise located(path, MetaError(reason))


def is_plainly_carried(leaf: object) -> bool:
    """Whether a leaf is sure to be no tensor, and to hold none."""
    return type(leaf) in (bool, str) or (_is_opaque(leaf) and callable(leaf))


def refuse_tie(first: str, second: str) -> None:
    raise MetaError(
        f"{first!r} and {second!r} are one Variable, which a pytree would count twice and untie; "
        "pass nnx.state(model), which holds it once, and put the result back with nnx.merge"
    )


def _objection(leaf: object) -> str | None:
    """Why `leaf` cannot be a leaf, and what to pass in its place; or `None` if it can."""
    if isinstance(leaf, imported_class("flax.nnx", "Variable")):
        return "a hijax Variable is no pytree; pass nnx.with_vars(model, hijax=False)"
    if isinstance(leaf, imported_class("torch.nn", "Module")):
        return "a PyTorch module is no pytree; pass its .state_dict()"
    if is_tensor(leaf) or not _holds_tensors(leaf):
        return None
    if isinstance(leaf, Mapping):
        fix = "pass dict(it)"
    elif isinstance(leaf, Collection):
        fix = "pass list(it)"
    elif hasattr(leaf, "__dataclass_fields__"):
        fix = "decorate it with @jax.tree_util.register_dataclass"
    elif isinstance(leaf, imported_class("flax.nnx", "Module")):
        fix = "pass nnx.state(it)"
    else:
        fix = "pass a dict of its tensors, or register it with jax.tree_util.register_pytree_node"
    return f"{type(leaf).__name__} holds tensors, but is no pytree; {fix}"


def _is_opaque(node: object) -> bool:
    """Whether `node` is plain data, code or a library's object, and so is not searched."""
    if isinstance(node, _ATOMS + _CODE) or inspect.isroutine(node):
        return True
    is_foreign = str(type(node).__module__).partition(".")[0] in _LIBRARIES
    return is_foreign and not is_tensor(node) and jax.tree_util.all_leaves([node])


def _holds_tensors(leaf: object) -> bool:
    # In an object that holds settings, a NumPy scalar is just a number.
    is_settings = not isinstance(leaf, Collection) and not hasattr(leaf, "__dataclass_fields__")
    waiting = [leaf]
    # The objects themselves are kept, so that a new one cannot take the id of a freed one.
    seen = {id(leaf): leaf}
    while waiting:
        node = waiting.pop()
        if _is_opaque(node) or (is_settings and isinstance(node, np.generic)):
            continue
        parts: Iterable[object]
        if isinstance(node, np.ndarray) and node.dtype == object:
            parts = node.flat
        elif isinstance(node, Value) or is_tensor(node):
            return True
        else:
            parts = _parts_of(node)
        for part in parts:
            if type(part) not in _ATOMS and id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)
    return False


def _parts_of(node: object) -> Iterator[object]:
    """An object's items and attributes. Other iterables are skipped: one may be a data loader."""
    if isinstance(node, Mapping):
        yield from node.values()
    elif isinstance(node, list | tuple | Set | collections.deque | ValuesView):
        yield from node
    yield from getattr(node, "__dict__", {}).values()
    for cls in type(node).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, member in vars(cls).items():
            if inspect.ismemberdescriptor(member):
                yield getattr(node, name, None)

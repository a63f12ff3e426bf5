"""What JAX takes for a plain leaf or tree, so that tensors would go unseen or come apart."""

import collections
import enum
import functools
import inspect
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any

import jax
import numpy as np

from .arrays import is_array, is_tensor
from .errors import MetaError, located
from .value import Value

_ATOMS = (str, bytes, bytearray, int, float, complex, range, memoryview, enum.Enum)
_CODE = (type, types.ModuleType, functools.partial)
# Their objects, such as meshes, compiled functions and loggers, hold nothing of the user's state.
_LIBRARIES = ("jax", "jaxlib", "logging")


def require_no_hidden_tensors(paths: Iterable[str], leaves: Iterable[Any]) -> None:
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, Value) and not is_array(leaf) and (reason := _objection(leaf)):
            raise located(path, MetaError(reason))


def is_plainly_carried(leaf: Any) -> bool:
    """Whether a leaf is sure to be no tensor, and to hold none."""
    return type(leaf) in (bool, str) or (_is_opaque(leaf) and callable(leaf))


def refuse_tie(first: str, second: str) -> None:
    raise MetaError(
        f"{first!r} and {second!r} are one Variable, which a pytree would count twice and untie; "
        "pass nnx.state(model), which holds it once, and put the result back with nnx.merge"
    )


def _objection(leaf: Any) -> str | None:
    if isinstance(leaf, _class("flax.nnx", "Variable")):
        return "a hijax Variable is no pytree; pass nnx.with_vars(model, hijax=False)"
    if isinstance(leaf, _class("torch.nn", "Module")):
        return "a PyTorch module is no pytree; pass its .state_dict()"
    if is_tensor(leaf) or not _holds_tensors(leaf):
        return None
    if isinstance(leaf, Mapping):
        fix = "pass dict(it)"
    elif isinstance(leaf, Collection):
        fix = "pass list(it)"
    elif hasattr(leaf, "__dataclass_fields__"):
        fix = "decorate it with @jax.tree_util.register_dataclass"
    elif isinstance(leaf, _class("flax.nnx", "Module")):
        fix = "pass nnx.state(it)"
    else:
        fix = "pass a dict of its tensors, or register it with jax.tree_util.register_pytree_node"
    return f"{type(leaf).__name__} holds tensors, but is no pytree; {fix}"


def _class(module: str, name: str) -> Any:
    """A class of a library that is imported already, as it must be for an instance to exist."""
    return getattr(sys.modules.get(module), name, ())


def _is_opaque(node: Any) -> bool:
    if isinstance(node, _ATOMS + _CODE) or inspect.isroutine(node):
        return True
    is_foreign = str(type(node).__module__).partition(".")[0] in _LIBRARIES
    return is_foreign and not is_tensor(node) and jax.tree_util.all_leaves([node])


def _holds_tensors(leaf: Any) -> bool:
    # Each object is kept, so that no other takes its id.
    waiting, seen = [leaf], {id(leaf): leaf}
    # In an object of settings, a NumPy scalar is just a number.
    has_settings = not isinstance(leaf, Collection) and not hasattr(leaf, "__dataclass_fields__")
    while waiting:
        node = waiting.pop()
        if _is_opaque(node) or (has_settings and isinstance(node, np.generic)):
            continue
        is_of_objects = isinstance(node, np.ndarray) and node.dtype == object
        if isinstance(node, Value) or (is_tensor(node) and not is_of_objects):
            return True
        for part in node.flat if is_of_objects else _parts_of(node):
            if type(part) not in _ATOMS and id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)
    return False


def _parts_of(node: Any) -> Iterator[Any]:
    """What an object has in it. Other iterables are left alone, since a loader would load."""
    if isinstance(node, Mapping):
        yield from node.values()
    elif isinstance(node, list | tuple | Set | collections.deque | ValuesView):
        yield from node
    yield from getattr(node, "__dict__", {}).values()
    for cls in type(node).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(member):
                yield getattr(node, name, None)

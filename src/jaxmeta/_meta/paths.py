"""Paths: the keys that lead to a leaf, joined by `/`."""

import collections
import contextlib
import fnmatch
import functools
import re
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from .errors import MetaError, located
from .imported import imported_class
from .types import PyTree, TreeDef

OnEnd: TypeAlias = Callable[[list[str], object], None]
OnTie: TypeAlias = Callable[[str, str], None]
_Keys: TypeAlias = tuple[Hashable, ...]
_KEY_FIELDS = {DictKey: "key", GetAttrKey: "name", SequenceKey: "idx", FlattenedIndexKey: "key"}


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def flatten_with_paths(
    tree: PyTree,
    is_leaf: Callable[[object], bool],
    *,
    whole: Container[str] = (),
    on_tie: OnTie | None = None,
    on_end: OnEnd | None = None,
) -> tuple[list[str], list[Any], TreeDef]:
    """The paths, the leaves and the structure of `tree`. A list at a `whole` path is a leaf.

    `on_tie` is called with both paths of an NNX Variable that is in two places of one model. It is
    not called when a whole model or state is in the tree twice, which is like an array that is.
    `on_end` is called with each leaf and each `None`, and the keys that make up its path.
    """
    walk = _Walk(is_leaf, whole, on_tie, on_end)
    try:
        if walk.variable_class or whole or on_end:
            keyed, structure = jax.tree.flatten_with_path(tree, walk.visit, is_leaf_takes_path=True)
        else:
            keyed, structure = jax.tree.flatten_with_path(tree, is_leaf)
    except (ValueError, TypeError):
        _require_sortable_keys(tree, is_leaf)
        raise
    paths = []
    leaves = []
    for keys, leaf in keyed:
        texts = walk.texts_of(keys)
        paths.append("/".join(texts))
        leaves.append(leaf)
        if on_end:
            on_end(texts, leaf)
    return paths, leaves, structure


def flatten_without_paths(
    tree: PyTree, is_leaf: Callable[[object], bool] | None = None
) -> tuple[list[Any], TreeDef]:
    """`jax.tree.flatten` for a user's tree. It finds a path only for an error."""
    try:
        # `check` calls this for each batch, so it skips JAX's Python wrappers.
        leaves, structure = jax.tree_util.default_registry.flatten(tree, is_leaf)
    except (ValueError, TypeError):
        _require_sortable_keys(tree, is_leaf)
        raise
    return leaves, structure


def _require_sortable_keys(tree: PyTree, is_leaf: Callable[[object], bool] | None) -> None:
    """JAX sorts a dict's keys, and if it cannot, its error does not say which dict is at fault."""
    faults = []

    def visit(keys: _Keys, node: object) -> bool:
        if is_leaf is not None and is_leaf(node):
            return True
        if not isinstance(node, Mapping) or isinstance(node, collections.OrderedDict):
            return False
        try:
            sorted(node)
        except TypeError:
            if not jax.tree_util.all_leaves([node]):
                faults.append(located(path_text(keys), _unsortable(node)))
            return True
        return False

    # The caller raises any other fault.
    with contextlib.suppress(ValueError, TypeError):
        jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    if faults:
        raise faults[0] from None


def _unsortable(node: Mapping[object, object]) -> MetaError:
    first_of_type: dict[type, object] = {}
    for key in node:
        first_of_type.setdefault(type(key), key)
    keys = list(first_of_type.values() if len(first_of_type) > 1 else node)
    shown = " and ".join(f"{key!r:.40}" for key in keys[:3])
    return MetaError(
        f"JAX cannot sort the keys of this {type(node).__name__}, such as {shown}; "
        "make them all strings, or use an OrderedDict"
    )


class _Walk:
    """What one flattening has seen. JAX calls `visit` for each node, from the root down."""

    def __init__(
        self,
        is_leaf: Callable[[object], bool],
        whole: Container[str],
        on_tie: OnTie | None,
        on_end: OnEnd | None,
    ) -> None:
        self.is_leaf = is_leaf
        self.whole = whole
        self.on_tie = on_tie
        self.on_end = on_end
        self.variable_class = imported_class("flax.nnx", "Variable")
        self.module_class = imported_class("flax.nnx", "Module") if on_tie else ()
        # The Variables themselves are kept, so that a new one cannot take the id of a freed one.
        self.variables: dict[_Keys, object] = {}
        # The keys and the id of the outermost module that the walk is in.
        self.model_keys: _Keys | None = None
        self.model_id = 0
        # By a Variable's id: where it was first seen, within its model and from the root.
        self.first_seen: dict[int, tuple[Hashable, _Keys]] = {}

    def visit(self, keys: _Keys, node: object) -> bool:
        """Notes `node`, and says whether it is a leaf."""
        if self.model_keys is not None and keys[: len(self.model_keys)] != self.model_keys:
            self.model_keys = None
        if self.model_keys is None and isinstance(node, self.module_class):
            self.model_keys = keys
            self.model_id = id(node)
        if isinstance(node, self.variable_class):
            self.variables[keys] = node
            self._report_tie(keys, node)
        if self.on_end and node is None:
            self.on_end(self.texts_of(keys), None)
        if self.is_leaf(node):
            return True
        if self.whole and type(node) in (list, tuple):
            return self._path_of(keys) in self.whole
        return False

    def texts_of(self, keys: _Keys) -> list[str]:
        if not self.variables:
            return list(map(_key_text, keys))
        texts = []
        for depth, key in enumerate(keys):
            # An NNX Variable only wraps its value, so the key that follows it is left out.
            if keys[:depth] not in self.variables:
                texts.append(_key_text(key))
        return texts

    def _path_of(self, keys: _Keys) -> str:
        return "/".join(self.texts_of(keys))

    def _report_tie(self, keys: _Keys, variable: object) -> None:
        if self.on_tie is None or self.model_keys is None:
            return
        place = (self.model_id, keys[len(self.model_keys) :])
        first_place, first_keys = self.first_seen.setdefault(id(variable), (place, keys))
        if first_place != place:
            self.on_tie(self._path_of(first_keys), self._path_of(keys))


def path_text(keys: Iterable[object]) -> str:
    return "/".join(map(_key_text, keys))


def _key_text(key: object) -> str:
    field = _KEY_FIELDS.get(type(key))
    if field is None:
        return str(key)
    return str(getattr(key, field))


@functools.lru_cache(maxsize=256)
def _glob_pattern(glob: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(glob))


def matches(glob: str, path: str) -> bool:
    if not isinstance(glob, str):
        raise TypeError(f"a glob is a str, found {glob!r}")
    return _glob_pattern(glob).match(path) is not None


def as_strings(value: str | Iterable[str]) -> tuple[str, ...]:
    """One string or several, as a tuple. A lone string is not split into its letters."""
    return (value,) if isinstance(value, str) else tuple(value)

"""Paths: the keys that lead to a leaf, joined by `/`."""

import fnmatch
import functools
import re
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, TypeAlias

import jax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from .types import PyTree, TreeDef

OnEnd: TypeAlias = Callable[[list[str], object], None]
_KEY_FIELDS = {DictKey: "key", GetAttrKey: "name", SequenceKey: "idx", FlattenedIndexKey: "key"}


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def flatten_with_paths(
    tree: PyTree,
    is_leaf: Callable[[object], bool],
    *,
    whole: Container[str] = (),
    on_tie: Callable[[str, str], None] | None = None,
    on_end: OnEnd | None = None,
) -> tuple[list[str], list[Any], TreeDef]:
    """The paths, the leaves and the structure of `tree`. A list at a `whole` path is a leaf.

    `on_tie` is given both paths of an NNX Variable that modules share. A whole module or a state
    that stands twice is no tie, any more than an array that does. `on_end` is given each leaf and
    each `None`, with the keys that make up its path.
    """
    variable_type = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    variables: dict[tuple[Any, ...], Any] = {}
    module_type = getattr(sys.modules.get("flax.nnx"), "Module", ()) if on_tie else ()
    # The outermost module that the walk is in, and for each Variable where in which it first stood.
    owner: list[Any] = []
    firsts: dict[int, tuple[Any, ...]] = {}

    def texts_of(keys: tuple[Any, ...]) -> list[str]:
        if variables:
            # An NNX Variable only wraps its value, so the key that follows it says nothing.
            keys = tuple(key for depth, key in enumerate(keys) if keys[:depth] not in variables)
        return list(map(_key_text, keys))

    def path_of(keys: tuple[Any, ...]) -> str:
        return "/".join(texts_of(keys))

    def visit(keys: tuple[Any, ...], node: Any) -> bool:
        if owner and keys[: len(owner[0])] != owner[0]:
            owner.clear()
        if not owner and isinstance(node, module_type):
            owner[:] = keys, id(node)
        if isinstance(node, variable_type):
            variables[keys] = node
            if on_tie and owner:
                place = owner[1], keys[len(owner[0]) :]
                first_place, first_keys = firsts.setdefault(id(node), (place, keys))
                if first_place != place:
                    on_tie(path_of(first_keys), path_of(keys))
        if on_end and node is None:
            on_end(texts_of(keys), None)
        return is_leaf(node) or bool(
            whole and type(node) in (list, tuple) and path_of(keys) in whole
        )

    if variable_type or whole or on_end:
        keyed, treedef = jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    else:
        keyed, treedef = jax.tree.flatten_with_path(tree, is_leaf)
    if on_end:
        for keys, leaf in keyed:
            on_end(texts_of(keys), leaf)
    return [path_of(keys) for keys, _ in keyed], [leaf for _, leaf in keyed], treedef


def path_text(keys: Iterable[object]) -> str:
    return "/".join(map(_key_text, keys))


def _key_text(key: Any) -> str:
    field = _KEY_FIELDS.get(type(key))
    return str(getattr(key, field) if field else key)


@functools.lru_cache(maxsize=256)
def _glob_pattern(glob: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(glob))


def matches(glob: str, path: str) -> bool:
    if not isinstance(glob, str):
        raise TypeError(f"a glob is a str, found {glob!r}")
    return _glob_pattern(glob).match(path) is not None


def as_strings(value: str | Iterable[str]) -> tuple[str, ...]:
    """One string or several, so that a bare one is never taken letter by letter."""
    return (value,) if isinstance(value, str) else tuple(value)

"""From a file's flat names to a tree, in which dots and slashes both part the keys."""

from collections.abc import Iterable
from typing import Any

import jax

from .._meta.errors import ReadError
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, from_parts
from .._meta.value import altered

MAX_KEYS = 64


def nest(items: Iterable[tuple[str, TensorMeta]]) -> TreeMeta:
    """The tree of these metas, each named by its key. No two get the same path."""
    by_path: dict[str, TensorMeta] = {}
    unsplit: dict[str, TensorMeta] = {}
    root: dict[str, Any] = {}
    # A name without dots has no other spelling to fall back on, so it goes first.
    for name, meta in sorted(items, key=lambda item: ("." in item[0], item[0])):
        meta = meta if meta.name == name else altered(meta, name=name)
        path = name.replace(".", "/")
        if path.count("/") >= MAX_KEYS:
            raise ReadError(f"the name {name[:40]!r}... has over {MAX_KEYS} parts")
        if path in by_path or "//" in f"/{path}/":
            root[name] = name
            unsplit[name] = meta
        else:
            by_path[path] = meta
    for path in by_path:
        node, start = root, 0
        # Beside a tensor "w", the path "w/absmax" stays one key.
        while (end := path.find("/", start)) >= 0 and path[:end] not in by_path:
            node = node.setdefault(path[start:end], {})
            start = end + 1
        node[path[start:]] = path
    # Each leaf is its own path, which spares working the paths out again.
    paths, treedef = jax.tree.flatten({key: _with_lists(child) for key, child in root.items()})
    return from_parts(treedef, map((by_path | unsplit).__getitem__, paths), paths)


def _with_lists(node: Any) -> Any:
    """Keys that count from 0 become a list, so that layer 10 follows layer 9."""
    if type(node) is not dict:
        return node
    if "0" in node and all(str(index) in node for index in range(len(node))):
        return [_with_lists(node[str(index)]) for index in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}

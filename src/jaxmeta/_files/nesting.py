"""From a file's flat names to a tree, in which dots and slashes both part the keys."""

from collections.abc import Collection, Iterable

import jax

from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, from_parts
from .._meta.value import altered

MAX_KEYS = 64


def nest(items: Iterable[tuple[str, TensorMeta]]) -> TreeMeta:
    """The tree of these metas, each named by its key: `h.0.w` gets the path `h/0/w`.

    A name stays whole, as a key of the root, if its path is taken or would have an empty key. So
    beside `a/b`, the name `a.b` is its own path. Past `MAX_KEYS`, a path's end is one key.
    """
    by_path: dict[str, TensorMeta] = {}
    unsplit: dict[str, TensorMeta] = {}
    for name, meta in sorted(items, key=_dotless_first):
        if meta.name != name:
            meta = altered(meta, name=name)
        path = name.replace(".", "/")
        has_empty_key = "//" in f"/{path}/"
        if path in by_path or has_empty_key:
            unsplit[name] = meta
        else:
            by_path[path] = meta

    # Each leaf of this tree is its own path, so flattening it gives the paths in their order.
    root: dict[str, object] = {name: name for name in unsplit}
    for key, child in _nested_dicts(by_path).items():
        root[key] = _with_lists(child)
    paths, treedef = jax.tree.flatten(root)
    metas = by_path | unsplit
    return from_parts(treedef, [metas[path] for path in paths], paths)


def _dotless_first(item: tuple[str, TensorMeta]) -> tuple[bool, str]:
    """Of `a/b` and `a.b`, the first must get the path `a/b`, since it can have no other."""
    name, _ = item
    return "." in name, name


def _nested_dicts(paths: Collection[str]) -> dict[str, object]:
    """`["a/b", "c"]` gives `{"a": {"b": "a/b"}, "c": "c"}`."""
    root: dict[str, object] = {}
    dicts: dict[str, dict[str, object]] = {}
    for path in paths:
        parent, _, last_key = path.rpartition("/")
        if parent in dicts:
            dicts[parent][last_key] = path
            continue
        node = root
        key_start = 0
        for _ in range(MAX_KEYS - 1):
            key_end = path.find("/", key_start)
            if key_end < 0:
                break
            parent = path[:key_end]
            if parent in paths:
                break  # A tensor `w` can have no children, so beside it `w/absmax` is one key.
            if parent not in dicts:
                dicts[parent] = {}
                node[path[key_start:key_end]] = dicts[parent]
            node = dicts[parent]
            key_start = key_end + 1
        node[path[key_start:]] = path
    return root


def _with_lists(node: object) -> object:
    """Keys that count from 0 become a list, so that layer 10 follows layer 9. It works in place."""
    if not isinstance(node, dict):
        return node
    for key, child in node.items():
        if type(child) is dict:
            node[key] = _with_lists(child)
    if "0" in node:
        indexes = list(map(str, range(len(node))))
        if node.keys() == set(indexes):
            return [node[index] for index in indexes]
    return node

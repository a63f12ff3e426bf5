"""How the containers of two trees differ, such as a list on one side and a tuple on the other."""

from collections.abc import Iterable, Iterator

import jax

from .._meta.paths import path_text
from .._meta.types import TreeDef
from .report import Mismatch


def container_mismatches(
    expected: TreeDef, found: TreeDef, unpaired: Iterable[str]
) -> Iterator[Mismatch]:
    """A mismatch for each container that differs in more than its missing and extra leaves.

    `unpaired` has the paths of those leaves, which have been reported already.
    """
    explained = with_prefixes(unpaired)
    found_nodes = _nodes_by_path(found)
    for path, node in _nodes_by_path(expected).items():
        other = found_nodes.get(path, node)
        if type(node) is not type(other):
            has_leaf = _is_leaf(node) or _is_leaf(other)
            if not (has_leaf and path in explained):
                yield Mismatch(path, "structure", _type_name(node), _type_name(other))
        elif path not in explained and _top_level(node) != _top_level(other):
            yield Mismatch(path, "structure", _top_level(node), _top_level(other))


def with_prefixes(paths: Iterable[str]) -> set[str]:
    """The paths and those of their containers: `a/b` gives `a/b`, `a` and the empty path."""
    prefixes = set()
    for path in paths:
        keys = path.split("/")
        for depth in range(len(keys) + 1):
            prefixes.add("/".join(keys[:depth]))
    return prefixes


def _nodes_by_path(structure: TreeDef) -> dict[str, object]:
    """Each container of a tree with this structure, and a 0 for each leaf."""
    nodes: dict[str, object] = {}

    def visit(keys: tuple[object, ...], node: object) -> bool:
        nodes[path_text(keys)] = node
        return False

    skeleton = structure.unflatten([0] * structure.num_leaves)
    jax.tree.flatten_with_path(skeleton, visit, is_leaf_takes_path=True)
    return nodes


def _is_leaf(node: object) -> bool:
    return type(node) is int


def _type_name(node: object) -> str:
    return "a leaf" if _is_leaf(node) else type(node).__name__


def _top_level(node: object) -> TreeDef:
    """The structure of one container, in which each child is a leaf."""
    return jax.tree.structure(node, is_leaf=lambda child: child is not node)

"""Which leaf of one tree stands for which leaf of another."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from .._meta import spellings
from .._meta.arrays import has_values, is_array, is_number, is_tensor
from .._meta.containers import require_no_hidden_tensors
from .._meta.errors import MetaError, located, locating
from .._meta.paths import flatten_with_paths, join, path_text
from .._meta.tensor import TensorMeta, meta_of
from .._meta.tree import TreeMeta, collision, described, flat_view
from .._meta.value import is_value

Rename = Mapping[str, str | None] | Callable[[str], str | None]


class ComparedLeaf(NamedTuple):
    path: str
    value: Any
    # A carried Python scalar is no tensor, but stands for one if the other side has one there.
    is_tensor: bool

    @property
    def meta(self) -> TensorMeta:
        try:
            return TensorMeta((), "string") if isinstance(self.value, str) else meta_of(self.value)
        except MetaError as error:
            raise located(self.path, error) from None

    @property
    def rough_meta(self) -> TensorMeta:
        """What can be said of a leaf that has no counterpart, whatever it is."""
        try:
            return self.meta
        except (AttributeError, MetaError):
            return TensorMeta(getattr(self.value, "shape", None), None)


class ComparedTree(NamedTuple):
    """A tree's tensors and scalars, with `None` for any other leaf."""

    leaves: list[ComparedLeaf | None]
    treedef: Any


def side_of(tree: Any) -> ComparedTree:
    if isinstance(tree, TreeMeta):
        flat = flat_view(tree)
        leaves = map(_leaf, flat.leaf_paths, flat.leaves, itertools.repeat(False))
        return ComparedTree(list(leaves), flat.structure)
    paths, values, treedef = flatten_with_paths(tree, is_value)
    require_no_hidden_tensors(paths, values)
    for index, value in enumerate(values):
        if (
            not is_array(value)
            and not is_value(value)
            and is_tensor(value)
            and not has_values(value)
        ):
            with locating(paths[index]):
                values[index] = described(value)
    if not any(isinstance(value, TreeMeta) for value in values):
        return ComparedTree(list(map(_leaf, paths, values, itertools.repeat(True))), treedef)
    sides = [side_of(value) for value in values]
    nested = [
        leaf and leaf._replace(path=join(path, leaf.path))
        for path, side in zip(paths, sides, strict=True)
        for leaf in side.leaves
    ]
    skeleton = treedef.unflatten([side.treedef.unflatten([0] * len(side.leaves)) for side in sides])
    return ComparedTree(nested, jax.tree.structure(skeleton))


def _leaf(path: str, value: Any, scalars: bool) -> ComparedLeaf | None:
    if isinstance(value, TensorMeta) or is_tensor(value):
        return ComparedLeaf(path, value, True)
    if is_number(value) or type(value) in (bool, str):
        return ComparedLeaf(path, value, scalars and is_number(value))
    return None


def renamed(side: ComparedTree, rename: Rename) -> ComparedTree:
    """`side` under other paths. A mapping's key is a path, or a prefix of paths."""
    if not isinstance(rename, Mapping) and not callable(rename):
        raise TypeError(f"rename is a mapping or a function, found {rename!r}")
    leaves: list[ComparedLeaf | None] = []
    if isinstance(rename, Mapping) and _has_dots(side):
        # The file's own dotted names serve as well as the paths.
        dotted = {
            k.replace(".", "/"): v and v.replace(".", "/") for k, v in rename.items() if "." in k
        }
        rename = {**dotted, **rename}
    for leaf in filter(None, side.leaves):
        path = _look_up(rename, leaf.path) if isinstance(rename, Mapping) else rename(leaf.path)
        if not isinstance(path, str | None):
            raise TypeError(f"rename must give a path or None, found {path!r} for {leaf.path!r}")
        if path is not None:
            leaves.append(leaf._replace(path=path))
    return ComparedTree(leaves, None)


def idle_renames(side: ComparedTree, rename: Rename | None) -> list[str]:
    """The keys of a mapping that are neither a path of `side` nor a prefix of one."""
    if not isinstance(rename, Mapping):
        return []
    keys = [leaf.path.split("/") for leaf in side.leaves if leaf]
    known = {"/".join(path[:depth]) for path in keys for depth in range(len(path) + 1)}
    dot = "/" if _has_dots(side) else "."
    return [key for key in rename if known.isdisjoint([key, str(key).replace(".", dot)])]


def _has_dots(side: ComparedTree) -> bool:
    return any("." in file_spelling(leaf) for leaf in side.leaves if leaf)


def _look_up(mapping: Mapping[str, str | None], path: str) -> str | None:
    keys = path.split("/")
    for depth in range(len(keys), -1, -1):
        if (prefix := "/".join(keys[:depth])) in mapping:
            new = mapping[prefix]
            return join(new, *keys[depth:]) if isinstance(new, str) else new
    return path


def pairs(
    expected: ComparedTree, found: ComparedTree
) -> list[tuple[ComparedLeaf | None, ComparedLeaf | None]]:
    """Each tensor with its counterpart, or with `None`."""
    if found.treedef is not None and expected.treedef == found.treedef:
        paired = list(zip(expected.leaves, found.leaves, strict=True))
    else:
        wanted, offered = by_path(expected.leaves), by_path(found.leaves)
        partners = {path: offered.pop(path, None) for path in wanted}
        by_spelling = {file_spelling(leaf): path for path, leaf in offered.items()}
        for path in [path for path, partner in partners.items() if partner is None]:
            other = by_spelling.get(path, file_spelling(wanted[path]))
            partners[path] = offered.pop(other, None)
        if offered and None in partners.values():
            ours = _aliases(expected)
            theirs = {short: path for path, short in _aliases(found).items()}
            for path in [path for path, partner in partners.items() if partner is None]:
                partners[path] = offered.pop(ours.get(path, theirs.get(path, path)), None)
        paired = [(wanted[path], partner) for path, partner in partners.items()]
        paired += [(None, leaf) for leaf in offered.values()]
    return [(a, b) for a, b in paired if (a and a.is_tensor) or (b and b.is_tensor)]


def _aliases(side: ComparedTree) -> dict[str, str]:
    paths = [leaf.path if leaf else "" for leaf in side.leaves]
    return {} if side.treedef is None else spellings.aliases_in(side.treedef, paths)


def by_path(leaves: Iterable[ComparedLeaf | None]) -> dict[str, ComparedLeaf]:
    found: dict[str, ComparedLeaf] = {}
    for leaf in filter(None, leaves):
        if found.setdefault(leaf.path, leaf) is not leaf:
            raise collision(leaf.path)
    return found


def file_spelling(leaf: ComparedLeaf) -> str:
    """The path of a tensor that `read` described, as the file's own loader would give it."""
    return spellings.file_spelling(
        leaf.path, leaf.value.name if isinstance(leaf.value, TensorMeta) else None
    )


def container_differences(
    expected: Any, found: Any, unpaired: Iterable[str]
) -> Iterator[tuple[str, Any, Any]]:
    """The path and both sides of each container that differs in more than its `unpaired` leaves."""
    explained = {"/".join(p.split("/")[:n]) for p in unpaired for n in range(p.count("/") + 2)}
    offered = _nodes(found)
    for path, node in _nodes(expected).items():
        other = offered.get(path, node)
        if type(node) is not type(other):
            if not (path in explained and int in (type(node), type(other))):
                yield path, _type_name(node), _type_name(other)
        elif path not in explained and _top_level(node) != _top_level(other):
            yield path, _top_level(node), _top_level(other)


def _nodes(treedef: Any) -> dict[str, Any]:
    nodes: dict[str, Any] = {}

    def visit(keys: tuple[Any, ...], node: Any) -> bool:
        nodes[path_text(keys)] = node
        return False

    skeleton = treedef.unflatten([0] * treedef.num_leaves)
    jax.tree.flatten_with_path(skeleton, visit, is_leaf_takes_path=True)
    return nodes


def _type_name(node: Any) -> str:
    return "a leaf" if type(node) is int else type(node).__name__


def _top_level(node: Any) -> Any:
    return jax.tree.structure(node, is_leaf=lambda child: child is not node)

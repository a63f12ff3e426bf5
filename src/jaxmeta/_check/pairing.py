"""Pairing each leaf of the expected tree with its counterpart in the found tree."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax

from .._meta import spellings
from .._meta.arrays import has_values, is_array, is_number, is_tensor
from .._meta.containers import require_no_hidden_tensors
from .._meta.errors import MetaError, located, locating
from .._meta.flat import FlatTree
from .._meta.paths import flatten_with_paths, join
from .._meta.tensor import TensorMeta, meta_of
from .._meta.transforms import names_in
from .._meta.tree import TreeMeta, collision, described, flat_view
from .._meta.types import PyTree, TreeDef
from .._meta.value import is_value
from .structure import with_prefixes

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]


class ComparedLeaf(NamedTuple):
    """An array, a meta or a Python scalar, and its path."""

    path: str
    value: Any
    # False for a bool, a str, or a number that a `TreeMeta` only carries. Such a leaf is compared
    # only if the other side has a tensor at its path.
    is_tensor: bool

    @property
    def meta(self) -> TensorMeta:
        if isinstance(self.value, str):
            return TensorMeta((), "string")
        try:
            return meta_of(self.value)
        except MetaError as error:
            raise located(self.path, error) from None

    @property
    def rough_meta(self) -> TensorMeta:
        """The meta, or just the shape if the leaf has no valid one. It serves for an extra leaf."""
        try:
            return self.meta
        except (AttributeError, MetaError):
            return TensorMeta(getattr(self.value, "shape", None), None)


class ComparedTree(NamedTuple):
    """One side of a comparison."""

    # `None` is in the place of a leaf that is never compared, such as a function.
    leaves: list[ComparedLeaf | None]
    # `None` if the leaves can only be paired by path, as after renaming.
    treedef: TreeDef | None

    def dim_names(self) -> set[str]:
        names: set[str] = set()
        for leaf in self.leaves:
            if leaf and leaf.is_tensor:
                names |= names_in(leaf.meta)
        return names


def side_of(tree: PyTree) -> ComparedTree:
    """A tree of arrays, metas and scalars, as one side of a comparison."""
    if isinstance(tree, TreeMeta):
        return side_of_flat(flat_view(tree))
    paths, values, treedef = flatten_with_paths(tree, is_value)
    require_no_hidden_tensors(paths, values)
    for index, value in enumerate(values):
        if _is_foreign_description(value):
            with locating(paths[index]):
                values[index] = described(value)
    if any(isinstance(value, TreeMeta) for value in values):
        return _with_tree_metas_opened(paths, values, treedef)
    leaves = []
    for path, value in zip(paths, values, strict=True):
        leaves.append(_compared_leaf(path, value, numbers_are_tensors=True))
    return ComparedTree(leaves, treedef)


def side_of_flat(flat: FlatTree) -> ComparedTree:
    leaves = []
    for path, value in zip(flat.leaf_paths, flat.leaves, strict=True):
        leaves.append(_compared_leaf(path, value, numbers_are_tensors=False))
    return ComparedTree(leaves, flat.structure)


def side_of_metas(metas: PyTree) -> ComparedTree:
    """`side_of` for a `metas` argument, in which a lone meta's name is its path."""
    if isinstance(metas, TensorMeta):
        return side_of_flat(flat_view(metas))
    side = side_of(metas)
    is_lone = side.treedef is not None and side.treedef.num_nodes == side.treedef.num_leaves == 1
    is_bare_shape = type(metas) in (tuple, list) and all(type(item) is int for item in metas)
    if is_lone or is_bare_shape:
        # This raises the usual error for a shape, or for a leaf such as a file's name.
        flat_view(metas)
    return side


def _is_foreign_description(value: object) -> bool:
    """Whether `value` is another library's description of a tensor, such as a Gymnasium space."""
    if is_array(value) or is_value(value):
        return False
    return is_tensor(value) and not has_values(value)


def _with_tree_metas_opened(
    paths: Iterable[str], values: Iterable[object], treedef: TreeDef
) -> ComparedTree:
    """The side of a flattened tree in which some leaves are whole `TreeMeta`s."""
    leaves: list[ComparedLeaf | None] = []
    skeletons: list[object] = []
    for path, value in zip(paths, values, strict=True):
        if not isinstance(value, TreeMeta):
            leaves.append(_compared_leaf(path, value, numbers_are_tensors=True))
            skeletons.append(0)
            continue
        flat = flat_view(value)
        for inner_path, leaf in zip(flat.leaf_paths, flat.leaves, strict=True):
            leaves.append(_compared_leaf(join(path, inner_path), leaf, numbers_are_tensors=False))
        skeletons.append(flat.structure.unflatten([0] * len(flat.leaves)))
    return ComparedTree(leaves, jax.tree.structure(treedef.unflatten(skeletons)))


def _compared_leaf(path: str, value: object, *, numbers_are_tensors: bool) -> ComparedLeaf | None:
    if isinstance(value, TensorMeta) or is_tensor(value):
        return ComparedLeaf(path, value, True)
    if is_number(value):
        return ComparedLeaf(path, value, numbers_are_tensors)
    if type(value) in (bool, str):
        return ComparedLeaf(path, value, False)
    return None


def file_spelling(leaf: ComparedLeaf) -> str:
    """The path of a tensor that `read` described, as the file's own loader would give it."""
    name = leaf.value.name if isinstance(leaf.value, TensorMeta) else None
    return spellings.file_spelling(leaf.path, name)


def renamed(side: ComparedTree, rename: Rename) -> ComparedTree:
    """`side` under other paths. A mapping's key is a path, or a prefix of paths."""
    if not isinstance(rename, Mapping) and not callable(rename):
        raise TypeError(f"rename is a mapping or a function, found {rename!r}")
    if isinstance(rename, Mapping) and _has_dotted_names(side):
        rename = _with_dots_as_slashes(rename)
    leaves: list[ComparedLeaf | None] = []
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
    known = with_prefixes(leaf.path for leaf in filter(None, side.leaves))
    has_dotted_names = _has_dotted_names(side)
    idle = []
    for key in rename:
        path = str(key).replace(".", "/") if has_dotted_names else str(key)
        if key not in known and path not in known:
            idle.append(key)
    return idle


def _has_dotted_names(side: ComparedTree) -> bool:
    return any("." in file_spelling(leaf) for leaf in filter(None, side.leaves))


def _with_dots_as_slashes(rename: Mapping[str, str | None]) -> dict[str, str | None]:
    """`rename`, in which a file's own name, such as `layers.0`, also renames `layers/0`."""
    as_paths = {}
    for old, new in rename.items():
        if "." in old:
            as_paths[old.replace(".", "/")] = new.replace(".", "/") if new else new
    return {**as_paths, **rename}


def _look_up(rename: Mapping[str, str | None], path: str) -> str | None:
    """`path` with its longest prefix in `rename` replaced."""
    keys = path.split("/")
    for depth in range(len(keys), -1, -1):
        prefix = "/".join(keys[:depth])
        if prefix in rename:
            new = rename[prefix]
            return join(new, *keys[depth:]) if isinstance(new, str) else new
    return path


LeafPair: TypeAlias = tuple[ComparedLeaf | None, ComparedLeaf | None]


def pairs(expected: ComparedTree, found: ComparedTree) -> list[LeafPair]:
    """Each tensor of either side with its counterpart, or with `None` if it has none."""
    candidates: Iterable[LeafPair]
    if found.treedef is not None and expected.treedef == found.treedef:
        candidates = zip(expected.leaves, found.leaves, strict=True)
    else:
        candidates = _pairs_by_path(expected, found)
    paired = []
    for wanted, offered in candidates:
        if (wanted and wanted.is_tensor) or (offered and offered.is_tensor):
            paired.append((wanted, offered))
    return paired


def _pairs_by_path(expected: ComparedTree, found: ComparedTree) -> list[LeafPair]:
    """Pairs equal paths first, then a path with a file's spelling of it, and last with an alias."""
    wanted = _by_path(expected.leaves)
    unclaimed = _by_path(found.leaves)
    partners = {path: unclaimed.pop(path, None) for path in wanted}

    found_path_of_spelling = {file_spelling(leaf): path for path, leaf in unclaimed.items()}
    for path, leaf in wanted.items():
        if partners[path] is None:
            found_path = found_path_of_spelling.get(path, file_spelling(leaf))
            partners[path] = unclaimed.pop(found_path, None)

    if unclaimed and None in partners.values():
        expected_aliases = _aliases(expected)
        found_path_of_alias = {alias: path for path, alias in _aliases(found).items()}
        for path in wanted:
            if partners[path] is None:
                found_path = expected_aliases.get(path, found_path_of_alias.get(path, path))
                partners[path] = unclaimed.pop(found_path, None)

    paired: list[LeafPair] = list(zip(wanted.values(), partners.values(), strict=True))
    for leaf in unclaimed.values():
        paired.append((None, leaf))
    return paired


def _aliases(side: ComparedTree) -> dict[str, str]:
    if side.treedef is None:
        return {}
    paths = [leaf.path if leaf else "" for leaf in side.leaves]
    return spellings.aliases_in(side.treedef, paths)


def _by_path(leaves: Iterable[ComparedLeaf | None]) -> dict[str, ComparedLeaf]:
    by_path: dict[str, ComparedLeaf] = {}
    for leaf in filter(None, leaves):
        if leaf.path in by_path:
            raise collision(leaf.path)
        by_path[leaf.path] = leaf
    return by_path

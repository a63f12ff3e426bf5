"""Finding each field's values, in a list of examples or in a tree of columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

from ...._check.comparison import Comparison
from ...._check.pairing import ComparedLeaf
from ...._check.report import Mismatch
from ...._meta.arrays import is_tensor
from ...._meta.errors import MetaError, located, locating
from ...._meta.flat import FlatTree
from ...._meta.host import HostArray, fetch, to_numpy
from ...._meta.paths import path_text
from ...._meta.tree import collision

# One field's value for each example. They may be the rows of one array.
GivenColumn: TypeAlias = Sequence[object] | HostArray


def split_into_columns(flat: FlatTree, examples: object, *, subset: bool) -> list[GivenColumn]:
    """A column for each of the tensors of `flat`, all of one length."""
    if isinstance(examples, Iterator | str | bytes | None):
        raise TypeError(
            f"examples are a list, or a tree of columns, found {type(examples).__name__}"
        )
    if flat.is_lone:
        return [_as_column(flat.paths[0], examples)]
    if isinstance(examples, Collection) and _lists_examples(examples, flat):
        by_example = _fields_of_each(flat, examples, subset=subset)
        return list(zip(*by_example, strict=True)) or [()] * len(flat.metas)

    given = _FieldFinder(flat, subset=subset).fields_of(examples)
    columns = list(map(_as_column, flat.paths, given))
    for path, column in zip(flat.paths, columns, strict=True):
        if len(column) != len(columns[0]):
            raise MetaError(
                f"the column {flat.paths[0]!r} has {len(columns[0])} examples and {path!r} has "
                f"{len(column)}; give each the same number, or pass a list of examples"
            )
    return columns


def _lists_examples(examples: Collection[object], flat: FlatTree) -> bool:
    """A list always does. A tuple is a tree of columns if the metas are a tuple or a list."""
    if type(examples) is tuple:
        root = flat.structure.node_data()
        return root is not None and root[0] not in (tuple, list)
    if isinstance(examples, list):
        return True
    return not isinstance(examples, Mapping) and jax.tree_util.all_leaves([examples])


def _as_column(path: str, column: object) -> GivenColumn:
    if is_tensor(column):
        with locating(path):
            array = fetch(column) if isinstance(column, jax.Array) else to_numpy(column)
        if array.ndim:
            return list(array) if array.dtype == np.object_ else array
    elif isinstance(column, Sequence) and not isinstance(column, str | bytes):
        return list(column)
    message = f"a column is a list or an array with an item for each example, found {column!r:.80}"
    raise located(path, MetaError(f"{message}; put a single example in a list"))


def _fields_of_each(
    flat: FlatTree, examples: Collection[object], *, subset: bool
) -> list[list[object]]:
    if not subset and len(flat.leaves) == len(flat.metas):
        try:
            return list(map(flat.structure.flatten_up_to, examples))
        except (ValueError, TypeError):
            pass  # The containers are not the metas' own, though the paths may still be.
    finder = _FieldFinder(flat, subset=subset)
    by_example = []
    for index, example in enumerate(examples):
        try:
            by_example.append(finder.fields_of(example))
        except MetaError as error:
            raise located(f"example {index}", error) from None
    return by_example


class _FieldFinder:
    """Looks fields up by path. It opens no other part of a tree, which may hold long lists."""

    def __init__(self, flat: FlatTree, *, subset: bool) -> None:
        self._flat = flat
        self._subset = subset
        self._wanted = set(flat.paths)
        self._carried = set(flat.leaf_paths) - self._wanted
        self._containers = set()
        for path in flat.leaf_paths:
            while "/" in path:
                path = path.rpartition("/")[0]
                self._containers.add(path)

    def fields_of(self, tree: object) -> list[object]:
        found: dict[str, object] = {}
        self._search(tree, "", found)
        if found.keys() != self._wanted:
            self._refuse(found)
        return [found[path] for path in self._flat.paths]

    def _search(self, node: object, prefix: str, found: dict[str, object]) -> None:
        for key, child in _children_of(node):
            path = prefix + key
            if path in found:
                raise collision(path)
            if path in self._wanted:
                found[path] = child
            elif path in self._containers:
                self._search(child, f"{path}/", found)
            elif not (self._subset or child is None or path in self._carried):
                found[path] = child

    def _refuse(self, found: Mapping[str, object]) -> None:
        comparison = Comparison()
        comparison.total = len(self._wanted | found.keys())
        for path, meta in zip(self._flat.paths, self._flat.metas, strict=True):
            if path not in found:
                comparison.record(Mismatch(path, "missing", meta, None))
        for path, value in found.items():
            if path not in self._wanted:
                extra = Mismatch(path, "extra", None, ComparedLeaf(path, value, True).rough_meta)
                comparison.record(extra, "describe it, or leave it out with subset=True")
        comparison.require()


def _children_of(node: object) -> Iterable[tuple[str, object]]:
    # A tokenizer's result is a mapping, but no pytree.
    if isinstance(node, Mapping):
        return [(str(key), child) for key, child in node.items()]
    keyed, _ = jax.tree.flatten_with_path(node, lambda child: child is not node)
    return [(path_text(keys), child) for keys, child in keyed if keys]

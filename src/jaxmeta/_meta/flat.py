"""`FlatTree`: the one view of a tree that the other rooms work with."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import jax

from .errors import MetaError, located, printable
from .spellings import aliases_in
from .tensor import TensorMeta, names_in
from .types import PyTree, TreeDef

T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
_LEAF = jax.tree.structure(0)


class FlatTree:
    """A tree's `structure`, and its tensors' `paths` and `metas`, in order.

    `leaves` and `leaf_paths` also hold what is carried along, and `positions` tells where the
    tensors stand among those. `is_lone` says that the tree is one leaf, with nothing around it.
    """

    def __init__(
        self, structure: TreeDef, leaves: Iterable[object], leaf_paths: Iterable[str]
    ) -> None:
        self.structure, self.leaves, self.leaf_paths = structure, tuple(leaves), tuple(leaf_paths)
        self.is_lone: bool = structure == _LEAF

    @classmethod
    def of_one(cls, meta: TensorMeta) -> "FlatTree":
        """A lone tensor, whose name is its path in messages."""
        return cls(_LEAF, [meta], [meta.name or ""])

    @functools.cached_property
    def positions(self) -> tuple[int, ...]:
        return tuple([i for i, leaf in enumerate(self.leaves) if isinstance(leaf, TensorMeta)])

    @functools.cached_property
    def metas(self) -> tuple[TensorMeta, ...]:
        return tuple(map(self.leaves.__getitem__, self.positions))

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(map(self.leaf_paths.__getitem__, self.positions))

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        """For each path that has one, the shorter path that reaches the same tensor."""
        return aliases_in(self.structure, self.leaf_paths)

    def dim_names(self) -> set[str]:
        return set().union(*map(names_in, {id(meta): meta for meta in self.metas}.values()))

    @overload
    def each(self, fn: Callable[[str, TensorMeta], T], /) -> list[T]: ...
    @overload
    def each(self, fn: Callable[[str, TensorMeta, A], T], a: Iterable[A], /) -> list[T]: ...
    @overload
    def each(
        self, fn: Callable[[str, TensorMeta, A, B], T], a: Iterable[A], b: Iterable[B], /
    ) -> list[T]: ...
    @overload
    def each(
        self,
        fn: Callable[[str, TensorMeta, A, B, C], T],
        a: Iterable[A],
        b: Iterable[B],
        c: Iterable[C],
        /,
    ) -> list[T]: ...
    def each(self, fn: Callable[..., T], /, *columns: Iterable[object]) -> list[T]:
        """`fn(path, meta, *row)` for each tensor. An error gains the path."""
        results = []
        for row in zip(self.paths, self.metas, *columns, strict=True):
            try:
                results.append(fn(*row))
            except MetaError as error:
                path, meta = row[:2]
                is_located = path == meta.name and str(error).startswith(f"{printable(path)}: ")
                raise located(None if is_located else path, error) from None
        return results

    def transform(self, fn: Callable[[TensorMeta], TensorMeta]) -> "FlatTree":
        """The tree of a pure `fn`'s results. It runs once for a meta that several leaves share."""
        done: dict[int, TensorMeta] = {}
        return self.with_metas(
            self.each(lambda _, meta: done.get(id(meta)) or done.setdefault(id(meta), fn(meta)))
        )

    def with_metas(self, metas: Sequence[TensorMeta]) -> "FlatTree":
        return FlatTree(self.structure, self._merged(metas), self.leaf_paths)

    def only(self, indices: Sequence[int]) -> "FlatTree":
        """A list of some of the tensors, under the paths that they have here."""
        metas, paths = [self.metas[i] for i in indices], [self.paths[i] for i in indices]
        return FlatTree(jax.tree.structure([0] * len(metas)), metas, paths)

    def rebuild(self, values: Sequence[object]) -> PyTree:
        """The user's structure, with `values` in place of the tensors."""
        return self.structure.unflatten(self._merged(values))

    def _merged(self, values: Sequence[Any]) -> Sequence[Any]:
        if len(values) == len(self.leaves):
            return values
        leaves = list(self.leaves)
        for position, value in zip(self.positions, values, strict=True):
            leaves[position] = value
        return leaves


class Branch:
    """A structure that is opened only once, since JAX copies all of it to list its children."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure

    @functools.cached_property
    def _children(self) -> tuple[list["Branch"], list[int]]:
        children = self.structure.children()
        starts = itertools.accumulate((child.num_leaves for child in children), initial=0)
        return list(map(Branch, children)), list(starts)

    def holding(self, first: int, count: int) -> Iterator[Any]:
        """The structures below this one that have just these leaves, from the outermost."""
        branch = self
        while count and branch.structure.num_leaves >= count and branch._children[0]:
            children, starts = branch._children
            index = bisect.bisect_right(starts, first) - 1
            branch, first = children[index], first - starts[index]
            if branch.structure.num_leaves == count:
                yield branch.structure

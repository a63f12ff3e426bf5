"""`FlatTree`: a flattened tree of metas, which is how the other folders see any tree."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, overload

import jax

from .errors import MetaError, is_located_at, located
from .spellings import aliases_in
from .tensor import TensorMeta
from .transforms import names_in
from .types import PyTree, TreeDef

T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
_LEAF = jax.tree.structure(0)


class FlatTree:
    """A tree's `structure`, and its tensors' `paths` and `metas`, in order.

    A tree may have leaves that are not tensors, such as strings, which are carried along as they
    are. `leaves` and `leaf_paths` include those, and `positions` has each tensor's index in them.
    `is_lone` says that the tree is one leaf, with no container around it.
    """

    def __init__(
        self, structure: TreeDef, leaves: Iterable[object], leaf_paths: Iterable[str]
    ) -> None:
        self.structure = structure
        self.leaves = tuple(leaves)
        self.leaf_paths = tuple(leaf_paths)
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
        return tuple([leaf for leaf in self.leaves if isinstance(leaf, TensorMeta)])

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(map(self.leaf_paths.__getitem__, self.positions))

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        """For each path that has one, the shorter path that reaches the same tensor."""
        return aliases_in(self.structure, self.leaf_paths)

    def dim_names(self) -> set[str]:
        distinct = {id(meta): meta for meta in self.metas}
        names: set[str] = set()
        for meta in distinct.values():
            names |= names_in(meta)
        return names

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
        """Calls `fn` with each tensor's path and meta, and its item of each column.

        A `MetaError` gains the tensor's path.
        """
        results = []
        for row in zip(self.paths, self.metas, *columns, strict=True):
            try:
                results.append(fn(*row))
            except MetaError as error:
                path, meta = row[:2]
                # A meta puts its name before its own errors, and that name may be the path.
                if path == meta.name and is_located_at(error, path):
                    raise error from None
                raise located(path, error) from None
        return results

    def transform(self, fn: Callable[[TensorMeta], TensorMeta]) -> "FlatTree":
        """The tree of a pure `fn`'s results. It runs once for a meta that several leaves share."""
        done: dict[int, TensorMeta] = {}

        def once(_: str, meta: TensorMeta) -> TensorMeta:
            key = id(meta)
            if key not in done:
                done[key] = fn(meta)
            return done[key]

        return self.with_metas(self.each(once))

    def with_metas(self, metas: Sequence[TensorMeta]) -> "FlatTree":
        return FlatTree(self.structure, self._leaves_with(metas), self.leaf_paths)

    def only(self, indices: Sequence[int]) -> "FlatTree":
        """A list of some of the tensors, under the paths that they have here."""
        metas = [self.metas[index] for index in indices]
        paths = [self.paths[index] for index in indices]
        return FlatTree(jax.tree.structure([0] * len(metas)), metas, paths)

    def rebuild(self, values: Sequence[object]) -> PyTree:
        """The user's structure, with `values` in place of the tensors."""
        return self.structure.unflatten(self._leaves_with(values))

    def _leaves_with(self, values: Sequence[object]) -> Sequence[object]:
        if len(values) == len(self.leaves):
            return values
        leaves = list(self.leaves)
        for position, value in zip(self.positions, values, strict=True):
            leaves[position] = value
        return leaves

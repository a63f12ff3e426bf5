"""`like`: taking a tensor's splits from the one that it was derived from."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from ..arrays import is_tensor, spec_of_array
from ..described import Described
from ..errors import MetaError
from ..paths import flatten_with_paths
from ..placement import Splits, splits_of
from ..shapes import Shape, has_rank
from ..spellings import aliases_in
from ..value import is_value

Original = tuple[Shape | None, NamedSharding]


class Originals:
    """The sharded tensors of a tree, found by the end of another tensor's path."""

    def __init__(self, like: Any) -> None:
        opened = jax.tree.map(_opened, like, is_leaf=is_value)
        paths, leaves, structure = flatten_with_paths(opened, is_value)
        aliases = aliases_in(structure, paths)
        # An unplaced one is kept, so that a shorter path does not stand in for it.
        self._by_path: dict[str, Original | None] = {}
        for path, leaf in zip(paths, leaves, strict=True):
            if is_tensor(leaf):
                self._by_path[path] = self._by_path[aliases.get(path, path)] = _original(leaf)
        if not any(self._by_path.values()):
            raise MetaError("like has no tensor on a mesh; call .shard(mesh) on it first")

    def find(self, *paths: str) -> Original | None:
        """The tensor whose path is the longest end of one of these spellings of a path."""
        ends = [path.split("/") for path in paths]
        for start in range(len(ends[0]) + 1):
            for keys in ends:
                if (end := "/".join(keys[start:])) in self._by_path:
                    return self._by_path[end]
        # A moment may be a container, such as a `Quantized`, in the place of its weight.
        keys = ends[0][:-1]
        ends_above = ("/".join(keys[start:]) for start in range(len(keys)))
        return next((self._by_path[end] for end in ends_above if end in self._by_path), None)


def _opened(leaf: Any) -> Any:
    return getattr(leaf, "tree", leaf) if is_value(leaf) else leaf


def _original(leaf: Any) -> Original | None:
    spec: Any = leaf if isinstance(leaf, Described) else spec_of_array(leaf)
    if not isinstance(spec.sharding, NamedSharding):
        return None
    return getattr(spec, "storage_shape", spec.shape), spec.sharding


def inherited(shape: Shape | None, original: Original) -> Splits:
    """The splits of the dims that `shape` still has, where every way to pair the dims agrees."""
    theirs, sharding = original
    if shape == theirs:
        return splits_of(sharding.spec)
    if not has_rank(shape) or not has_rank(theirs):
        return ()
    splits = splits_of(sharding.spec, len(theirs))
    if len(shape) == len(theirs):
        pairs = list(zip(shape, theirs, splits, strict=True))
        is_reduced = all(ours in (other, 1) for ours, other, _ in pairs)
        return tuple(axes if is_reduced and ours == other else () for ours, other, axes in pairs)
    if len(shape) < len(theirs):
        options = [{splits[at] for at in places} for places in _places(shape, theirs)]
    else:
        options = [set() for _ in shape]
        for axes, places in zip(splits, _places(theirs, shape), strict=False):
            options[places[0]] |= {axes if len(places) == 1 else ()}
    return tuple(found.pop() if len(found) == 1 else () for found in options)


def _places(short: Sequence[Any], long: Sequence[Any]) -> list[list[int]]:
    """Where each dim of `short` may stand in `long`, with all of them in order; or nothing."""
    firsts, lasts = _earliest(short, long), _earliest(short[::-1], long[::-1])[::-1]
    return [
        [at for at in range(first, len(long) - last) if long[at] == dim]
        for dim, first, last in zip(short, firsts, lasts, strict=False)
    ]


def _earliest(short: Sequence[Any], long: Sequence[Any]) -> list[int]:
    remaining = iter(enumerate(long))
    places = [next((at for at, other in remaining if other == dim), -1) for dim in short]
    return [] if -1 in places else places

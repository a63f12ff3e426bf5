"""`shard(like=params)`: splitting a tensor, such as an optimizer's moment, as its parameter is."""

from typing import NamedTuple

from jax.sharding import NamedSharding

from ..arrays import Shaped, is_tensor, spec_of_array
from ..described import Described, DescribedTree
from ..errors import MetaError
from ..paths import flatten_with_paths, join
from ..placement import Splits, splits_of
from ..shapes import Shape, has_rank
from ..spellings import aliases_in
from ..types import PyTree
from ..value import is_value


class Original(NamedTuple):
    """A sharded tensor of `like`."""

    shape: Shape | None
    sharding: NamedSharding


class Originals:
    """The sharded tensors of `like`. The one at `dense/w` is the original of `mu/dense/w`."""

    def __init__(self, like: PyTree) -> None:
        # An unplaced tensor is kept as `None`, so that one with a shorter path is not taken for it.
        self._by_path: dict[str, Original | None] = {}
        paths, leaves, structure = flatten_with_paths(like, is_value)
        aliases = aliases_in(structure, paths)
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, DescribedTree):
                for inner_path, meta in leaf.items():
                    inner_alias = leaf._aliases.get(inner_path, inner_path)
                    self._add(meta, join(path, inner_path), join(path, inner_alias))
            elif is_tensor(leaf):
                self._add(leaf, path, aliases.get(path, path))
        if not any(self._by_path.values()):
            raise MetaError("like has no tensor on a mesh; call .shard(mesh) on it first")

    def _add(self, tensor: Shaped, path: str, alias: str) -> None:
        if isinstance(tensor, Described):
            shape, sharding = tensor.storage_shape, tensor.sharding
        else:
            spec = spec_of_array(tensor)
            shape, sharding = spec.shape, spec.sharding
        original = Original(shape, sharding) if isinstance(sharding, NamedSharding) else None
        self._by_path[path] = original
        self._by_path[alias] = original

    def find(self, *spellings: str) -> Original | None:
        """The tensor whose path is the longest suffix of one of these spellings of a path."""
        key_lists = [path.split("/") for path in spellings]
        for start in range(len(key_lists[0]) + 1):
            for keys in key_lists:
                suffix = "/".join(keys[start:])
                if suffix in self._by_path:
                    return self._by_path[suffix]
        # A moment may be a container, such as a `Quantized`, in the place of its weight.
        parent_keys = key_lists[0][:-1]
        for start in range(len(parent_keys)):
            suffix = "/".join(parent_keys[start:])
            if suffix in self._by_path:
                return self._by_path[suffix]
        return None


def inherited(shape: Shape | None, original: Original) -> Splits:
    """The splits that a tensor of `shape` takes from its original.

    The shapes may differ: Adafactor keeps a [256] and a [512] for a [256,512] weight. A dim then
    takes a split only if it is clear which of the original's dims it is.
    """
    if shape == original.shape:
        return splits_of(original.sharding.spec)
    if not has_rank(shape) or not has_rank(original.shape):
        return ()
    splits = splits_of(original.sharding.spec, len(original.shape))
    if len(shape) == len(original.shape):
        return _with_dims_reduced(shape, original.shape, splits)
    if len(shape) < len(original.shape):
        return _with_dims_removed(shape, original.shape, splits)
    return _with_dims_added(shape, original.shape, splits)


def _with_dims_reduced(shape: Shape, original: Shape, splits: Splits) -> Splits:
    """For a shape such as [256,1] from [256,512]. Any other change of size leaves no split."""
    kept = []
    for dim, original_dim, axes in zip(shape, original, splits, strict=True):
        if dim == original_dim:
            kept.append(axes)
        elif dim == 1:
            kept.append(())
        else:
            return ((),) * len(shape)
    return tuple(kept)


def _with_dims_removed(shape: Shape, original: Shape, splits: Splits) -> Splits:
    """A dim keeps a split if every dim of the original that it could be has that split."""
    kept = []
    for axes in _possible_axes(shape, original):
        candidates = {splits[axis] for axis in axes}
        kept.append(candidates.pop() if len(candidates) == 1 else ())
    return tuple(kept)


def _with_dims_added(shape: Shape, original: Shape, splits: Splits) -> Splits:
    """A dim of the original passes its split on if there is only one dim that it could be."""
    kept: list[tuple[str, ...]] = [()] * len(shape)
    for mesh_axes, axes in zip(splits, _possible_axes(original, shape), strict=False):
        if len(axes) == 1:
            kept[axes[0]] = mesh_axes
    return tuple(kept)


def _possible_axes(short: Shape, long: Shape) -> list[list[int]]:
    """For each dim of `short`, the axes of `long` that it could be, if the dims keep their order.

    [4] in [4,8,4] gives `[[0, 2]]`. The result is empty if `long` does not have the dims in order.
    """
    from_front = _earliest_axes(short, long)
    from_back = _earliest_axes(short[::-1], long[::-1])[::-1]
    possible = []
    for dim, first, after_last in zip(short, from_front, from_back, strict=False):
        between = range(first, len(long) - after_last)
        possible.append([axis for axis in between if long[axis] == dim])
    return possible


def _earliest_axes(short: Shape, long: Shape) -> list[int]:
    axes = []
    start = 0
    for dim in short:
        if dim not in long[start:]:
            return []
        axes.append(long.index(dim, start))
        start = axes[-1] + 1
    return axes

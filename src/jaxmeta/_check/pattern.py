"""The quick way to see that arrays agree. It never says that they do not: the comparison does."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._meta.arrays import is_concrete, is_number
from .._meta.containers import is_plainly_carried
from .._meta.dtypes import BY_NAME
from .._meta.errors import MetaError
from .._meta.expressions import parse
from .._meta.flat import FlatTree
from .._meta.paths import join
from .._meta.quant import scale_counts
from .._meta.shapes import variadic_axis
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, flat_view
from .._meta.value import is_value, per_value
from .dims import Dims, folded
from .fields import same_placement

MAX_TREES = 128
MAX_LEAVES = 4096

_flatten = jax.tree_util.default_registry.flatten
_chain = itertools.chain.from_iterable
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")
_weak_type = operator.attrgetter("weak_type")
_DTYPES = frozenset(BY_NAME.values())
# JAX's array classes are private, so they are learnt from their instances.
_array_types: set[type] = {np.ndarray}


class Pattern:
    """Metas, laid out so that arrays of any sizes are held to them by a few calls into C."""

    def __init__(self, flat: FlatTree) -> None:
        self.flat, metas = flat, flat.metas
        self.names = flat.dim_names()
        self._structure = flat.structure
        self._carried = [(i, x) for i, x in enumerate(flat.leaves) if type(x) is not TensorMeta]
        self._dtypes = [meta.dtype for meta in metas]
        self._weak_types = [meta.weak_type for meta in metas]
        self._placed = [(i, m.sharding) for i, m in enumerate(metas) if m.sharding is not None]
        self._is_direct = not any(map(scale_counts, metas))

        shapes = [(...,) if meta.shape is None else meta.storage_shape or () for meta in metas]
        self._static = shapes if all(meta.is_static for meta in metas) else None
        self._ranks = list(map(len, shapes))
        axes = enumerate(map(variadic_axis, shapes))
        self._variadic = [(index, axis) for index, axis in axes if axis is not None]
        # With all dims in one row and the stated sizes behind them, each must equal the one that
        # is its origin: a stated size, the first of its name, or itself.
        dims = list(_chain(shapes))
        self._stated = (None, None, *{dim for dim in dims if type(dim) is int})
        firsts: dict[Any, int] = {size: len(dims) + i for i, size in enumerate(self._stated)}
        origins = [
            at if dim is None or dim is ... else firsts.setdefault(_name(dim), at)
            for at, dim in enumerate(dims)
        ]
        self._origins = operator.itemgetter(
            *origins, *range(len(dims), len(dims) + len(self._stated))
        )
        texts = [(text, at) for text, at in firsts.items() if isinstance(text, str)]
        self._named = [(text, at) for text, at in texts if text.isidentifier()]
        self._computed = [(parse(text), at) for text, at in texts if not text.isidentifier()]

    def shapes_in(self, value: Any, strict: bool) -> list[Any] | None:
        """The arrays' shapes, if `value` plainly agrees in all else."""
        leaves, structure = _flatten(value)
        if structure != self._structure:
            return None
        if self._carried:
            if not all(_is_carried(leaves[at], own) for at, own in self._carried):
                return None
            leaves = [leaves[at] for at in self.flat.positions]
        if not (_array_types.issuperset(map(type, leaves)) or _are_arrays(leaves)):
            return None
        try:
            if list(map(_dtype, leaves)) != self._dtypes:
                return None
            if strict and list(map(_weak_type, leaves)) != self._weak_types:
                return None
        except (AttributeError, TypeError):  # NumPy knows neither weak types nor keys.
            return None
        for index, sharding in self._placed:
            leaf = leaves[index]
            if type(leaf) is not np.ndarray and not (
                is_concrete(leaf)
                and (leaf.sharding is sharding or same_placement(sharding, leaf.sharding))
            ):
                return None
        return list(map(_shape, leaves))

    def sizes_in(self, shapes: list[Any], given: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """The sizes of the names, with the `given` ones, if the shapes plainly agree."""
        if self._static is not None:
            return dict(given or ()) if shapes == self._static else None
        if self._variadic:
            shapes = shapes.copy()
            for index, axis in self._variadic:
                shapes[index] = folded(shapes[index], axis, self._ranks[index]) or ()
        if list(map(len, shapes)) != self._ranks or not self._is_direct:
            return None
        dims = (*_chain(shapes), *self._stated)
        if self._origins(dims) != dims:
            return None
        sizes = dict(given) if given else {}
        for name, at in self._named:
            if sizes.setdefault(name, dims[at]) != dims[at]:
                return None
        for polynomial, at in self._computed:
            if any(type(sizes.get(name)) is not int for name in polynomial.names):
                return None
            try:
                if polynomial.evaluate(sizes) != dims[at]:
                    return None
            except MetaError:  # a division by zero
                return None
        return sizes

    def match(self, shapes: list[Any], dims: Dims, prefix: str = "") -> None:
        """Has `dims` solve what `sizes_in` cannot, and word what is wrong."""
        if shapes != self._static:
            for path, meta, shape in zip(self.flat.paths, self.flat.metas, shapes, strict=True):
                dims.match_meta(join(prefix, path), meta, shape)


def _name(dim: Any) -> Any:
    return dim.removeprefix("*") if isinstance(dim, str) else dim


def _is_carried(leaf: Any, own: Any) -> bool:
    # A number stands for a tensor, which agrees with the carried one if it is that one.
    return is_plainly_carried(leaf) or (is_number(leaf) and type(leaf) is type(own) and leaf == own)


def _are_arrays(leaves: Sequence[Any]) -> bool:
    for leaf in dict(zip(map(type, leaves), leaves, strict=True)).values():
        if not isinstance(leaf, jax.Array | np.number | np.bool_) and type(leaf) is not np.ndarray:
            return False
        _array_types.add(type(leaf))
    return True


@per_value
def _pattern_of_value(metas: TensorMeta | TreeMeta) -> Pattern:
    return Pattern(flat_view(metas))


@functools.lru_cache(maxsize=MAX_TREES)
def _pattern_of_leaves(structure: Any, *metas: TensorMeta) -> Pattern:
    return Pattern(flat_view(structure.unflatten(metas)))


def pattern_of(metas: Any) -> Pattern | None:
    """The pattern of a meta, or of a container of them, which is found again by its content."""
    if type(metas) is TreeMeta or type(metas) is TensorMeta:
        return _pattern_of_value(metas)
    leaves, structure = _flatten(metas, is_value)
    for leaf in leaves:
        # A scale may be large or traced, so it is not to be kept.
        if type(leaf) is not TensorMeta or leaf.quant is not None:
            return None
    return _pattern_of_leaves(structure, *leaves) if 0 < len(leaves) <= MAX_LEAVES else None


def are_alike(expected: Any, found: Any) -> bool:
    """Whether two trees of arrays plainly agree, weak types aside."""
    (ours, structure), (theirs, other) = _flatten(expected, is_value), _flatten(found)
    both = ours + theirs
    if structure != other or not _are_arrays(both):
        return False
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, both))):
        return False
    dtypes = list(map(_dtype, ours))
    if not all(dtype in _DTYPES or not isinstance(dtype, np.dtype) for dtype in set(dtypes)):
        return False
    if list(map(_dtype, theirs)) != dtypes or list(map(_shape, ours)) != list(map(_shape, theirs)):
        return False
    return all(
        (sharding := getattr(a, "sharding", None)) is None
        or sharding == getattr(b, "sharding", None)
        for a, b in zip(ours, theirs, strict=True)
    )

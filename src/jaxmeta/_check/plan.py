"""The quick way to see that arrays agree. It never says that they do not: the comparison does."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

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
from .dims import DimSolver, folded
from .fields import same_placement
from .values.within import Groups, are_within, grouped, limits_of

MAX_TREES = 128
MAX_LEAVES = 4096

Row: TypeAlias = tuple[Any, ...]

_flatten = jax.tree_util.default_registry.flatten
_DTYPES = frozenset(BY_NAME.values())
# JAX's array classes are private, so they are learnt from their instances.
_array_types: set[type] = {np.ndarray}


class CheckPlan:
    """Metas, laid out so that arrays of any sizes are held to them in one short loop.

    All their dims are put in one row, behind the sizes that the metas state. Each dim must then
    equal its origin in that row: a stated size, the first dim of its name, or itself.
    """

    def __init__(self, flat: FlatTree) -> None:
        self.flat, metas = flat, flat.metas
        self.names = flat.dim_names()
        self._structure = flat.structure
        shapes = [(...,) if meta.shape is None else meta.storage_shape or () for meta in metas]
        placed = list(zip(flat.positions, metas, strict=True))
        self._tensors = [
            (at, meta.dtype, len(shape), variadic_axis(shape))
            for (at, meta), shape in zip(placed, shapes, strict=True)
        ]
        self._carried = [(i, x) for i, x in enumerate(flat.leaves) if type(x) is not TensorMeta]
        self._placed = [(at, meta.sharding) for at, meta in placed if meta.sharding is not None]
        self._weak_types = [(at, meta.weak_type) for at, meta in placed]
        self._has_scale_counts = any(map(scale_counts, metas))

        dims = [dim for shape in shapes for dim in shape]
        # With two at least, `itemgetter` gives a tuple.
        self._stated = list({0, 1, *(dim for dim in dims if type(dim) is int)})
        firsts: dict[Any, int] = {}
        origins = (
            at if dim is None or dim is ... else firsts.setdefault(_name(dim), at)
            for at, dim in enumerate([*self._stated, *dims])
        )
        self._origins = operator.itemgetter(*origins)
        texts = [(text, at) for text, at in firsts.items() if isinstance(text, str)]
        self._named = [(text, at) for text, at in texts if text.isidentifier()]
        self._computed = [(parse(text), at) for text, at in texts if not text.isidentifier()]

    def row_of(self, value: Any, strict: bool, values: bool = False) -> Row | None:
        """The row of dims, if `value` plainly agrees in all else: with `values`, in those too."""
        leaves, structure = _flatten(value)
        if structure != self._structure:
            return None
        row = self._stated.copy()
        for at, dtype, rank, variadic in self._tensors:
            leaf = leaves[at]
            if type(leaf) not in _array_types and not _are_arrays([leaf]):
                return None
            if leaf.dtype is not dtype and not _is_of(leaf, dtype):
                return None
            shape = leaf.shape if variadic is None else folded(leaf.shape, variadic, rank) or ()
            if len(shape) != rank:
                return None
            row += shape
        for at, own in self._carried:
            if not _is_carried(leaves[at], own):
                return None
        for at, sharding in self._placed:
            leaf = leaves[at]
            if type(leaf) is not np.ndarray and not (
                is_concrete(leaf)
                and (leaf.sharding is sharding or same_placement(sharding, leaf.sharding))
            ):
                return None
        for at, is_weak in self._weak_types if strict else ():
            if getattr(leaves[at], "weak_type", False) != is_weak:
                return None
        return None if values and not self._has_good_values(leaves) else tuple(row)

    def sizes_in(self, row: Row, given: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """The sizes of the names, with the `given` ones, if the dims plainly agree."""
        if self._origins(row) != row or self._has_scale_counts:
            return None
        sizes = {**given} if given else {}
        for name, at in self._named:
            if sizes.setdefault(name, row[at]) != row[at]:
                return None
        for polynomial, at in self._computed:
            if any(type(sizes.get(name)) is not int for name in polynomial.names):
                return None
            try:
                if polynomial.evaluate(sizes) != row[at]:
                    return None
            except MetaError:  # a division by zero
                return None
        return sizes

    def match(self, row: Row, dims: DimSolver, prefix: str = "") -> None:
        """Has `dims` solve what `sizes_in` cannot, and word what is wrong."""
        rest, flat = iter(row[len(self._stated) :]), self.flat
        for path, meta, (*_, rank, at) in zip(flat.paths, flat.metas, self._tensors, strict=True):
            shape = tuple(itertools.islice(rest, rank))
            shape = shape if at is None else (*shape[:at], *shape[at], *shape[at + 1 :])
            dims.match_meta(join(prefix, path), meta, shape)

    def _has_good_values(self, leaves: list[Any]) -> bool:
        try:
            return self._limits is not None and are_within(self._limits, leaves)
        except (MetaError, RuntimeError):  # The comparison names the array that was deleted.
            return False

    @functools.cached_property
    def _limits(self) -> Groups | None:
        if any(meta.dtype is None for meta in self.flat.metas):
            return None
        return grouped(zip(self.flat.positions, map(limits_of, self.flat.metas), strict=True))


def _is_of(array: Any, dtype: Any) -> bool:
    """Whether the dtype is another object that is the same, or the metas leave it open."""
    return array.dtype in _DTYPES if dtype is None else bool(dtype == array.dtype)


def _name(dim: Any) -> Any:
    return dim.removeprefix("*") if isinstance(dim, str) else dim


def _is_carried(leaf: Any, own: Any) -> bool:
    # A number stands for a tensor, which agrees with the carried one if it is that one.
    return is_plainly_carried(leaf) or (is_number(leaf) and type(leaf) is type(own) and leaf == own)


def _are_arrays(leaves: Sequence[Any]) -> bool:
    if _array_types.issuperset(map(type, leaves)):
        return True
    for leaf in dict(zip(map(type, leaves), leaves, strict=True)).values():
        if not isinstance(leaf, jax.Array | np.number | np.bool_) and type(leaf) is not np.ndarray:
            return False
        _array_types.add(type(leaf))
    return True


@per_value
def _plan_of_value(metas: TensorMeta | TreeMeta) -> CheckPlan:
    return CheckPlan(flat_view(metas))


@functools.lru_cache(maxsize=MAX_TREES)
def _plan_of_leaves(structure: Any, *metas: TensorMeta) -> CheckPlan:
    return CheckPlan(flat_view(structure.unflatten(metas)))


def plan_of(metas: Any) -> CheckPlan | None:
    """The pattern of a meta, or of a container of them, which is found again by its content."""
    if type(metas) is TreeMeta or type(metas) is TensorMeta:
        return _plan_of_value(metas)
    leaves, structure = _flatten(metas, is_value)
    for leaf in leaves:
        # A scale may be large or traced, so it is not to be kept.
        if type(leaf) is not TensorMeta or leaf.quant is not None:
            return None
    return _plan_of_leaves(structure, *leaves) if 0 < len(leaves) <= MAX_LEAVES else None


def are_alike(expected: Any, found: Any) -> bool:
    """Whether two trees of arrays plainly agree, weak types aside."""
    (ours, structure), (theirs, other) = _flatten(expected, is_value), _flatten(found)
    if structure != other or not _are_arrays(ours + theirs):
        return False
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, ours + theirs))):
        return False
    for a, b in zip(ours, theirs, strict=True):
        dtype = a.dtype
        if (dtype is not b.dtype and dtype != b.dtype) or a.shape != b.shape:
            return False
        if type(a) is np.ndarray or isinstance(a, np.generic):
            if dtype not in _DTYPES:
                return False
        elif a.committed and a.sharding != getattr(b, "sharding", None):
            return False
    return True

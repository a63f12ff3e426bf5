"""The fast path of `check`, which can only say that arrays agree with their metas.

Whenever it is unsure, or something is wrong, it gives up, and a `Comparison` decides.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from .._meta.arrays import is_concrete, is_number
from .._meta.containers import is_plainly_carried
from .._meta.dtypes import BY_NAME, DType
from .._meta.errors import MetaError
from .._meta.expressions import Polynomial, parse
from .._meta.flat import FlatTree
from .._meta.paths import flatten_without_paths, join
from .._meta.quant import scale_counts
from .._meta.settings import is_tracing
from .._meta.shapes import Dim, Shape, is_static, variadic_axis
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, flat_view
from .._meta.types import PyTree, TreeDef
from .._meta.value import is_value, per_value
from .dims import DimSolver, fold_variadic
from .shardings import same_placement
from .values.elements import Numbers, is_split_across_processes
from .values.limits import LimitGroups, group_by_limits, limits_of
from .values.within import MAX_POOLED_SIZE, are_within

MAX_TREES = 128
MAX_LEAVES = 4096

# The dims of all of a tree's arrays, end to end: see `CheckPlan`. An entry is an int or one of
# JAX's symbolic dims, whose class is private. The dims under a `...` or `*name` are one tuple.
DimRow: TypeAlias = tuple[Any, ...]

_DTYPES = frozenset(BY_NAME.values())
# JAX's array classes are private, so they are learnt from their instances.
_array_types: set[type] = {np.ndarray}


class CheckPlan:
    """Metas, laid out once so that arrays of any sizes can be checked in one short loop.

    Take metas of the shapes `[n, 3]` and `[n]`, and arrays of the shapes `[8, 3]` and `[8]`. The
    arrays' *row* is `(0, 1, 3,  8, 3,  8)`: first the constant sizes, then each array's dims.
    Each entry must equal an entry that is known beforehand. The 3 must equal the constant 3, and
    the second `n` the first. So one `itemgetter` and one `==` check all the dims.
    """

    def __init__(self, flat: FlatTree) -> None:
        self.flat = flat
        self.names = flat.dim_names()
        self._structure = flat.structure
        self._has_scale_counts = any(map(scale_counts, flat.metas))

        # Each of these starts with a leaf's position. Plain tuples unpack faster than named ones.
        self._tensors: list[tuple[int, DType | None, int, int | None]] = []
        self._shardings: list[tuple[int, Sharding]] = []
        self._weak_types: list[tuple[int, bool]] = []
        self._carried: list[tuple[int, object]] = []
        dims: list[Dim] = []
        for position, meta in zip(flat.positions, flat.metas, strict=True):
            shape = _stored_shape(meta)
            dims += shape
            self._tensors.append((position, meta.dtype, len(shape), variadic_axis(shape)))
            self._weak_types.append((position, meta.weak_type))
            if meta.sharding is not None:
                self._shardings.append((position, meta.sharding))
        for position, leaf in enumerate(flat.leaves):
            if type(leaf) is not TensorMeta:
                self._carried.append((position, leaf))

        # 0 and 1 are always there, since `itemgetter` gives a tuple only for two items or more.
        self._constants = list({0, 1, *(dim for dim in dims if type(dim) is int)})
        first_index: dict[int | str, int] = {}
        must_equal = []
        for index, dim in enumerate([*self._constants, *dims]):
            if isinstance(dim, str):
                must_equal.append(first_index.setdefault(dim.removeprefix("*"), index))
            elif isinstance(dim, int):
                must_equal.append(first_index.setdefault(dim, index))
            else:
                must_equal.append(index)
        self._expected_row = operator.itemgetter(*must_equal)

        self._name_indices: list[tuple[str, int]] = []
        self._expression_indices: list[tuple[Polynomial, int]] = []
        for dim, index in first_index.items():
            if isinstance(dim, str) and dim.isidentifier():
                self._name_indices.append((dim, index))
            elif isinstance(dim, str):
                self._expression_indices.append((parse(dim), index))

    def row_of(self, tree: PyTree, strict: bool, values: bool = False) -> DimRow | None:
        """The row of `tree`'s dims, or `None` unless everything but those dims surely agrees."""
        leaves, structure = flatten_without_paths(tree)
        if structure != self._structure:
            return None
        row = self._constants.copy()
        for position, dtype, rank, variadic in self._tensors:
            leaf = leaves[position]
            if type(leaf) not in _array_types and not _are_arrays([leaf]):
                return None
            if leaf.dtype is not dtype and not _dtype_agrees(dtype, leaf.dtype):
                return None
            shape = leaf.shape
            if variadic is not None:
                shape = fold_variadic(shape, variadic, rank) or ()
            if len(shape) != rank:
                return None
            row += shape
        for position, carried in self._carried:
            if not _carried_leaf_agrees(carried, leaves[position]):
                return None
        for position, sharding in self._shardings:
            leaf = leaves[position]
            if type(leaf) is np.ndarray:
                continue
            if not is_concrete(leaf):
                return None
            if leaf.sharding is not sharding and not same_placement(sharding, leaf.sharding):
                return None
        if strict:
            for position, is_weak in self._weak_types:
                if getattr(leaves[position], "weak_type", False) != is_weak:
                    return None
        if values and not self._has_good_values(leaves, row):
            return None
        return tuple(row)

    def sizes_in(self, row: DimRow, given: Mapping[str, object] | None) -> dict[str, object] | None:
        """Each name's size, the `given` ones included, or `None` unless the dims surely agree."""
        if self._expected_row(row) != row or self._has_scale_counts:
            return None
        sizes = {**given} if given else {}
        for name, index in self._name_indices:
            if sizes.setdefault(name, row[index]) != row[index]:
                return None
        for expression, index in self._expression_indices:
            known = {}
            for name in expression.names:
                size = sizes.get(name)
                if type(size) is not int:
                    return None
                known[name] = size
            try:
                if expression.evaluate(known) != row[index]:
                    return None
            except MetaError:  # a division by zero
                return None
        return sizes

    def match_shapes(self, row: DimRow, solver: DimSolver, prefix: str = "") -> None:
        """Gives each array's shape to `solver`, which decides what `sizes_in` could not."""
        dims = iter(row[len(self._constants) :])
        for path, meta, tensor in zip(self.flat.paths, self.flat.metas, self._tensors, strict=True):
            _, _, rank, variadic = tensor
            shape = tuple(itertools.islice(dims, rank))
            if variadic is not None:
                shape = (*shape[:variadic], *shape[variadic], *shape[variadic + 1 :])
            solver.match_meta(join(prefix, path), meta, shape)

    def _has_good_values(self, leaves: Sequence[Numbers], row: list[int]) -> bool:
        # These are checked by a comparison, which stages them or keeps the processes in step.
        if is_tracing() or _is_any_shared(leaves):
            return False
        try:
            limits = self._limits
            return limits is not None and are_within(limits, leaves, row == self._row_if_small)
        except (MetaError, RuntimeError):
            # An array was deleted, for example. The comparison meets that too, and gives its path.
            return False

    @functools.cached_property
    def _row_if_small(self) -> list[int] | None:
        """The row that the metas ask for, if they give every size and all the tensors are small."""
        row = self._constants.copy()
        for shape in map(_stored_shape, self.flat.metas):
            if not is_static(shape) or math.prod(shape) > MAX_POOLED_SIZE:
                return None
            row += shape
        return row

    @functools.cached_property
    def _limits(self) -> LimitGroups | None:
        """`None` if a meta leaves its dtype open, since the limits depend on the dtype."""
        if any(meta.dtype is None for meta in self.flat.metas):
            return None
        limits = map(limits_of, self.flat.metas)
        return group_by_limits(zip(self.flat.positions, limits, strict=True))


def _is_any_shared(leaves: Sequence[object]) -> bool:
    for leaf in leaves:
        # Counting the processes would start a backend, which NumPy's arrays do not need.
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
            return jax.process_count() > 1 and any(map(is_split_across_processes, leaves))
    return False


def _stored_shape(meta: TensorMeta) -> Shape:
    if meta.shape is None:
        return (...,)
    return meta.storage_shape or ()


def _dtype_agrees(expected: DType | None, found: DType) -> bool:
    if expected is None:
        return found in _DTYPES
    return bool(expected == found)


def _carried_leaf_agrees(expected: object, found: object) -> bool:
    """Whether `found` may stand where the metas carry `expected`, which is no tensor."""
    if is_plainly_carried(found):
        return True
    # A Python number counts as a tensor, so it is only sure to agree with the very same number.
    return is_number(found) and type(found) is type(expected) and found == expected


def _are_arrays(leaves: Sequence[object]) -> bool:
    if _array_types.issuperset(map(type, leaves)):
        return True
    one_of_each_type = dict(zip(map(type, leaves), leaves, strict=True))
    for leaf_type, leaf in one_of_each_type.items():
        if not isinstance(leaf, jax.Array | np.number | np.bool_) and leaf_type is not np.ndarray:
            return False
        _array_types.add(leaf_type)
    return True


class UnplannedTree(NamedTuple):
    """A flattened tree that no plan is kept for, most often because it holds arrays."""

    leaves: list[Any]
    structure: TreeDef

    def agrees_with(self, tree: PyTree) -> bool:
        """Whether both trees hold only arrays, which surely agree, weak types aside."""
        leaves, structure = flatten_without_paths(tree)
        all_leaves = self.leaves + leaves
        if self.structure != structure or not _are_arrays(all_leaves):
            return False
        for leaf_type in set(map(type, all_leaves)):
            if issubclass(leaf_type, jax.core.Tracer):
                return False
        for expected, found in zip(self.leaves, leaves, strict=True):
            dtype = expected.dtype
            if (dtype is not found.dtype and dtype != found.dtype) or expected.shape != found.shape:
                return False
            if type(expected) is np.ndarray or isinstance(expected, np.generic):
                if dtype not in _DTYPES:
                    return False
            elif expected.committed and expected.sharding != getattr(found, "sharding", None):
                return False
        return True


@per_value
def plan_of_value(metas: TensorMeta | TreeMeta) -> CheckPlan:
    return CheckPlan(flat_view(metas))


@functools.lru_cache(maxsize=MAX_TREES)
def _plan_of_leaves(structure: TreeDef, *metas: TensorMeta) -> CheckPlan:
    return CheckPlan(flat_view(structure.unflatten(metas)))


def plan_of(metas: PyTree) -> CheckPlan | UnplannedTree:
    """The plan of a meta, or of a container of metas, which is found again by its content."""
    if type(metas) is TreeMeta or type(metas) is TensorMeta:
        return plan_of_value(metas)
    leaves, structure = flatten_without_paths(metas, is_value)
    if not 0 < len(leaves) <= MAX_LEAVES:
        return UnplannedTree(leaves, structure)
    for leaf in leaves:
        # A scale may be large or traced, so the cache must not keep it.
        if type(leaf) is not TensorMeta or leaf.quant is not None:
            return UnplannedTree(leaves, structure)
    return _plan_of_leaves(structure, *leaves)

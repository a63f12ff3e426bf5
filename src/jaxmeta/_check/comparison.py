"""The one comparison behind `check`, `checked` and `diff`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from .._meta.arrays import has_values, is_number, is_tensor
from .._meta.dtypes import holds, traits
from .._meta.errors import MetaError, MismatchError, suggestions
from .._meta.paths import as_strings, join, matches
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view, tree_of
from .._meta.value import altered
from .dims import DimSolver
from .fields import differences
from .pairing import (
    ComparedLeaf,
    ComparedTree,
    Rename,
    container_differences,
    file_spelling,
    idle_renames,
    pairs,
    renamed,
    side_of,
)
from .plan import CheckPlan, Row, plan_of
from .report import FIELDS, Diff, Mismatch, contrast, with_idle, worded_diff
from .values.closeness import Tolerance, gaps
from .values.finding import require_untraced
from .values.within import breaches


class Comparison:
    """Gathers the mismatches of one or more pairs of trees, which share their named dims."""

    ignore: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    # If it is a list, it gets each pair's path and leaves, so that their values can be compared.
    paired: list[tuple[str, ComparedLeaf, ComparedLeaf]] | None = None

    def __init__(self, dims: Mapping[str, Any] | None = None, strict: bool = False) -> None:
        self.dims, self.strict = DimSolver(dims), strict
        self.found: list[tuple[Mismatch, str]] = []
        self.total = 0
        self.used_globs: set[str] = set()

    def fork(self) -> "Comparison":
        """A comparison that goes on from here, and leaves this one as it is."""
        forked = copy.copy(self)
        forked.dims, forked.found = self.dims.fork(), list(self.found)
        return forked

    def add(self, metas: Any, value: Any, prefix: str = "") -> None:
        pattern = plan_of(metas) if self.paired is None else None
        if pattern and (row := pattern.row_of(value, self.strict)):
            self.add_row(pattern, row, prefix)
        else:
            self.add_sides(side_of_metas(metas), side_of(value), prefix)

    def add_row(self, pattern: CheckPlan, row: Row, prefix: str = "") -> None:
        self.total += len(pattern.flat.metas)
        pattern.match(row, self.dims, prefix)

    def add_sides(self, expected: ComparedTree, found: ComparedTree, prefix: str = "") -> None:
        unpaired = []
        paired = pairs(expected, found)
        left_over = {offered.path for wanted, offered in paired if offered and not wanted}
        for wanted, offered in paired:
            leaf: Any = wanted or offered
            if not wanted or not offered:
                unpaired.append(leaf.path)
            path = join(prefix, leaf.path)
            if self.skip and sum(
                map(self._is_skipped, [path, *(file_spelling(x) for x in (wanted, offered) if x)])
            ):
                continue
            self.total += 1
            if wanted and offered:
                self._add_leaves(path, wanted, offered)
            elif wanted:
                is_list = join(leaf.path, "0") in left_over
                note = "found a list, which from_data would make an array" if is_list else ""
                self.record(Mismatch(path, "missing", wanted.meta, None), note)
            else:
                self.record(Mismatch(path, "extra", None, leaf.rough_meta))
        if self.strict and found.treedef is not None and expected.treedef != found.treedef:
            for path, left, right in container_differences(
                expected.treedef, found.treedef, unpaired
            ):
                if not self._is_skipped(path) and not self._is_skipped(f"{path}/"):
                    self.record(Mismatch(join(prefix, path), "structure", left, right))

    def add_values(self, tolerance: Tolerance | None = None) -> None:
        """Holds the pairs so far to their bounds or, with a tolerance, arrays to each other."""
        require_untraced()
        to_bounds, to_arrays = [], []
        for path, wanted, offered in self.take_sound_pairs():
            is_array = has_values(wanted.value) or not is_tensor(wanted.value)
            if tolerance and is_array:
                to_arrays.append((path, wanted.value, offered.value))
            else:
                to_bounds.append((path, wanted.meta, offered.value))
        self.found += [*breaches(to_bounds), *gaps(to_arrays, tolerance or Tolerance())]

    def take_sound_pairs(self) -> list[tuple[str, ComparedLeaf, ComparedLeaf]]:
        """The pairs whose values are worth a look, which one with another shape's are not."""
        self.dims.settle()
        faulty = {path for path, _, _ in self.dims.faults}
        # Bounds are for one dtype, while two checkpoints may well differ in precision.
        recast = {mismatch.path for mismatch, _ in self.found if mismatch.field == "dtype"}
        paired, self.paired = self.paired or [], []
        return [
            (path, wanted, offered)
            for path, wanted, offered in paired
            if "values" not in self.ignore
            and path not in faulty
            and not (path in recast and (wanted.meta.bounds or wanted.meta.quant))
        ]

    def record(self, mismatch: Mismatch, note: str = "") -> None:
        if mismatch.field not in self.ignore:
            self.found.append((mismatch, contrast(mismatch, note) if note else ""))

    def result(self) -> Diff:
        self.dims.settle()
        found = [*self.dims.mismatches(), *self.found]
        return worded_diff(found, self.total)

    def require(self, heading: str = "") -> None:
        """Raises all the mismatches so far, if there are any."""
        dims = self.dims
        if dims.pending:
            dims.settle()
        if self.found or dims.faults:
            result = self.result()
            raise MismatchError(f"{heading}{result}", result)

    def _is_skipped(self, path: str) -> bool:
        matching = [glob for glob in self.skip if matches(glob, path)]
        self.used_globs.update(matching)
        return bool(matching)

    def _add_leaves(self, path: str, wanted: ComparedLeaf, offered: ComparedLeaf) -> None:
        expected, found = wanted.meta, offered.meta
        if self.paired is not None:
            self.paired.append((path, wanted, offered))
        if expected.dtype is not found.dtype and not self.strict:
            expected, found = _as_stored(expected, offered), _as_stored(found, wanted)
            if is_number(offered.value):
                # A Python number has no dtype of its own, and takes any that holds it.
                if expected.dtype is not None and holds(expected.dtype, offered.value):
                    found = altered(found, dtype=expected.dtype)
            elif expected.weak_type and found.weak_type and expected.shape == ():
                # A Python int's dtype follows its value, which a file's description lacks.
                expected, found = expected.canonical(), found.canonical()
        if "shape" not in self.ignore:
            if isinstance(offered.value, jax.core.Tracer) and not found.is_static:
                # JAX's own symbols, so that the caller can compute with the sizes returned.
                self.dims.match_meta(path, expected, offered.value.shape)
            elif expected.layout and found.layout:
                self.dims.match_meta(path, expected, found.shape, is_logical=True)
            else:
                self.dims.match_meta(path, expected, found.storage_shape)
        values = wanted.value, offered.value
        for field, left, right, note in differences(expected, found, values, strict=self.strict):
            self.record(Mismatch(path, field, left, right), note)


def _as_stored(meta: TensorMeta, other: ComparedLeaf) -> TensorMeta:
    """A PRNG key's meta as a file holds it, if the other side describes such data."""
    is_key = meta.dtype is not None and traits(meta.dtype).kind == "key"
    if not is_key or not isinstance(other.value, TensorMeta) or other.value.dtype != np.uint32:
        return meta
    shape = (*((...,) if meta.shape is None else meta.shape), meta.dtype.itemsize // 4)
    return altered(meta, shape=shape, dtype=other.value.dtype, layout=None)


def side_of_metas(metas: Any) -> ComparedTree:
    side = side_of(tree_of(flat_view(metas)) if isinstance(metas, TensorMeta) else metas)
    if side.treedef.num_nodes == side.treedef.num_leaves == 1 or type(metas) in (tuple, list):
        flat_view(metas)  # refuses a file's name, or a bare shape
    return side


def ignored_fields(ignore: Iterable[str]) -> tuple[str, ...]:
    fields = as_strings(ignore)
    for field in fields:
        if field not in FIELDS:
            raise MetaError(
                f"cannot ignore {field!r}: the fields are {', '.join(FIELDS)}"
                f"{suggestions(str(field), FIELDS)}"
            )
    return fields


def compare(
    expected: Any,
    found: Any,
    *,
    strict: bool,
    ignore: tuple[str, ...],
    skip: tuple[str, ...],
    rename: Rename | None,
    add_values: Callable[[Comparison], None] | None = None,
) -> Diff:
    """`diff`, without rules."""
    comparison = Comparison(strict=strict)
    comparison.skip, comparison.ignore = skip, ignore
    comparison.paired = [] if add_values else None
    offered = side_of_metas(found)
    idle = idle_renames(offered, rename)
    comparison.add_sides(
        side_of_metas(expected), offered if rename is None else renamed(offered, rename)
    )
    if add_values:
        add_values(comparison)
    return with_idle(comparison.result(), idle, set(skip) - comparison.used_globs)

"""The one comparison behind `check`, `checked` and `diff`."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import numpy as np

from .._meta.arrays import has_values, is_number, is_tensor
from .._meta.dtypes import holds, traits
from .._meta.errors import MetaError, MismatchError, locating, suggestions
from .._meta.paths import as_strings, join, matches
from .._meta.processes import Team
from .._meta.settings import is_tracing
from .._meta.tensor import TensorMeta
from .._meta.types import PyTree, TreeDef
from .._meta.value import altered
from .dims import DimSolver
from .fields import differences
from .pairing import (
    ComparedLeaf,
    ComparedTree,
    Rename,
    file_spelling,
    idle_renames,
    pairs,
    renamed,
    side_of,
    side_of_flat,
    side_of_metas,
)
from .parts import cuts_of, explain_part, meta_for_values, whole_shape
from .plan import CheckPlan, DimRow
from .report import FIELDS, Diff, ExplainedMismatch, Mismatch, contrast, explained_diff, with_idle
from .structure import container_mismatches
from .values.closeness import Tolerance, array_mismatches
from .values.elements import is_split_across_processes
from .values.outliers import bounded_arrays
from .values.staged import stage_check
from .values.within import bounds_mismatches

_Pair: TypeAlias = tuple[str, ComparedLeaf, ComparedLeaf]


class Comparison:
    """Gathers the mismatches of one or more pairs of trees, which share their named dims.

    Args:
        dims: Sizes that named dims must have.
        strict: Whether weak types and containers are compared too.
        ignore: Fields whose mismatches are dropped.
        skip: Globs of paths that are left out.
        keeps_pairs: Whether paired leaves are kept, so that their values can be compared later.
        local: Whether the found arrays are only this process's parts.
    """

    def __init__(
        self,
        dims: Mapping[str, object] | None = None,
        *,
        strict: bool = False,
        ignore: tuple[str, ...] = (),
        skip: tuple[str, ...] = (),
        keeps_pairs: bool = False,
        local: bool = False,
    ) -> None:
        self.dims = DimSolver(dims)
        # The mismatches so far, except those of shapes, which `dims` has.
        self.found: list[ExplainedMismatch] = []
        # How many tensors have been compared.
        self.total = 0
        self.used_globs: set[str] = set()
        self._strict = strict
        self._ignore = ignore
        self._skip = skip
        self._keeps_pairs = keeps_pairs
        self._local = local
        self._pairs: list[_Pair] = []
        # What each of the other processes has found in its own arrays, if anything.
        self._reports_of_others: dict[int, str] = {}

    def add(self, plan: CheckPlan, tree: PyTree, prefix: str = "") -> None:
        """Compares `tree` with the metas of `plan`. Paths in the report start with `prefix`."""
        row = None if self._keeps_pairs else plan.row_of(tree, self._strict)
        self.add_planned(plan, row, tree, prefix)

    def add_planned(
        self, plan: CheckPlan, row: DimRow | None, tree: PyTree, prefix: str = ""
    ) -> None:
        """`add`, for a caller that has already asked `plan` for the tree's row."""
        if row:
            self.add_row(plan, row, prefix)
        else:
            self.add_sides(side_of_flat(plan.flat), side_of(tree), prefix)

    def add_row(self, plan: CheckPlan, row: DimRow, prefix: str = "") -> None:
        """Compares the shapes of arrays that are known to agree in everything else."""
        self.total += len(plan.flat.metas)
        plan.match_shapes(row, self.dims, prefix)

    def add_sides(self, expected: ComparedTree, found: ComparedTree, prefix: str = "") -> None:
        """Compares two trees leaf by leaf."""
        paired = pairs(expected, found)
        extra_paths = {offered.path for wanted, offered in paired if offered and not wanted}
        missing_paths = []
        for wanted, offered in paired:
            if wanted and offered:
                self._add_pair(join(prefix, wanted.path), wanted, offered)
            elif wanted:
                missing_paths.append(wanted.path)
                is_list = join(wanted.path, "0") in extra_paths
                self._add_missing(join(prefix, wanted.path), wanted, found_list=is_list)
            elif offered:
                self._add_extra(join(prefix, offered.path), offered)
        if self._strict and expected.treedef is not None and found.treedef is not None:
            unpaired = [*missing_paths, *extra_paths]
            self._add_containers(expected.treedef, found.treedef, unpaired, prefix)

    def add_values(self, tolerance: Tolerance | None = None) -> None:
        """Checks the values of the pairs so far against the expected side's bounds.

        With a `tolerance`, an expected array is compared element by element instead.
        """
        if is_tracing():
            raise MetaError(
                "diff(values=True) needs the numbers, and a trace has none; "
                "call it outside jit, or use check(values=True)"
            )
        shardings = []
        shared_paths = set()
        for path, wanted, offered in self._pairs:
            for array in filter(is_split_across_processes, (wanted.value, offered.value)):
                shardings.append(array.sharding)
                shared_paths.add(path)
        sound = self.take_sound_pairs()

        def compare_own() -> tuple[str, list[str]]:
            self._compare_values([pair for pair in sound if pair[0] not in shared_paths], tolerance)
            report = str(self.result() or "") if shared_paths else ""
            return report, sorted(shared_paths - {path for path, _, _ in sound})

        # All processes must run the same programs on the arrays that they share, whatever each
        # has found in its own.
        for process, (report, unsound) in Team(shardings, waits=False).pool(compare_own).items():
            shared_paths = shared_paths - set(unsound)
            if report:
                self._reports_of_others[process] = report
        if shared_paths:
            self._compare_values([pair for pair in sound if pair[0] in shared_paths], tolerance)

    def _compare_values(self, sound: list[_Pair], tolerance: Tolerance | None) -> None:
        against_bounds = []
        against_arrays = []
        for path, wanted, offered in sound:
            is_description = is_tensor(wanted.value) and not has_values(wanted.value)
            if tolerance is None or is_description:
                against_bounds.append((path, wanted.meta, offered.value))
            else:
                against_arrays.append((path, wanted.value, offered.value))
        self.found += bounds_mismatches(bounded_arrays(against_bounds))
        self.found += array_mismatches(against_arrays, tolerance or Tolerance())

    def take_sound_pairs(self) -> list[_Pair]:
        """Removes the kept pairs, and gives the path and leaves of each whose values compare."""
        self.dims.settle()
        kept, self._pairs = self._pairs, []
        if "values" in self._ignore:
            return []
        wrong_shape = {shapes.path for shapes in self.dims.faults}
        wrong_shape |= {mismatch.path for mismatch, _ in self.found if mismatch.field == "shape"}
        wrong_dtype = {mismatch.path for mismatch, _ in self.found if mismatch.field == "dtype"}
        sound = []
        for path, wanted, offered in kept:
            if path in wrong_shape:
                continue
            # Bounds and scales are for one dtype. Without them, other precisions still compare.
            if path in wrong_dtype and (wanted.meta.bounds or wanted.meta.quant):
                continue
            sound.append((path, wanted, offered))
        return sound

    def record(self, mismatch: Mismatch, note: str = "") -> None:
        if mismatch.field not in self._ignore:
            text = contrast(mismatch, note) if note else ""
            self.found.append(ExplainedMismatch(mismatch, text))

    def result(self) -> Diff:
        self.dims.settle()
        return explained_diff([*self.dims.mismatches(), *self.found], self.total)

    def require(self, heading: str = "") -> None:
        """Raises all the mismatches so far, if there are any."""
        if self.dims.pending:
            self.dims.settle()
        if self.found or self.dims.faults:
            result = self.result()
            raise MismatchError(f"{heading}{result}", result)

    def finish_check(self, heading: str = "") -> dict[str, object]:
        """Checks the values of any kept pairs, raises any mismatch, and gives the names' sizes."""
        if self._keeps_pairs and is_tracing():
            self._stage_values(heading)
        elif self._keeps_pairs:
            self.add_values()
        self.require(heading)
        for process, report in self._reports_of_others.items():
            raise MismatchError(f"process {process} failed: {heading}{report}")
        return self.dims.sizes

    def _stage_values(self, heading: str) -> None:
        """Checks the values that are on the host now, and the others when the program runs."""
        leaves = []
        for path, wanted, offered in self.take_sound_pairs():
            leaves.append((path, wanted.meta, offered.value))
        self.found += stage_check(bounded_arrays(leaves), heading, self.total)

    def _is_skipped(self, *spellings: str) -> bool:
        """Whether a glob matches any spelling of a path. Each glob that does counts as used."""
        is_skipped = False
        for spelling in spellings:
            for glob in self._skip:
                if matches(glob, spelling):
                    self.used_globs.add(glob)
                    is_skipped = True
        return is_skipped

    def _add_missing(self, path: str, wanted: ComparedLeaf, *, found_list: bool) -> None:
        if self._skip and self._is_skipped(path, file_spelling(wanted)):
            return
        self.total += 1
        note = "found a list, which from_data would make an array" if found_list else ""
        self.record(Mismatch(path, "missing", wanted.meta, None), note)

    def _add_extra(self, path: str, offered: ComparedLeaf) -> None:
        if self._skip and self._is_skipped(path, file_spelling(offered)):
            return
        self.total += 1
        self.record(Mismatch(path, "extra", None, offered.rough_meta))

    def _add_pair(self, path: str, wanted: ComparedLeaf, offered: ComparedLeaf) -> None:
        if self._skip and self._is_skipped(path, file_spelling(wanted), file_spelling(offered)):
            return
        self.total += 1
        expected, found = wanted.meta, offered.meta
        if self._local:
            with locating(path):
                wanted, expected, found = self._as_whole(path, wanted, offered)
        if self._keeps_pairs:
            self._pairs.append((path, wanted, offered))
        if expected.dtype is not found.dtype and not self._strict:
            expected = _key_as_stored(expected, offered.value)
            found = _key_as_stored(found, wanted.value)
            expected, found = _with_scalar_dtypes_reconciled(expected, found, offered.value)
        if "shape" not in self._ignore:
            if isinstance(offered.value, jax.core.Tracer) and not found.is_static:
                # JAX's own symbolic dims, so that the caller can compute with the sizes returned.
                self.dims.match_meta(path, expected, offered.value.shape)
            elif expected.layout and found.layout:
                self.dims.match_meta(path, expected, found.shape, is_logical=True)
            else:
                self.dims.match_meta(path, expected, found.storage_shape)
        leaves = wanted.value, offered.value
        for difference in differences(expected, found, leaves, strict=self._strict):
            mismatch = Mismatch(path, difference.field, difference.expected, difference.found)
            self.record(mismatch, difference.note)

    def _as_whole(
        self, path: str, wanted: ComparedLeaf, offered: ComparedLeaf
    ) -> tuple[ComparedLeaf, TensorMeta, TensorMeta]:
        """For a part: the leaf to hold its values to, and both sides' metas of the whole array."""
        if is_split_across_processes(offered.value):
            raise MetaError("the array spans processes, so it is no part; leave out local=True")
        cuts = cuts_of(wanted.meta)
        # A part is not placed yet.
        expected, found = altered(wanted.meta, sharding=None), altered(offered.meta, sharding=None)
        part = found.storage_shape
        if not cuts or part is None:
            return wanted, expected, found
        whole = whole_shape(part, cuts)
        note = explain_part(part, cuts)
        if whole is None:
            self.record(Mismatch(path, "shape", expected.storage_shape, part), note)
            return wanted, altered(expected, shape=None, layout=None), found
        self.dims.path_notes[path] = note
        if self._keeps_pairs:
            wanted = wanted._replace(value=meta_for_values(expected, whole, cuts))
        return wanted, expected, altered(found, shape=whole, layout=None)

    def _add_containers(
        self, expected: TreeDef, found: TreeDef, unpaired: Iterable[str], prefix: str
    ) -> None:
        if expected == found:
            return
        for mismatch in container_mismatches(expected, found, unpaired):
            # The glob `a/*` skips all that is in `a`, and so the container `a` too.
            if not self._is_skipped(mismatch.path) and not self._is_skipped(f"{mismatch.path}/"):
                self.record(mismatch._replace(path=join(prefix, mismatch.path)))


def _key_as_stored(meta: TensorMeta, other_leaf: object) -> TensorMeta:
    """A PRNG key's meta as uint32 data, as a file holds it, if the other side describes such."""
    if meta.dtype is None or traits(meta.dtype).kind != "key":
        return meta
    if not isinstance(other_leaf, TensorMeta) or other_leaf.dtype != np.uint32:
        return meta
    leading = (...,) if meta.shape is None else meta.shape
    words = meta.dtype.itemsize // 4
    return altered(meta, shape=(*leading, words), dtype=other_leaf.dtype, layout=None)


def _with_scalar_dtypes_reconciled(
    expected: TensorMeta, found: TensorMeta, found_leaf: object
) -> tuple[TensorMeta, TensorMeta]:
    """Both metas, without a difference of dtype that comes only from a Python number."""
    if is_number(found_leaf):
        # A Python number has no dtype of its own, and takes any that holds it.
        if expected.dtype is not None and holds(expected.dtype, found_leaf):
            return expected, altered(found, dtype=expected.dtype)
    elif expected.weak_type and found.weak_type and expected.shape == ():
        # A Python int's dtype follows its value, which a file's description lacks.
        return expected.canonical(), found.canonical()
    return expected, found


def ignored_fields(ignore: Iterable[str]) -> tuple[str, ...]:
    """The `ignore` argument, validated."""
    fields = as_strings(ignore)
    for field in fields:
        if field not in FIELDS:
            raise MetaError(
                f"cannot ignore {field!r}: the fields are {', '.join(FIELDS)}"
                f"{suggestions(str(field), FIELDS)}"
            )
    return fields


def compare(
    expected: PyTree,
    found: PyTree,
    *,
    strict: bool,
    ignore: tuple[str, ...],
    skip: tuple[str, ...],
    rename: Rename | None,
    add_values: Callable[[Comparison], None] | None = None,
) -> Diff:
    """`diff`, without rules. `add_values` compares the values, once the leaves are paired."""
    found_side = side_of_metas(found)
    unused_renames = idle_renames(found_side, rename)
    expected_side = side_of_metas(expected)
    if rename is not None:
        found_side = renamed(found_side, rename)
    comparison = Comparison(
        strict=strict, ignore=ignore, skip=skip, keeps_pairs=add_values is not None
    )
    comparison.add_sides(expected_side, found_side)
    if add_values:
        add_values(comparison)
    return with_idle(comparison.result(), unused_renames, set(skip) - comparison.used_globs)

"""`diff`, which is a plain comparison without rules, and `load`'s verdict with them."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from .._check.comparison import compare, ignored_fields
from .._check.pairing import ComparedLeaf, ComparedTree, Rename, idle_renames, renamed
from .._check.report import Diff, with_idle
from .._check.values.closeness import as_tolerance
from .._files.source import Source
from .._meta.dtypes import DType, as_dtype, traits
from .._meta.errors import MetaError
from .._meta.notes import note_of
from .._meta.paths import as_strings, matches
from .._meta.tree import TreeMeta
from .._meta.types import PyTree
from .._meta.value import altered
from .in_memory import open_arrays
from .loading import match_tree
from .matching.faults import Fault
from .matching.match import Allowed
from .rules.rule import Rule, parsed_rules
from .rules.templates import as_path
from .user_tree import UserTree, flatten_tree


def diff(
    expected: PyTree,
    found: PyTree,
    *,
    strict: bool = False,
    ignore: Iterable[str] = (),
    skip: Iterable[str] = (),
    subset: bool = False,
    rename: Rename | None = None,
    rules: Iterable[Rule] = (),
    values: bool = False,
    rtol: float = 0,
    atol: float = 0,
) -> Diff:
    """Every way in which one tree departs from another.

    Args:
        expected: Metas, arrays or a tree of them.
        found: Metas, arrays or a tree of them, to hold against those.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.
        ignore: Fields to leave out, such as `"sharding"`.
        skip: Globs of paths to leave out.
        subset: Whether `found` may have extra leaves.
        rename: Changes the paths of `found`: a mapping of paths or prefixes, or a function. `None`
            drops a leaf.
        rules: With at least one `Rule`, the result is `load`'s verdict on `found` as its source,
            so a dtype that `load` casts and a stored sharding are no mismatch.
        values: Whether to see the numbers too. Against a meta they must be as `check` wants them.
            Between arrays they must be equal, NaN to NaN too, or close if they are floats.
        rtol: Floats are close if they differ by at most this times the expected one's size,
        atol: A difference that floats are allowed on top of that.

    Returns:
        A `Diff`, which is empty if all agrees.

    Raises:
        MetaError: `ignore` names no field, two leaves have one path, or options do not go together.

    >>> jm.diff({"w": jm.TensorMeta((2, 20), "float32")}, {"w": np.zeros((2, 10), "float32")})
    the tensor does not match
      w  shape  expected [2,20], found [2,10]
    """
    parsed = parsed_rules(rules)
    ignored = ignored_fields(ignore)
    globs = as_strings(skip)
    tolerance = as_tolerance(rtol, atol)
    if any(tolerance) and not values:
        raise MetaError("rtol and atol are for values, so pass values=True")
    if not parsed:
        compare_with = functools.partial(
            compare,
            expected,
            strict=strict,
            ignore=(*ignored, "extra") if subset else ignored,
            skip=globs,
            rename=rename,
            add_values=(lambda comparison: comparison.add_values(tolerance)) if values else None,
        )
        report = compare_with(found)
        if report and isinstance(found, TreeMeta) and (dtypes := _number_dtypes(report, found)):
            return compare_with(_with_dtypes(found, dtypes))
        return report
    if values:
        raise MetaError("with rules, diff sees only headers; load by them, and compare the result")
    if strict:
        raise MetaError("strict is about what makes jit retrace, so it does not go with rules")

    source = open_arrays(found)
    unused_renames = []
    if rename is not None:
        unused_renames = idle_renames(_as_compared(source), rename)
        source = _renamed(source, rename)
    model, match = match_tree(flatten_tree(expected), source, parsed, Allowed(subset=subset))
    reported = []
    for fault in match.faults:
        if fault.mismatch.field not in ignored and not _is_skipped(fault, globs):
            reported.append(fault)
    return with_idle(match.diff(reported), unused_renames, _unused_globs(globs, model, source))


def _number_dtypes(report: Diff, found: TreeMeta) -> dict[str, DType]:
    """The dtype that is expected of each saved Python number, if that is of its kind.

    The file has it in 64 bits to keep its digits, where JAX would take it in 32.
    """
    number_kinds = {}
    for path, meta in found.items():
        note = note_of(meta)
        if note is not None and note.is_number and meta.dtype is not None:
            number_kinds[path] = traits(meta.dtype).kind
    dtypes = {}
    for mismatch in report if number_kinds else ():
        if mismatch.field == "dtype" and mismatch.path in number_kinds:
            dtype = as_dtype(mismatch.expected)
            if traits(dtype).kind == number_kinds[mismatch.path]:
                dtypes[mismatch.path] = dtype
    return dtypes


def _with_dtypes(tree: TreeMeta, dtypes: Mapping[str, DType]) -> TreeMeta:
    return tree.map(
        lambda path, meta: altered(meta, dtype=dtypes.get(path, meta.dtype)), with_path=True
    )


def _as_compared(source: Source) -> ComparedTree:
    leaves: list[ComparedLeaf | None] = []
    for tensor in source.tensors:
        leaves.append(
            ComparedLeaf(as_path(tensor.key), altered(tensor.meta, name=tensor.key), True)
        )
    return ComparedTree(leaves, None)


def _renamed(source: Source, rename: Rename) -> Source:
    by_key = {tensor.key: tensor for tensor in source.tensors}
    tensors = []
    for leaf in filter(None, renamed(_as_compared(source), rename).leaves):
        tensors.append(by_key[leaf.meta.name or ""]._replace(key=leaf.path))
    return Source(tensors)


def _is_skipped(fault: Fault, globs: Iterable[str]) -> bool:
    for glob in globs:
        if matches(glob, fault.mismatch.path) or (fault.place and matches(glob, fault.place)):
            return True
    return False


def _unused_globs(globs: Sequence[str], model: UserTree, source: Source) -> list[str]:
    """The globs that match no tensor of either side, and so are likely to be mistyped."""
    if not globs:
        return []
    names = list(model.flat.paths)
    for tensor in source.tensors:
        names += [tensor.key, as_path(tensor.key)]
    return [glob for glob in globs if not any(matches(glob, name) for name in names)]

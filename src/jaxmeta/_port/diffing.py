"""`diff`, which is a plain comparison without rules, and `load`'s verdict with them."""

from collections.abc import Iterable
from typing import Any

from .._check.comparison import compare, ignored_fields
from .._check.pairing import ComparedLeaf, ComparedTree, Rename, idle_renames, renamed
from .._check.report import Diff, with_idle
from .._check.values.closeness import as_tolerance
from .._files.source import Source, StoredTensor
from .._meta.errors import MetaError
from .._meta.paths import as_strings, matches
from .._meta.value import altered
from .in_memory import entries_in, view_with_numbers
from .matching.match import match_for_loading
from .rules.rule import Rule, parsed_rules
from .rules.templates import as_path


def diff(
    expected: Any,
    found: Any,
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
    parsed, ignored, globs = parsed_rules(rules), ignored_fields(ignore), as_strings(skip)
    tolerance = as_tolerance(rtol, atol)
    if any(tolerance) and not values:
        raise MetaError("rtol and atol are for values, so pass values=True")
    if not parsed:
        return compare(
            expected,
            found,
            strict=strict,
            ignore=(*ignored, "extra") if subset else ignored,
            skip=globs,
            rename=rename,
            add_values=(lambda comparison: comparison.add_values(tolerance)) if values else None,
        )
    if values:
        raise MetaError("with rules, diff sees only headers; load by them, and compare the result")
    if strict:
        raise MetaError("strict is about what makes jit retrace, so it does not go with rules")
    entries = entries_in(found)
    idle = idle_renames(_side(entries), rename)
    if rename is not None:
        leaves = filter(None, renamed(_side(entries), rename).leaves)
        entries = [StoredTensor(leaf.path, altered(leaf.value, name=None)) for leaf in leaves]
    match = match_for_loading(
        view_with_numbers(expected, entries), Source(entries), parsed, subset=subset
    )
    kept = [
        fault
        for fault in match.faults
        if fault.mismatch.field not in ignored
        and not any(
            matches(x, fault.mismatch.path) or matches(x, fault.place or "\0") for x in globs
        )
    ]
    known = [*match.model.paths, *(name for x in entries for name in (x.key, as_path(x.key)))]
    unused = (glob for glob in globs if not any(matches(glob, path) for path in known))
    return with_idle(match.diff(kept), idle, unused)


def _side(entries: list[StoredTensor]) -> ComparedTree:
    leaves = (
        ComparedLeaf(as_path(key), altered(meta, name=key), True) for key, meta, *_ in entries
    )
    return ComparedTree(list(leaves), None)

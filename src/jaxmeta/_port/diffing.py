"""`diff`, which is a plain comparison without rules, and `load`'s verdict with them."""

from collections.abc import Iterable
from typing import Any

from .._check.comparison import compare, ignored_fields
from .._check.pairing import Leaf, Rename, Side, idle_renames, renamed
from .._check.report import Diff, with_idle
from .._files.stored import Stored
from .._meta.errors import MetaError
from .._meta.paths import as_strings, matches
from .._meta.value import altered
from .in_memory import entries_in, view_with_numbers
from .matching.match import Match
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
) -> Diff:
    """Every way in which one tree departs from another.

    Args:
        expected: Metas, arrays or a tree of them.
        found: The same.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.
        ignore: Fields to leave out, such as `"sharding"`.
        skip: Globs of paths to leave out.
        subset: Whether `found` may have extra leaves.
        rename: Changes the paths of `found`: a mapping of paths or prefixes, or a function. `None`
            drops a leaf.
        rules: With at least one `Rule`, the result is `load`'s verdict on `found` as its source,
            so a dtype that `load` casts and a stored sharding are no mismatch.

    Returns:
        A `Diff`, which is empty if all agrees.

    Raises:
        MetaError: `ignore` names no field, two leaves have one path, or `strict` has `rules`.

    >>> jm.diff({"w": jm.TensorMeta((2, 20), "float32")}, {"w": np.zeros((2, 10), "float32")})
    the tensor does not match
      w  shape  expected [2,20], found [2,10]
    """
    parsed, ignored, globs = parsed_rules(rules), ignored_fields(ignore), as_strings(skip)
    if not parsed:
        ignored += ("extra",) if subset else ()
        return compare(expected, found, strict=strict, ignore=ignored, skip=globs, rename=rename)
    if strict:
        raise MetaError("strict is about what makes jit retrace, so it does not go with rules")
    entries = entries_in(found)
    idle = idle_renames(_side(entries), rename)
    if rename is not None:
        leaves = filter(None, renamed(_side(entries), rename).leaves)
        entries = [Stored(leaf.path, altered(leaf.value, name=None)) for leaf in leaves]
    match = Match(view_with_numbers(expected, entries), entries, parsed, subset=subset)
    kept = [
        fault
        for fault in match.faults
        if fault.mismatch.field not in ignored
        and not any(
            matches(x, fault.mismatch.path) or matches(x, fault.place or "\0") for x in globs
        )
    ]
    known = [*match.paths, *(name for x in entries for name in (x.key, as_path(x.key)))]
    unused = (glob for glob in globs if not any(matches(glob, path) for path in known))
    return with_idle(match.diff(kept), idle, unused)


def _side(entries: list[Stored]) -> Side:
    leaves = (Leaf(as_path(key), altered(meta, name=key), True) for key, meta, _ in entries)
    return Side(list(leaves), None)

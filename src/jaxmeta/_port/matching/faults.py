"""What is wrong with a port, folded into a report that helps to write the rules."""

import collections
import difflib
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..._check.report import Diff, Mismatch, folded_diff
from ..._files.source import StoredTensor
from ..._meta.value import altered
from ..rules.fitting import Partial, Sizes, fit
from ..rules.patterns import Pattern, parse_pattern
from ..rules.pieces import for_lists
from ..rules.templates import as_path

_NUMBER = re.compile("[0-9]+")
_NUMBERS_SHOWN = 4
# Comparing names is slow, so a report with thousands of unlike faults has hints on its first lines.
_LINES_HINTED, _NAMES_COMPARED = 50, 400


class Fault(NamedTuple):
    """A mismatch, worded as `before`, the stored `keys` and `after`, at `place` or else its path.

    For a missing tensor, `shape` is what the stored one would have had.
    """

    mismatch: Mismatch
    before: str
    keys: Sequence[str] = ()
    after: str = ""
    place: str | None = None
    shape: Partial = None


def report(faults: Sequence[Fault], unused: Sequence[StoredTensor], total: int) -> Diff:
    """Faults that differ only in the numbers in their names share a line."""
    folds: dict[tuple[str, ...], list[Fault]] = collections.defaultdict(list)
    for fault in faults:
        names = map(_skeleton, [fault.place or fault.mismatch.path, *fault.keys[:1]])
        folds[fault.mismatch.field, fault.before, fault.after, *names].append(fault)
    spare: dict[str, list[StoredTensor]] = collections.defaultdict(list)
    for entry in unused if faults else ():
        spare[_skeleton(as_path(entry.key))].append(entry)
    lines = []
    for index, fold in enumerate(folds.values()):
        first = fold[0]
        keys = folded(key for fault in fold for key in fault.keys)
        text = f"{first.before}{keys}{first.after}"
        if first.mismatch.field == "missing" and first.keys and index < _LINES_HINTED:
            text += _nearest(first, spare)
        place = folded(fault.place or fault.mismatch.path for fault in fold)
        lines.append((place, first.mismatch.field, text))
    return folded_diff([fault.mismatch for fault in faults], lines, total)


def folded(names: Iterable[str]) -> str:
    """One name for several that differ in their numbers, as in `h.{0..11}.w`."""
    listed = list(names)
    if len(listed) < 2:
        return "".join(listed)
    columns = iter(zip(*map(_NUMBER.findall, listed), strict=False))
    return _NUMBER.sub(lambda _: _ranges(next(columns)), listed[0])


def as_glob(key: str) -> str:
    """A glob for a stored tensor, and for those that have other numbers among their keys."""
    escaped = re.sub(r"[*?[]", r"[\g<0>]", key).replace("{", "?").replace("}", "?")
    return re.sub(r"(?<![^./])[0-9]+(?![^./])", "*", escaped)


def _skeleton(name: str) -> str:
    return _NUMBER.sub("0", name)


def _ranges(column: Sequence[str]) -> str:
    if len(set(column)) == 1:
        return column[0]
    numbers = sorted({int(text[-18:]) for text in column})
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), _run_of)]
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{{{','.join(texts[:_NUMBERS_SHOWN])}{',...' * (len(texts) > _NUMBERS_SHOWN)}}}"


def _run_of(item: tuple[int, int]) -> int:
    return item[1] - item[0]


def _nearest(fault: Fault, spare: dict[str, list[StoredTensor]]) -> str:
    """Words that name the unused stored tensors that are nearest in name and size."""
    size = _size_of(fault.shape)
    fits = {
        name: size is not None and _size_of(x[0].meta.shape) == size for name, x in spare.items()
    }
    matcher = difflib.SequenceMatcher(b=_skeleton(as_path(fault.keys[0])), autojunk=False)
    scores = {}
    for name in sorted(spare, key=lambda name: not fits[name])[:_NAMES_COMPARED]:
        matcher.set_seq1(name)
        scores[name] = matcher.ratio() + 0.45 * fits[name]
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    shown = [
        f"{folded(x.key for x in spare[name])} {altered(spare[name][0].meta, name=None)}"
        for name in best
        if scores[name] >= max(0.6, scores[best[0]] - 0.1)
    ]
    return f"   (unused and near: {'; '.join(shown)})" if shown else ""


def _size_of(shape: Sequence[object] | None) -> int | None:
    sizes = [dim for dim in shape or () if isinstance(dim, int)]
    return None if shape is None or len(sizes) < len(shape) else math.prod(sizes)


def transposing(
    pattern: Pattern | None, stored: tuple[Partial, ...], model: tuple[Partial, ...], given: Sizes
) -> str | None:
    """A pattern that would fit, and differs from this one, or from none, by a transpose."""
    if pattern is None:
        return _permutation(stored[0] or (), model[0] or ())
    left, arrow, right = pattern.text.partition("->")
    dims = [] if "," in left else [left[start:stop] for start, stop in pattern.spans]
    for i, j in itertools.combinations(range(len(dims[:8])), 2):
        order = [*dims[:i], dims[j], *dims[i + 1 : j], dims[i], *dims[j + 1 :]]
        swapped = " ".join([*order, arrow, right.strip()])
        other = for_lists(parse_pattern(swapped), len(stored), len(model))
        if fit(other, stored, model, given).is_consistent:
            return swapped
    return None


def _permutation(stored: Sequence[int | None], model: Sequence[int | None]) -> str | None:
    if collections.Counter(stored) != collections.Counter(model) or len(stored) > 26:
        return None
    letters = [chr(ord("a") + index) for index in range(len(stored))]
    by_size = collections.defaultdict(list)
    for letter, size in zip(letters, stored, strict=True):
        by_size[size].append(letter)
    is_reversed = list(stored) == list(model)[::-1]
    order = letters[::-1] if is_reversed else [by_size[size].pop(0) for size in model]
    return f"{' '.join(letters)} -> {' '.join(order)}"

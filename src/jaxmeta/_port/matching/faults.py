"""`Fault`: one thing that is wrong with a port, and the report that several make."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..._check.report import Diff, Mismatch, folded_diff, folds_by_field, with_footnotes
from ..._meta.folding import fold_names, without_numbers
from ..rules.fitting import PartialShape


class Fault(NamedTuple):
    """A mismatch and its line in a report, which reads `before`, then `keys`, then `after`.

    The keys are apart from the words so that thirty layers with the same fault can share a line.

    Attributes:
        keys: The names of the tensors that the line speaks of.
        place: The name that the line starts with, if that is not the mismatch's path.
        shape: For a missing tensor, the shape that the stored one would have had.
    """

    mismatch: Mismatch
    before: str
    keys: Sequence[str] = ()
    after: str = ""
    place: str | None = None
    shape: PartialShape = None


class Hints(NamedTuple):
    """How a report of some faults reads.

    Attributes:
        shown: The faults that get a line, in the words that it has.
        found_elsewhere: The missing paths that seem to be stored under other names.
    """

    shown: Sequence[Fault]
    footnotes: Sequence[str] = ()
    found_elsewhere: Collection[str] = ()


def report(faults: Sequence[Fault], hints: Hints, total: int) -> Diff:
    """Faults that differ only in the numbers in their names share a line."""
    shown = hints.shown
    kinds = [(fault.before, fault.after, *map(without_numbers, fault.keys[:1])) for fault in shown]
    fields = [fault.mismatch.field for fault in shown]
    lines: list[tuple[str, str, str]] = []
    for place, indices in folds_by_field(list(map(_place_of, shown)), fields, kinds):
        first = shown[indices[0]]
        keys: list[str] = []
        for index in indices:
            keys += shown[index].keys
        lines.append(
            (place, first.mismatch.field, f"{first.before}{fold_names(keys)}{first.after}")
        )
    diff = folded_diff([fault.mismatch for fault in faults], lines, total)
    return with_footnotes(diff, hints.footnotes)


def _place_of(fault: Fault) -> str:
    return fault.place or fault.mismatch.path

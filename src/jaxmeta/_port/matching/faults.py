"""`Fault`: one thing that is wrong with a port, and the report that several make."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._check.report import Diff, Mismatch, folded_diff, folds_by_field
from ..._files.source import StoredTensor
from ..._meta.folding import fold_names, without_numbers
from ..rules.fitting import PartialShape
from .hints import UnusedTensors

# Comparing names is slow, so only the first lines of a long report look for similar ones.
_LINES_HINTED = 50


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


def report(faults: Sequence[Fault], unused: Sequence[StoredTensor], total: int) -> Diff:
    """Faults that differ only in the numbers in their names share a line."""
    if not faults:
        return folded_diff([], [], total)
    kinds = [(fault.before, fault.after, *map(without_numbers, fault.keys[:1])) for fault in faults]
    fields = [fault.mismatch.field for fault in faults]
    unused_tensors = UnusedTensors(unused)
    lines: list[tuple[str, str, str]] = []
    for place, indices in folds_by_field(list(map(_place_of, faults)), fields, kinds):
        first = faults[indices[0]]
        keys: list[str] = []
        for index in indices:
            keys += faults[index].keys
        text = f"{first.before}{fold_names(keys)}{first.after}"
        if first.mismatch.field == "missing" and first.keys and len(lines) < _LINES_HINTED:
            text += unused_tensors.hint_for(first.keys[0], first.shape)
        lines.append((place, first.mismatch.field, text))
    return folded_diff([fault.mismatch for fault in faults], lines, total)


def _place_of(fault: Fault) -> str:
    return fault.place or fault.mismatch.path

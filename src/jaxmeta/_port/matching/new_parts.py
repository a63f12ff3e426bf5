"""Advice for a load that fails because the model has parts that the checkpoint never had."""

import fnmatch
from collections.abc import Iterable, Sequence

from ..._meta.flat import FlatTree
from .assignment import PendingUse
from .faults import Fault
from .hints import glob_for, literal_glob
from .stored_shapes import static_shape

# A model that lacks more than this is rather short of rules.
_MOST_GLOBS = 4


def new_part_footnotes(
    faults: Sequence[Fault], uses: Iterable[PendingUse], model: FlatTree
) -> list[str]:
    missing = {fault.mismatch.path for fault in faults if fault.mismatch.field == "missing"}
    absent: list[str] = []
    lacks_a_term: list[str] = []
    for use in uses:
        paths = [model.paths[position] for position in use.model.values()]
        found_names = {index.listed for index in use.stored}
        if not found_names:
            absent += filter(missing.__contains__, paths)
        elif len(found_names) < len(use.rule.stored) and len(use.rule.model) == 1:
            lacks_a_term += filter(missing.__contains__, paths)

    footnotes = []
    if absent:
        footnotes.append(
            f"if what is missing is new, put Rule(None, {globs_for(absent, model.paths)}) first, "
            "and pass init= a number or the function that makes the model"
        )
    if lacks_a_term:
        footnotes.append(
            f"if the missing part of {lacks_a_term[0]} is to be zeros, take its name out of the "
            "rule's list, and write _ for its term, as in (d + _ + d)"
        )
    for fault in filter(_has_more_rows, faults):
        footnotes.append(
            f"if {fault.mismatch.path} has new rows, write (v + _) for that dim in a rule with "
            "grow=True, and pass init=; without grow=True, they are padding"
        )
        break
    return footnotes


def globs_for(absent: Sequence[str], paths: Iterable[str]) -> str:
    """Python's text for globs that match these paths and no other, if a few do."""
    present = set(paths).difference(absent)
    globs: list[str] = []
    for path in absent:
        if glob_for(path) in globs:
            continue
        if len(globs) == _MOST_GLOBS:
            return "glob"
        matches_others = any(fnmatch.fnmatchcase(other, glob_for(path)) for other in present)
        globs.append(literal_glob(path) if matches_others else glob_for(path))
    return repr(globs[0] if len(globs) == 1 else globs)


def _has_more_rows(fault: Fault) -> bool:
    """Whether the model's tensor is longer than the stored one in one dim, and else the same."""
    if fault.mismatch.field != "shape" or fault.after:
        return False
    expected, found = static_shape(fault.mismatch.expected), static_shape(fault.mismatch.found)
    if expected is None or found is None or len(expected) != len(found):
        return False
    gains = [size - other for size, other in zip(expected, found, strict=True) if size != other]
    return len(gains) == 1 and gains[0] > 0

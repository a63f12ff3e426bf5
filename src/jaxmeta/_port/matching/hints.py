"""Guesses at what would mend a port: a transpose, or a glob to leave out."""

import collections
import itertools
import re
import string
from collections.abc import Sequence

from ..rules.fitting import GivenSizes, SideShapes, fit_shapes
from ..rules.parsing import parse_pattern
from ..rules.patterns import for_lists
from ..rules.rule import ParsedRule

# Trying each swap of two dims is slow.
_DIMS_SWAPPED = 8


def glob_for(key: str) -> str:
    """A glob for a stored tensor and its like in other layers: `h.*.w` for `h.3.w`."""
    return re.sub(r"(?<![^./])[0-9]+(?![^./])", "*", literal_glob(key))


def literal_glob(name: str) -> str:
    escaped = re.sub(r"[*?[]", r"[\g<0>]", name)
    # A brace would start a placeholder, and cannot be escaped.
    return re.sub(r"[{}]", "?", escaped)


def transposing_pattern(
    rule: ParsedRule, stored: SideShapes, model: SideShapes, given: GivenSizes
) -> str | None:
    """A pattern that fits these shapes, and differs from the rule's only by a transpose."""
    if not rule.rule.pattern:
        return _permuting_pattern(stored[0] or (), model[0] or ())
    stored_side, _, model_side = rule.pattern.text.partition("->")
    if "," in stored_side:
        return None
    dims = rule.pattern.dim_texts
    for first, second in itertools.combinations(range(min(len(dims), _DIMS_SWAPPED)), 2):
        swapped = list(dims)
        swapped[first], swapped[second] = dims[second], dims[first]
        text = " ".join([*swapped, "->", model_side.strip()])
        pattern = for_lists(parse_pattern(text), len(stored), len(model))
        if fit_shapes(pattern, stored, model, given).is_consistent:
            return text
    return None


def _permuting_pattern(stored: Sequence[int | None], model: Sequence[int | None]) -> str | None:
    if collections.Counter(stored) != collections.Counter(model):
        return None
    letters = string.ascii_lowercase[: len(stored)]
    if len(letters) < len(stored):
        return None
    if list(stored) == list(reversed(model)):
        order = list(reversed(letters))
    else:
        by_size = collections.defaultdict(list)
        for letter, size in zip(letters, stored, strict=True):
            by_size[size].append(letter)
        order = [by_size[size].pop(0) for size in model]
    return f"{' '.join(letters)} -> {' '.join(order)}"

"""Guesses at what would mend a port: a similar name, a transpose, or a glob to leave out."""

import collections
import difflib
import itertools
import math
import re
import string
from collections.abc import Iterable, Sequence

from ..._files.source import StoredTensor
from ..._meta.shapes import Shape
from ..._meta.value import altered
from ..rules.fitting import GivenSizes, SideShapes, fit_shapes
from ..rules.parsing import parse_pattern
from ..rules.patterns import for_lists
from ..rules.rule import ParsedRule
from ..rules.templates import as_path
from .folding import fold_names, without_numbers

# Comparing names is slow, and so is trying each swap of two dims.
_NAMES_COMPARED = 400
_DIMS_SWAPPED = 8
# A name's score is its similarity, from 0 to 1, plus a bonus for the right number of elements.
_SIZE_BONUS = 0.45
_LEAST_SCORE = 0.6
_RUNNER_UP_MARGIN = 0.1


class UnusedTensors:
    """Stored tensors that no rule took, among which a missing one may be under another name."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        self._by_name: dict[str, list[StoredTensor]] = {}
        for tensor in tensors:
            self._by_name.setdefault(without_numbers(as_path(tensor.key)), []).append(tensor)

    def hint_for(self, key: str, shape: Shape | None) -> str:
        """Words that name up to two that are near to a missing tensor in name and size, if any."""
        scores = self._scores(key, _element_count(shape))
        best = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
        shown = []
        for name in best:
            if scores[name] >= max(_LEAST_SCORE, scores[best[0]] - _RUNNER_UP_MARGIN):
                tensors = self._by_name[name]
                keys = fold_names([tensor.key for tensor in tensors])
                shown.append(f"{keys} {altered(tensors[0].meta, name=None)}")
        if not shown:
            return ""
        return f"   (unused and near: {'; '.join(shown)})"

    def _scores(self, key: str, count: int | None) -> dict[str, float]:
        bonuses = {}
        for name, tensors in self._by_name.items():
            has_same_count = count is not None and _element_count(tensors[0].meta.shape) == count
            bonuses[name] = _SIZE_BONUS if has_same_count else 0.0
        matcher = difflib.SequenceMatcher(b=without_numbers(as_path(key)), autojunk=False)
        scores = {}
        for name in sorted(bonuses, key=bonuses.__getitem__, reverse=True)[:_NAMES_COMPARED]:
            matcher.set_seq1(name)
            scores[name] = matcher.ratio() + bonuses[name]
        return scores


def _element_count(shape: Shape | None) -> int | None:
    if shape is None:
        return None
    sizes = [dim for dim in shape if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(shape) else None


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

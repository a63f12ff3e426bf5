"""`Mismatch` and `Diff`: what a comparison found, and how it reads."""

import collections
import math
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from .._meta.display import Renderer, treescope_view
from .._meta.dtypes import dtype_name, unpickled_dtype
from .._meta.errors import printable
from .._meta.folding import Fold, folds_of
from .._meta.placement import format_sharding, portable
from .._meta.shapes import format_shape
from .._meta.value import altered

FIELDS = (
    "missing",
    "extra",
    "structure",
    "shape",
    "dtype",
    "weak_type",
    "sharding",
    "layout",
    "quant",
    "rule",
    "values",
)
_LINES_SHOWN = 20
_FOLDED_LINES_SHOWN = 100
_WIDEST_ALIGNED_PATH = 60
# A fold of values may take three lines, so folding fewer mismatches than this would save none.
_LEAST_FOLDED = 4
# A difference of values is said to jump where it is this many times any before it.
_JUMP = 100
_NUMBERS = (int, float, complex)


class Mismatch(NamedTuple):
    """One disagreement.

    Args:
        path: The tensor's path.
        field: What disagrees, such as `"shape"`, `"dtype"`, `"missing"` or `"extra"`.
        expected: That field on the expected side. For `missing` it is the meta, for `extra` `None`.
        found: That field on the found side. For `extra` it is the meta, for `missing` `None`.

    >>> jm.diff({"w": np.zeros(2)}, {"w": np.zeros(3)})[0]
    Mismatch(path='w', field='shape', expected=(2,), found=(3,))
    """

    path: str
    field: str
    expected: Any
    found: Any

    def __str__(self) -> str:
        return f"{_shown_path(self.path)}  {self.field}  {contrast(self)}"


class ExplainedMismatch(NamedTuple):
    """A mismatch, and the text of its line in a report. If that is empty, `contrast` gives it."""

    mismatch: Mismatch
    text: str


def contrast(mismatch: Mismatch, note: str = "") -> str:
    """Both sides in words, as in `expected int32, found int64   (note)`."""
    _, field, expected, found = mismatch
    if field == "missing":
        text = f"expected {altered(expected, name=None)}"
    elif field == "extra":
        text = f"found {altered(found, name=None)}"
    elif field == "rule":
        text = f"{expected!r} matches nothing"
    elif field == "shape":
        text = f"expected {format_shape(expected)}, found {format_shape(found)}"
    elif field == "dtype":
        text = f"expected {dtype_name(expected)}, found {dtype_name(found)}"
    elif field == "sharding":
        text = f"expected {format_sharding(expected)}, found {format_sharding(found)}"
    else:
        text = f"expected {expected!s}, found {found!s}"
    return f"{text}   ({note})" if note else text


def _shown_path(path: str) -> str:
    return printable(path) or "(root)"


class Diff(tuple[Mismatch, ...]):
    """A tuple of every `Mismatch` of a comparison, which prints as a report.

    Args:
        mismatches: What it holds. With none it is false.

    >>> [mismatch.field for mismatch in jm.diff({"a": np.zeros(2)}, {"b": np.zeros(2)})]
    ['missing', 'extra']
    """

    # The constructor's signature is public, so the functions below this class fill these in.
    # Stored pickles set them by name.
    # How many tensors were compared.
    _total: int = 0
    # The text of a mismatch's line, by the mismatch's index, where it is not the usual one.
    _wordings: Mapping[int, str] = types.MappingProxyType({})
    # If the lines were folded beforehand, as a port's are: the path, field and text of each.
    _lines: Sequence[tuple[str, str, str]] = ()
    _footnotes: Sequence[str] = ()

    def __new__(cls, mismatches: Iterable[Mismatch] = (), /) -> Self:
        return super().__new__(cls, mismatches)

    def __reduce__(self) -> tuple[object, ...]:
        # An error must be able to leave a worker process, but devices cannot be pickled. So each
        # text is written now, and a sharding then loses its devices.
        wordings = {}
        mismatches = []
        for index, mismatch in enumerate(self):
            wordings[index] = self._text(index)
            if mismatch.field == "sharding":
                expected, found = portable(mismatch.expected), portable(mismatch.found)
                mismatch = mismatch._replace(expected=expected, found=found)
            mismatches.append(mismatch)
        return Diff, (mismatches,), vars(self) | {"_wordings": wordings}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        for mismatch in self:
            if mismatch.field == "dtype":
                # This undoes what unpickling may have done to a dtype of ml_dtypes.
                unpickled_dtype(mismatch.expected)
                unpickled_dtype(mismatch.found)

    def __repr__(self) -> str:
        return self._format(_FOLDED_LINES_SHOWN if self._lines else _LINES_SHOWN)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> object:
        return treescope_view(self, path, subtree_renderer)

    def _text(self, index: int) -> str:
        return self._wordings.get(index) or contrast(self[index])

    def _format(self, limit: int | None) -> str:
        if not self:
            return "no differences"
        if self._lines:
            shown = list(self._lines[:limit])
            hidden_fields = [field for _, field, _ in self._lines[len(shown) :]]
        else:
            shown, hidden_fields = self._folded_lines(limit)

        lines = [self._headline(), *_aligned(shown)]
        if hidden_fields:
            counts = collections.Counter(hidden_fields).most_common()
            listing = ", ".join(f"{count:,} {field}" for field, count in counts)
            lines.append(f"... and {len(hidden_fields):,} more: {listing}")
        lines.extend(map(printable, self._footnotes))
        return "\n  ".join(lines)

    def _folded_lines(self, limit: int | None) -> tuple[list[tuple[str, str, str]], list[str]]:
        """The lines of the first `limit` folds, and the field of each mismatch that is left out."""
        paths = [mismatch.path for mismatch in self]
        fields = [mismatch.field for mismatch in self]
        # Differences of values are never worded alike, and yet they repeat.
        kinds = ["" if field == "values" else self._text(i) for i, field in enumerate(fields)]
        folds = folds_by_field(paths, fields, kinds, least=_LEAST_FOLDED, whole=limit is None)
        distances = list(map(_distance, self))
        # However many others come first, the start and the peak of the differences are shown.
        of_values = [fold for fold in folds if fields[fold.indices[0]] == "values"]
        by_peak = sorted(of_values, key=lambda fold: -max(distances[i] for i in fold.indices))
        always_shown = of_values[:1] + by_peak[:1]

        lines = []
        hidden_fields = []
        for number, fold in enumerate(folds):
            field = fields[fold.indices[0]]
            if limit is not None and number >= limit and fold not in always_shown:
                hidden_fields += [field] * len(fold.indices)
                continue
            first, *others = self._fold_texts(fold.indices, distances)
            lines.append((fold.name, field, first))
            lines += [("", "", text) for text in others]
        return lines, hidden_fields

    def _fold_texts(self, indices: Sequence[int], distances: Sequence[float]) -> list[str]:
        first = indices[0]
        if self[first].field != "values" or len(set(map(self._text, indices))) == 1:
            return [self._text(first)]
        texts = []
        for index, label in _landmarks(indices, distances).items():
            texts.append(f"{label} in {self[index].path}: {self._text(index)}")
        return texts

    def _headline(self) -> str:
        paths = set()
        for mismatch in self:
            if mismatch.field not in ("structure", "rule"):
                paths.add(mismatch.path)
        count = len(paths)
        if count == 0 and self[0].field == "rule":
            return "the rules do not match"
        if count == 0:
            return "the containers do not match"
        if count == 1 and self._total <= 1:
            return "the tensor does not match"
        verb = "does" if count == 1 else "do"
        return f"{count:,} of {max(self._total, count):,} tensors {verb} not match"


def folds_by_field(
    paths: Sequence[str],
    fields: Sequence[str],
    kinds: Sequence[Hashable],
    *,
    least: int = 2,
    whole: bool = False,
) -> list[Fold]:
    """The folds that are a report's lines: one field after another, and each in natural order."""
    by_field: dict[str, list[int]] = {}
    for index, field in enumerate(fields):
        by_field.setdefault(field, []).append(index)
    folds = []
    for indices in by_field.values():
        its_paths, its_kinds = [paths[i] for i in indices], [kinds[i] for i in indices]
        for name, members in folds_of(its_paths, its_kinds, least=least, whole=whole):
            folds.append(Fold(name, [indices[member] for member in members]))
    return folds


def _distance(mismatch: Mismatch) -> float:
    """The largest difference between two arrays of numbers, and 0 for any other mismatch."""
    _, field, expected, found = mismatch
    if field != "values" or not isinstance(expected, _NUMBERS) or not isinstance(found, _NUMBERS):
        return 0
    difference = complex(expected - found)
    distance = math.hypot(difference.real, difference.imag)
    return math.inf if math.isnan(distance) else distance


def _landmarks(indices: Sequence[int], distances: Sequence[float]) -> dict[int, str]:
    """The mismatches that tell how a run of differing values goes, each with a label."""
    first = largest = indices[0]
    jumps = {}
    for index in indices:
        if distances[index] > distances[largest]:
            if distances[index] >= _JUMP * distances[largest] > 0:
                jumps[index] = distances[index] / distances[largest]
            largest = index
    if not distances[largest]:
        return {first: "first", indices[-1]: "last"}
    if largest == first:
        return {first: "first and largest"}
    landmarks = {first: "first"}
    if jumps:
        landmarks[max(jumps, key=jumps.__getitem__)] = "jumps"
    landmarks[largest] = "largest"
    return landmarks


def _aligned(lines: Sequence[tuple[str, str, str]]) -> Iterator[str]:
    """Lines of a path, a field and a text, in columns. One with no field continues the last."""
    path_width = field_width = 0
    for path, field, _ in lines:
        if field:
            path_width = max(path_width, len(_shown_path(path)))
            field_width = max(field_width, len(field))
    path_width = min(path_width, _WIDEST_ALIGNED_PATH)
    for path, field, text in lines:
        place = _shown_path(path) if field else ""
        yield f"{place:{path_width}}  {field:{field_width}}  {printable(text)}"


def explained_diff(explained: Sequence[ExplainedMismatch], total: int) -> Diff:
    """The `Diff` of a comparison of `total` tensors."""
    wordings = {}
    for index, (_, text) in enumerate(explained):
        if text:
            wordings[index] = text
    diff = Diff(mismatch for mismatch, _ in explained)
    diff._total = total
    diff._wordings = wordings
    return diff


def folded_diff(
    mismatches: Iterable[Mismatch], lines: Sequence[tuple[str, str, str]], total: int
) -> Diff:
    """A `Diff` that prints as these lines, each a path, a field and a text."""
    diff = Diff(mismatches)
    diff._total = total
    diff._lines = lines
    return diff


def with_idle(diff: Diff, renames: Iterable[str], globs: Iterable[str]) -> Diff:
    """`diff`, with a footnote on each rename and glob that matched nothing and may be a typo."""
    footnotes = []
    for key in renames:
        footnotes.append(f"rename has {key!r}, which matches no path of the found side")
    for glob in sorted(globs):
        footnotes.append(f"skip has {glob!r}, which matches no whole path")
    return with_footnotes(diff, footnotes)


def with_footnotes(diff: Diff, footnotes: Iterable[str]) -> Diff:
    diff._footnotes = [*diff._footnotes, *footnotes]
    return diff


def in_full(diff: Diff) -> str:
    """The report, with no line left out."""
    return diff._format(None)

"""`Mismatch` and `Diff`: what a comparison found, and how it reads."""

import collections
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from .._meta.dtypes import dtype_name, unpickled_dtype
from .._meta.errors import printable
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
    # If several mismatches are folded into one line: the path, field and text of every line.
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

    def _text(self, index: int) -> str:
        return self._wordings.get(index) or contrast(self[index])

    def _format(self, limit: int | None) -> str:
        if not self:
            return "no differences"
        if self._lines:
            shown = list(self._lines[:limit])
            hidden_fields = [field for _, field, _ in self._lines[len(shown) :]]
        else:
            shown = []
            for index, mismatch in enumerate(self[:limit]):
                shown.append((mismatch.path, mismatch.field, self._text(index)))
            hidden_fields = [mismatch.field for mismatch in self[len(shown) :]]

        lines = [self._headline(), *_aligned(shown)]
        if hidden_fields:
            counts = collections.Counter(hidden_fields).most_common()
            listing = ", ".join(f"{count:,} {field}" for field, count in counts)
            lines.append(f"... and {len(hidden_fields):,} more: {listing}")
        lines.extend(map(printable, self._footnotes))
        return "\n  ".join(lines)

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


def _aligned(lines: Sequence[tuple[str, str, str]]) -> Iterator[str]:
    """Lines of a path, a field and a text, in columns."""
    path_width = field_width = 0
    for path, field, _ in lines:
        path_width = max(path_width, len(_shown_path(path)))
        field_width = max(field_width, len(field))
    path_width = min(path_width, _WIDEST_ALIGNED_PATH)
    for path, field, text in lines:
        yield f"{_shown_path(path):{path_width}}  {field:{field_width}}  {printable(text)}"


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

"""`Mismatch` and `Diff`: what a comparison found, and how it reads."""

import collections
import types
from collections.abc import Iterable, Mapping, Sequence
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
_FORMATS: dict[str, Any] = {"shape": format_shape, "dtype": dtype_name, "sharding": format_sharding}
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
        return f"{_place(self.path)}  {self.field}  {contrast(self)}"


def contrast(mismatch: Mismatch, note: str = "") -> str:
    """Both sides in words."""
    _, field, expected, found = mismatch
    if field == "missing":
        text = f"expected {altered(expected, name=None)}"
    elif field == "extra":
        text = f"found {altered(found, name=None)}"
    elif field == "rule":
        text = f"{expected!r} matches nothing"
    else:
        show = _FORMATS.get(field, str)
        text = f"expected {show(expected)}, found {show(found)}"
    return f"{text}   ({note})" if note else text


def _place(path: str) -> str:
    return printable(path) or "(root)"


class Diff(tuple[Mismatch, ...]):
    """A tuple of every `Mismatch` of a comparison, which prints as a report.

    Args:
        mismatches: What it holds. With none it is false.

    >>> [mismatch.field for mismatch in jm.diff({"a": np.zeros(2)}, {"b": np.zeros(2)})]
    ['missing', 'extra']
    """

    # Stored pickles set these two by name.
    _total: int = 0
    _wordings: Mapping[int, str] = types.MappingProxyType({})
    # Each line's place, field and words, if it may stand for several mismatches.
    _lines: Sequence[tuple[str, str, str]] = ()
    _footnotes: Sequence[str] = ()

    def __new__(cls, mismatches: Iterable[Mismatch] = (), /) -> Self:
        return super().__new__(cls, mismatches)

    def __reduce__(self) -> tuple[Any, ...]:
        # Devices cannot be pickled, and an error must be able to leave a worker process.
        wordings = {i: self._wordings.get(i) or contrast(m) for i, m in enumerate(self)}
        mismatches = [
            m._replace(expected=portable(m.expected), found=portable(m.found))
            if m.field == "sharding"
            else m
            for m in self
        ]
        return Diff, (mismatches,), vars(self) | {"_wordings": wordings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for mismatch in self:
            for side in mismatch[2:] if mismatch.field == "dtype" else ():
                unpickled_dtype(side)

    def __repr__(self) -> str:
        return self._format(_FOLDED_LINES_SHOWN if self._lines else _LINES_SHOWN)

    def _format(self, limit: int | None) -> str:
        if not self:
            return "no differences"
        shown = self._lines[:limit] or [
            (mismatch.path, mismatch.field, self._wordings.get(index) or contrast(mismatch))
            for index, mismatch in enumerate(self[:limit])
        ]
        path_width = min(max(len(_place(path)) for path, _, _ in shown), _WIDEST_ALIGNED_PATH)
        field_width = max(len(field) for _, field, _ in shown)
        lines = [self._headline()]
        for path, field, wording in shown:
            lines.append(
                f"{_place(path):{path_width}}  {field:{field_width}}  {printable(wording)}"
            )
        if rest := collections.Counter(line[1] for line in (self._lines or self)[len(shown) :]):
            counts = ", ".join(f"{count:,} {field}" for field, count in rest.most_common())
            lines.append(f"... and {rest.total():,} more: {counts}")
        return "\n  ".join([*lines, *map(printable, self._footnotes)])

    def _headline(self) -> str:
        count = len({x.path for x in self if x.field not in ("structure", "rule")})
        if not count:
            return f"the {'rules' if self[0].field == 'rule' else 'containers'} do not match"
        if self._total <= 1 and count == 1:
            return "the tensor does not match"
        verb = "does" if count == 1 else "do"
        return f"{count:,} of {max(self._total, count):,} tensors {verb} not match"


def worded_diff(found: Sequence[tuple[Mismatch, str]], total: int) -> Diff:
    """The `Diff` of a comparison of `total` tensors. A mismatch with no words gets the usual."""
    diff = Diff(mismatch for mismatch, _ in found)
    diff._total = total
    diff._wordings = {index: text for index, (_, text) in enumerate(found) if text}
    return diff


def folded_diff(
    mismatches: Iterable[Mismatch], lines: Sequence[tuple[str, str, str]], total: int
) -> Diff:
    """A `Diff` that prints as these lines, each a place, a field and words."""
    diff = Diff(mismatches)
    diff._total, diff._lines = total, lines
    return diff


def with_idle(diff: Diff, renames: Iterable[str], globs: Iterable[str]) -> Diff:
    """`diff`, whose report names the options that did nothing, as one may have a typo."""
    diff._footnotes = [
        *(f"rename has {key!r}, which matches no path of the found side" for key in renames),
        *(f"skip has {glob!r}, which matches no whole path" for glob in sorted(globs)),
    ]
    return diff


def in_full(diff: Diff) -> str:
    """The report, with no line left out."""
    return diff._format(None)

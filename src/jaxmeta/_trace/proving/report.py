"""How the findings of `compare` read, in a terminal and in a notebook."""

import html
import linecache
import math
from collections.abc import Sequence

from ..._check.report import Diff, Mismatch
from ..._meta.errors import printable
from .findings import Findings, StepError
from .origins import Origin, SourceLine
from .stepping import STEP_OPERATIONS

_LINES_OF_CODE = 12
_ROWS_OF_BARS = 8
_ROWS_IN_A_NOTEBOOK = 2000
_BAR_WIDTH = 24
_KEY_WIDTH = 60
_CODE_WIDTH = 100


class PortDiff(Diff):
    """A `Diff` that prints as the report on a port. It keeps only text, so it can be pickled."""

    _report = ""
    _page = ""

    def __reduce__(self) -> tuple[object, ...]:
        return PortDiff, (list(self),), vars(self)

    def __repr__(self) -> str:
        return self._report

    def _repr_html_(self) -> str:
        return self._page


def port_diff(findings: Findings) -> Diff:
    mismatches = []
    for step in findings.errors:
        if step.departs:
            mismatches.append(Mismatch(step.key, "values", findings.rtol, step.error))
    lines = _lead(findings) if mismatches else ["no differences", *findings.notes]
    lead = "\n".join(map(printable, lines))
    steps = [step for step in findings.errors if not step.repeats]
    diff = PortDiff(mismatches)
    diff._report = "\n".join([lead, *_text_bars(steps, findings.rtol)])
    diff._page = _html_page(lead, steps)
    return diff


def _lead(findings: Findings) -> list[str]:
    errors = findings.errors
    first = next(index for index, step in enumerate(errors) if step.departs)
    lines = [
        f"The port first departs at {errors[first].key}",
        f"  relative error   {_figure(errors[first].error)}, where rtol is {findings.rtol:g}",
    ]
    if first:
        lines.append(f"  last that agreed {errors[first - 1].key}")
    elif findings.rtol:
        lines.append("  no step agreed before it, so see first that both sides had the same inputs")
    if findings.rtol == 0 and (rise := _steepest_rise(errors)):
        lines.append(f"  rises most at    {rise.key}, to {_figure(rise.error)}")
    return [*lines, *_code(findings.operations), *findings.notes]


def _steepest_rise(errors: Sequence[StepError]) -> StepError | None:
    """The step whose error lies furthest above all those before it."""
    steepest, largest_rise, highest = None, 0.0, 0.0
    for step in errors:
        if step.error - highest > largest_rise:
            steepest, largest_rise = step, step.error - highest
        highest = max(highest, step.error)
    return steepest


def _code(operations: Sequence[Origin]) -> list[str]:
    """The user's lines, each under the line that called it."""
    # A comprehension or a lambda is a second function on the same line.
    by_place: dict[tuple[str, int], tuple[SourceLine, int]] = {}
    for origin in operations:
        for depth, line in enumerate(origin.lines()):
            by_place.setdefault((line.file, line.number), (line, depth))
    if not by_place:
        return []
    width = max(len(line.place()) for line, _ in by_place.values())
    rows = []
    for line, depth in by_place.values():
        text = linecache.getline(line.file, line.number).strip() or f"in {line.function}"
        rows.append(_cut(f"  {line.place():{width}}  {'  ' * min(depth, 6)}{text}", _CODE_WIDTH))
    if len(rows) > _LINES_OF_CODE:
        left_out = len(rows) - _LINES_OF_CODE + 1
        rows[_LINES_OF_CODE - 5 : -4] = [f"  ... {left_out} more lines"]
    products = [origin for origin in operations if origin.operation in STEP_OPERATIONS]
    loops = (products[0] if products else operations[-1]).iterations()
    return [f"Between them, in {loops}:" if loops else "Between them:", *rows]


def _text_bars(steps: Sequence[StepError], rtol: float) -> list[str]:
    if len(steps) < 2:
        return []
    # With no tolerance, the user has asked for the error of every step.
    shown = steps if rtol == 0 else _worst_of_each_run(steps, _ROWS_OF_BARS)
    keys = [_cut_in_the_middle(printable(step.key), _KEY_WIDTH) for step in shown]
    width = max(map(len, keys))
    lines = [_caption(steps, shown)]
    for key, step, length in zip(keys, shown, _bar_lengths(shown), strict=True):
        bar = "#" * math.ceil(length * _BAR_WIDTH)
        lines.append(f"  {key:{width}}  {_figure(step.error):>7}  {bar}".rstrip())
    return lines


def _html_page(lead: str, steps: Sequence[StepError]) -> str:
    # These classes keep Jupyter from typesetting a name with dollar signs.
    parts = ['<div class="tex2jax_ignore mathjax_ignore" style="font-family:monospace">']
    parts.append(f"<pre>{html.escape(lead)}</pre>")
    if len(steps) > 1:
        shown = _worst_of_each_run(steps, _ROWS_IN_A_NOTEBOOK)
        parts.append(f'{_caption(steps, shown)}<div style="max-height:30em;overflow:auto"><table>')
        cell = '<td style="text-align:left;padding:0 0.7em">'
        for step, length in zip(shown, _bar_lengths(shown), strict=True):
            colour = "#d9534f" if step.departs else "#4a9d6e"
            bar = f'<div style="width:{20 * length:.2f}em;height:0.9em;background:{colour}"></div>'
            key = html.escape(printable(step.key))
            parts.append(
                f"<tr>{cell}{key}</td>{cell}{_figure(step.error)}</td>{cell}{bar}</td></tr>"
            )
        parts.append("</table></div>")
    return "".join([*parts, "</div>"])


def _caption(steps: Sequence[StepError], shown: Sequence[StepError]) -> str:
    if len(shown) == len(steps):
        return "The error of each step, on a log scale:"
    return (
        f"The error along {len(steps):,} steps, on a log scale. A row is the worst of its stretch:"
    )


def _worst_of_each_run(steps: Sequence[StepError], rows: int) -> Sequence[StepError]:
    """At most `rows` steps. The first that departs is one of them."""
    if len(steps) <= rows:
        return steps
    first = next((index for index, step in enumerate(steps) if step.departs), 0)
    ends = {first, first + 1}
    ends.update(len(steps) * (row + 1) // (rows - 2) for row in range(rows - 2))
    worst = []
    start = 0
    for end in sorted(ends - {0}):
        worst.append(max(steps[start:end], key=lambda step: step.error))
        start = end
    return worst


def _bar_lengths(steps: Sequence[StepError]) -> list[float]:
    """From 0 to 1. The scale starts a little under the smallest error that is not 0."""
    logs = [math.log10(step.error) for step in steps if 0 < step.error < math.inf]
    low, high = min(logs, default=0) - 0.3, max(logs, default=0)
    lengths = []
    for step in steps:
        if step.error == 0:
            lengths.append(0.0)
        else:
            lengths.append(min(1.0, (math.log10(step.error) - low) / (high - low)))
    return lengths


def _figure(error: float) -> str:
    return f"{error:.1e}" if error else "0"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _cut_in_the_middle(key: str, width: int) -> str:
    """A key's number and its end say most."""
    return key if len(key) <= width else f"{key[:8]}...{key[11 - width :]}"

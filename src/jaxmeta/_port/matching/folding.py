"""Showing names that differ only in their numbers as one, such as `h.{0..11}.w`."""

import re
from collections.abc import Sequence

_NUMBER = re.compile("[0-9]+")
_RUNS_SHOWN = 4
# Python refuses to convert very long numbers.
_MAX_DIGITS = 18


def without_numbers(name: str) -> str:
    """A key that is equal for names that can be folded together."""
    return _NUMBER.sub("0", name)


def fold_names(names: Sequence[str]) -> str:
    if len(names) < 2:
        return "".join(names)
    columns = zip(*map(_NUMBER.findall, names), strict=False)
    return _NUMBER.sub(lambda _: _fold_numbers(next(columns)), names[0])


def _fold_numbers(texts: Sequence[str]) -> str:
    """`{0,5..7}` for 0, 5, 6 and 7."""
    if len(set(texts)) == 1:
        return texts[0]
    runs: list[range] = []
    for number in sorted({int(text[-_MAX_DIGITS:]) for text in texts}):
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    shown = []
    for run in runs[:_RUNS_SHOWN]:
        shown.append(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]))
    if len(runs) > _RUNS_SHOWN:
        shown.append("...")
    return "{" + ",".join(shown) + "}"

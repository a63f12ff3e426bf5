"""The numbered steps of a run, as Orbax's manager and Flax's `save_checkpoint` name them."""

import collections
import re
from collections.abc import Collection, Iterable

from .._meta.errors import ReadError

# Flax's steps may be negative or fractional, and behind any prefix.
_NAMES = (
    re.compile(r"(|.*_)(-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)", re.DOTALL),
    re.compile(r"(.*?)([0-9]+)", re.DOTALL),
)
_DEFAULT_PREFIXES = {"", "checkpoint_"}


def step_of(name: str) -> tuple[str, float] | None:
    """A name's prefix and number."""
    parts = next(filter(None, (pattern.fullmatch(name) for pattern in _NAMES)), None)
    return parts and (parts[1], int(parts[2]) if parts[2].isdigit() else float(parts[2]))


def prefix_of(name: str) -> str | None:
    step = step_of(name)
    return step and step[0]


def series_in(names: Iterable[str]) -> list[str]:
    """The steps of the one run among these, from the last, without copies under other names."""
    runs: dict[str, list[tuple[float, str]]] = collections.defaultdict(list)
    for name in names:
        if step := step_of(name):
            runs[step[0]].append((step[1], name))
    prefixes = runs.keys() & _DEFAULT_PREFIXES or runs.keys()
    if len(prefixes) > 1:
        raise several([max(run)[1] for run in runs.values()])
    steps = sorted((step for prefix in prefixes for step in runs[prefix]), reverse=True)
    if len(steps) > 1 and steps[0][0] == steps[1][0]:
        raise several([name for _, name in steps[:2]])
    return [name for _, name in steps]


def several(names: Collection[str]) -> ReadError:
    shown = ", ".join(sorted(names)[:8]) + ", ..." * (len(names) > 8)
    return ReadError(f"it holds {len(names)} models; name one of them: {shown}")

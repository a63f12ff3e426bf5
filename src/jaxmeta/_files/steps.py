"""The numbered steps of a run, as Orbax's manager and Flax's `save_checkpoint` name them."""

import collections
import re
from collections.abc import Collection, Iterable

from .._meta.errors import ReadError

# Flax's steps may be negative or fractional.
_NUMBER = r"(?:(?<=_)-)?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?"
_NAME = re.compile(f"(.*?)({_NUMBER})", re.DOTALL)
FLAX_PREFIX = "checkpoint_"
# Other folders, such as `critic2` and `ema_0.999`, are likelier to be a step's items.
_FOLDER = re.compile(f"(.*_)?[0-9]+|{FLAX_PREFIX}{_NUMBER}", re.DOTALL)


def step_of(name: str) -> tuple[str, float] | None:
    """A name's prefix and number."""
    parts = _NAME.fullmatch(name)
    return parts and (parts[1], int(parts[2]) if parts[2].isdigit() else float(parts[2]))


def is_step_folder(name: str) -> bool:
    return bool(_FOLDER.fullmatch(name))


def prefix_of(name: str) -> str | None:
    step = step_of(name)
    return step and step[0]


def series_in(names: Iterable[str]) -> list[str]:
    """The steps of the one run among these, from the last, without copies under other names."""
    runs: dict[str, list[tuple[float, str]]] = collections.defaultdict(list)
    for name in names:
        if step := step_of(name):
            runs[step[0]].append((step[1], name))
    # A series that is named by default beats single copies. One bare number may be a copy itself.
    usual = {x for x, run in runs.items() if x == FLAX_PREFIX or (not x and len(run) > 1)}
    prefixes = usual | {x for x, run in runs.items() if len(run) > 1 or not x or not usual}
    if len(prefixes) > 1:
        raise several([max(run)[1] for run in runs.values()])
    steps = sorted((step for prefix in prefixes for step in runs[prefix]), reverse=True)
    if len(steps) > 1 and steps[0][0] == steps[1][0]:
        raise several([name for _, name in steps[:2]])
    return [name for _, name in steps]


def several(names: Collection[str]) -> ReadError:
    shown = ", ".join(sorted(names)[:8]) + ", ..." * (len(names) > 8)
    return ReadError(f"it holds {len(names)} models; name one of them: {shown}")

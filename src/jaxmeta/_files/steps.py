"""The numbered steps of a run, as Orbax's manager and Flax's `save_checkpoint` name them."""

import collections
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .._meta.errors import ReadError

# Flax's steps may be negative or fractional.
_NUMBER = r"(?:(?<=_)-)?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?"
_NAME = re.compile(f"(.*?)({_NUMBER})", re.DOTALL)
FLAX_PREFIX = "checkpoint_"
# Other folders, such as `critic2` and `ema_0.999`, are likelier to be items within one step.
_FOLDER = re.compile(f"(.*_)?[0-9]+|{FLAX_PREFIX}{_NUMBER}", re.DOTALL)
_NAMES_SHOWN = 8


class Step(NamedTuple):
    """`checkpoint_10` has the prefix `checkpoint_` and the number 10."""

    prefix: str
    number: float
    name: str


def step_of(name: str) -> Step | None:
    parts = _NAME.fullmatch(name)
    if parts is None:
        return None
    prefix, digits = parts.groups()
    return Step(prefix, int(digits) if digits.isdigit() else float(digits), name)


def is_step_folder(name: str) -> bool:
    return bool(_FOLDER.fullmatch(name))


def prefix_of(name: str) -> str | None:
    step = step_of(name)
    return None if step is None else step.prefix


def series_in(names: Iterable[str]) -> list[str]:
    """The names of the one run's steps among these, from the last step to the first.

    People copy a step aside, as `best_30` beside `10`, `20` and `30`. So beside a run that is
    named as Orbax or Flax would by default, a step that is alone under its prefix is passed over.
    """
    runs: dict[str, list[Step]] = collections.defaultdict(list)
    for step in filter(None, map(step_of, names)):
        runs[step.prefix].append(step)
    # One bare number may itself be a copy.
    has_default_run = FLAX_PREFIX in runs or len(runs.get("", ())) > 1
    candidates = []
    for prefix, run in runs.items():
        is_copy = has_default_run and len(run) == 1 and prefix not in ("", FLAX_PREFIX)
        if not is_copy:
            candidates.append(run)
    if not candidates:
        return []
    if len(candidates) > 1:
        raise several_models([max(run).name for run in runs.values()])
    steps = sorted(candidates[0], reverse=True)
    if len(steps) > 1 and steps[0].number == steps[1].number:
        raise several_models([steps[0].name, steps[1].name])
    return [step.name for step in steps]


def several_models(names: Collection[str]) -> ReadError:
    """The error for a folder in which nothing says which of these models is meant."""
    shown = sorted(names)[:_NAMES_SHOWN]
    if len(names) > _NAMES_SHOWN:
        shown.append("...")
    return ReadError(f"it holds {len(names)} models; name one of them: {', '.join(shown)}")

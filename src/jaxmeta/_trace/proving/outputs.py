"""Holding a port's outputs against a recording. Here the order of the elements counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._meta.errors import MetaError
from .distances import Distance, as_real, distance
from .rows import RowErrors
from .stepping import RunValue
from .survey import Targets


class OutputVerdict(NamedTuple):
    """An output, and the step that it equals or should. That is `None` if none has its size."""

    name: str
    number: int
    shape: tuple[int, ...]
    position: int | None
    distance: Distance | None
    error: float
    is_right: bool

    @property
    def rows(self) -> RowErrors | None:
        return self.distance.rows if self.distance else None


def judge_outputs(
    names: Sequence[str], outputs: Sequence[RunValue], targets: Targets, rtol: float
) -> list[OutputVerdict]:
    verdicts = []
    for name, output in zip(names, outputs, strict=True):
        if output.holds_numbers():
            verdicts.append(_judge(name, output, targets, rtol))
    if not verdicts:
        raise MetaError("fn returns no array with values, so there is nothing to compare")
    return verdicts


def _judge(name: str, output: RunValue, targets: Targets, rtol: float) -> OutputVerdict:
    shape = output.operand.shape
    array = as_real(output.on_host())
    returned, others = [], []
    for position, step in enumerate(targets.steps):
        if step.is_output:
            returned.append(position)
        elif targets.target_of[position] == position:
            others.append(position)
    # An output most often stands for the recorded one of the same name.
    returned.sort(key=lambda position: targets.steps[position].name != name)

    wrong: list[tuple[tuple[bool, float, int], OutputVerdict]] = []
    for position in (*returned, *reversed(others)):
        step = targets.steps[position]
        if step.array.size != output.operand.size:
            continue
        expected = targets.array(position)
        if expected.size != array.size:  # Only one of them is complex.
            continue
        found = distance(expected, array)
        error = found.in_order if found.shapes_fit else math.inf
        # Rounding does not change a token or a label.
        allowed = rtol if jnp.issubdtype(step.array.dtype, np.inexact) else 0
        verdict = OutputVerdict(
            name, output.number, shape, position, found, error, error <= allowed
        )
        if verdict.is_right:
            return verdict
        wrong.append(((not step.is_output, found.remoteness, len(wrong)), verdict))
    if wrong:
        return min(wrong)[1]
    return OutputVerdict(name, output.number, shape, None, None, math.inf, False)

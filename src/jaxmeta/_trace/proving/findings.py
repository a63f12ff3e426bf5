"""From a recording and a port to each step's error, and what is known of the first wrong one."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._meta.shapes import format_shape
from .blaming import Blame
from .flow import Flow
from .origins import Origin
from .outputs import OutputVerdict, judge_outputs
from .program import Program
from .recording import RecordedStep
from .rows import RowErrors
from .second_run import measure
from .survey import Pair, Survey, Targets, survey

# A value that is this near to a step, element by element, is its counterpart whatever the flow.
_PLAINLY_NEAR = 0.01


class StepError(NamedTuple):
    """A step with a counterpart, or an output. It `repeats` if an earlier step holds its array."""

    key: str
    error: float
    departs: bool
    rows: RowErrors | None
    repeats: bool = False


@dataclasses.dataclass(frozen=True)
class Findings:
    rtol: float
    # In the order of the recording. It is empty for a right port.
    errors: Sequence[StepError] = ()
    # The operations that lead to the first step that departs.
    operations: Sequence[Origin] = ()
    notes: Sequence[str] = ()


def find(steps: Sequence[RecordedStep], program: Program, rtol: float, rounding: float) -> Findings:
    """`rounding` is the error that a right port may have, however small `rtol` is."""
    targets = Targets(steps)
    tolerance = max(rtol, rounding)
    near = max(_PLAINLY_NEAR, 4 * rounding)
    first_run = survey(program, targets, max(near, tolerance))
    verdicts = judge_outputs(program.output_names, first_run.outputs, targets, rtol)
    wrong = [verdict for verdict in verdicts if not verdict.is_right]
    if not wrong:
        return Findings(rtol, notes=_notes_on_inner_steps(verdicts, targets))

    flow = _flow_of(first_run, targets, wrong, tolerance)
    blame = Blame(targets, flow, first_run.nearest, tolerance, near)
    unbounded = [verdict.number for verdict in wrong if math.isinf(verdict.error)]
    measured = measure(program, targets, blame.to_measure(), finds_non_finite=bool(unbounded))
    counterparts = blame.counterparts(measured.pairs)
    errors, numbers = _step_errors(targets, counterparts, wrong, rtol)

    first = min(position for position, step in errors.items() if step.departs)
    operations = [flow.values[number].origin for number in flow.leading_to(numbers[first], first)]
    notes = _notes_on_outputs(wrong, targets, tolerance)
    pair = counterparts.get(targets.target_of[first]) if first < len(steps) else None
    if pair is not None and blame.is_multiple(pair):
        notes[:0] = _notes_on_factor(pair, errors, counterparts, targets, blame)
    notes += _notes_on_rows(errors[first].rows, wrong, rtol)
    notes += _notes_on_order(first, targets, counterparts, flow, rtol)
    if rtol and rounding >= _PLAINLY_NEAR:
        notes.append("Floats this narrow can add up to a large error. To be sure, use float32.")
    for number in unbounded:
        if number in measured.with_nan or number in measured.with_infinity:
            source = measured.source_of_non_finite(number, flow.values)
            notes.insert(0, _note_on_non_finite(flow.values[source].origin))
            break
    return Findings(rtol, [errors[position] for position in sorted(errors)], operations, notes)


def _flow_of(
    first_run: Survey, targets: Targets, wrong: Sequence[OutputVerdict], tolerance: float
) -> Flow:
    agreeing: dict[int, int] = {}
    telling = set()
    for target, pair in sorted(first_run.nearest.items()):
        if pair.distance.error <= tolerance:
            agreeing.setdefault(pair.number, target)
            array = targets.steps[target].array
            if jnp.issubdtype(array.dtype, np.inexact) and (array != array.flat[0]).any():
                telling.add(target)
    return Flow(first_run.values, agreeing, telling, {verdict.number for verdict in wrong})


def _step_errors(
    targets: Targets,
    counterparts: Mapping[int, Pair],
    wrong: Sequence[OutputVerdict],
    rtol: float,
) -> tuple[dict[int, StepError], dict[int, int]]:
    """By a step's position, its error and its value. Outputs that fit no step come after all."""
    errors, numbers = {}, {}
    for position, target in enumerate(targets.target_of):
        if target in counterparts:
            numbers[position], found = counterparts[target]
            key = targets.steps[position].key
            departs = found.error > rtol
            errors[position] = StepError(key, found.error, departs, found.rows, target != position)
    for index, verdict in enumerate(wrong):
        if verdict.position is None:
            position, key = len(targets.steps) + index, verdict.name
        else:
            position, key = verdict.position, targets.steps[verdict.position].key
        errors[position] = StepError(key, verdict.error, departs=True, rows=verdict.rows)
        numbers[position] = verdict.number
    return errors, numbers


def _notes_on_inner_steps(verdicts: Sequence[OutputVerdict], targets: Targets) -> list[str]:
    """A port that stops early agrees with the recording too, which its user should be told."""
    keys = []
    for verdict in verdicts:
        if verdict.position is not None:
            step = targets.steps[verdict.position]
            if step.is_output:
                return []
            keys.append(step.key)
    return [f"The port gives {keys[-1]}, and none of the recorded outputs: it stops there."]


def _notes_on_outputs(
    wrong: Sequence[OutputVerdict], targets: Targets, tolerance: float
) -> list[str]:
    notes = []
    for verdict in wrong:
        port = f"The port's {verdict.name}"
        shape = format_shape(verdict.shape)
        if verdict.position is None or verdict.distance is None:
            recorded = [format_shape(step.array.shape) for step in targets.steps if step.is_output]
            notes.append(
                f"{port} is {shape}, and no step has that size. Return a recorded value with "
                f"nothing cut or added: the outputs are {', '.join(recorded[:4]) or 'none'}."
            )
        elif not verdict.distance.shapes_fit:
            expected = format_shape(targets.steps[verdict.position].array.shape)
            notes.append(f"{port} is {shape}, where the recorded one is {expected}.")
        elif verdict.distance.is_reordered and verdict.distance.error <= tolerance:
            notes.append(f"{port} has the same values as the recorded one, in another order.")
    return notes[:3]


def _notes_on_factor(
    pair: Pair,
    errors: Mapping[int, StepError],
    counterparts: Mapping[int, Pair],
    targets: Targets,
    blame: Blame,
) -> list[str]:
    """A port may scale a weight on purpose. Its values cannot tell that from a mistake."""
    notes = [f"The port's values there are the recorded ones times {pair.distance.factor:.6g}."]
    for target, later in counterparts.items():
        if errors[target].departs and not blame.is_multiple(later):
            notes.append(f"If that is meant, the port departs at {targets.steps[target].key}.")
            break
    return notes


def _notes_on_rows(
    rows: RowErrors | None, wrong: Sequence[OutputVerdict], rtol: float
) -> list[str]:
    """`rows` are those of the first step that departs."""
    differing = rows.differing(rtol) if rows else None
    if differing is None:
        return []
    notes = [
        f"Only {differing.sum():,} of its {differing.size:,} rows differ, first "
        f"{np.argwhere(differing)[0].tolist()}. If those are padding, use an input with none."
    ]
    if all(verdict.rows and verdict.rows.agree_outside(differing, rtol) for verdict in wrong):
        notes.append("The outputs agree in all other rows.")
    return notes


def _notes_on_order(
    first: int, targets: Targets, counterparts: Mapping[int, Pair], flow: Flow, rtol: float
) -> list[str]:
    """A wrong order shows only at the next step that mixes the elements."""
    keys = []
    for target, pair in counterparts.items():
        found = pair.distance
        is_unconfirmed = flow.leaks[pair.number] and not flow.is_cleared(pair.number)
        if target < first and is_unconfirmed and found.is_reordered and found.error <= rtol:
            keys.append(targets.steps[target].key)
    if not keys:
        return []
    return [f"Before that, {' and '.join(keys[-2:])} had the same values in another order."]


def _note_on_non_finite(origin: Origin) -> str:
    where = origin.operation
    if lines := origin.lines():
        where += f" at {lines[-1].place()}"
    if iterations := origin.iterations():
        where += f", in {iterations}"
    return f"The first values that are not finite come from {where}."

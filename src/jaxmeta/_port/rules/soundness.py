"""Refusing a pattern by which an element would be lost, or would have two sources."""

import functools

from .parts import PatternPart, paired_parts, shared_numbers
from .patterns import ELLIPSIS, AxisPattern, expand_ellipsis, marked_error
from .templates import RuleVariables


@functools.lru_cache(maxsize=1024)
def require_sound(pattern: AxisPattern, variables: RuleVariables) -> None:
    has_fixed_ranks = all(x.ellipsis_dim is None for x in (*pattern.stored, *pattern.model))
    if has_fixed_ranks and ELLIPSIS in pattern.axes():
        reason = "... must be outside parentheses at least once, or its number of dims is unknown"
        raise pattern.error(reason, ELLIPSIS.text)
    # What holds for one axis in place of `...` holds for any number of them.
    pattern = expand_ellipsis(pattern, 1)
    for stored, model in paired_parts(pattern):
        _require_right_axes(pattern, stored, variables, on_model=False)
        _require_right_axes(pattern, model, variables, on_model=True)
        _require_nothing_lost(pattern, stored, model, variables)
        _require_no_carried_repeats(pattern, stored, model, variables)


def _require_right_axes(
    pattern: AxisPattern, part: PatternPart, variables: RuleVariables, *, on_model: bool
) -> None:
    """A part has no axis twice, and its variables are just those of the other side's name."""
    side, other_side = "the stored", "the model's"
    own_variables, other_variables = variables.stacked, variables.unstacked
    if on_model:
        side, other_side = other_side, side
        own_variables, other_variables = other_variables, own_variables
    for axis in part.axes:
        name = axis.text
        if part.axes.count(axis) > 1:
            raise pattern.error(f"{name} appears twice in one tensor", name, on_model=on_model)
        if name in own_variables:
            reason = f"{{{name}}} is in {side} name, so {name} cannot also be an axis on that side"
            raise pattern.error(reason, name, on_model=on_model)
    names = {axis.text for axis in part.axes}
    for name in other_variables:
        if name not in names:
            reason = f"{{{name}}} is only in {other_side} name, so {side} side needs an axis {name}"
            raise pattern.error(reason, "->")


def _require_no_carried_repeats(
    pattern: AxisPattern, stored: PatternPart, model: PatternPart, variables: RuleVariables
) -> None:
    """With `{l}` in both names, `d -> l d` looks as if it stacked, and would only repeat."""
    for axis in model.axes:
        name = axis.text
        if name in variables.carried and axis not in stored.axes:
            reason = (
                f"{{{name}}} is in the model's name, so {name} cannot also be an axis on that side "
                "alone; to stack, take it out of that name, and to repeat, rename the axis"
            )
            raise pattern.error(reason, name, on_model=True)


def _require_nothing_lost(
    pattern: AxisPattern, stored: PatternPart, model: PatternPart, variables: RuleVariables
) -> None:
    in_model = {*model.axes, *shared_numbers(stored, model).values()}
    for axis in stored.axes:
        if axis in in_model or axis.text in variables.unstacked or axis.number == 1:
            continue
        reason = f"{axis.text} is only on the stored side, so data would be lost"
        if axis.number is None or axis.serial is None:
            raise pattern.error(reason, axis.text)
        reason += "; two numbers are one axis only if each appears once on its side, so use a name"
        raise marked_error("pattern", pattern.text, axis.serial, reason)

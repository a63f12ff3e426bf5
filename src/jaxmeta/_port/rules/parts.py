"""The parts that `+` cuts a pattern's tensors into, and which stored part goes to which model's.

In `(q + k) d -> d q, d k`, the stored tensor has the parts `q d` and `k d`, and each of the model's
two tensors is one part. Padding is in no part.
"""

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from .patterns import Axis, AxisPattern, Concatenation


class PatternPart(NamedTuple):
    """A part of the tensor that has the `listed` name of its side.

    `terms` has the index of the term that it takes at each `+` that it meets, from left to right.
    """

    listed: int
    axes: tuple[Axis, ...]
    terms: tuple[int, ...]


class _SeveralCutsError(Exception):
    pass


def paired_parts(pattern: AxisPattern) -> list[tuple[PatternPart, PatternPart]]:
    """Each stored part with the model's part that has the same elements."""
    stored = _parts_of_side(pattern, on_model=False)
    model = _parts_of_side(pattern, on_model=True)
    if len(stored) != len(model):
        reason = (
            f"the stored side has {len(stored)} part(s) and the model's {len(model)}; "
            "each part of a + pairs with one tensor of the other side's list"
        )
        raise pattern.error(reason, "+", on_model=len(model) > len(stored))
    if len(pattern.stored) == len(pattern.model) == 1:
        model = _in_order_of(stored, model)
    return list(zip(stored, model, strict=True))


def shared_numbers(stored: PatternPart, model: PatternPart) -> dict[Axis, Axis]:
    """For each of the model's axes that is a number, the stored one that is the same axis.

    In `(h 2 r) -> h (r 2)`, the 2s are one axis, because each part has only one.
    """
    in_stored = _unrepeated_numbers(stored)
    shared = {}
    for number, axis in _unrepeated_numbers(model).items():
        if number in in_stored:
            shared[axis] = in_stored[number]
    return shared


def _unrepeated_numbers(part: PatternPart) -> dict[int, Axis]:
    counts = collections.Counter(axis.number for axis in part.axes)
    numbers = {}
    for axis in part.axes:
        if axis.number is not None and counts[axis.number] == 1:
            numbers[axis.number] = axis
    return numbers


def _in_order_of(stored: list[PatternPart], model: list[PatternPart]) -> list[PatternPart]:
    """If each part has names of its own, they pair by those, as in `(a + b) -> (b + a)`."""
    in_stored, in_model = _names_in(*stored), _names_in(*model)
    # An axis that stacks, unstacks or repeats is on one side only, and a 1 may be added anywhere.
    for telling in (in_stored | in_model, (in_stored & in_model) - {"1"}):
        by_names = {_names_in(part) & telling: part for part in model}
        stored_names = [_names_in(part) & telling for part in stored]
        if len(by_names) == len(model) and by_names.keys() == set(stored_names):
            return [by_names[names] for names in stored_names]
    return model


def _names_in(*parts: PatternPart) -> frozenset[str]:
    names: set[str] = set()
    for part in parts:
        names.update(axis.text for axis in part.axes)
    return frozenset(names)


def _parts_of_side(pattern: AxisPattern, *, on_model: bool) -> list[PatternPart]:
    tensors = pattern.model if on_model else pattern.stored
    parts = []
    try:
        for listed, tensor in enumerate(tensors):
            parts += _parts_of_product(listed, itertools.chain.from_iterable(tensor.dims))
    except _SeveralCutsError:
        reason = "a tensor can be cut into several parts along only one axis"
        raise pattern.error(reason, "+", on_model=on_model) from None
    return parts


def _parts_of_product(listed: int, factors: Iterable[Axis | Concatenation]) -> list[PatternPart]:
    parts = [PatternPart(listed, (), ())]
    for factor in factors:
        endings = _parts_of_factor(listed, factor)
        if len(parts) > 1 and len(endings) > 1:
            raise _SeveralCutsError
        longer = []
        for part, ending in itertools.product(parts, endings):
            longer.append(PatternPart(listed, part.axes + ending.axes, part.terms + ending.terms))
        parts = longer
    return parts


def _parts_of_factor(listed: int, factor: Axis | Concatenation) -> list[PatternPart]:
    if isinstance(factor, Axis):
        return [] if factor.is_padding else [PatternPart(listed, (factor,), ())]
    parts = []
    for index, term in enumerate(factor.terms):
        for part in _parts_of_product(listed, term):
            parts.append(PatternPart(listed, part.axes, (index, *part.terms)))
    return parts

"""A first run of a port: how its values flow, and which of them come near recorded steps."""

import bisect
import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._meta.arrays import HostArray
from .distances import Distance, as_real, distance, estimates, sketch
from .origins import Origin
from .program import Program
from .recording import RecordedStep
from .stepping import RunValue, run_stepwise

# A value is held against this many steps of its size on either side of the last one that was met.
# So time grows in line with the number of steps.
WINDOW = 256
# How many of those are then measured in full, for each of the two estimates.
_MEASURED = 2
# From here on, an estimate in order is that of an unrelated array.
_UNRELATED = 0.8


class Pair(NamedTuple):
    """A value of the port, by its number, and its distance from some step."""

    number: int
    distance: Distance


class SeenValue(NamedTuple):
    """What is kept of a value. It has a sketch if a step has its size, which is otherwise 0."""

    origin: Origin
    parents: tuple[int, ...]
    size: int
    sketch: HostArray | None


class Targets:
    """The recorded steps, ready to be searched. Steps that hold the same array are one target.

    A target is known by the position of the first such step.
    """

    def __init__(self, steps: Sequence[RecordedStep]) -> None:
        self.steps = steps
        self.target_of: list[int] = []
        self.by_size: dict[int, list[int]] = collections.defaultdict(list)
        self.sketches: dict[int, HostArray] = {}
        firsts: dict[object, int] = {}
        for position, step in enumerate(steps):
            digest = hashlib.sha256(step.array.tobytes()).digest()
            target = firsts.setdefault((step.array.dtype, step.array.shape, digest), position)
            self.target_of.append(target)
            if target == position:
                array = self.array(target)
                self.by_size[array.size].append(target)
                self.sketches[target] = sketch(array)

    def array(self, target: int) -> HostArray:
        return as_real(self.steps[target].array)

    def array_if_wanted(self, value: RunValue) -> HostArray | None:
        """The value from `as_real`, if some step has its size."""
        if not value.holds_numbers():
            return None
        # Most values are weights, which need not leave their device to be ruled out.
        is_plain = value.runner.leading_dims == 0 and value.operand.dtype.kind != "c"
        if is_plain and value.operand.size not in self.by_size:
            return None
        array = as_real(value.on_host())
        return array if array.size in self.by_size else None


@dataclasses.dataclass(frozen=True)
class Survey:
    values: Sequence[SeenValue]
    # By target: the nearest value, if any came near.
    nearest: dict[int, Pair]
    outputs: Sequence[RunValue]


def survey(program: Program, targets: Targets, near: float) -> Survey:
    """Runs the port. Values within `near` of a step are found in any order, and others in order."""
    search = _NearestSearch(targets, near)
    outputs = run_stepwise(program, search.observe)
    return Survey(search.values, search.nearest, outputs)


class _NearestSearch:
    def __init__(self, targets: Targets, near: float) -> None:
        self.values: list[SeenValue] = []
        self.nearest: dict[int, Pair] = {}
        self._targets = targets
        self._near = near
        self._last_met = 0
        self._sketches: dict[int, HostArray] = {}
        # For each size, the remoteness of each target's nearest value so far.
        self._to_beat: dict[int, HostArray] = {}
        for size, members in targets.by_size.items():
            self._sketches[size] = np.stack([targets.sketches[target] for target in members])
            self._to_beat[size] = np.full(len(members), np.inf)

    def observe(self, value: RunValue) -> None:
        array = self._targets.array_if_wanted(value)
        if array is None:
            self.values.append(SeenValue(value.origin, value.parents, 0, None))
            return
        own_sketch = sketch(array)
        self.values.append(SeenValue(value.origin, value.parents, array.size, own_sketch))
        to_beat = self._to_beat[array.size]
        for row in self._likely_rows(array.size, own_sketch):
            target = self._targets.by_size[array.size][row]
            found = distance(self._targets.array(target), array)
            if found.remoteness < to_beat[row]:
                to_beat[row] = found.remoteness
                self.nearest[target] = Pair(value.number, found)
                if found.remoteness <= self._near and value.parents:
                    self._last_met = target

    def _likely_rows(self, size: int, own_sketch: HostArray) -> list[int]:
        """Where, among the targets of this size, the value may be nearer than any before it."""
        middle = bisect.bisect_left(self._targets.by_size[size], self._last_met)
        window = slice(max(0, middle - WINDOW), middle + WINDOW)
        in_order, in_any_order = estimates(self._sketches[size][window], own_sketch)
        to_beat = self._to_beat[size][window]
        rows = set()
        # An estimate in order comes from a sample, and may be a few times too large.
        for estimate, is_promising in (
            (in_order, (in_order < _UNRELATED) & (in_order < 4 * to_beat)),
            (in_any_order, (in_any_order <= self._near) & (in_any_order < to_beat)),
        ):
            promising = np.flatnonzero(is_promising)
            best = promising[np.argsort(estimate[promising], kind="stable")[:_MEASURED]]
            rows.update((best + window.start).tolist())
        return sorted(rows)

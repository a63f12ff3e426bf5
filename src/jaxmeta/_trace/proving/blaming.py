"""Telling the steps that a port gets wrong from those that it never computes.

A port that folds a norm into its convolution has no value for the step between the two. Yet some
value is always nearest, so nearness alone would blame that step. A value stands for a step only if
it is plainly close to it, or else if the flow allows that: it spoils an output, it was not computed
from a later step, and nothing that was computed from it agrees.
"""

import bisect
import collections
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from .distances import SORTING_GAIN, estimates, estimates_but_for_factor
from .flow import Flow
from .survey import Pair, Targets

# How many values of its size, before and after the last one that was paired, a step may stand for.
_BEFORE, _AFTER = 32, 192
# Attention has two products between one layer that holds parameters and the next.
_MOST_PRODUCTS_BETWEEN = 2
# Sorted values that are this close are those of one array, and not of two that look alike.
_SAME_SORTED_VALUES = 3e-3
# One layer does not make an error this many times smaller.
_IMPLAUSIBLE_RECOVERY = 10


class Blame:
    """Chooses a step's counterpart. It agrees within `tolerance`, and is plain within `near`."""

    def __init__(
        self,
        targets: Targets,
        flow: Flow,
        nearest: Mapping[int, Pair],
        tolerance: float,
        near: float,
    ) -> None:
        self._targets = targets
        self._flow = flow
        self._nearest = nearest
        self._tolerance = tolerance
        self._near = near
        self._leaking: dict[int, list[int]] = collections.defaultdict(list)
        for number, value in enumerate(flow.values):
            if value.size and flow.leaks[number]:
                self._leaking[value.size].append(number)

    def to_measure(self) -> dict[int, list[int]]:
        """For each target with no plain counterpart, the few values that are likeliest to be it."""
        shortlists = {}
        last_paired = 0
        for target in self._targets.sketches:
            pair = self._nearest.get(target)
            if pair is None or not self._is_plain(pair):
                shortlists[target] = self._shortlist(target, last_paired)
            if pair is not None and (self._is_plain(pair) or self._tier(target, pair) == 0):
                last_paired = pair.number
        return shortlists

    def counterparts(self, measured: Mapping[int, Sequence[Pair]]) -> dict[int, Pair]:
        """By target. `measured` has the distances of the values that `to_measure` named."""
        chosen = {}
        for target in self._targets.sketches:
            nearest = self._nearest.get(target)
            if nearest is not None and self._is_plain(nearest):
                chosen[target] = nearest
                continue
            ranked = []
            for pair in [*measured.get(target, ()), *filter(None, [nearest])]:
                tier = self._tier(target, pair)
                if tier is not None:
                    ranked.append((tier, self._rank_in_tier(target, pair), pair.number, pair))
            if ranked:
                chosen[target] = min(ranked, key=lambda entry: entry[:3])[-1]
        self._drop_inputs_that_layers_recover_from(chosen)
        self._drop_what_other_layers_lack_too(chosen)
        return chosen

    def _agrees(self, pair: Pair) -> bool:
        return pair.distance.error <= self._tolerance

    def _is_plain(self, pair: Pair) -> bool:
        return self._agrees(pair) or pair.distance.remoteness <= self._near

    def is_multiple(self, pair: Pair) -> bool:
        """Whether a factor explains the pair's error."""
        found = pair.distance
        is_explained = found.but_for_factor <= min(self._tolerance, found.in_order / 10)
        return is_explained and not self._agrees(pair)

    def _shortlist(self, target: int, last_paired: int) -> list[int]:
        flow = self._flow
        leaking = self._leaking[self._targets.array(target).size]
        middle = bisect.bisect_left(leaking, last_paired)
        allowed = []
        for number in leaking[max(0, middle - _BEFORE) : middle + _AFTER]:
            if flow.follows[number] < target:
                allowed.append(number)
        suspects = [number for number in allowed if not flow.is_cleared(number)]
        own = [number for number in suspects if not flow.is_settled[number]]
        if own:
            deepest = min(flow.depth[number] for number in own) + _MOST_PRODUCTS_BETWEEN
            own = [number for number in own if flow.depth[number] <= deepest]

        wanted = self._targets.sketches[target]
        # The last is there since a sketch does not show that a value is not finite.
        shortlist = set(own[-1:])
        for numbers, estimator in (
            ([number for number in own if flow.depth[number] <= 1], estimates),
            (own, estimates),
            (suspects, estimates),
            (allowed, estimates_but_for_factor),
        ):
            if numbers:
                sketches = np.stack([flow.sketch_of(number) for number in numbers])
                for estimate in estimator(wanted, sketches):
                    shortlist.update(numbers[row] for row in np.argsort(estimate)[:2])
        return sorted(shortlist)

    def _tier(self, target: int, pair: Pair) -> int | None:
        """The strength of the evidence that a value stands for a step: 0 is the best."""
        flow, number, found = self._flow, pair.number, pair.distance
        if not flow.leaks[number] or flow.follows[number] >= target:
            return None
        if flow.is_cleared(number):
            # A norm undoes a wrong factor, which then goes on past it in the residual stream.
            is_of_torch = self._targets.steps[target].layer_and_side()[1] == "input"
            return 0 if is_of_torch and self.is_multiple(pair) else None
        if self.is_multiple(pair):
            return 0
        if flow.is_settled[number]:
            # The port left out whatever turns that step into this one.
            return 2 if found.is_correlated else 4
        if found.is_correlated or found.in_any_order < _SAME_SORTED_VALUES:
            return 0
        return 3 if math.isfinite(found.error) else 1

    def _rank_in_tier(self, target: int, pair: Pair) -> tuple[int, float]:
        found = pair.distance
        if found.is_correlated:
            # Of a value and its multiples, the one that needs no factor comes first.
            return 0, min(found.remoteness, found.but_for_factor + self._near)
        # The numbers say little here. But a layer's output, or a product, is the next one made.
        is_input = self._targets.steps[target].layer_and_side()[1] == "input"
        products_too_many = 0 if is_input else max(0, self._flow.depth[pair.number] - 1)
        return products_too_many, SORTING_GAIN * found.in_any_order

    def _drop_inputs_that_layers_recover_from(self, chosen: dict[int, Pair]) -> None:
        """If a layer's output is far nearer than its input, the port has fused it with another."""
        inputs: dict[str, list[int]] = collections.defaultdict(list)
        recovered = set()
        for step, target in zip(self._targets.steps, self._targets.target_of, strict=True):
            layer, side = step.layer_and_side()
            if side == "input":
                inputs[layer].append(target)
            elif side == "output":
                for source in inputs.pop(layer, ()):
                    are_paired = source in chosen and target in chosen
                    if are_paired and self._recovers(chosen[source], chosen[target]):
                        recovered.add(source)
        for target in recovered:
            del chosen[target]

    def _recovers(self, before: Pair, after: Pair) -> bool:
        if self._agrees(before) or (self.is_multiple(before) and self._flow.leaks[before.number]):
            return False
        return before.distance.error > _IMPLAUSIBLE_RECOVERY * after.distance.error

    def _drop_what_other_layers_lack_too(self, chosen: dict[int, Pair]) -> None:
        """A step that the port skips in the layers that agree is skipped in the wrong one too."""
        kinds = {}
        agreed_kinds = set()
        last_agreed = -1
        for target in self._targets.sketches:
            kinds[target] = re.sub(r"(?<![:\d])\d+", "#", self._targets.steps[target].name)
            if target in chosen and self._agrees(chosen[target]):
                agreed_kinds.add(kinds[target])
                last_agreed = target
        skipped_kinds = set()
        for target, kind in kinds.items():
            if target not in chosen:
                if target < last_agreed and kind not in agreed_kinds:
                    skipped_kinds.add(kind)
            elif kind in skipped_kinds and not self._is_plain(chosen[target]):
                del chosen[target]

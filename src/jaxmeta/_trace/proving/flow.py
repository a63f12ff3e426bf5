"""What the flow of a port's values says of each, once some are known to agree with steps."""

import math
from collections.abc import Collection, Mapping, Sequence

from ..._meta.arrays import HostArray
from .stepping import STEP_OPERATIONS
from .survey import SeenValue

# These give the same numbers in another arrangement.
_REARRANGING = {
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "pvary",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
    "transpose",
}


class Flow:
    """Lists with an entry for each value.

    Attributes:
        is_settled: It agrees with a step, or only rearranges a value that does.
        follows: The last step that it was computed from. It cannot stand for an earlier one.
        cleared_by: The first step that agrees with something computed from it, or else infinity.
        leaks: It reaches a wrong output with no value that agrees in between.
        depth: How many products lie between it and the values that agree.
    """

    def __init__(
        self,
        values: Sequence[SeenValue],
        agreeing: Mapping[int, int],
        telling: Collection[int],
        wrong_outputs: Collection[int],
    ) -> None:
        """`agreeing` gives the first step that each such value agrees with.

        `telling` has the steps that no value would agree with by chance, as it may with zeros.
        """
        self.values = values
        self._agreeing = agreeing
        self.is_settled = [number in agreeing for number in range(len(values))]
        self.follows = [-1.0] * len(values)
        self.depth = [0] * len(values)
        self.cleared_by = [math.inf] * len(values)
        self.leaks = [number in wrong_outputs for number in range(len(values))]
        is_activation = self._go_forward(telling)
        self._go_backward(is_activation)

    def _go_forward(self, telling: Collection[int]) -> list[bool]:
        """Also says which values come from a product or a step, unlike weights and tables."""
        is_activation = list(self.is_settled)
        for number, value in enumerate(self.values):
            is_product = value.origin.operation in STEP_OPERATIONS
            is_activation[number] |= is_product
            for parent in value.parents:
                is_activation[number] |= is_activation[parent]
                self.follows[number] = max(self.follows[number], self.follows[parent])
                if self._agreeing.get(parent) in telling:
                    self.follows[number] = max(self.follows[number], self._agreeing[parent])
                self.depth[number] = max(self.depth[number], self.depth[parent] + is_product)
                if value.origin.operation in _REARRANGING and self.is_settled[parent]:
                    self.is_settled[number] = True
            if self.is_settled[number]:
                self.depth[number] = 0
        return is_activation

    def _go_backward(self, is_activation: Sequence[bool]) -> None:
        first_use: dict[int, float] = {}
        for number in reversed(range(len(self.values))):
            # A weight is computed from no step, so it belongs where it is first used.
            if not is_activation[number]:
                self.follows[number] = first_use.get(number, -1)
            cleared_by = min(self.cleared_by[number], self._agreeing.get(number, math.inf))
            passes_on = self.leaks[number] and number not in self._agreeing
            for parent in self.values[number].parents:
                self.cleared_by[parent] = min(self.cleared_by[parent], cleared_by)
                self.leaks[parent] |= passes_on
                first_use[parent] = min(first_use.get(parent, math.inf), self.follows[number])

    def sketch_of(self, number: int) -> HostArray:
        sketch = self.values[number].sketch
        assert sketch is not None, "only a value that has a step's size is asked for"
        return sketch

    def is_cleared(self, number: int) -> bool:
        return math.isfinite(self.cleared_by[number])

    def leading_to(self, number: int, step: int) -> list[int]:
        """A value, and all that it was computed from since the steps before `step` agreed."""
        if self._agreeing.get(number, math.inf) < step:
            # The port went on with this value as it was, so something is missing where it is used.
            return self._users_of(number)
        found = {number}
        waiting = [number]
        while waiting:
            for parent in self.values[waiting.pop()].parents:
                is_known_right = parent in self._agreeing or self.cleared_by[parent] < step
                if parent not in found and not is_known_right:
                    found.add(parent)
                    waiting.append(parent)
        return sorted(found)

    def _users_of(self, number: int) -> list[int]:
        users = [number]
        for later in range(number + 1, len(self.values)):
            if number in self.values[later].parents:
                users.append(later)
        return users

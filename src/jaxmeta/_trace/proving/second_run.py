"""A second run of a wrong port, which measures the values that the first one pointed to."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from .distances import distance
from .program import Program
from .stepping import RunValue, run_stepwise
from .survey import Pair, SeenValue, Targets


@dataclasses.dataclass(frozen=True)
class Measurements:
    pairs: dict[int, list[Pair]]
    with_nan: set[int]
    with_infinity: set[int]

    def source_of_non_finite(self, number: int, values: Sequence[SeenValue]) -> int:
        """The value from which this one has its NaNs or its infinities."""
        while True:
            parents = set(values[number].parents)
            # NaNs come first, since an infinity beside them may be a mask's.
            sources = self.with_nan & parents or self.with_infinity & parents
            if not sources:
                return number
            number = min(sources)


def measure(
    program: Program,
    targets: Targets,
    shortlists: Mapping[int, Sequence[int]],
    finds_non_finite: bool,
) -> Measurements:
    """`shortlists` gives the values to measure against each target."""
    wanted_by = collections.defaultdict(list)
    for target, numbers in shortlists.items():
        for number in numbers:
            wanted_by[number].append(target)
    found = Measurements(collections.defaultdict(list), set(), set())

    def observe(value: RunValue) -> None:
        if value.number in wanted_by and (array := targets.array_if_wanted(value)) is not None:
            for target in wanted_by[value.number]:
                expected = targets.array(target)
                # A callback may answer otherwise this time, and so change the run.
                if expected.size == array.size:
                    found.pairs[target].append(Pair(value.number, distance(expected, array)))
        if finds_non_finite and value.holds_numbers():
            array = value.on_host()
            if np.isnan(array).any():
                found.with_nan.add(value.number)
            elif np.isinf(array).any():
                found.with_infinity.add(value.number)

    if wanted_by or finds_non_finite:
        run_stepwise(program, observe)
    return found

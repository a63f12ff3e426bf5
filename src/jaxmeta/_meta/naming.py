"""Unique names for a graph's operations, tensors and dims."""

from collections.abc import Iterable


class Namer:
    """Gives each name once. A repeat gains a number, as in `add`, `add_1`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.repeats = dict.fromkeys(taken, 0)

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self.repeats:
            self.repeats[wanted] += 1
            name = f"{wanted}_{self.repeats[wanted]}"
        self.repeats[name] = 0
        return name

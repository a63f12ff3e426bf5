"""Telling an optimizer's state from weights, whose names and shapes it repeats."""

import re
from collections.abc import Sequence

_HOLDER = re.compile(r"(?:^|/)(?:opt|optim|optimizer)(?:_state\w*)?/")
_FIRST_MOMENT = re.compile(r"(?:^|/)mu/")


def optimizer_prefixes(paths: Sequence[str]) -> list[str]:
    """For each path, the start that it shares with the rest of its optimizer's state, or ""."""
    # Under any other name, optax's Adam is known by a `count` beside its moments.
    counted = {path.removesuffix("count") for path in paths if path.endswith("/count")}
    adams = set()
    for path in paths if counted else ():
        moment = _FIRST_MOMENT.search(path)
        if moment and path[: moment.start() + 1] in counted:
            adams.add(path[: moment.start() + 1])

    prefixes = []
    for path in paths:
        if holder := _HOLDER.search(path):
            prefixes.append(path[: holder.end()])
        else:
            prefixes.append(next(filter(path.startswith, adams), ""))
    return prefixes

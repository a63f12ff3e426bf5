"""Names with numbers in them: their order, and one name for many, such as `h.{0..11}.w`."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_NUMBER = re.compile("[0-9]+")
_RUNS_SHOWN = 4
# Names of one kind that would take more lines than this to list exactly share one line.
_MAX_BLOCKS = 4
# This many digits hold any 64-bit number. Python refuses to convert very long ones.
_MAX_DIGITS = 20


class Fold(NamedTuple):
    """The name that stands for several, and their indices in natural order."""

    name: str
    indices: list[int]


def natural_key(name: str) -> tuple[str, str]:
    """A key to sort by that puts layer 2 before layer 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(_MAX_DIGITS), name), name


def without_numbers(name: str) -> str:
    """A key that is equal for names that can be folded together."""
    return _NUMBER.sub("0", name)


def natural_order(paths: Sequence[str]) -> list[int]:
    """The indices of paths, with each subtree's together, and layer 2 before layer 10.

    Keys keep an order that someone chose, such as a dataclass's, unless its numbers are mixed up.
    """
    split_paths = [path.split("/") for path in paths]
    order = []
    pending = [(list(range(len(paths))), 0)]
    while pending:
        indices, depth = pending.pop()
        if len(indices) == 1:
            order += indices
            continue
        by_key: dict[str, list[int]] = {}
        for index in indices:
            if depth < len(split_paths[index]):
                by_key.setdefault(split_paths[index][depth], []).append(index)
            else:
                order.append(index)
        for key in reversed(_ordered_keys(list(by_key))):
            pending.append((by_key[key], depth + 1))
    return order


def _ordered_keys(keys: list[str]) -> list[str]:
    natural = sorted(keys, key=natural_key)
    # JAX sorts a dict's keys as text.
    if keys == sorted(keys):
        return natural
    # These sorts are stable, so they differ where keys of one series are out of order.
    if sorted(keys, key=without_numbers) != sorted(natural, key=without_numbers):
        return natural
    return keys


def folds_of(
    names: Sequence[str], kinds: Sequence[Hashable], *, least: int = 2, whole: bool = False
) -> list[Fold]:
    """Joins the names that are of one kind and differ only in their numbers, in natural order.

    Fewer than `least` such names stay apart. With `whole`, a folded name lists exactly its
    members, however long or many that makes them.
    """
    groups: dict[Hashable, list[int]] = {}
    ranks = {}
    for rank, index in enumerate(natural_order(names)):
        ranks[index] = rank
        groups.setdefault((kinds[index], without_numbers(names[index])), []).append(index)
    folds = []
    for group in groups.values():
        blocks = [group]
        if len(group) >= least:
            exact = _blocks({index: tuple(_NUMBER.findall(names[index])) for index in group})
            if whole or len(exact) <= _MAX_BLOCKS:
                blocks = exact
        for block in blocks:
            if len(block) < least:
                folds += [Fold(names[index], [index]) for index in block]
            else:
                block.sort(key=ranks.__getitem__)
                name = fold_names([names[index] for index in block], whole=whole)
                folds.append(Fold(name, block))
    return sorted(folds, key=lambda fold: ranks[fold.indices[0]])


def _blocks(numbers: dict[int, tuple[str, ...]]) -> list[list[int]]:
    """Splits names, given by their numbers, into blocks that braces can list exactly.

    `h.0.fc2`, `h.1.fc1` and `h.1.fc2` are two blocks, as `h.{0..1}.fc{1..2}` has `h.0.fc1` too.
    """
    blocks = [list(numbers)]
    for place in range(len(next(iter(numbers.values())))):
        finer: list[list[int]] = []
        for block in blocks:
            # The numbers in this place go together if the same numbers follow each of them.
            followers: dict[str, set[tuple[str, ...]]] = {}
            members: dict[str, list[int]] = {}
            for index in block:
                number = numbers[index][place]
                followers.setdefault(number, set()).add(numbers[index][place + 1 :])
                members.setdefault(number, []).append(index)
            together: dict[Hashable, list[int]] = {}
            for number, following in followers.items():
                together.setdefault(frozenset(following), []).extend(members[number])
            finer += together.values()
        blocks = finer
    return blocks


def fold_names(names: Sequence[str], *, whole: bool = False) -> str:
    """One name for names that differ only in their numbers.

    If its braces do not list just these, it ends with their count. With `whole`, braces leave no
    number out.
    """
    if len(names) < 2:
        return "".join(names)
    columns = [set(column) for column in zip(*map(_NUMBER.findall, names), strict=False)]
    count = len(set(names))
    is_exact = math.prod(map(len, columns)) == count
    braces = []
    for column in columns:
        runs = _runs(column)
        if len(runs) > _RUNS_SHOWN and not whole:
            runs[_RUNS_SHOWN:] = ["..."]
            is_exact = False
        braces.append(runs[0] if len(column) == 1 else "{" + ",".join(runs) + "}")
    remaining = iter(braces)
    name = _NUMBER.sub(lambda number: next(remaining, number[0]), names[0])
    return name if is_exact else f"{name} ({count:,} of these)"


def _runs(numbers: set[str]) -> list[str]:
    """`0` and `5..7` for 0, 5, 6 and 7."""
    runs: list[list[str]] = []
    for number in sorted(numbers, key=natural_key):
        if runs and _follows(runs[-1][-1], number):
            runs[-1].append(number)
        else:
            runs.append([number])
    return [run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]


def _follows(before: str, number: str) -> bool:
    """Whether `number` is the next one, and is padded with zeros as `before` is."""
    return len(before) <= _MAX_DIGITS and number == str(int(before) + 1).zfill(len(before))

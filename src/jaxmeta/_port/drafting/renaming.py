"""The one rule for a file that has the model's tensors as they are, under another prefix."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..rules.rule import Rule, parsed_rules
from ..rules.templates import as_path
from .arrangements import agree
from .series import Dims, Entry, Seeking, element_count, shared_keys
from .wording import Names, rule_for

_MOST_PREFIXES = 16
_REST = "{*p}"


class Prefixes(NamedTuple):
    """How the names start on each side. Each is empty, or ends with its separator."""

    stored: str
    model: str


class Renaming(NamedTuple):
    """The rule, the stored tensor for each that it fills, and other prefixes that would do."""

    rule: Rule
    prefixes: Prefixes
    partners: dict[Entry, Entry]
    rivals: list[str]


def find_renaming(model: Seeking, stored: Seeking) -> Renaming | None:
    """A rule for most of what is not stored under its own path.

    It matches no tensor that has its partner already. It may match some that it does not fill,
    as a new head, whose rules must then stand before it.
    """
    all_stored = {as_path(entry.name): entry for entry in stored.entries}
    free = {as_path(entry.name): entry for entry in stored.unpaired}
    moved = []
    for entry in model.unpaired:
        path = as_path(entry.name)
        if path in free and _may_be_equal(free[path].shape, entry.shape):
            del free[path]
        else:
            moved.append(entry)
    # Half of a Flax model's names are PyTorch's too, as each `bias` is, and that is no renaming.
    least = max(2, len(moved) // 2 + 1, min(len(moved), len(free)) * 3 // 4 + 1)
    if min(len(moved), len(free)) < least:
        return None
    found = {}
    for likely in dict.fromkeys(_likely_prefixes(moved, free)):
        partners = _partners(moved, likely, free, all_stored, least)
        if partners:
            found[likely] = partners
    if not found:
        return None
    best = max(found, key=lambda x: (len(found[x]), _keys_in_common(x)))
    settled = set(model.entries).difference(moved)
    prefixes = _narrowed(best, found[best], settled, set(moved).difference(found[best]))
    if prefixes is None:
        return None
    rule = rule_for(Names((prefixes.stored + _REST,), (prefixes.model + _REST,)), None)
    if rule is None or len(parsed_rules([rule])[0].variables.carried) > 1:
        return None
    rivals = [x.stored for x in found if x != best]
    return Renaming(rule, prefixes, found[best], rivals)


def _likely_prefixes(model: Sequence[Entry], stored: Mapping[str, Entry]) -> Iterator[Prefixes]:
    """From a few of the model's tensors, and the stored names that end most like each."""
    names = sorted(entry.name for entry in model)
    for name in dict.fromkeys(names[len(names) * fifth // 5] for fifth in range(5)):
        keys = name.split("/")
        hits = list(stored)
        shares: list[tuple[str, int]] = []
        for count in range(1, len(keys) + 1):
            tail = as_path("/".join(keys[-count:]))
            ending = f"/{tail}"
            hits = [path for path in hits if path.endswith(ending) or path == tail]
            if not hits:
                break
            shares = [(path, len(tail)) for path in hits[:_MOST_PREFIXES]] + shares
        # Each name counts with the longest end that it shares, which leaves the shortest prefix.
        lengths: dict[str, int] = {}
        for path, length in shares:
            if len(lengths) < _MOST_PREFIXES:
                lengths.setdefault(path, length)
        for path, length in lengths.items():
            yield Prefixes(stored[path].name[: len(path) - length], name[: len(name) - length])


def _partners(
    model: Sequence[Entry],
    prefixes: Prefixes,
    free: Mapping[str, Entry],
    all_stored: Mapping[str, Entry],
    least: int,
) -> dict[Entry, Entry]:
    """Nothing, if they are under `least`, or if the rule would find a tensor that it must not."""
    partners = {}
    misses_left = len(model) - least
    for entry in model:
        path = as_path(prefixes.stored + entry.name[len(prefixes.model) :])
        partner = all_stored.get(path) if entry.name.startswith(prefixes.model) else None
        if partner is not None and _may_be_equal(partner.shape, entry.shape):
            if path not in free:
                return {}
            partners[entry] = partner
            continue
        # If one matrix is transposed, then the square ones may be too.
        if partner is not None and element_count([partner.shape]) == element_count([entry.shape]):
            return {}
        misses_left -= 1
        if misses_left < 0:
            return {}
    return partners


def _may_be_equal(shape: Dims | None, other: Dims | None) -> bool:
    if shape == other or shape is None or other is None:
        return True
    return len(shape) == len(other) and agree(shape, other)


def _keys_in_common(prefixes: Prefixes) -> tuple[int, int]:
    """`params.` is likelier than `ema.params.`, and than `ema.`, for a model's `params/`."""
    keys = as_path(prefixes.stored).split("/")
    return len(set(keys).intersection(prefixes.model.split("/"))), -len(keys)


def _narrowed(
    prefixes: Prefixes,
    partners: Mapping[Entry, Entry],
    settled: Collection[Entry],
    unfilled: Collection[Entry],
) -> Prefixes | None:
    """The shortest that take nothing else, or else the shortest that take nothing settled."""
    names = [entry.name for entry in partners]
    shared = "".join(f"{key}/" for key in shared_keys(min(names), max(names)))
    stored_name = next(iter(partners.values())).name
    options = []
    for end in range(len(prefixes.model), len(shared) + 1):
        if end == len(prefixes.model) or shared[end - 1] == "/":
            stored_end = len(prefixes.stored) + end - len(prefixes.model)
            options.append(Prefixes(stored_name[:stored_end], shared[:end]))
    for others in ([*settled, *unfilled], settled):
        for option in options:
            if not any(entry.name.startswith(option.model) for entry in others):
                return option
    return None

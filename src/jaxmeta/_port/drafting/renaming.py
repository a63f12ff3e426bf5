"""The one rule for a file that has every tensor as the model does, under another prefix."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..rules.rule import Rule, parsed_rules
from .arrangements import agree
from .series import Dims, Entry, shared_keys
from .wording import Names, rule_for

_MOST_PREFIXES = 16


class Renaming(NamedTuple):
    """The rule, each tensor's stored one, and other prefixes that would do as well."""

    rule: Rule
    partners: dict[Entry, Entry]
    rivals: list[str]


def find_renaming(
    model: Collection[Entry], stored: Collection[Entry], settled: Collection[str]
) -> Renaming | None:
    """A rule for all of `model`, which matches no path in `settled`."""
    if not 1 < len(model) <= len(stored):
        return None
    names = [entry.name for entry in model]
    prefix = "".join(f"{key}/" for key in shared_keys(min(names), max(names)))
    tails = {_path(entry)[len(prefix) :]: entry for entry in model}
    by_path = {_path(entry): entry for entry in stored}
    if len(tails) < len(model):
        return None
    longest = max(tails, key=len)
    found = {}
    starts = [x for x in by_path if x == longest or x.endswith(f"/{longest}")]
    for path in starts[:_MOST_PREFIXES]:
        start = path[: -len(longest)]
        taken = _partners(tails, start, by_path)
        if taken and start != prefix:
            found[by_path[path].name[: len(start)]] = taken
    if not found:
        return None
    ours = set(prefix.split("/"))
    best = max(found, key=lambda x: len(ours.intersection(x.replace(".", "/").split("/"))))
    for option in _shortest_first(best, prefix):
        rule = rule_for(option, None)
        if rule is None or len(parsed_rules([rule])[0].variables.carried) > 1:
            return None
        start = option.model[0].removesuffix("{*p}")
        if not any(path.startswith(start) for path in settled):
            return Renaming(
                rule, dict(zip(model, found[best], strict=True)), [x for x in found if x != best]
            )
    return None


def _path(entry: Entry) -> str:
    return entry.name.replace(".", "/")


def _partners(tails: Mapping[str, Entry], start: str, stored: Mapping[str, Entry]) -> list[Entry]:
    partners = []
    for tail, entry in tails.items():
        partner = stored.get(start + tail)
        if partner is None or not _may_be_equal(partner.shape, entry.shape):
            return []
        partners.append(partner)
    return partners


def _may_be_equal(shape: Dims | None, other: Dims | None) -> bool:
    if shape == other or shape is None or other is None:
        return True
    return len(shape) == len(other) and agree(shape, other)


def _shortest_first(stored: str, model: str) -> list[Names]:
    """The rule's names, as keys at the end of both prefixes are left to the variable."""
    options = [Names((stored + "{*p}",), (model + "{*p}",))]
    for key in reversed(model.split("/")[:-1]):
        if not f"/{stored}".replace(".", "/").endswith(f"/{key}/"):
            break
        stored, model = stored[: -len(key) - 1], model[: -len(key) - 1]
        options.insert(0, Names((stored + "{*p}",), (model + "{*p}",)))
    return options

"""Hints for a failed port: the unused tensors that the missing ones may be, and rules to say so."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._files.source import Source
from ..._meta.flat import FlatTree
from ..._meta.folding import without_numbers
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..drafting.covering import listing
from ..drafting.pairing import pair
from ..drafting.proposal import Proposal, model_entries, propose, stored_entries
from ..drafting.renaming import Prefixes, find_renaming
from ..drafting.series import Entry, Seeking, aliases_of, entries_of
from ..drafting.side import Side, namesakes
from ..rules.templates import as_path
from .faults import Fault, Hints

# The lines on tensors that a footnote accounts for, and the rules, that a report shows.
_MOST_LINES = 4
_MOST_RULES = 12
# Pairing takes time for each name that is more than another with new numbers.
_MOST_FAMILIES = 3000
_DRAFT = "print(jm.draft_rules(model, source))"


class Leftovers(NamedTuple):
    """What a failed match has left to pair.

    Attributes:
        unused: The stored tensors that nothing takes, leaves out or has other advice for.
        unruled: The model's paths that no rule of the user's matches.
        may_be_tied: Whether to say that a tensor may be one that is in use already.
    """

    model: FlatTree
    source: Source
    unused: Collection[str]
    unruled: Collection[str]
    may_be_tied: bool


@dataclasses.dataclass
class _Near:
    """The stored tensors that each missing name may be, and what to do about it.

    Attributes:
        guesses: The names that may as well be new, so that their partners stay unused.
    """

    partners: dict[str, Sequence[Entry]] = dataclasses.field(default_factory=dict)
    footnotes: Sequence[str] = ()
    guesses: set[str] = dataclasses.field(default_factory=set)

    def accounted_for(self) -> set[Entry]:
        found: set[Entry] = set()
        for name in self.partners.keys() - self.guesses:
            found.update(self.partners[name])
        return found

    def add_namesakes(self, names: Mapping[Entry, str], stored: Seeking) -> None:
        """No rule helps where the sizes differ, but it helps to see that they do."""
        lone = [entry for entry, name in names.items() if name not in self.partners]
        for entry, found in namesakes(lone, stored.without(self.accounted_for()).unpaired):
            self.partners[names[entry]] = [found]
            self.guesses.add(names[entry])


def renaming_hints(faults: Sequence[Fault], left: Leftovers) -> Hints:
    """A tensor that a user's rule took gets no new rule, which would lose that one's pattern."""
    missing = [fault for fault in faults if _lacks_stored_tensors(fault)]
    if not missing or not (left.unused or left.may_be_tied):
        return Hints(faults)
    entries = stored_entries(left.source)
    stored = Seeking(entries, [entry for entry in entries if entry.name in left.unused])
    metadata = left.source.metadata if left.may_be_tied else {}
    ruled = [fault for fault in missing if fault.mismatch.path not in left.unruled]
    by_key = _near_keys(ruled, stored, metadata)
    paths = {fault.mismatch.path for fault in missing if fault.mismatch.path in left.unruled}
    by_path = _near_paths(left.model, paths, stored.without(by_key.accounted_for()), metadata)
    return _Writer(left, by_key, by_path).hints(faults)


def _lacks_stored_tensors(fault: Fault) -> bool:
    return fault.mismatch.field == "missing" and bool(fault.keys)


def _are_too_many(*sides: Seeking) -> bool:
    return any(len({entry.texts for entry in side.unpaired}) > _MOST_FAMILIES for side in sides)


def _near_keys(faults: Sequence[Fault], stored: Seeking, metadata: Mapping[str, str]) -> _Near:
    """Pairs the stored names that rules asked for, in the shapes that they asked for."""
    near = _Near()
    if not faults:
        return near
    metas = {shape: TensorMeta(shape, None) for shape in {fault.shape for fault in faults}}
    wanted = {as_path(key): metas[fault.shape] for fault in faults for key in fault.keys}
    entries = entries_of(wanted.items())
    sought = Seeking(entries, entries)
    renaming = find_renaming(sought, stored)
    if renaming is not None:
        near.partners = {entry.name: [found] for entry, found in renaming.partners.items()}
        near.footnotes = [_prefix_advice(renaming.prefixes)]
        sought = sought.without(renaming.partners)
        stored = stored.without(renaming.partners.values())
    if not sought.unpaired or _are_too_many(sought, stored):
        return near
    tied = aliases_of(stored.entries, metadata)
    for pairing in pair(Side(*sought), Side([*stored.entries, *tied], [*stored.unpaired, *tied])):
        if pairing.is_by_name and not pairing.is_tie:
            near.partners.update({entry.name: found for entry, found in pairing.partners()})
            if not pairing.is_sure:
                near.guesses.update(entry.name for entry in pairing.model_entries())
    near.add_namesakes({entry: entry.name for entry in sought.unpaired}, stored)
    return near


def _prefix_advice(prefixes: Prefixes) -> str:
    found, asked = prefixes.stored, prefixes.model.replace("/", ".")
    if not asked:
        change = f"put {found!r} before"
    elif not found:
        change = f"take {asked!r} off"
    else:
        change = f"write {found!r} for {asked!r} in"
    return f"to find these, {change} the stored names of the rules"


def _near_paths(
    tree: FlatTree, paths: Collection[str], stored: Seeking, metadata: Mapping[str, str]
) -> _Near:
    if not paths:
        return _Near()
    path_of = dict(zip(model_entries(tree), tree.paths, strict=True))
    missing = {entry: path for entry, path in path_of.items() if path in paths}
    model = Seeking(list(path_of), list(missing))
    if _are_too_many(model, stored) and find_renaming(model, stored) is None:
        return _Near(footnotes=[f"{_DRAFT} may find what is missing"] if stored.unpaired else [])
    proposal = propose(model, stored, metadata, tree.aliases, may_match_lone=False)
    near = _Near({path_of[entry]: found for entry, found in proposal.partners.items()})
    near.footnotes = _rules_to_add(proposal)
    if len(proposal.rules) <= _MOST_RULES:
        near.guesses = {path_of[entry] for entry in proposal.guesses}
    near.add_namesakes(missing, stored)
    return near


def _rules_to_add(proposal: Proposal) -> list[str]:
    rules = proposal.rules
    if not rules:
        return []
    fill = f"would fill {len(proposal.partners):,} of the missing tensors"
    if len(rules) > _MOST_RULES:
        return [f"{len(rules):,} rules {fill}; {_DRAFT} writes them"]
    lines = [f"this rule {fill}:" if len(rules) == 1 else f"these rules {fill}, in this order:"]
    for rule in rules:
        lines += [f"  {line}" for line in rule.lines()]
    return lines


class _Writer:
    """Puts what is near into the lines of a report."""

    def __init__(self, left: Leftovers, by_key: _Near, by_path: _Near) -> None:
        self._unused = left.unused
        self._metas = {tensor.key: tensor.meta for tensor in left.source.tensors}
        self._by_key = by_key
        self._by_path = by_path
        # Names that differ only in their numbers get one text, so that they can share a line.
        families: dict[str, list[Entry]] = {}
        for key, entries in by_key.partners.items():
            families.setdefault(without_numbers(key), []).extend(entries)
        self._texts = {family: self._text(entries) for family, entries in families.items()}

    def hints(self, faults: Iterable[Fault]) -> Hints:
        """A stored tensor with a partner has no line, nor has most of what a footnote mends."""
        accounted = {x.name for x in self._by_key.accounted_for() | self._by_path.accounted_for()}
        shown = []
        found_elsewhere = set()
        mended_lines: set[tuple[str, str]] = set()
        hidden = 0
        for fault in faults:
            if fault.mismatch.field == "extra" and fault.place in accounted:
                continue
            near, name = self._by_path, fault.mismatch.path
            if name not in near.partners and fault.keys:
                near, name = self._by_key, as_path(fault.keys[0])
            if not _lacks_stored_tensors(fault) or name not in near.partners:
                shown.append(fault)
                continue
            fault = self._reworded(fault)
            if name not in near.guesses:
                found_elsewhere.add(fault.mismatch.path)
            if name not in near.guesses and near.footnotes:
                line = (without_numbers(fault.mismatch.path), fault.before)
                if line not in mended_lines and len(mended_lines) == _MOST_LINES:
                    hidden += 1
                    continue
                mended_lines.add(line)
            shown.append(fault)
        footnotes = [*self._by_key.footnotes, *self._by_path.footnotes]
        if hidden:
            footnotes.insert(0, f"... and {hidden:,} more missing, each near to an unused one")
        return Hints(shown, footnotes, found_elsewhere)

    def _reworded(self, fault: Fault) -> Fault:
        found = self._by_path.partners.get(fault.mismatch.path)
        if found is None:
            return fault._replace(after=self._texts[without_numbers(as_path(fault.keys[0]))])
        before = f"expected {altered(fault.mismatch.expected, name=None)}   ({self._lead(found[0])}"
        keys = [entry.name for entry in found]
        return fault._replace(before=before, keys=keys, after=f" {self._meta(found[0])})")

    def _text(self, found: Sequence[Entry]) -> str:
        names = listing(dict.fromkeys(entry.name for entry in found))
        return f"   ({self._lead(found[0])}{names} {self._meta(found[0])})"

    def _meta(self, found: Entry) -> TensorMeta:
        return altered(self._metas[found.name], name=None)

    def _lead(self, found: Entry) -> str:
        if found.alias is not None:
            return f"the header says that {found.alias} is tied to "
        return "unused and near: " if found.name in self._unused else "perhaps tied to "

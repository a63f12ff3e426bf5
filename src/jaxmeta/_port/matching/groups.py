"""Giving each of a model's tensors the first rule that matches it."""

import collections
import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._files.source import StoredTensor
from ..._meta.flat import FlatTree
from ..._meta.spellings import other_spelling
from ..._meta.tree import collision
from ..rules.fitting import Fit
from ..rules.rule import ParsedRule, Rule, parsed_rules
from ..rules.templates import as_path
from .catalog import Catalog


class NameIndex(NamedTuple):
    """Which of a side's listed names, and the values of the variables that only that side has."""

    listed: int
    numbers: tuple[int, ...]


(_OWN_PATH,) = parsed_rules([Rule("{*path}", "{*path}")])


@dataclasses.dataclass(eq=False, slots=True)
class Group:
    """One use of a rule: the tensors on both sides that agree in the variables that it carries.

    `model` gives positions among the model's tensors. Sizing adds `stored` and `fit`.
    """

    rule: ParsedRule
    carried: dict[str, str]
    model: dict[NameIndex, int] = dataclasses.field(default_factory=dict)
    stored: dict[NameIndex, StoredTensor] = dataclasses.field(default_factory=dict)
    fit: Fit | None = None
    # The name to save a tensor under, if no rule matches it.
    own_key: str | None = None


class Assignment:
    """The groups, the positions of the tensors that are left out, and the rules that were used."""

    def __init__(
        self,
        flat: FlatTree,
        own_keys: Sequence[str],
        rules: Sequence[ParsedRule],
        catalog: Catalog | None,
    ) -> None:
        self.groups: list[Group] = []
        self.left_out: list[int] = []
        self.used: set[int] = set()
        # For a rule that matched a tensor too late, the rule that took it.
        self.shadowed: dict[int, ParsedRule] = {}
        self._rules, self._catalog, self._paths = rules, catalog, set(flat.paths)
        self._found: dict[tuple[int, tuple[str, ...]], Group | None] = {}
        # A port may be one rule for each of thousands of tensors, so plain names are looked up.
        self._plain: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
        self._general = []
        for order, rule in enumerate(rules):
            for slot, template in enumerate(rule.model):
                if template.slots or template.is_glob:
                    self._general.append((order, slot, rule.model_regexes[slot].fullmatch))
                else:
                    self._plain[template.text].append((order, slot))
        for position, (path, key) in enumerate(zip(flat.paths, own_keys, strict=True)):
            alias = flat.aliases.get(path)
            if not self._assign(position, path, alias):
                carried = {"path": self._own_name(path)}
                self.groups.append(
                    Group(_OWN_PATH, carried, {NameIndex(0, ()): position}, own_key=key)
                )

    def _own_name(self, path: str) -> str:
        """The path, or the one that it has in a file whose tensors were boxed otherwise."""
        stored = self._catalog.by_path if self._catalog else {}
        if not stored or as_path(path) in stored:
            return path
        other = other_spelling(path)
        return other if as_path(other) in stored and other not in self._paths else path

    def _in_either_spelling(
        self, path: str, alias: str
    ) -> Iterator[tuple[int, int, tuple[str, ...]]]:
        """A rule that matches both takes the one without the box, unless the other is stored."""
        found = {(order, slot): texts for order, slot, texts in self._matching(alias)}
        for order, slot, texts in self._matching(path):
            rule, catalog = self._rules[order], self._catalog
            if found.setdefault((order, slot), texts) != texts and catalog and not rule.leaves_out:
                values = _values(rule, slot, texts)
                if catalog.has_any(rule, {name: values[name] for name in rule.carried}):
                    found[order, slot] = texts
        return ((*key, found[key]) for key in sorted(found))

    def _matching(self, path: str) -> Iterator[tuple[int, int, tuple[str, ...]]]:
        general = [
            (order, slot, match.groups())
            for order, slot, fullmatch in self._general
            if (match := fullmatch(path))
        ]
        plain = [(order, slot, ()) for order, slot in self._plain.get(path, ())]
        return heapq.merge(general, plain) if general and plain else iter(general or plain)

    def _assign(self, position: int, path: str, alias: str | None) -> bool:
        matching = self._matching(path) if alias is None else self._in_either_spelling(path, alias)
        taker = next((x[0] for x in matching if self._take(position, path, *x)), None)
        if taker is None:
            return False
        self.used.add(taker)
        rule = self._rules[taker]
        for order, _, _ in matching:
            if rule.rule.optional:
                # What stands behind an optional rule is there for the files that lack its tensors.
                self.used.add(order)
                rule = self._rules[order]
            else:
                self.shadowed.setdefault(order, rule)
        return True

    def _take(
        self, position: int, path: str, order: int, slot: int, texts: tuple[str, ...]
    ) -> bool:
        rule = self._rules[order]
        if rule.leaves_out:
            self.left_out.append(position)
            return True
        values = _values(rule, slot, texts)
        key = order, tuple([values[name] for name in rule.carried])
        if key not in self._found:
            carried = dict(zip(rule.carried, key[1], strict=True))
            catalog = self._catalog if rule.rule.optional else None
            self._found[key] = None
            if catalog is None or catalog.has_any(rule, carried):
                self._found[key] = new = Group(rule, carried)
                self.groups.append(new)
        group = self._found[key]
        if group is None:
            return False
        member = NameIndex(slot, tuple([int(values[name]) for name in rule.unstacked]))
        if group.model.setdefault(member, position) != position:
            raise collision(path)
        return True


def _values(rule: ParsedRule, slot: int, texts: tuple[str, ...]) -> dict[str, str]:
    slots = rule.model[slot].slots
    return {name: text for x, text in zip(slots, texts, strict=True) for name in x.names}

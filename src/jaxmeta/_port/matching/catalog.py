"""The stored tensors, found by a rule's names."""

import bisect
import collections
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..._files.source import StoredTensor
from ..rules.rule import ParsedRule
from ..rules.templates import Slot, as_path

MAX_NAMES = 10**6
_LEADING_ZEROS = re.compile(r"(?<![0-9])0[0-9]")


class Catalog:
    """Stored tensors by path. A path has several if their keys differ only in dots and slashes."""

    def __init__(self, entries: Iterable[StoredTensor]) -> None:
        self.by_path: dict[str, list[StoredTensor]] = collections.defaultdict(list)
        for entry in entries:
            self.by_path[as_path(entry.key)].append(entry)
        self._aliases: dict[tuple[ParsedRule, int], dict[str, list[StoredTensor]]] = {}
        self._rows: dict[tuple[ParsedRule, int], dict[tuple[Any, ...], list[tuple[Any, ...]]]] = {}

    def find(self, rule: ParsedRule, slot: int, name: str) -> list[StoredTensor]:
        """The tensors that one of a rule's names stands for. Its numbers may have leading zeros."""
        found = self.by_path.get(as_path(name), [])
        if not rule.numbers or not self._padded_paths:
            return found
        if (rule, slot) not in self._aliases:
            aliases = self._aliases[rule, slot] = collections.defaultdict(list)
            literals = rule.stored[slot].literals
            for path, row in self._matches(rule, slot, self._padded_paths):
                plain = as_path(_joined(literals, row))
                aliases[plain] += self.by_path[path] if plain != path else []
        return found + self._aliases[rule, slot].get(as_path(name), [])

    def has_any(self, rule: ParsedRule, carried: Mapping[str, str]) -> bool:
        """Whether any of the tensors that the rule names is there."""
        if not rule.stacked:
            names = enumerate(template.filled(carried) for template in rule.stored)
            return any(self.find(rule, slot, name) for slot, name in names)
        if not any(self._rows_for(rule, slot, carried) for slot in range(len(rule.stored))):
            return False
        return all(self.count(rule, carried, name, ()) != 0 for name in rule.stacked)

    def keys_matching(self, rule: ParsedRule, carried: Mapping[str, str]) -> Iterable[str]:
        """The keys of all that the rule names, however far its stacked variables count."""
        for slot, template in enumerate(rule.stored):
            names = [template.filled(carried)] if not rule.stacked else []
            for row in self._rows_for(rule, slot, carried) if rule.stacked else ():
                names.append(_joined(template.literals, row))
            yield from (entry.key for name in names for entry in self.find(rule, slot, name))

    def count(
        self, rule: ParsedRule, carried: Mapping[str, str], variable: str, known: Iterable[str]
    ) -> int | None:
        """How far a stacked variable must count to reach the last tensor, if that can be told."""
        values = {**dict.fromkeys(known, 0), **carried}
        counts = []
        for index, template in enumerate(rule.stored):
            rows = self._rows_for(rule, index, carried)
            for place, slot in enumerate(template.slots):
                if variable in slot.names and slot.names - {variable} <= values.keys():
                    last = max((row[place] for row in rows), default=-1)
                    counts.append(_count_up_to(last, slot, variable, values))
        return max((count for count in counts if count is not None), default=None)

    @functools.cached_property
    def _padded_paths(self) -> list[str]:
        return list(filter(_LEADING_ZEROS.search, self.by_path))

    def _matches(
        self, rule: ParsedRule, slot: int, paths: Iterable[str]
    ) -> Iterable[tuple[str, Any]]:
        """Each path that a name matches, with the values of its slots."""
        kinds = [_kind_of(rule, x) for x in rule.stored[slot].slots]
        for match in filter(None, map(rule.stored_regexes[slot].fullmatch, paths)):
            yield match[0], tuple(kind(x) for kind, x in zip(kinds, match.groups(), strict=True))

    def _rows_for(self, rule: ParsedRule, slot: int, carried: Mapping[str, str]) -> list[Any]:
        slots = rule.stored[slot].slots
        fixed = [place for place, x in enumerate(slots) if x.names.isdisjoint(rule.stacked)]
        if (rule, slot) not in self._rows:
            rows = self._rows[rule, slot] = collections.defaultdict(list)
            for _, row in self._matches(rule, slot, self.by_path):
                rows[tuple(row[place] for place in fixed)].append(row)
        key = (_kind_of(rule, slots[at])(as_path(str(slots[at].value(carried)))) for at in fixed)
        return self._rows[rule, slot].get(tuple(key), [])


def _joined(literals: list[str], values: Iterable[Any]) -> str:
    return "".join(f"{text}{value}" for text, value in zip(literals, [*values, ""], strict=True))


def _kind_of(rule: ParsedRule, slot: Slot) -> Any:
    return int if slot.expression or not slot.names.isdisjoint(rule.numbers) else str


def _count_up_to(last: int, slot: Slot, variable: str, values: dict[str, Any]) -> int | None:
    def at(index: int) -> int:
        return int(slot.value({**values, variable: index}))

    if slot.expression and not (slot.expression.never_falls and at(MAX_NAMES) > at(0)):
        return None
    return bisect.bisect_right(range(MAX_NAMES + 1), last, key=at)

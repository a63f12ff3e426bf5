"""Choosing few rules that state all pairings, in an order in which each takes the right tensors.

A tensor goes to the first rule that matches it. So the list is built from its end: the broadest
rule comes first here, and what it would take wrongly is left for rules that will stand before it.
"""

import heapq
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._meta.errors import printable
from ..._meta.folding import fold_names, natural_key, without_numbers
from ..rules.rule import Rule, parsed_rules
from .doubts import doubts_about
from .pairing import Pairing
from .wording import Names, Wording, broader, rule_for, wordings_of

_NAMES_IN_A_DOUBT = 4
_COMMENT_WIDTH = 94
_VARIABLE = re.compile(r"\{[^}]*\}")


class DraftedRule(NamedTuple):
    rule: Rule
    doubts: Sequence[str] = ()

    def lines(self) -> list[str]:
        """Its comments and itself as Python, in which no name can end its line or its string."""
        lines = []
        for doubt in self.doubts:
            wrapped = textwrap.wrap(
                printable(doubt), _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False
            )
            lines += [f"# {line}" for line in wrapped]
        return [*lines, f"jm.{self.rule!r},"]


class Cover(NamedTuple):
    """Rules, and the wordings that no rule can state, because of the characters in their names."""

    rules: list[DraftedRule]
    unstated: list[Wording]


def cover(pairings: Sequence[Pairing], settled: Iterable[str], boxed: Mapping[str, str]) -> Cover:
    """No rule matches a path in `settled`. `boxed` has the longer path of each that has two."""
    wordings = []
    settled = set(settled)
    # Where nothing is transposed, the model has the file's conventions, and its names are enough.
    is_one_framework = all(x.arrangement.order == "same" or x.is_tie for x in pairings)
    for pairing in pairings:
        is_doubted = not is_one_framework and next(doubts_about(pairing), None) is not None
        for wording in wordings_of(pairing):
            # A doubt needs a rule to stand above.
            if wording.needs_no_rule() and not is_doubted:
                settled.update(wording.paths)
            else:
                wordings.append(wording)
    coverer = _Coverer(wordings, settled, boxed)
    coverer.add_broad_rules(wordings)
    for wording in wordings:
        coverer.add_narrow_rules(wording)
    return Cover(coverer.in_reading_order(), coverer.unstated)


class _Coverer:
    def __init__(
        self, wordings: Iterable[Wording], settled: set[str], boxed: Mapping[str, str]
    ) -> None:
        self.unstated: list[Wording] = []
        self._rules: list[DraftedRule] = []
        self._done: set[Wording] = set()
        # The paths that no further rule may match, and the index of the rule that takes each.
        self._takers: dict[str, int | None] = dict.fromkeys(settled)
        # For each rule, the paths that it matches and that earlier rules must take from it.
        self._overreach: list[list[str]] = []
        self._first_paths: list[str] = []
        self._spellings_by_last_key: dict[str, dict[str, str]] = {}
        for path in [*settled, *(path for wording in wordings for path in wording.paths)]:
            for spelling in (path, boxed.get(path, path)):
                last_key = spelling.rpartition("/")[2]
                self._spellings_by_last_key.setdefault(last_key, {})[spelling] = path

    def _matched_by(self, rule: Rule) -> Iterator[str]:
        """The paths that the rule's names with variables match."""
        (parsed,) = parsed_rules([rule])
        for listed, template in enumerate(parsed.model):
            if not template.placeholders:
                continue
            last_key = template.text.rpartition("/")[2]
            groups: Iterable[dict[str, str]] = self._spellings_by_last_key.values()
            if "{" not in last_key:
                groups = [self._spellings_by_last_key.get(last_key, {})]
            for paths in groups:
                yield from map(
                    paths.__getitem__, filter(parsed.model_regexes[listed].fullmatch, paths)
                )

    def _add(self, rule: Rule, wordings: Sequence[Wording]) -> bool:
        """Adds the rule before those so far, unless it would take a tensor from one of them."""
        matched = []
        for path in self._matched_by(rule):
            if path in self._takers:
                return False
            matched.append(path)
        for wording in wordings:
            self._done.add(wording)
            self._takers.update(dict.fromkeys(wording.paths, len(self._rules)))
        self._overreach.append([path for path in matched if path not in self._takers])
        self._first_paths.append(wordings[0].paths[0])
        self._rules.append(DraftedRule(rule, _doubts_of(wordings)))
        return True

    def in_reading_order(self) -> list[DraftedRule]:
        """By their paths, as far as each rule still comes after its exceptions."""
        ordered: dict[int, DraftedRule] = {}

        def place(index: int) -> None:
            if index in ordered:
                return
            exceptions = {self._takers.get(path) for path in self._overreach[index]}
            for other in sorted((x for x in exceptions if x is not None), key=key):
                place(other)
            ordered[index] = self._rules[index]

        def key(index: int) -> tuple[str, str]:
            return natural_key(self._first_paths[index])

        for index in sorted(range(len(self._rules)), key=key):
            place(index)
        return list(ordered.values())

    def add_broad_rules(self, wordings: Sequence[Wording]) -> None:
        """Rules that each state several wordings."""
        stated: dict[tuple[Names, str | None], list[Wording]] = {}
        for wording in wordings:
            for names in dict.fromkeys(broader(wording.names)):
                stated.setdefault((names, wording.pattern), []).append(wording)
        # The most wordings first, and then the names that leave the least to variables.
        queue = []
        for order, ((names, pattern), group) in enumerate(stated.items()):
            if len(group) > 1:
                literal = len(_VARIABLE.sub("", names.model[0]))
                queue.append((-len(group), -literal, order, names, pattern))
        heapq.heapify(queue)
        while queue:
            count, length, order, names, pattern = heapq.heappop(queue)
            group = [x for x in stated[names, pattern] if x not in self._done]
            if len(group) < 2:
                continue
            if len(group) < -count:
                heapq.heappush(queue, (-len(group), length, order, names, pattern))
                continue
            rule = rule_for(names, pattern)
            if rule is not None:
                group = [wording for wording in group if wording.is_stated_by(rule)]
                if len(group) > 1:
                    self._add(rule, group)

    def add_narrow_rules(self, wording: Wording) -> None:
        if wording in self._done:
            return
        rule = rule_for(wording.names, wording.pattern)
        if rule is not None and wording.is_stated_by(rule) and self._add(rule, [wording]):
            return
        narrower = wording.narrower()
        if not narrower:
            self.unstated.append(wording)
        for part in narrower:
            self.add_narrow_rules(part)


def _doubts_of(wordings: Iterable[Wording]) -> list[str]:
    paths_by_doubt: dict[str, list[str]] = {}
    for wording in wordings:
        for doubt in doubts_about(wording.pairing):
            paths_by_doubt.setdefault(doubt, []).extend(wording.paths)
    return [f"{doubt}: {listing(paths)}" for doubt, paths in paths_by_doubt.items()]


def listing(names: Iterable[str]) -> str:
    """The first few, with those that differ only in their numbers as one."""
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(without_numbers(name), []).append(name)
    text = ", ".join(map(fold_names, list(families.values())[:_NAMES_IN_A_DOUBT]))
    rest = len(families) - _NAMES_IN_A_DOUBT
    return f"{text} and {rest:,} more" if rest > 0 else text

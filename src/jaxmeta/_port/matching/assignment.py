"""Giving each of a model's tensors to the first rule that matches its path."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..._files.source import StoredTensor
from ..._meta.flat import FlatTree
from ..._meta.spellings import other_spelling
from ..._meta.tree import collision
from ..rules.fitting import Fit
from ..rules.rule import NameIndex, ParsedRule, Rule
from ..rules.templates import as_path
from .catalog import Catalog
from .word_index import WordIndex

# The rule for a tensor that no other matches, and that tensor's place in it.
_OWN_PATH = ParsedRule(Rule("{*path}", "{*path}"))
_ONLY_TENSOR = NameIndex(0, ())


@dataclasses.dataclass(eq=False, slots=True)
class PendingUse:
    """A `RuleUse` while it is worked out. Sizing fills in `stored`, and `fit` if it finds no fault.

    Attributes:
        carried: The values of the variables that are in both of the rule's names.
        model: The position of each tensor among the model's.
        own_key: The name to save the tensor under, if no rule of the user's matches it.
    """

    rule: ParsedRule
    carried: dict[str, str]
    model: dict[NameIndex, int] = dataclasses.field(default_factory=dict)
    stored: dict[NameIndex, StoredTensor] = dataclasses.field(default_factory=dict)
    fit: Fit | None = None
    own_key: str | None = None

    @property
    def is_unruled(self) -> bool:
        """Whether no rule of the user's took the tensor, so that it goes by its own path."""
        return self.rule is _OWN_PATH

    @property
    def first_position(self) -> int:
        """The model's tensor at which a fault of the whole use is reported."""
        return next(iter(self.model.values()))


class Assignment(NamedTuple):
    """Which rule took which tensor. A rule's *order* is its index in the user's list.

    Attributes:
        uses: The uses of rules, in the order of their first tensors.
        used: The order of each rule that took a tensor, or was the fallback of an optional rule.
        shadowed: For the order of a rule that matched a tensor too late, the rule that took it.
    """

    uses: list[PendingUse]
    used: set[int]
    shadowed: dict[int, ParsedRule]


def assign_rules(
    model: FlatTree, own_keys: Sequence[str], rules: Sequence[ParsedRule], catalog: Catalog | None
) -> Assignment:
    assigner = _Assigner(model, rules, catalog)
    for position, own_key in enumerate(own_keys):
        assigner.assign(position, own_key)
    return assigner.result


def every_use(
    model: FlatTree, positions: Iterable[int], rules: Sequence[ParsedRule], catalog: Catalog
) -> list[PendingUse]:
    """The uses if each of these tensors went to every rule that matches it, and to its own path."""
    assigner = _Assigner(model, rules, catalog)
    for position in positions:
        assigner.assign_to_all(position)
    return assigner.result.uses


class _Candidate(NamedTuple):
    """A rule's listed name that matches a path, and the text that each of its variables matched."""

    order: int
    listed: int
    values: dict[str, str]


def _candidates_by_path(
    rules: Sequence[ParsedRule], paths: Collection[str]
) -> dict[str, list[_Candidate]]:
    """The names that match each path, in the order of the rules."""
    index = WordIndex(paths)
    candidates: dict[str, list[_Candidate]] = {}
    for order, rule in enumerate(rules):
        for listed, template in enumerate(rule.model):
            if not template.placeholders and not template.is_glob:
                candidates.setdefault(template.text, []).append(_Candidate(order, listed, {}))
                continue
            variables = [str(placeholder.content) for placeholder in template.placeholders]
            matches = map(rule.model_regexes[listed].fullmatch, index.candidates(template))
            for match in filter(None, matches):
                values = dict(zip(variables, match.groups(), strict=False))
                candidates.setdefault(match.string, []).append(_Candidate(order, listed, values))
    return candidates


class _Assigner:
    def __init__(
        self, model: FlatTree, rules: Sequence[ParsedRule], catalog: Catalog | None
    ) -> None:
        self.result = Assignment(uses=[], used=set(), shadowed={})
        self._model = model
        self._paths = set(model.paths)
        self._rules = rules
        self._catalog = catalog
        # By a rule's order and carried values. `None` is an optional rule that is passed over.
        self._uses: dict[tuple[int, tuple[str, ...]], PendingUse | None] = {}
        spellings = dict.fromkeys([*model.paths, *model.aliases.values()])
        self._candidates = _candidates_by_path(rules, spellings)

    def assign(self, position: int, own_key: str) -> None:
        candidates = self._candidates_for(position)
        for index, candidate in enumerate(candidates):
            if self._take(position, candidate):
                self._record(candidate, candidates[index + 1 :])
                return
        self._take_by_own_path(position, own_key)

    def assign_to_all(self, position: int) -> None:
        for candidate in self._candidates_for(position):
            self._take(position, candidate)
        self._take_by_own_path(position, None)

    def _candidates_for(self, position: int) -> list[_Candidate]:
        path = self._model.paths[position]
        candidates = self._candidates.get(path, [])
        if path in self._model.aliases:
            return self._with_alias(candidates, self._model.aliases[path])
        return candidates

    def _take_by_own_path(self, position: int, own_key: str | None) -> None:
        carried = {"path": self._stored_spelling(self._model.paths[position])}
        use = PendingUse(_OWN_PATH, carried, {_ONLY_TENSOR: position}, own_key=own_key)
        self.result.uses.append(use)

    def _with_alias(self, of_path: list[_Candidate], alias: str) -> list[_Candidate]:
        """The names that match a tensor's path or its alias, which is shorter.

        If a name matches both, the alias is used, unless the checkpoint stores what the path gives.
        """
        chosen = {(x.order, x.listed): x for x in self._candidates.get(alias, [])}
        for candidate in of_path:
            name = (candidate.order, candidate.listed)
            if name not in chosen or (chosen[name] != candidate and self._is_stored(candidate)):
                chosen[name] = candidate
        return sorted(chosen.values())

    def _is_stored(self, candidate: _Candidate) -> bool:
        rule = self._rules[candidate.order]
        if self._catalog is None or rule.leaves_out:
            return False
        carried = {name: candidate.values[name] for name in rule.variables.carried}
        return self._catalog.has_any(rule, carried)

    def _stored_spelling(self, path: str) -> str:
        """`path`, or its other spelling if only that is stored and is not another tensor's path."""
        if self._catalog is None or as_path(path) in self._catalog.by_path:
            return path
        other = other_spelling(path)
        if as_path(other) in self._catalog.by_path and other not in self._paths:
            return other
        return path

    def _take(self, position: int, candidate: _Candidate) -> bool:
        """Gives a tensor to a rule, unless it is optional and its stored tensors are absent."""
        rule = self._rules[candidate.order]
        if rule.leaves_out:
            return True
        values = candidate.values
        carried_values = tuple(map(values.__getitem__, rule.variables.carried))
        key = (candidate.order, carried_values)
        if key not in self._uses:
            self._uses[key] = self._new_use(rule, carried_values)
        use = self._uses[key]
        if use is None:
            return False
        numbers = tuple([int(values[name]) for name in rule.variables.unstacked])
        # `h/1` and `h/01` would be the same part of the stored tensor.
        if use.model.setdefault(NameIndex(candidate.listed, numbers), position) != position:
            raise collision(self._model.paths[position])
        return True

    def _new_use(self, rule: ParsedRule, carried_values: tuple[str, ...]) -> PendingUse | None:
        carried = dict(zip(rule.variables.carried, carried_values, strict=True))
        catalog = self._catalog
        if rule.rule.optional and catalog is not None and not catalog.has_any(rule, carried):
            return None
        use = PendingUse(rule, carried)
        self.result.uses.append(use)
        return use

    def _record(self, taker: _Candidate, later: list[_Candidate]) -> None:
        self.result.used.add(taker.order)
        ahead = self._rules[taker.order]
        for candidate in later:
            if ahead.rule.optional:
                # The rule behind an optional one serves the checkpoints that lack its tensors.
                self.result.used.add(candidate.order)
                ahead = self._rules[candidate.order]
            else:
                self.result.shadowed.setdefault(candidate.order, ahead)

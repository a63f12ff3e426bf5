"""`Catalog`: the stored tensors, indexed so that a rule's names find them quickly."""

import bisect
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from ..._files.source import StoredTensor
from ..._meta.expressions import Polynomial
from ..rules.rule import ParsedRule
from ..rules.templates import Placeholder, VariableValues, as_path
from .word_index import WordIndex

MAX_STACKED = 10**6
_LEADING_ZERO = re.compile(r"(?<![0-9])0[0-9]")

# What a name's placeholders matched in a path. By `h.{l}.{x}`, the path `h/07/w` has `(7, "w")`.
_Captures: TypeAlias = tuple[str | int, ...]
# A rule, and which of its listed stored names.
_StoredName: TypeAlias = tuple[ParsedRule, int]


class Catalog:
    """Stored tensors by path. A path has several if their keys differ only in dots and slashes.

    `carried` always gives the values of the variables that are in both of a rule's names, and so
    picks one use of that rule.
    """

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        self.by_path: dict[str, list[StoredTensor]] = {}
        for tensor in tensors:
            self.by_path.setdefault(as_path(tensor.key), []).append(tensor)
        self._index = WordIndex(self.by_path)
        # Each of these takes a search of the paths, so it is made once for a name, when needed.
        self._zero_padded: dict[_StoredName, dict[str, list[StoredTensor]]] = {}
        self._stacks: dict[_StoredName, dict[_Captures, list[_Captures]]] = {}

    def find(self, rule: ParsedRule, listed: int, name: str) -> list[StoredTensor]:
        """The tensors for a filled-in name. If `{l}` gave `h.7`, that also finds `h.07`."""
        path = as_path(name)
        tensors = self.by_path.get(path, [])
        if not rule.variables.numbers or not self._paths_with_leading_zeros:
            return tensors
        if (rule, listed) not in self._zero_padded:
            self._zero_padded[rule, listed] = self._index_zero_padded(rule, listed)
        return tensors + self._zero_padded[rule, listed].get(path, [])

    def has_any(self, rule: ParsedRule, carried: Mapping[str, str]) -> bool:
        """Whether any tensor of this use of a rule is stored."""
        if next(self.tensors_named(rule, carried), None) is None:
            return False
        # `h.{l + 3}` matches `h.0` as text, but no value of `l` gives that name.
        return all(self.count(rule, carried, name, ()) != 0 for name in rule.variables.stacked)

    def tensors_named(self, rule: ParsedRule, carried: Mapping[str, str]) -> Iterator[StoredTensor]:
        """All that this use of a rule could take, however far its stacked variables count."""
        for listed, template in enumerate(rule.stored):
            if rule.variables.stacked:
                for captures in self._stack(rule, listed, carried):
                    yield from self.find(rule, listed, template.joined(captures))
            else:
                yield from self.find(rule, listed, template.filled(carried))

    def count(
        self, rule: ParsedRule, carried: Mapping[str, str], variable: str, counted: Iterable[str]
    ) -> int | None:
        """How many values a stacked variable needs to reach the last tensor, if that can be told.

        The `counted` variables are taken to be 0.
        """
        values: VariableValues = {**dict.fromkeys(counted, 0), **carried}
        counts = []
        for listed, template in enumerate(rule.stored):
            stack = self._stack(rule, listed, carried)
            for column, placeholder in enumerate(template.placeholders):
                if placeholder.variables - values.keys() != {variable}:
                    continue
                largest = max((int(captures[column]) for captures in stack), default=-1)
                count = _count_up_to(largest, placeholder, variable, values)
                if count is not None:
                    counts.append(count)
        return max(counts, default=None)

    def left_out_by(self, rule: ParsedRule) -> list[str]:
        """The paths that a `Rule(glob, None)` matches."""
        paths: list[str] = []
        for listed, template in enumerate(rule.stored):
            if not set(template.text).isdisjoint("*?[{"):
                regex = rule.stored_regexes[listed]
                paths += filter(regex.fullmatch, self._index.candidates(template))
            elif as_path(template.text) in self.by_path:
                paths.append(as_path(template.text))
        return paths

    @functools.cached_property
    def _paths_with_leading_zeros(self) -> list[str]:
        return list(filter(_LEADING_ZERO.search, self.by_path))

    @functools.cached_property
    def _leading_zeros_index(self) -> WordIndex:
        return WordIndex(self._paths_with_leading_zeros)

    def _index_zero_padded(self, rule: ParsedRule, listed: int) -> dict[str, list[StoredTensor]]:
        """The tensors whose numbers have leading zeros, by their paths without those."""
        tensors: dict[str, list[StoredTensor]] = {}
        for path, captures in _matches(rule, listed, self._leading_zeros_index):
            plain_path = as_path(rule.stored[listed].joined(captures))
            if plain_path != path:
                tensors.setdefault(plain_path, []).extend(self.by_path[path])
        return tensors

    def _stack(self, rule: ParsedRule, listed: int, carried: Mapping[str, str]) -> list[_Captures]:
        """The captures of each path that a name matches with these carried values."""
        unvarying_columns = []
        wanted = []
        for column, placeholder in enumerate(rule.stored[listed].placeholders):
            if placeholder.variables.isdisjoint(rule.variables.stacked):
                unvarying_columns.append(column)
                text = as_path(str(placeholder.value(carried)))
                wanted.append(int(text) if placeholder.is_numeric(rule.variables.numbers) else text)
        if (rule, listed) not in self._stacks:
            stacks: dict[_Captures, list[_Captures]] = {}
            for _, captures in _matches(rule, listed, self._index):
                unvarying = tuple(map(captures.__getitem__, unvarying_columns))
                stacks.setdefault(unvarying, []).append(captures)
            self._stacks[rule, listed] = stacks
        return self._stacks[rule, listed].get(tuple(wanted), [])


def _matches(rule: ParsedRule, listed: int, paths: WordIndex) -> Iterator[tuple[str, _Captures]]:
    """Each path that one of a rule's stored names matches, with its captures."""
    placeholders = rule.stored[listed].placeholders
    are_numeric = [placeholder.is_numeric(rule.variables.numbers) for placeholder in placeholders]
    regex = rule.stored_regexes[listed]
    for path in paths.candidates(rule.stored[listed]):
        match = regex.fullmatch(path)
        if match:
            yield path, _captures(match.groups(), are_numeric)


def _captures(texts: Sequence[str], are_numeric: Sequence[bool]) -> _Captures:
    captures = []
    for text, is_numeric in zip(texts, are_numeric, strict=True):
        captures.append(int(text) if is_numeric else text)
    return tuple(captures)


def _count_up_to(
    largest: int, placeholder: Placeholder, variable: str, values: VariableValues
) -> int | None:
    """For how many values of `variable` a placeholder is at most `largest`, if it rises with it."""

    def value_at(index: int) -> int:
        return int(placeholder.value({**values, variable: index}))

    if isinstance(placeholder.content, Polynomial):
        rises = placeholder.content.never_falls and value_at(MAX_STACKED) > value_at(0)
        if not rises:
            return None
    return bisect.bisect_right(range(MAX_STACKED + 1), largest, key=value_at)

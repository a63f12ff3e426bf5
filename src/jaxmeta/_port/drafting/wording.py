"""`Wording`: the names of a rule for some pairs of tensors, with variables where they differ."""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._meta.errors import MetaError
from ..rules.rule import Rule, parsed_rules
from ..rules.templates import as_path
from .alignment import STACK_AXES
from .pairing import Pairing
from .series import split_numbers, varying_columns

_COUNTERS = "ijkmn"
_DIGITS = re.compile("[0-9]{1,9}")
_LAST_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?=[^0-9{}]*\Z)")
_SEPARATOR = re.compile("([./])")
_VARIABLE_OR_WORD = re.compile(r"\{[^}]*\}|([A-Za-z]+)")
_MOST_SHARED_WORDS = 4


class Names(NamedTuple):
    """The listed names of each side, of one use of a rule or of the rule itself."""

    stored: tuple[str, ...]
    model: tuple[str, ...]


@dataclasses.dataclass(eq=False)
class Wording:
    """Some uses of a pairing, and names that state them all.

    Attributes:
        uses: If a side is stacked, each has the first tensor of the stack.
        paths: All the model's tensors in them.
    """

    pairing: Pairing
    names: Names
    uses: Sequence[tuple[Names, Sequence[str]]]
    paths: Sequence[str]

    @property
    def pattern(self) -> str | None:
        return self.pairing.arrangement.text()

    def needs_no_rule(self) -> bool:
        stored, model = self.names
        return self.pattern is None and as_path(stored[0]) == as_path(model[0])

    def narrower(self) -> list["Wording"]:
        """Wordings of the same uses, with one variable fewer."""
        if len(self.uses) == 1:
            return []
        return list(_for_groups(self.pairing, _cut_by_a_number(self.uses)))

    def is_stated_by(self, rule: Rule) -> bool:
        """Whether the rule takes these tensors to the right stored names."""
        (parsed,) = parsed_rules([rule])
        zeros = dict.fromkeys(parsed.variables.stacked, 0)
        for use, _ in (self.uses[0], self.uses[-1]):
            for path, template, regex in zip(
                use.model, parsed.model, parsed.model_regexes, strict=True
            ):
                match = regex.fullmatch(path)
                if match is None:
                    return False
                variables = [str(placeholder.content) for placeholder in template.placeholders]
                values = {**zeros, **dict(zip(variables, match.groups(), strict=True))}
                for key, stored in zip(use.stored, parsed.stored, strict=True):
                    found, wanted = as_path(stored.filled(values)), as_path(key)
                    # A rule that counts finds `h.07` by `h.7`.
                    if parsed.variables.numbers and split_numbers(found) == split_numbers(wanted):
                        continue
                    if found != wanted:
                        return False
        return True


_Use = tuple[Names, Sequence[str]]


def rule_for(names: Names, pattern: str | None) -> Rule | None:
    """`None` if no rule can have such names, as when a key holds a brace."""
    try:
        return Rule(names.stored, names.model, pattern)
    except MetaError:
        return None


def wordings_of(pairing: Pairing) -> list[Wording]:
    ours, theirs = pairing.alignment.model_rows, pairing.alignment.stored_rows
    count = min(len(ours), len(theirs))
    our_step, their_step = len(ours) // count, len(theirs) // count
    groups: dict[object, list[_Use]] = {}
    for index in range(count):
        rows = ours[index * our_step : (index + 1) * our_step]
        model = pairing.model.entries(rows)
        stored = pairing.stored.entries([theirs[index * their_step]])
        paths = [entry.name for entry in model]
        names = Names(tuple([x.name for x in stored]), tuple(paths[: len(pairing.model.parts)]))
        spelling = _DIGITS.sub("0", f"{names.stored[0]} {paths[0]}")
        groups.setdefault(spelling, []).append((names, paths))
    return list(_for_groups(pairing, groups.values()))


def _for_groups(pairing: Pairing, groups: Iterable[Sequence[_Use]]) -> Iterator[Wording]:
    for uses in groups:
        names = _with_counters(pairing, [names for names, _ in uses])
        if names is None:
            yield from _for_groups(pairing, _cut_by_a_number(uses))
        else:
            yield Wording(pairing, names, uses, [path for _, paths in uses for path in paths])


def _cut_by_a_number(uses: Sequence[_Use]) -> Iterable[Sequence[_Use]]:
    numbers = [split_numbers(names.model[0])[1] for names, _ in uses]
    columns = varying_columns(numbers)
    if not columns:
        return [[use] for use in uses]
    # The outermost is the likeliest to be counted in another way: by block, and not by stage.
    column = columns[0]
    groups: dict[int, list[_Use]] = {}
    for row, use in zip(numbers, uses, strict=True):
        groups.setdefault(row[column], []).append(use)
    return groups.values()


def _with_counters(pairing: Pairing, uses: Sequence[Names]) -> Names | None:
    """Names in which each stored number follows from one of the model's, if there are such."""
    ours = [split_numbers(use.model[0])[1] for use in uses]
    theirs = [split_numbers(use.stored[0])[1] for use in uses]
    counters = dict(zip(varying_columns(ours), _COUNTERS, strict=False))
    stored_texts = {}
    unused = set(varying_columns(ours))
    for column in varying_columns(theirs):
        for source, name in counters.items():
            points = {(a[source], b[column]) for a, b in zip(ours, theirs, strict=True)}
            if text := _linear(name, sorted(points)):
                stored_texts[column] = text
                unused.discard(source)
                break
        else:
            return None
    if unused:
        return None
    alignment = pairing.alignment
    for column, axis in zip(alignment.stacked_columns, STACK_AXES, strict=False):
        if len(alignment.stored_rows) > len(alignment.model_rows):
            stored_texts[column] = _sum(axis, theirs[0][column])
        else:
            counters[column] = axis
    stored = tuple(_with_variables(name, stored_texts) for name in uses[0].stored)
    return Names(stored, tuple(_with_variables(name, counters) for name in uses[0].model))


def _linear(name: str, points: Sequence[tuple[int, int]]) -> str:
    """An expression of `name` that goes through the points, or nothing."""
    (x0, y0), (x1, y1) = points[0], points[-1]
    slope = (y1 - y0) // (x1 - x0)
    if slope < 1 or any(y != y0 + slope * (x - x0) for x, y in points):
        return ""
    return _sum(name if slope == 1 else f"{slope}*{name}", y0 - slope * x0)


def _sum(term: str, offset: int) -> str:
    if offset == 0:
        return term
    return f"{term} {'+' if offset > 0 else '-'} {abs(offset)}"


def _with_variables(name: str, texts: dict[int, str]) -> str:
    columns = itertools.count()

    def written(digits: re.Match[str]) -> str:
        text = texts.get(next(columns))
        return digits[0] if text is None else f"{{{text}}}"

    return _DIGITS.sub(written, name)


def broader(names: Names) -> Iterator[Names]:
    """The names with variables for text that both sides share, which other tensors may fit too."""
    for base in dict.fromkeys([names, *_with_shared_keys(names), *_with_last_number(names)]):
        if base != names:
            yield base
        keys = [key for key in _SEPARATOR.split(base.model[0])[::2] if key and "{" not in key]
        words = filter(None, _VARIABLE_OR_WORD.findall(base.model[0]))
        shared = [x for x in dict.fromkeys([*words, *keys]) if _replaced(base, x, "{x}")]
        shared = shared[-_MOST_SHARED_WORDS:]
        for text in shared:
            yield _replaced(base, text, "{x}") or base
        for first, second in itertools.combinations(shared, 2):
            if both := _replaced(_replaced(base, first, "{x}") or base, second, "{y}"):
                yield both


def _with_last_number(names: Names) -> Iterator[Names]:
    """`bn1` for `Norm_0` becomes `bn{r + 1}` for `Norm_{r}`, which `bn2` fits too."""
    if len(names.stored) > 1 or len(names.model) > 1:
        return
    stored, model = _LAST_NUMBER.search(names.stored[0]), _LAST_NUMBER.search(names.model[0])
    if stored and model:
        counted = _sum("r", int(stored[0]) - int(model[0]))
        yield Names(
            (_LAST_NUMBER.sub(f"{{{counted}}}", stored.string),),
            (_LAST_NUMBER.sub("{r}", model.string),),
        )


def _with_shared_keys(names: Names) -> Iterator[Names]:
    """The longest run of keys that both sides have becomes `{*p}`, with or without its last."""
    ours, theirs = as_path(names.model[0]).split("/"), as_path(names.stored[0]).split("/")
    start, _, length = difflib.SequenceMatcher(None, ours, theirs, False).find_longest_match()
    for end in (start + length, start + length - 1):
        run = "/".join(ours[start:end])
        if run and not re.fullmatch(r"\{\w\}", run) and (found := _replaced(names, run, "{*p}")):
            yield found


def _replaced(names: Names, text: str, variable: str) -> Names | None:
    """With the last `text` of each name replaced, if each has it between delimiters."""
    sides = []
    for side in names:
        replaced = []
        for name in side:
            at = as_path(name).rfind(text)
            before, after = name[:at], name[at + len(text) :]
            while at >= 0 and not (_ends_apart(before) and not after[:1].isalnum()):
                at = as_path(name).rfind(text, 0, at + len(text) - 1)
                before, after = name[:at], name[at + len(text) :]
            if at < 0:
                return None
            replaced.append(before + variable + after)
        sides.append(tuple(replaced))
    return Names(*sides)


def _ends_apart(before: str) -> bool:
    return not before[-1:].isalnum() and before.count("{") == before.count("}")

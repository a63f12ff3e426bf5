"""The names in a rule, such as `h.{l + 3}.{*p}`: text with placeholders, matched or filled in."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..._meta.errors import MetaError
from ..._meta.expressions import Polynomial, parse
from .patterns import marked_error

MAX_LENGTH = 1000
MAX_VARIABLES = 8
# The time to match a name grows as its length to the power of the number of wildcards.
MAX_WILDCARDS = 3

# A pair of braces, or else a brace that has no partner.
_BRACES = re.compile(r"\{([^{}]*)\}|[{}]")
# A set of characters such as `[!ab]`, or else one character.
_GLOB_TOKEN = re.compile(r"\[!?\]?[^]]*\]|.", re.DOTALL)
_NUMBER = "[0-9]{1,18}"

# The value of each variable: the text that it matched, or an index that it counts through.
VariableValues: TypeAlias = Mapping[str, str | int]


def as_path(key: str) -> str:
    """A stored name with `/` for `.`, which is the spelling that names are compared in."""
    return key.replace(".", "/")


class Placeholder(NamedTuple):
    """What a pair of braces holds: `{x}`, `{*x}`, or an expression such as `{l + 3}`.

    Attributes:
        content: The variable's name, or the expression.
        variables: The names in it.
        spans_keys: Whether it is `{*x}`, which matches one or more keys of a path.
        place: The index of its opening brace in the template's text.
    """

    content: str | Polynomial
    variables: frozenset[str]
    spans_keys: bool
    place: int

    def value(self, values: VariableValues) -> str | int:
        if isinstance(self.content, str):
            return values[self.content]
        return int(self.content.evaluate({name: int(values[name]) for name in self.variables}))

    def is_numeric(self, numbers: Collection[str]) -> bool:
        """Whether it matches only digits, if the variables in `numbers` do."""
        return isinstance(self.content, Polynomial) or self.content in numbers


class Template:
    """One name. Its `literals` are the text before, between and after its `placeholders`.

    In a rule that leaves tensors out, the literals are globs.
    """

    def __init__(self, text: str, *, is_stored: bool, is_glob: bool) -> None:
        if len(text) > MAX_LENGTH:
            raise MetaError(f"a name has at most {MAX_LENGTH:,} characters, found {len(text):,}")
        self.text = text
        self.is_stored = is_stored
        self.is_glob = is_glob
        self.literals: list[str] = []
        self.placeholders: list[Placeholder] = []
        self.variables: frozenset[str] = frozenset()
        self._uses_dots = is_stored and "/" not in text
        start = 0
        for braces in _BRACES.finditer(text):
            if self.placeholders and braces.start() == start:
                raise self.error(start, "two variables need text between them")
            placeholder = self._parse_placeholder(braces[1], braces.start())
            self.literals.append(text[start : braces.start()])
            self.placeholders.append(placeholder)
            self.variables |= placeholder.variables
            start = braces.end()
        self.literals.append(text[start:])
        self._require_few_wildcards()

    def error(self, place: int, reason: str) -> MetaError:
        return marked_error("name", self.text, place, reason)

    def filled(self, values: VariableValues) -> str:
        """The name for these values. `{*p}.weight` with p="a/b" gives `a.b.weight`."""
        name = self.literals[0]
        for index, placeholder in enumerate(self.placeholders, start=1):
            text = str(placeholder.value(values))
            if self._uses_dots:
                text = text.replace("/", ".")
            name += text + self.literals[index]
        return name

    def joined(self, values: Iterable[str | int]) -> str:
        """The name with one value in the place of each placeholder."""
        name = self.literals[0]
        for value, literal in zip(values, self.literals[1:], strict=True):
            name += f"{value}{literal}"
        return name

    def regex(self, numbers: Collection[str]) -> re.Pattern[str]:
        """It matches paths, with a group for each placeholder. `numbers` match only digits."""
        literals = self.literals
        if self.is_stored:
            literals = list(map(as_path, literals))
        if self.is_glob and not self.placeholders:
            return re.compile(fnmatch.translate(literals[0]))
        escape = _glob_regex if self.is_glob else re.escape
        regex = escape(literals[0])
        first_groups: dict[str | Polynomial, int] = {}
        for group, placeholder in enumerate(self.placeholders):
            first_group = first_groups.setdefault(placeholder.content, group)
            if first_group != group:
                body = f"(?P=g{first_group})"
            elif placeholder.is_numeric(numbers):
                body = _NUMBER
            elif placeholder.spans_keys:
                body = ".+"
            else:
                body = "[^/]+"
            regex += f"(?P<g{group}>{body})" + escape(literals[group + 1])
        return re.compile(regex, re.DOTALL)

    def _parse_placeholder(self, inside: str | None, place: int) -> Placeholder:
        if inside is None:
            raise self.error(place, "this brace has no partner")
        name = inside.strip().removeprefix("*")
        if name.isidentifier():
            return Placeholder(name, frozenset([name]), inside.strip().startswith("*"), place)
        if self.is_glob or not self.is_stored:
            reason = (
                "expected {x} or {*x}; only a stored name can hold an expression, "
                "and not in a rule that leaves tensors out"
            )
            raise self.error(place, reason)
        try:
            expression = parse(inside)
        except MetaError:
            raise self.error(place, "expected {x}, {*x} or an expression such as {l + 3}") from None
        return Placeholder(expression, expression.names, spans_keys=False, place=place)

    def _require_few_wildcards(self) -> None:
        if len(self.placeholders) > MAX_VARIABLES:
            raise self.error(self.placeholders[-1].place, f"it has over {MAX_VARIABLES} variables")
        if "*" not in self.text:
            return
        outside_braces = _BRACES.sub(lambda braces: " " * len(braces[0]), self.text)
        wildcards = outside_braces.count("*") + sum(x.spans_keys for x in self.placeholders)
        # `fnmatch` keeps a glob without placeholders fast, however many stars it has.
        if self.placeholders and wildcards > MAX_WILDCARDS:
            raise self.error(self.text.rindex("*"), f"it has over {MAX_WILDCARDS} wildcards")
        if "*" in outside_braces and not self.is_glob:
            reason = (
                "a bare * is only for a rule that leaves tensors out; "
                "write {x} for one key or {*x} for several, in both names"
            )
            raise self.error(outside_braces.index("*"), reason)


@functools.lru_cache(maxsize=256)
def _glob_regex(glob: str) -> str:
    regex = ""
    for token in _GLOB_TOKEN.findall(glob):
        # `fnmatch` gives a whole expression, whose last two characters are an anchor.
        regex += fnmatch.translate(token)[:-2]
    return regex


class RuleVariables(NamedTuple):
    """A rule's variables, by the names that they are in. Each tuple is in alphabetical order.

    Attributes:
        carried: In both names. Each of their values makes one use of the rule.
        stacked: Only in the stored name, and so an axis of the model's tensor.
        unstacked: Only in the model's path, and so an axis of the stored tensor.
        numbers: Those that match only digits: the axes, and any that is in an expression.
    """

    carried: tuple[str, ...] = ()
    stacked: tuple[str, ...] = ()
    unstacked: tuple[str, ...] = ()
    numbers: frozenset[str] = frozenset()


def variables_of(stored: Sequence[Template], model: Sequence[Template]) -> RuleVariables:
    for first, *others in (stored, model):
        for template in others:
            if template.variables != first.variables:
                reason = f"listed names need the same variables, as {first.text!r} has"
                raise template.error(0, reason)
    in_stored = stored[0].variables
    in_model = model[0].variables
    numbers = in_stored ^ in_model
    for template in stored:
        for placeholder in template.placeholders:
            if isinstance(placeholder.content, Polynomial):
                numbers |= placeholder.variables
    _require_stars_to_agree([*stored, *model], numbers)
    return RuleVariables(
        carried=tuple(sorted(in_stored & in_model)),
        stacked=tuple(sorted(in_stored - in_model)),
        unstacked=tuple(sorted(in_model - in_stored)),
        numbers=numbers,
    )


def _require_stars_to_agree(templates: Sequence[Template], numbers: Collection[str]) -> None:
    starred: set[str] = set()
    for template in templates:
        for placeholder in template.placeholders:
            if placeholder.spans_keys:
                starred |= placeholder.variables
    for template in templates:
        for placeholder in template.placeholders:
            for name in placeholder.variables & starred:
                if name in numbers or not placeholder.spans_keys:
                    reason = (
                        f"{{*{name}}} matches several keys, so write it with its star "
                        "in both the stored name and the model's path"
                    )
                    raise template.error(placeholder.place, reason)

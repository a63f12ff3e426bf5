"""The names in a rule: text with variables, which is matched or filled in."""

import fnmatch
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..._meta.errors import MetaError
from ..._meta.expressions import Polynomial, parse
from .patterns import marked

MAX_LENGTH = 1000
MAX_VARIABLES = 8
# Matching takes time in a power of the number of these.
MAX_WILDCARDS = 3

_BRACES = re.compile(r"\{([^{}]*)\}|[{}]")
_GLOB_TOKEN = re.compile(r"\[!?\]?[^]]*\]|.", re.DOTALL)
_NUMBER = "[0-9]{1,18}"


def as_path(key: str) -> str:
    """A stored name in the one spelling that it is compared in."""
    return key.replace(".", "/")


class Slot(NamedTuple):
    """What a pair of braces holds: a variable, or an expression over some."""

    names: frozenset[str]
    expression: Polynomial | None
    spans_keys: bool
    place: int

    def value(self, values: Mapping[str, Any]) -> Any:
        if self.expression is None:
            return values[next(iter(self.names))]
        return self.expression.evaluate({name: int(values[name]) for name in self.names})


class Template:
    """`literals` stand around and between the `slots`."""

    def __init__(self, text: str, *, is_stored: bool, is_glob: bool = False) -> None:
        if len(text) > MAX_LENGTH:
            raise MetaError(f"a name has at most {MAX_LENGTH:,} characters, found {len(text):,}")
        self.text, self.is_stored, self.is_glob = text, is_stored, is_glob
        self.literals: list[str] = []
        self.slots: list[Slot] = []
        start = 0
        for braces in _BRACES.finditer(text):
            if self.slots and braces.start() == start:
                raise self.error(start, "two variables need text between them")
            self.literals.append(text[start : braces.start()])
            self.slots.append(self._slot(braces[1], braces.start()))
            start = braces.end()
        self.literals.append(text[start:])
        self.names = frozenset(name for slot in self.slots for name in slot.names)
        if len(self.slots) > MAX_VARIABLES:
            raise self.error(self.slots[-1].place, f"it has over {MAX_VARIABLES} variables")
        if self.slots and text.count("*") > MAX_WILDCARDS + self._products():
            raise self.error(text.rindex("*"), f"it has over {MAX_WILDCARDS} wildcards")
        if not is_glob and (star := _BRACES.sub(lambda x: " " * len(x[0]), text).find("*")) >= 0:
            raise self.error(star, "* only leaves tensors out; write {x} or {*x} on both sides")

    def error(self, place: int, reason: str) -> MetaError:
        return marked("name", self.text, place, reason)

    def filled(self, values: Mapping[str, Any]) -> str:
        """The name for these values. Keys that a variable carries over are parted as the rest."""
        has_dots = self.is_stored and "/" not in self.text
        parts = [self.literals[0]]
        for slot, literal in zip(self.slots, self.literals[1:], strict=True):
            value = str(slot.value(values))
            parts += [value.replace("/", ".") if has_dots else value, literal]
        return "".join(parts)

    def regex(self, numbers: Collection[str] = ()) -> re.Pattern[str]:
        """It matches paths, with a group for each slot. `numbers` are variables that count."""
        literals = list(map(as_path, self.literals)) if self.is_stored else self.literals
        if self.is_glob and not self.slots:
            return re.compile(fnmatch.translate(literals[0]))
        escape = _glob_regex if self.is_glob else re.escape
        parts, groups = [escape(literals[0])], dict[Any, int]()
        for index, (slot, literal) in enumerate(zip(self.slots, literals[1:], strict=True)):
            body = ".+" if slot.spans_keys else "[^/]+"
            if slot.expression or not slot.names.isdisjoint(numbers):
                body = _NUMBER
            if groups.setdefault(slot[:2], index) != index:
                body = f"(?P=g{groups[slot[:2]]})"
            parts += [f"(?P<g{index}>{body})", escape(literal)]
        return re.compile("".join(parts), re.DOTALL)

    def _products(self) -> int:
        ends = (
            (slot.place, self.text.index("}", slot.place)) for slot in self.slots if slot.expression
        )
        return sum(self.text.count("*", start, end) for start, end in ends)

    def _slot(self, inside: str | None, place: int) -> Slot:
        if inside is None:
            raise self.error(place, "this brace has no partner")
        name = inside.strip().removeprefix("*")
        if name.isidentifier():
            return Slot(frozenset([name]), None, inside.strip().startswith("*"), place)
        if self.is_glob or not self.is_stored:
            reason = "expected {x} or {*x}; only a stored tensor that is used has an expression"
            raise self.error(place, reason)
        try:
            expression = parse(inside)
        except MetaError:
            raise self.error(place, "expected {x}, {*x} or an expression such as {l + 3}") from None
        return Slot(expression.names, expression, False, place)


@functools.lru_cache(maxsize=256)
def _glob_regex(glob: str) -> str:
    def translated(token: str) -> str:
        # `fnmatch` gives a whole expression, which ends in an anchor.
        return fnmatch.translate(token)[:-2]

    return "".join(map(translated, _GLOB_TOKEN.findall(glob)))

"""The text of a pattern, parsed into products and sums of axes."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ..._meta.errors import MetaError, printable

MAX_LENGTH = 1000
MAX_NESTING = 16

# An axis is its name. A number is "2#7" and padding "_#7", by its place in the text.
Product: TypeAlias = tuple["str | Sum", ...]
Sum: TypeAlias = tuple[Product, ...]
Tensor: TypeAlias = tuple[Product, ...]  # a product for each dim

ELLIPSIS = "..."
# The dim that stands for any number of dims. In parentheses, `...` is a factor of one dim.
MANY_DIMS: Product = (ELLIPSIS, ELLIPSIS)
_TOKEN = re.compile(r"->|\.\.\.|\w+|\S")


class Pattern(NamedTuple):
    """Each side's tensors. `spans` is where each dim of the first stored one stands in `text`."""

    text: str
    stored: tuple[Tensor, ...]
    model: tuple[Tensor, ...]
    spans: tuple[tuple[int, int], ...]

    def __hash__(self) -> int:
        return hash(self.text)

    def error(self, reason: str, token: str, *, on_model: bool = False) -> MetaError:
        """An error that marks an axis, or another token, where it last stands on one side."""
        arrow = self.text.index("->")
        places = [
            match.start()
            for match in _TOKEN.finditer(self.text)
            if match[0] == token and (match.start() > arrow) == on_model
        ]
        place = int(token.partition("#")[2]) if "#" in token else places[-1] if places else arrow
        return marked("pattern", self.text, place, reason)


def marked(kind: str, text: str, place: int, reason: str) -> MetaError:
    indent = len(printable(text[:place]))
    return MetaError(f"bad {kind}: {reason}\n  {printable(text)}\n  {' ' * indent}^")


def is_padding(axis: str) -> bool:
    return axis.startswith("_#")


def number_of(axis: str) -> int | None:
    return int(axis.partition("#")[0]) if axis[0].isdigit() else None


def spelling_of(axis: str) -> str:
    return ELLIPSIS if axis.startswith(ELLIPSIS) else axis.partition("#")[0]


def axes_in(products: tuple[Product, ...]) -> Iterator[str]:
    """The axes of a tensor or of a sum."""
    for product in products:
        for factor in product:
            yield from [factor] if isinstance(factor, str) else axes_in(factor)


@functools.lru_cache(maxsize=1024)
def parse_pattern(text: str) -> Pattern:
    if len(text) > MAX_LENGTH:
        raise MetaError(f"a pattern has at most {MAX_LENGTH:,} characters, found {len(text):,}")
    parser = _Parser(text)
    stored = parser.side()
    spans = tuple(parser.spans[: len(stored[0])])
    parser.expect("->", "expected -> between the stored axes and the model's")
    model = parser.side()
    parser.expect("", "expected the end")
    return Pattern(text, stored, model, spans)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        found = [(match[0], match.start()) for match in _TOKEN.finditer(text)]
        self.tokens = [("", len(text)), *reversed(found)]
        self.spans: list[tuple[int, int]] = []

    def error(self, reason: str, place: int | None = None) -> MetaError:
        return marked("pattern", self.text, self.tokens[-1][1] if place is None else place, reason)

    def accept(self, token: str) -> bool:
        return self.tokens[-1][0] == token and bool(self.tokens.pop())

    def expect(self, token: str, reason: str) -> None:
        if self.tokens[-1][0] == "+":
            raise self.error("+ needs parentheses around its dim, as in (a + b)")
        if not self.accept(token):
            raise self.error(reason)

    def side(self) -> tuple[Tensor, ...]:
        tensors = [self.tensor()]
        while self.accept(","):
            tensors.append(self.tensor())
        return tuple(tensors)

    def tensor(self) -> Tensor:
        dims: list[Product] = []
        while self.has_factor():
            token, start = self.tokens[-1]
            dim = self.factors(0)
            if token == ELLIPSIS and MANY_DIMS in dims:
                raise self.error("a tensor has at most one ...", start)
            dims.append(MANY_DIMS if token == ELLIPSIS else dim)
            self.spans.append((start, len(self.text[: self.tokens[-1][1]].rstrip())))
        return tuple(dims)

    def has_factor(self) -> bool:
        return self.tokens[-1][0] not in ("", "->", ",", ")", "+")

    def factors(self, depth: int) -> Product:
        """One axis, or what a pair of parentheses holds."""
        token, place = self.tokens[-1]
        if self.accept("("):
            if depth == MAX_NESTING:
                raise self.error(f"it nests over {MAX_NESTING} deep", place)
            parts = [self.part(depth + 1)]
            while self.accept("+"):
                parts.append(self.part(depth + 1))
            if not self.accept(")"):
                raise self.error("this parenthesis is never closed", place)
            is_real = [part and not all(map(is_padding, axes_in((part,)))) for part in parts]
            if parts != [()] and not (all(parts) and any(is_real)):
                raise self.error("each side of + needs an axis, and not all can be _", place)
            return parts[0] if len(parts) == 1 else (tuple(parts),)
        if token == "_":
            raise self.error("_ is padding, which is a part by itself, as in (v + _)")
        is_number = token.isascii() and token.isdigit() and len(token) < 19 and int(token) > 0
        if not (is_number or token == ELLIPSIS or (token.isidentifier() and token[0] != "_")):
            raise self.error("expected an axis: a name, a positive number or ...")
        self.tokens.pop()
        return (f"{token}#{place}" if is_number else token,)

    def part(self, depth: int) -> Product:
        if self.tokens[-1][0] == "_" and self.tokens[-2][0] in ("+", ")"):
            return (f"_#{self.tokens.pop()[1]}",)
        product: Product = ()
        while self.has_factor():
            product += self.factors(depth)
        return product

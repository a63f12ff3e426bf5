"""The text of a pattern, parsed into an `AxisPattern`.

pattern = side "->" side
side    = tensor ("," tensor)*
tensor  = group*
group   = name | number | "..." | "(" term ("+" term)* ")"
term    = "_" | group*
"""

import functools
from typing import NamedTuple

from ..._meta.errors import MetaError
from .patterns import (
    ELLIPSIS,
    TOKEN,
    Axis,
    AxisPattern,
    Concatenation,
    Product,
    TensorPattern,
    axes_in,
    marked_error,
)

MAX_LENGTH = 1000
MAX_NESTING = 16
_MAX_DIGITS = 18
_END = ""


@functools.lru_cache(maxsize=1024)
def parse_pattern(text: str) -> AxisPattern:
    if len(text) > MAX_LENGTH:
        raise MetaError(f"a pattern has at most {MAX_LENGTH:,} characters, found {len(text):,}")
    return _PatternParser(text).pattern()


class _PatternToken(NamedTuple):
    text: str
    place: int


class _PatternParser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [_PatternToken(match[0], match.start()) for match in TOKEN.finditer(text)]
        self._tokens.append(_PatternToken(_END, len(text)))
        self._position = 0
        self._dim_texts: list[str] = []

    def pattern(self) -> AxisPattern:
        stored = self._side()
        dim_texts = tuple(self._dim_texts[: len(stored[0].dims)])
        self._expect("->", "expected -> between the stored axes and the model's")
        model = self._side()
        self._expect(_END, "expected the end")
        return AxisPattern(self._text, stored, model, dim_texts)

    def _side(self) -> tuple[TensorPattern, ...]:
        tensors = [self._tensor()]
        while self._accept(","):
            tensors.append(self._tensor())
        return tuple(tensors)

    def _tensor(self) -> TensorPattern:
        dims: list[Product] = []
        ellipsis_dim = None
        while self._is_at_group():
            first = self._next
            if first.text == ELLIPSIS.text:
                if ellipsis_dim is not None:
                    raise self._error("a tensor has at most one ...", first)
                ellipsis_dim = len(dims)
            dims.append(self._group(depth=0))
            self._dim_texts.append(self._text[first.place : self._next.place].rstrip())
        return TensorPattern(tuple(dims), ellipsis_dim)

    def _group(self, depth: int) -> Product:
        opening = self._next
        if not self._accept("("):
            return (self._axis(),)
        if depth == MAX_NESTING:
            raise self._error(f"it nests over {MAX_NESTING} deep", opening)
        terms = [self._term(depth + 1)]
        while self._accept("+"):
            terms.append(self._term(depth + 1))
        if not self._accept(")"):
            raise self._error("this parenthesis is never closed", opening)
        if terms == [()]:  # `()` is a dim of size 1.
            return ()
        if not all(terms) or all(axis.is_padding for axis in axes_in(terms)):
            raise self._error("each side of + needs an axis, and not all can be _", opening)
        if len(terms) == 1:
            return terms[0]
        return (Concatenation(tuple(terms)),)

    def _term(self, depth: int) -> Product:
        first = self._next
        if first.text == "_" and self._tokens[self._position + 1].text in ("+", ")"):
            self._position += 1
            return (Axis(first.text, first.place),)
        product: Product = ()
        while self._is_at_group():
            product += self._group(depth)
        return product

    def _axis(self) -> Axis:
        token = self._next
        self._position += 1
        if _is_size(token.text):
            return Axis(token.text, token.place)
        if token.text == ELLIPSIS.text:
            return ELLIPSIS
        if token.text.isidentifier() and not token.text.startswith("_"):
            return Axis(token.text)
        if token.text == "_":
            raise self._error("_ is padding, so it must be a whole term of +, as in (v + _)", token)
        raise self._error("expected an axis: a name, a positive number or ...", token)

    @property
    def _next(self) -> _PatternToken:
        return self._tokens[self._position]

    def _is_at_group(self) -> bool:
        return self._next.text not in (_END, "->", ",", ")", "+")

    def _accept(self, text: str) -> bool:
        if self._next.text != text:
            return False
        self._position += 1
        return True

    def _expect(self, text: str, reason: str) -> None:
        if self._next.text == "+":
            raise self._error("+ needs parentheses around its dim, as in (a + b)", self._next)
        if not self._accept(text):
            raise self._error(reason, self._next)

    def _error(self, reason: str, token: _PatternToken) -> MetaError:
        return marked_error("pattern", self._text, token.place, reason)


def _is_size(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS and int(text) > 0

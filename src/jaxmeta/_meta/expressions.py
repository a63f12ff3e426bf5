"""Arithmetic over dim names: parsed, never evaluated as Python, and printed in one normal form."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax

from .errors import MetaError

MAX_LENGTH = 1000
MAX_NESTING = 32
_TOKEN = re.compile(r"//|[-+*%^(),]|[^-+*/%^(),\s]+|\S")
# `floordiv`, `mod` and `^` are how JAX prints its symbolic dims.
_FUNCTIONS = {"min": "min", "max": "max", "floordiv": "//", "mod": "%"}


class Call(NamedTuple):
    """A `//`, `%`, `min` or `max` that does not simplify, and so stays as a factor."""

    symbol: str
    left: Polynomial
    right: Polynomial

    def __str__(self) -> str:
        if self.symbol in ("min", "max"):
            return f"{self.symbol}({self.left}, {self.right})"
        return f"{_operand(self.left)}{self.symbol}{_operand(self.right)}"


Factors: TypeAlias = tuple[str | Call, ...]


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """A sum of terms, each some factors and an integer scale: `2*a*b` is `(("a", "b"), 2)`.

    JAX's own symbolic dims would not do, since they assume that no dim is 0.
    """

    terms: tuple[tuple[Factors, int], ...]

    def __post_init__(self) -> None:
        if len(self._text) > MAX_LENGTH:
            raise MetaError(f"it expands to over {MAX_LENGTH} characters")

    @staticmethod
    def of(value: Polynomial | Call | str | int) -> Polynomial:
        if isinstance(value, Polynomial):
            return value
        if isinstance(value, int):
            return _sum([((), value)])
        return _sum([((value,), 1)])

    @property
    def constant(self) -> int | None:
        """The value, if it has no names."""
        constant = 0
        for factors, scale in self.terms:
            if factors:
                return None
            constant += scale
        return constant

    @functools.cached_property
    def names(self) -> frozenset[str]:
        names: set[str] = set()
        for factors, _ in self.terms:
            for factor in factors:
                if isinstance(factor, str):
                    names.add(factor)
                else:
                    names |= factor.left.names | factor.right.names
        return frozenset(names)

    @property
    def never_falls(self) -> bool:
        """Whether it is sure that a larger size of a name never gives a smaller value."""
        for factors, scale in self.terms:
            if factors and scale < 0:
                return False
            for factor in factors:
                if isinstance(factor, Call) and not _never_falls(factor, len(factors) > 1):
                    return False
        return True

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for ints, polynomials or JAX's symbolic dims. Other names stay as they are."""
        total: Polynomial | int = 0
        for factors, scale in self.terms:
            product: Polynomial | int = 1
            for factor in factors:
                if isinstance(factor, Call):
                    left = factor.left.evaluate(values)
                    product *= _apply(factor.symbol, left, factor.right.evaluate(values))
                elif factor in values:
                    product *= values[factor]
                else:
                    product *= Polynomial.of(factor)
            total += product * scale
        return total

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return _sum([*self.terms, *Polynomial.of(other).terms])

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        others = Polynomial.of(other).terms
        products = []
        for factors, scale in self.terms:
            for other_factors, other_scale in others:
                products.append((factors + other_factors, scale * other_scale))
        return _sum(products)

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = ""
        for factors, scale in self.terms:
            has_leading_minus = not text and scale < 0
            if has_leading_minus:
                text = "-"
            elif text:
                text += " - " if scale < 0 else " + "
            text += _format_term(factors, abs(scale), has_leading_minus)
        return text or "0"


def _never_falls(call: Call, is_in_product: bool) -> bool:
    if call.symbol == "%" or (call.symbol == "//" and (call.right.constant or 0) <= 0):
        return False
    if not call.left.never_falls or not call.right.never_falls:
        return False
    # A factor that can be negative makes a product fall as the other factors rise.
    can_be_negative = any(scale < 0 for _, scale in call.left.terms + call.right.terms)
    return not (is_in_product and can_be_negative)


def _format_term(factors: Factors, scale: int, has_leading_minus: bool) -> str:
    parts = []
    if scale != 1 or not factors:
        parts.append(str(scale))
    # `2*(a//b)` and `-(a//b)` would mean something else without their brackets.
    is_alone = len(factors) == 1 and scale == 1 and not has_leading_minus
    for factor in factors:
        if is_alone or _needs_no_brackets(factor):
            parts.append(str(factor))
        else:
            parts.append(f"({factor})")
    return "*".join(parts)


def _needs_no_brackets(factor: str | Call) -> bool:
    return isinstance(factor, str) or factor.symbol in ("min", "max")


def _operand(polynomial: Polynomial) -> str:
    """One side of a `//` or a `%`, in brackets unless it is a number, a name or a function."""
    text = str(polynomial)
    match polynomial.terms:
        case [((factor,), 1)] if _needs_no_brackets(factor):
            return text
    if text.isdigit():
        return text
    return f"({text})"


def _sum(terms: list[tuple[Factors, int]]) -> Polynomial:
    """The sum in normal form: like terms merged, and all in one order."""
    merged: dict[Factors, int] = {}
    for factors, scale in terms:
        factors = tuple(sorted(factors, key=str))
        merged[factors] = merged.get(factors, 0) + scale
    nonzero = [(factors, scale) for factors, scale in merged.items() if scale]
    return Polynomial(tuple(sorted(nonzero, key=_term_order)))


def _term_order(term: tuple[Factors, int]) -> tuple[bool, int, list[str]]:
    """Positive terms first, then those with more factors, then by their names."""
    factors, scale = term
    return scale < 0, -len(factors), list(map(str, factors))


# JAX's symbolic dims come here too. Its own annotations call them ints.
_ON_SIZES: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
}


def _apply(symbol: str, left: Polynomial | int, right: Polynomial | int) -> Polynomial | int:
    """The result of a `//`, `%`, `min` or `max`, simplified where that is sure to be right."""
    left = _simplest(left)
    right = _simplest(right)
    is_division = symbol in ("//", "%")
    if is_division and isinstance(right, int) and right == 0:
        raise MetaError("it divides by zero")
    if not isinstance(left, Polynomial) and not isinstance(right, Polynomial):
        return _ON_SIZES[symbol](left, right)
    left = Polynomial.of(left)
    if is_division:
        return _divide(symbol, left, right)
    right = Polynomial.of(right)
    if left == right:
        return left
    # `min(8, n)` and `min(n, 8)` get one form, which has the name first.
    left, right = sorted((left, right), key=lambda side: (not side.names, str(side)))
    return Polynomial.of(Call(symbol, left, right))


def _divide(symbol: str, left: Polynomial, right: Polynomial | int) -> Polynomial | int:
    if not isinstance(right, int) or any(scale % right for _, scale in left.terms):
        return Polynomial.of(Call(symbol, left, Polynomial.of(right)))
    if symbol == "%":
        return 0
    return _sum([(factors, scale // right) for factors, scale in left.terms])


def _simplest(value: Polynomial | int) -> Polynomial | int:
    """`value` as an int, if it has no names."""
    if isinstance(value, Polynomial) and value.constant is not None:
        return value.constant
    return value


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Polynomial:
    """The polynomial that `text` spells."""
    if len(text) > MAX_LENGTH:
        raise MetaError(f"a dim has at most {MAX_LENGTH} characters, found {len(text):,}")
    try:
        parser = _Parser(text)
        polynomial = parser.sum(0)
        parser.expect("")
    except MetaError as error:
        raise MetaError(
            f"bad dim {text!r}: {error}; write a name, or use + - * // % min max on names"
        ) from None
    return polynomial


class _Parser:
    """Recursive descent. Python's own parser would refuse a dim called `in` or `class`."""

    def __init__(self, text: str) -> None:
        # The next token is the last one here, and "" stands for the end of the text.
        self.tokens = ["", *reversed(_TOKEN.findall(text))]

    def accept(self, *choices: str) -> str | None:
        if self.tokens[-1] in choices:
            return self.tokens.pop()
        return None

    def expect(self, token: str) -> None:
        if self.accept(token) is None:
            raise self.unexpected()

    def unexpected(self) -> MetaError:
        if not self.tokens[-1]:
            return MetaError("it ends early")
        return MetaError(f"unexpected {self.tokens[-1]!r}")

    def sum(self, depth: int) -> Polynomial:
        total = self.product(depth)
        while sign := self.accept("+", "-"):
            term = self.product(depth)
            if sign == "-":
                term *= -1
            total += term
        return total

    def product(self, depth: int) -> Polynomial:
        total = self.power(depth)
        while symbol := self.accept("*", "//", "%"):
            if symbol == "*":
                total *= self.power(depth)
            else:
                # `a // b // c` nests as deeply as `(a // b) // c` does.
                depth += 1
                total = Polynomial.of(_apply(symbol, total, self.power(depth)))
        return total

    def power(self, depth: int) -> Polynomial:
        if depth > MAX_NESTING:
            raise MetaError(f"it nests over {MAX_NESTING} deep")
        if self.accept("-"):
            return self.power(depth + 1) * -1
        base = self.atom(depth + 1)
        if not self.accept("^"):
            return base
        exponent = self.accept(*"23456789")
        if exponent is None or not base.names:
            raise MetaError("unexpected '^'")
        return functools.reduce(Polynomial.__mul__, [base] * int(exponent))

    def atom(self, depth: int) -> Polynomial:
        if self.accept("("):
            inner = self.sum(depth)
            self.expect(")")
            return inner
        if not (self.tokens[-1].isidentifier() or self.tokens[-1].isdecimal()):
            raise self.unexpected()
        word = self.tokens.pop()
        if word not in _FUNCTIONS or not self.accept("("):
            return Polynomial.of(int(word) if word.isdecimal() else word)
        return self.call(word, depth)

    def call(self, word: str, depth: int) -> Polynomial:
        """A function's arguments, up to the closing bracket. `min` and `max` take any number."""
        total = self.sum(depth)
        self.expect(",")
        while True:
            total = Polynomial.of(_apply(_FUNCTIONS[word], total, self.sum(depth)))
            depth += 1
            if word not in ("min", "max") or not self.accept(","):
                self.expect(")")
                return total

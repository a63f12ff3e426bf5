"""Arithmetic over dim names: parsed, never evaluated as Python, and printed in one normal form."""

from __future__ import annotations

import dataclasses
import functools
import math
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
    """An operation that a polynomial cannot absorb."""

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
    """A sum of products with integer coefficients. JAX's own would assume that no dim is 0."""

    terms: tuple[tuple[Factors, int], ...]

    def __post_init__(self) -> None:
        if len(self._text) > MAX_LENGTH:
            raise MetaError(f"it expands to over {MAX_LENGTH} characters")

    @staticmethod
    def of(value: Polynomial | Call | str | int) -> Polynomial:
        if isinstance(value, Polynomial):
            return value
        return _sum([((), value) if isinstance(value, int) else ((value,), 1)])

    @property
    def constant(self) -> int | None:
        has_names = any(factors for factors, _ in self.terms)
        return None if has_names else sum(coefficient for _, coefficient in self.terms)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(
            name
            for factors, _ in self.terms
            for factor in factors
            for name in (
                [factor] if isinstance(factor, str) else factor.left.names | factor.right.names
            )
        )

    @property
    def never_falls(self) -> bool:
        """Whether it is sure that a larger size of a name never gives a smaller value."""

        def rises(factor: str | Call, is_alone: bool) -> bool:
            if isinstance(factor, str):
                return True
            symbol, left, right = factor
            # In a product, a factor that goes below zero would turn the others round.
            is_signed = any(scale < 0 for _, scale in (*left.terms, *right.terms))
            is_plain = symbol in ("min", "max") or (symbol == "//" and (right.constant or 0) > 0)
            return (
                is_plain and left.never_falls and right.never_falls and (is_alone or not is_signed)
            )

        return all(
            scale > 0 and rises(factor, len(factors) == 1)
            for factors, scale in self.terms
            for factor in factors
        )

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for ints, polynomials or JAX's symbolic dims. Other names stay as they are."""

        def value_of(factor: str | Call) -> Any:
            if isinstance(factor, str):
                return values[factor] if factor in values else Polynomial.of(factor)
            return _apply(
                factor.symbol, factor.left.evaluate(values), factor.right.evaluate(values)
            )

        return sum(math.prod(map(value_of, factors)) * scale for factors, scale in self.terms)

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return _sum([*self.terms, *Polynomial.of(other).terms])

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        others = Polynomial.of(other).terms
        return _sum([(a + b, m * n) for a, m in self.terms for b, n in others])

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = ""
        for factors, scale in self.terms:
            is_alone = len(factors) == 1 and abs(scale) == 1 and (scale > 0 or bool(text))
            parts = [str(f) if is_alone or _is_tight(f) else f"({f})" for f in factors]
            if abs(scale) != 1 or not parts:
                parts.insert(0, str(abs(scale)))
            signs = (" + ", " - ") if text else ("", "-")
            text += signs[scale < 0] + "*".join(parts)
        return text or "0"


def _is_tight(factor: str | Call) -> bool:
    return isinstance(factor, str) or factor.symbol in ("min", "max")


def _operand(polynomial: Polynomial) -> str:
    text = str(polynomial)
    match polynomial.terms:
        case [((factor,), 1)] if _is_tight(factor):
            return text
    return text if text.isdigit() else f"({text})"


def _sum(terms: list[tuple[Factors, int]]) -> Polynomial:
    merged: dict[Factors, int] = {}
    for factors, scale in terms:
        factors = tuple(sorted(factors, key=str))
        merged[factors] = merged.get(factors, 0) + scale
    kept = [term for term in merged.items() if term[1]]
    kept.sort(key=lambda term: (term[1] < 0, -len(term[0]), [str(f) for f in term[0]]))
    return Polynomial(tuple(kept))


_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
}


def _apply(symbol: str, left: Any, right: Any) -> Any:
    is_division = symbol in ("//", "%")
    left, right = _simplest(left), _simplest(right)
    if is_division and isinstance(right, int) and right == 0:
        raise MetaError("it divides by zero")
    if not isinstance(left, Polynomial) and not isinstance(right, Polynomial):
        return _ON_SIZES[symbol](left, right)
    if is_division and isinstance(right, int) and all(n % right == 0 for _, n in left.terms):
        return _sum([(f, n // right) for f, n in left.terms]) if symbol == "//" else 0
    left, right = Polynomial.of(left), Polynomial.of(right)
    if not is_division:
        if left == right:
            return left
        left, right = sorted((left, right), key=lambda side: (not side.names, str(side)))
    return Polynomial.of(Call(symbol, left, right))


def _simplest(value: Any) -> Any:
    return value.constant if isinstance(value, Polynomial) and not value.names else value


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
        self.tokens = ["", *reversed(_TOKEN.findall(text))]

    def accept(self, *choices: str) -> str | None:
        return self.tokens.pop() if self.tokens[-1] in choices else None

    def expect(self, token: str) -> None:
        if self.accept(token) is None:
            raise self.unexpected()

    def unexpected(self) -> MetaError:
        return MetaError(f"unexpected {self.tokens[-1]!r}" if self.tokens[-1] else "it ends early")

    def sum(self, depth: int) -> Polynomial:
        total = self.product(depth)
        while sign := self.accept("+", "-"):
            total += self.product(depth) * (1 if sign == "+" else -1)
        return total

    def product(self, depth: int) -> Polynomial:
        total = self.power(depth)
        while symbol := self.accept("*", "//", "%"):
            depth += symbol != "*"
            right = self.power(depth)
            total = total * right if symbol == "*" else Polynomial.of(_apply(symbol, total, right))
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
        total = self.sum(depth)
        self.expect(",")
        while True:
            total = Polynomial.of(_apply(_FUNCTIONS[word], total, self.sum(depth)))
            depth += 1
            if word not in ("min", "max") or not self.accept(","):
                self.expect(")")
                return total

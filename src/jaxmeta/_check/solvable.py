"""Whether any sizes of 0 or more give each of some expressions its value.

That cannot be decided in general, so the answer is no only where it is proven.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from .._meta.expressions import Call, Polynomial

MAX_STEPS = 5000
_BEYOND_ANY_SIZE = 2**64

Equation: TypeAlias = tuple[Polynomial, int]
# The least and the greatest value, either of which may be infinite.
Range: TypeAlias = tuple[Any, Any]
_ANY: Range = (-math.inf, math.inf)


@functools.lru_cache(maxsize=4096)
def may_hold(equations: tuple[Equation, ...]) -> bool:
    return _agree_term_by_term(equations) and _search(equations)


def _agree_term_by_term(equations: tuple[Equation, ...]) -> bool:
    """Elimination over the integers, with each product of names as one unknown."""
    pivots: list[tuple[Any, dict[Any, int]]] = []
    for polynomial, size in equations:
        row = dict((polynomial + -size).terms)
        for term, other in pivots:
            if scale := row.get(term):
                both = row.keys() | other.keys()
                row = {x: row.get(x, 0) * other[term] - other.get(x, 0) * scale for x in both}
        unknown = [term for term, scale in row.items() if term and scale]
        divisor = math.gcd(*(row[term] for term in unknown))
        if row.get((), 0) % divisor if divisor else row.get(()):
            return False
        pivots += [(term, row) for term in unknown[:1]]
    return True


def _search(equations: tuple[Equation, ...]) -> bool:
    """Halves the names' ranges, and drops each part in which some value is out of reach."""
    names = (name for polynomial, _ in equations for name in polynomial.names)
    waiting: list[dict[str, Range]] = [dict.fromkeys(names, (0, math.inf))]
    for _ in range(MAX_STEPS):
        if not waiting:
            return False
        ranges, undecided = waiting.pop(), set[str]()
        for polynomial, size in equations:
            try:
                low, high = _range_of(polynomial, ranges)
            except ZeroDivisionError:
                break
            except OverflowError:
                return True
            if not low <= size <= high:
                break
            undecided.update(polynomial.names if low < high else ())
        else:
            choices = sorted((ranges[x], x) for x in undecided if ranges[x][0] < ranges[x][1])
            if not choices or choices[0][0][0] > _BEYOND_ANY_SIZE:
                return True
            (low, high), name = choices[0]
            middle = 2 * low if high == math.inf else (low + high) // 2
            waiting += [ranges | {name: (middle + 1, high)}, ranges | {name: (low, middle)}]
    return True


def _range_of(polynomial: Polynomial, ranges: Mapping[str, Range]) -> Range:
    least = most = 0
    for factors, scale in polynomial.terms:
        low = high = scale
        for factor in factors:
            ends = ranges[factor] if isinstance(factor, str) else _range_of_call(factor, ranges)
            corners = [a * b if a and b else 0 for a in (low, high) for b in ends]
            low, high = min(corners), max(corners)
        least, most = least + low, most + high
    return least, most


def _range_of_call(call: Call, ranges: Mapping[str, Range]) -> Range:
    (a, b), (c, d) = _range_of(call.left, ranges), _range_of(call.right, ranges)
    if call.symbol in ("min", "max"):
        extreme = min if call.symbol == "min" else max
        return extreme(a, c), extreme(b, d)
    if c == d and (a == b or c == 0):
        value = a // c if call.symbol == "//" else a % c
        return value, value
    if c < 0:
        return _ANY
    corners = [_floor(x, y) for x in (a, b) for y in (max(c, 1), d)]
    if call.symbol == "//":
        return min(corners), max(corners)
    return (a % c, b % c) if c == d and min(corners) == max(corners) else (0, d - 1)


def _floor(dividend: Any, divisor: Any) -> Any:
    return dividend if abs(dividend) == math.inf else int(dividend // divisor)

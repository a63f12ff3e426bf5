"""Whether some equations over named dims, such as `a*b == 7` and `a + b == 4`, have a solution.

A name's size is an int of 0 or more. The question cannot be decided in general, so the answer is
"no" only where that is proven.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from .._meta.expressions import Call, Factors, Polynomial

MAX_STEPS = 5000
_BEYOND_ANY_SIZE = 2**64

# The least and the greatest value. Each is an int, or else infinite. The search makes many of
# these, so they are plain tuples.
_Range: TypeAlias = tuple[float, float]
# An equation whose right side is 0, as the coefficient of each product of names. The product of
# no names is the constant term.
_Coefficients: TypeAlias = dict[Factors, int]


class SizeEquation(NamedTuple):
    """`expression == size`."""

    expression: Polynomial
    size: int


@functools.lru_cache(maxsize=4096)
def may_hold(equations: tuple[SizeEquation, ...]) -> bool:
    return _passes_elimination(equations) and _passes_range_search(equations)


def _passes_elimination(equations: tuple[SizeEquation, ...]) -> bool:
    """Gaussian elimination over the integers, with each product of names as one unknown.

    It refutes `2*a + 2*b == 7`, for example, since 2 does not divide 7.
    """
    pivots: list[tuple[Factors, _Coefficients]] = []
    for expression, size in equations:
        row = dict((expression + -size).terms)
        for term, pivot_row in pivots:
            row = _eliminated(row, term, pivot_row)
        constant = row.get((), 0)
        unknowns = [term for term in row if term and row[term]]
        if not unknowns:
            if constant:
                return False
            continue
        if constant % math.gcd(*map(row.__getitem__, unknowns)):
            return False
        pivots.append((unknowns[0], row))
    return True


def _eliminated(row: _Coefficients, term: Factors, pivot_row: _Coefficients) -> _Coefficients:
    """A combination of both rows that lacks `term`."""
    coefficient = row.get(term)
    if not coefficient:
        return row
    combined = {}
    for other in row.keys() | pivot_row.keys():
        scaled = row.get(other, 0) * pivot_row[term]
        combined[other] = scaled - pivot_row.get(other, 0) * coefficient
    return combined


def _passes_range_search(equations: tuple[SizeEquation, ...]) -> bool:
    """Halves the names' ranges again and again, and drops each part that holds no solution."""
    everything: dict[str, _Range] = {}
    for expression, _ in equations:
        everything.update(dict.fromkeys(expression.names, (0, math.inf)))
    waiting = [everything]
    for _ in range(MAX_STEPS):
        if not waiting:
            return False
        ranges = waiting.pop()
        try:
            undecided = _undecided_names(equations, ranges)
        except OverflowError:
            return True
        if undecided is None:
            continue
        if not undecided:
            return True
        (low, high), name = min((ranges[name], name) for name in undecided)
        if low > _BEYOND_ANY_SIZE:
            return True
        middle = 2 * low if high == math.inf else (low + high) // 2
        waiting.append(ranges | {name: (middle + 1, high)})
        waiting.append(ranges | {name: (low, middle)})
    return True


def _undecided_names(
    equations: tuple[SizeEquation, ...], ranges: Mapping[str, _Range]
) -> set[str] | None:
    """The names whose ranges are worth halving, or `None` if `ranges` hold no solution."""
    names: set[str] = set()
    for expression, size in equations:
        try:
            low, high = _range_of(expression, ranges)
        except ZeroDivisionError:
            return None
        if not low <= size <= high:
            return None
        if low < high:
            names |= expression.names
    return {name for name in names if ranges[name][0] < ranges[name][1]}


def _range_of(polynomial: Polynomial, ranges: Mapping[str, _Range]) -> _Range:
    least: float = 0
    most: float = 0
    for factors, coefficient in polynomial.terms:
        term: _Range = (coefficient, coefficient)
        for factor in factors:
            if isinstance(factor, str):
                term = _range_of_product(term, ranges[factor])
            else:
                term = _range_of_product(term, _range_of_call(factor, ranges))
        least += term[0]
        most += term[1]
    return least, most


def _range_of_product(left: _Range, right: _Range) -> _Range:
    corners = []
    for a in left:
        for b in right:
            # Zero times infinity would be NaN.
            corners.append(a * b if a and b else 0)
    return min(corners), max(corners)


def _range_of_call(call: Call, ranges: Mapping[str, _Range]) -> _Range:
    left_low, left_high = _range_of(call.left, ranges)
    right_low, right_high = _range_of(call.right, ranges)
    if call.symbol == "min":
        return min(left_low, right_low), min(left_high, right_high)
    if call.symbol == "max":
        return max(left_low, right_low), max(left_high, right_high)

    is_quotient = call.symbol == "//"
    has_one_divisor = right_low == right_high
    if has_one_divisor and (left_low == left_high or right_low == 0):
        # A divisor of 0 raises here, which rules these ranges out.
        value = left_low // right_low if is_quotient else left_low % right_low
        return value, value
    if right_low < 0:
        return -math.inf, math.inf
    quotients = []
    for dividend in (left_low, left_high):
        for divisor in (max(right_low, 1), right_high):
            quotients.append(_floor_divide(dividend, divisor))
    if is_quotient:
        return min(quotients), max(quotients)
    if has_one_divisor and min(quotients) == max(quotients):
        # The remainder does not wrap around within the range.
        return left_low % right_low, left_high % right_low
    return 0, right_high - 1


def _floor_divide(dividend: float, divisor: float) -> float:
    if abs(dividend) == math.inf:
        return dividend
    return int(dividend // divisor)

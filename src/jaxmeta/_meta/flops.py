"""Counts of operations: a size, an expression over named dims, or `None` for unknown."""

import collections
import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

from .errors import MetaError
from .expressions import Polynomial, parse
from .shapes import Dim, as_dim, as_int, is_symbolic, is_variadic

Flops: TypeAlias = int | str | None


def as_flops(value: object) -> Flops:
    """`value` validated, in its normal form."""
    if value is None or isinstance(value, str) or is_symbolic(value):
        dim = as_dim(value)
        if dim is ... or is_variadic(dim):
            raise MetaError(f"flops is one number, and {value!r} stands for several")
        return dim
    count = as_int(value, "flops is an int, an expression or None")
    if count < 0:
        raise MetaError(f"flops cannot be negative, found {count}; None is an unknown count")
    return count


@functools.lru_cache(maxsize=4096)
def product(*factors: Dim) -> Flops:
    """The product of dims and counts. It is 0 if one of them is, even if another is unknown."""
    if 0 in factors:
        return 0
    if any(factor is None or is_variadic(factor) for factor in factors):
        return None
    return _sum_of_products([factors])


def total(counts: Iterable[Flops]) -> Flops:
    repeats = collections.Counter(counts)
    if None in repeats:
        return None
    return _sum_of_products(repeats.items())


def largest(counts: Iterable[Flops]) -> Flops:
    """The greatest count, as `max(...)` if that depends on the sizes of named dims."""
    distinct: set[int | str] = set()
    for count in counts:
        if count is None:
            return None
        distinct.add(count)
    try:
        candidates = []
        for count in distinct:
            if not any(_is_never_less(other, count) for other in distinct - {count}):
                candidates.append(count)
        if not candidates:
            return 0
        if len(candidates) == 1:
            return candidates[0]
        return as_flops(f"max({', '.join(sorted(map(str, candidates)))})")
    except MetaError:  # It is too long for an expression.
        return None


def _is_never_less(count: int | str, other: int | str) -> bool:
    """Whether `count` is sure to be at least `other`, whatever sizes the names have."""
    excess = _polynomial(count) + _polynomial(other) * -1
    for factors, scale in excess.terms:
        if scale <= 0 or not all(isinstance(factor, str) for factor in factors):
            return False
    return True


def _polynomial(count: int | str) -> Polynomial:
    return parse(count) if isinstance(count, str) else Polynomial.of(count)


def _sum_of_products(terms: Iterable[Iterable[Any]]) -> Flops:
    """The factors are known counts: ints, expressions or JAX's symbolic dims."""
    try:
        result: Polynomial | int = 0
        for factors in terms:
            term: Polynomial | int = 1
            for factor in factors:
                term *= parse(factor) if isinstance(factor, str) else factor
            result += term
        return as_flops(result if isinstance(result, int) else str(result))
    except MetaError:  # It is too long for an expression.
        return None

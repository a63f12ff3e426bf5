"""Counts of operations: a size, an expression over named dims, or `None` for unknown."""

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax

from .errors import MetaError
from .expressions import Polynomial, parse
from .shapes import Dim, as_dim, as_int, is_variadic

Flops: TypeAlias = int | str | None


def as_flops(value: object) -> Flops:
    """`value` validated, in its normal form."""
    if value is None or isinstance(value, str) or jax.export.is_symbolic_dim(value):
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
    """The product of dims and counts. Nothing, done an unknown number of times, is nothing."""
    if 0 in factors:
        return 0
    if any(factor is None or is_variadic(factor) for factor in factors):
        return None
    return _sum_of_products([factors])


def total(counts: Iterable[Flops]) -> Flops:
    repeats = collections.Counter(counts)
    return None if None in repeats else _sum_of_products(repeats.items())


def largest(counts: Iterable[Flops]) -> Flops:
    distinct = set(counts)
    if None in distinct:
        return None
    try:
        rivals = [x for x in distinct if not any(_covers(y, x) for y in distinct - {x})]
        if len(rivals) < 2:
            return rivals[0] if rivals else 0
        return as_flops(f"max({', '.join(sorted(map(str, rivals)))})")
    except MetaError:  # It is too long for an expression.
        return None


def _covers(count: Any, other: Any) -> bool:
    """Whether `count` is at least `other`, whatever sizes the names have."""
    excess = _polynomial(count) + _polynomial(other) * -1
    return all(
        scale > 0 and all(isinstance(factor, str) for factor in factors)
        for factors, scale in excess.terms
    )


def _polynomial(count: int | str) -> Polynomial:
    return parse(count) if isinstance(count, str) else Polynomial.of(count)


def _sum_of_products(terms: Iterable[Iterable[Any]]) -> Flops:
    try:
        value = sum(math.prod(parse(x) if isinstance(x, str) else x for x in row) for row in terms)
        return as_flops(value if isinstance(value, int) else str(value))
    except MetaError:  # It is too long for an expression.
        return None

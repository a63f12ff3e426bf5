"""The search for the largest size, on memory that follows a formula."""

import random

import pytest

import jaxmeta as jm
from jaxmeta._trace.memory.search import largest_size


class Multiples:
    name = "n"

    def __init__(self, unit):
        self.unit = unit

    def above(self, size):
        return (size // self.unit + 1) * self.unit

    def at_most(self, size):
        return size // self.unit * self.unit


def search(formula, limit, unit=1):
    """The size that is found, in units, and the sizes that were measured."""
    measured = []

    def measure(size):
        assert size % unit == 0
        measured.append(size // unit)
        return formula(size // unit)

    return largest_size(measure, Multiples(unit), unit, limit) // unit, measured


# The bytes for n units of `each` bytes, where the formula changes at `turn`; and the most compiles.
GROWTH = {
    "linear": (lambda n, each, turn: each * n, 5),
    "padded": (lambda n, each, turn: -(-each * n // 64) * 64, 6),
    "quadratic": (lambda n, each, turn: each * n + each // 20 * n * n, 6),
    "steeper later": (lambda n, each, turn: each // 100 * n + each * max(n, turn), 12),
    "flat at first": (lambda n, each, turn: each * max(n, turn), 14),
    "stairs": (lambda n, each, turn: each * -(-n // 128) * 128, 10),
    "cubic": (lambda n, each, turn: each * n**3, 30),
    "levelling off": (lambda n, each, turn: int(each * n**0.5), 40),
    "up and down": (lambda n, each, turn: each * n * (500 + n * 7919 % 101) // 500, 40),
}


@pytest.mark.parametrize("growth", GROWTH)
def test_the_size_fits_and_the_next_was_seen_not_to_in_few_compiles(growth):
    varying, most_compiles = GROWTH[growth]
    rng = random.Random(0)
    for _ in range(200):
        fixed, each, target = (int(10 ** rng.uniform(*span)) for span in [(2, 10), (2, 8), (0, 6)])
        turn = rng.randint(1, target)

        def formula(n, fixed=fixed, each=each, turn=turn):
            return fixed + varying(n, each, turn)

        limit = formula(target) + rng.randrange(each)
        size, measured = search(formula, limit, unit=rng.choice([1, 8, 256]))
        assert formula(size) <= limit < formula(size + 1)
        assert {size, size + 1} <= set(measured)
        assert len(set(measured)) == len(measured) <= most_compiles


def test_a_first_size_that_is_worse_than_the_second_does_not_end_the_search():
    assert search(lambda n: 1000 if n == 1 else 10 * n, limit=500)[0] == 50
    assert search(lambda n: 1000 * n, limit=500) == (1, [1, 2])


def test_sizes_without_figures_do_not_fit():
    size, measured = search(lambda n: n if n <= 700 else None, limit=10**6)
    assert size == 700
    assert len(measured) < 25


@pytest.mark.parametrize("formula", [lambda n: 5, lambda n: 10**6 - 10**6 // n])
def test_memory_that_never_reaches_the_limit_has_no_largest_size(formula):
    with pytest.raises(jm.MetaError, match="no largest size"):
        search(formula, limit=10**6)

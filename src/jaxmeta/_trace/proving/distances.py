"""How far one array is from another, whatever the order of its axes or of its elements."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from ..._meta.arrays import HostArray
from .rows import RowErrors, row_errors

# A mask is filled with a number at least this large. It would drown all else in a norm.
_MASK = 0.99e9
# Sorting brings even unrelated arrays close. So it counts as evidence only if it brings two arrays
# this many times closer than they are in order, where they are at least `_FAR` apart.
SORTING_GAIN = 100
_FAR = 0.1
# The cosine from which two arrays are taken to be in the same order.
_CORRELATED = 0.5
_MOST_ORDERS_OF_AXES = 720
_SKETCH_LENGTH = 48


def as_real(array: HostArray) -> HostArray:
    """The array in float32 or float64, whichever holds it. A complex number becomes two."""
    if jnp.issubdtype(array.dtype, np.complexfloating):
        return np.stack([array.real, array.imag], axis=-1)
    if jnp.issubdtype(array.dtype, np.floating) and array.itemsize <= 4:
        return array.astype(np.float32, copy=False)
    return array.astype(np.float64, copy=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Distance:
    """How a found array differs from an expected one of the same size, relative to that one."""

    # Element by element, in the best order of axes.
    in_order: float
    # With the elements of both sorted. It is never the larger of the two.
    in_any_order: float
    # The multiple of the expected array that is nearest to the found one, and what it leaves over.
    factor: float
    but_for_factor: float
    # Whether one shape is the other with its axes moved, split or merged.
    shapes_fit: bool
    rows: RowErrors | None

    @property
    def is_correlated(self) -> bool:
        return self.but_for_factor <= math.sqrt(1 - _CORRELATED**2)

    @property
    def is_reordered(self) -> bool:
        """Whether the order of the elements differs, so that only their sorted values compare."""
        if self.in_order <= _FAR:
            return False
        if self.in_order > SORTING_GAIN * self.in_any_order:
            return True
        return not (self.shapes_fit or self.is_correlated) and math.isfinite(self.in_any_order)

    @property
    def error(self) -> float:
        return self.in_any_order if self.is_reordered else self.in_order

    @property
    def remoteness(self) -> float:
        """For choosing among arrays: the least is that of the likeliest counterpart."""
        return SORTING_GAIN * self.in_any_order if self.is_reordered else self.in_order


def distance(expected: HostArray, found: HostArray) -> Distance:
    """Both are from `as_real`."""
    shape = expected.shape
    expected, found = np.squeeze(expected), np.squeeze(found)
    arrangements = [found.transpose(axes) for axes in _orders_of_axes(found.shape, expected.shape)]
    shapes_fit = bool(arrangements) or _is_regrouping(found.shape, expected.shape)
    if not arrangements:
        arrangements = [found.reshape(expected.shape)]
    fits = [_fit(expected, other) for other in arrangements]
    best = fits.index(min(fits))
    in_order, factor, but_for_factor = fits[best]
    rows = row_errors(expected.reshape(shape), arrangements[best].reshape(shape), in_order)
    in_any_order = in_order
    if in_order > _FAR:
        in_any_order, _, _ = _fit(np.sort(expected, axis=None), np.sort(found, axis=None))
    return Distance(in_order, in_any_order, factor, but_for_factor, shapes_fit, rows)


def _fit(expected: HostArray, found: HostArray) -> tuple[float, float, float]:
    """The relative error, the factor that fits best, and the relative error that it leaves."""
    wanted = np.asarray(expected, np.float64, order="C").ravel()
    got = np.asarray(found, np.float64, order="C").ravel()
    with np.errstate(all="ignore"):
        square = _dot(wanted, wanted)
        if not square < _MASK**2:
            kept = ~_are_masked_alike(wanted, got)
            wanted, got = wanted[kept], got[kept]
            square = _dot(wanted, wanted)
        if not 1e-200 < square < 1e200 and (largest := np.abs(wanted).max(initial=0)):
            wanted, got = wanted / largest, got / largest
            square = _dot(wanted, wanted)
        gap = got - wanted
        gap_square = _dot(gap, gap)
        if gap_square == 0:
            return 0.0, 1.0, 0.0
        if square == 0 or not math.isfinite(gap_square + square):
            return math.inf, 1.0, math.inf
        overlap = _dot(gap, wanted)
        left_over = max(0.0, gap_square - overlap * (overlap / square))
        found_square = _dot(got, got)
    but_for_factor = math.sqrt(left_over / found_square) if found_square else math.inf
    return math.sqrt(gap_square / square), 1 + overlap / square, but_for_factor


def _dot(a: HostArray, b: HostArray) -> float:
    # Not `a @ b`, whose threads would compete with JAX's.
    return float(np.einsum("i,i->", a, b))


def _are_masked_alike(a: HostArray, b: HostArray) -> HostArray:
    both_nan = np.isnan(a) & np.isnan(b)
    same_and_huge = (a == b) & (np.abs(a) >= _MASK)
    return np.asarray(both_nan | same_and_huge)


@functools.lru_cache(maxsize=256)
def _orders_of_axes(shape: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The transposes that give `shape` the `wanted` one."""

    def starting_with(chosen: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        if len(chosen) == len(wanted):
            yield chosen
            return
        for axis, size in enumerate(shape):
            if size == wanted[len(chosen)] and axis not in chosen:
                yield from starting_with((*chosen, axis))

    if sorted(shape) != sorted(wanted):
        return []
    return list(itertools.islice(starting_with(()), _MOST_ORDERS_OF_AXES))


def _is_regrouping(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether merging neighbouring axes of one shape gives the other."""
    ends_of_a = set(itertools.accumulate(a, operator.mul))
    ends_of_b = set(itertools.accumulate(b, operator.mul))
    return ends_of_a <= ends_of_b or ends_of_b <= ends_of_a


def sketch(array: HostArray) -> HostArray:
    """Two short rows that stand for an array: some of its elements, and its sorted values' means.

    The distance between the rows of two arrays estimates `in_order` and `in_any_order`.
    """
    elements = array.ravel()
    ordered = np.sort(elements)
    if not (ordered[0] > -_MASK and ordered[-1] < np.inf):
        elements = np.where((elements > -_MASK) & (elements < np.inf), elements, 0)
        ordered = np.sort(elements)
    positions, starts, lengths = _sketch_plan(len(elements))
    means = np.add.reduceat(ordered, starts, dtype=np.float64) / lengths
    return np.stack([elements[positions], means])


@functools.lru_cache(maxsize=256)
def _sketch_plan(size: int) -> tuple[HostArray, HostArray, HostArray]:
    length = min(size, _SKETCH_LENGTH)
    positions = np.random.default_rng(0).choice(size, length, replace=False)
    starts = np.arange(length) * size // length
    return positions, starts, np.diff(starts, append=size)


def estimates(expected: HostArray, found: HostArray) -> tuple[HostArray, HostArray]:
    """Estimates of `in_order` and of `in_any_order`, where either side is a stack of sketches."""
    with np.errstate(all="ignore"):
        gaps = np.linalg.norm(found - expected, axis=-1)
        relative = np.where(gaps == 0, 0, gaps / np.linalg.norm(expected, axis=-1))
    return relative[..., 0], relative[..., 1]


def estimates_but_for_factor(expected: HostArray, found: HostArray) -> tuple[HostArray, HostArray]:
    """The same, for the multiple of each found array that is nearest."""
    with np.errstate(all="ignore"):
        expected = expected / np.linalg.norm(expected, axis=-1, keepdims=True)
        found = found / np.linalg.norm(found, axis=-1, keepdims=True)
    in_order, in_any_order = estimates(expected, found)
    negated, _ = estimates(expected, -found)
    return np.minimum(in_order, negated), in_any_order

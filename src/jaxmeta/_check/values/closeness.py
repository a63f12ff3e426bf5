"""How far apart the values of two arrays are."""

import contextlib
import functools
import math
import numbers
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from ..._meta.dtypes import as_dtype, canonical_dtype, traits
from ..._meta.errors import MetaError, locating
from ..._meta.host import to_numpy
from ..._meta.settings import own_settings
from ..report import ExplainedMismatch, Mismatch
from .bits import MAGNIFICATION, is_tiny, magnified, widened
from .elements import Integer, Numbers, computable, count_true, first_true, format_index, numbers_of
from .pacing import Results


class Tolerance(NamedTuple):
    rtol: float = 0
    atol: float = 0


class LargestError(NamedTuple):
    """The largest absolute or relative error: its size, its index, and both values there."""

    size: Numbers
    place: Sequence[Integer]
    values: Sequence[Numbers]


class ValueDifference(NamedTuple):
    """How many elements of two arrays of numbers differ, and which differ most."""

    elements: Integer
    absolute: LargestError
    relative: LargestError


class _TextDifference(NamedTuple):
    """How many elements of two arrays of strings differ, and the first that does."""

    elements: Integer
    place: Sequence[Integer]
    expected: str
    found: str


def as_tolerance(rtol: object, atol: object) -> Tolerance:
    return Tolerance(_as_allowance("rtol", rtol), _as_allowance("atol", atol))


def _as_allowance(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a number, found {value!r}")
    if not 0 <= float(value) < math.inf:
        raise MetaError(f"{name} is finite and not negative, found {value}")
    return float(value)


def difference_between(
    xp: ModuleType, tolerance: Tolerance, expected: Numbers, found: Numbers
) -> ValueDifference | None:
    """With NumPy, `None` if nothing differs. Under `jit`, a difference of 0 elements says that."""
    kinds = {traits(as_dtype(expected)).kind, traits(as_dtype(found)).kind}
    expected = expected.astype(computable(as_dtype(expected)))
    found = found.astype(computable(as_dtype(found)))
    if kinds <= {"bool", "int"}:
        differs, distance = _compare_integers(xp, expected, found)
    else:
        working = _common_inexact_dtype(expected, found, is_complex="complex" in kinds)
        if xp is np:
            expected, found = expected.astype(working), found.astype(working)
            differs, distance = _compare_floats(np, tolerance, expected, found)
        else:
            expected, found = (widened(jnp.asarray(array), working) for array in (expected, found))
            return _float_difference_in_jax(tolerance, expected, found)
    if xp is np and not differs.any():
        return None

    if expected.dtype.kind in "fc":
        magnitude = xp.abs(expected)
    else:
        magnitude = xp.abs(expected.astype(distance.dtype))
    return ValueDifference(
        count_true(xp, differs),
        _largest(xp, differs, distance, expected, found),
        _largest(xp, differs, distance / magnitude, expected, found),
    )


def _float_difference_in_jax(
    tolerance: Tolerance, expected: jax.Array, found: jax.Array
) -> ValueDifference:
    """XLA takes subnormal numbers for zero, so pairs of tiny numbers are compared magnified."""
    are_tiny = is_tiny(expected) & is_tiny(found)
    left, right = (jnp.where(are_tiny, magnified(array), array) for array in (expected, found))
    differs, distance = _compare_floats(jnp, tolerance, left, right)
    if tolerance.atol:
        # Magnified, tiny numbers are less than 4 apart.
        magnified_tolerance = tolerance._replace(atol=min(tolerance.atol * MAGNIFICATION, 4))
        tiny_differ, _ = _compare_floats(jnp, magnified_tolerance, left, right)
        differs = jnp.where(are_tiny, tiny_differ, differs)
    true_distance = jnp.where(are_tiny, distance * (1 / MAGNIFICATION), distance)
    return ValueDifference(
        count_true(jnp, differs),
        _largest(jnp, differs, true_distance, expected, found),
        _largest(jnp, differs, distance / abs(left), expected, found),
    )


def _largest(xp: ModuleType, differs: Numbers, errors: Numbers, *arrays: Numbers) -> LargestError:
    # A NaN counts as the largest error, and an element that agrees as less than any.
    errors = xp.where(differs, xp.where(xp.isnan(errors), math.inf, errors), -1)
    size = errors.max()
    place, values = first_true(xp, errors == size, *arrays)
    return LargestError(size, place, values)


_difference_compiled = jax.jit(functools.partial(difference_between, jnp), static_argnums=0)


def _common_inexact_dtype(left: Numbers, right: Numbers, *, is_complex: bool) -> str:
    is_wide = False
    for dtype in (left.dtype, right.dtype):
        single_precision_bytes = 8 if dtype.kind == "c" else 4
        is_wide |= dtype.itemsize > single_precision_bytes
    if is_complex:
        return "complex128" if is_wide else "complex64"
    return "float64" if is_wide else "float32"


def _compare_floats(
    xp: ModuleType, tolerance: Tolerance, expected: Numbers, found: Numbers
) -> tuple[Numbers, Numbers]:
    """A mask of the elements that differ by more than the tolerance, and all the distances."""
    distance = xp.abs(expected - found)
    # Only a NaN is unequal to itself, and two NaNs agree.
    differs = (expected != found) & ((expected == expected) | (found == found))
    if any(tolerance):
        is_close = distance <= tolerance.atol + tolerance.rtol * xp.abs(expected)
        differs &= ~(is_close & xp.isfinite(distance))
    return differs, distance


def _compare_integers(xp: ModuleType, expected: Numbers, found: Numbers) -> tuple[Numbers, Numbers]:
    """An exact mask of the elements that differ, and their distances as floats."""
    width = max(expected.itemsize, found.itemsize)
    real = "float64" if xp is np or width == 8 else "float32"
    # No type holds both an int64 and a uint64, or every difference of two int64s. Between numbers
    # of one sign, the difference of their bits as unsigned integers is exact.
    expected_bits = expected.astype(f"{expected.dtype.kind}{width}").astype(f"u{width}")
    found_bits = found.astype(f"{found.dtype.kind}{width}").astype(f"u{width}")
    of_bits = xp.maximum(expected_bits, found_bits) - xp.minimum(expected_bits, found_bits)
    of_floats = abs(expected.astype(real) - found.astype(real))
    signs_differ = (expected < 0) != (found < 0)
    differs = signs_differ | (expected_bits != found_bits)
    return differs, xp.where(signs_differ, of_floats, of_bits.astype(real))


def merge_differences(
    first: ValueDifference | None, second: ValueDifference | None
) -> ValueDifference | None:
    """The difference of a tensor, from those of two parts of it."""
    if first is None or second is None:
        return first or second
    return ValueDifference(
        first.elements + second.elements,
        _larger(first.absolute, second.absolute),
        _larger(first.relative, second.relative),
    )


def _larger(first: LargestError, second: LargestError) -> LargestError:
    return second if second.size > first.size else first


def array_mismatches(
    pairs: Sequence[tuple[str, object, object]], tolerance: Tolerance
) -> list[ExplainedMismatch]:
    """Takes paths with expected and found arrays, and gives a mismatch for each pair that differs.

    All comparisons are started first, so that the devices are waited for as seldom as can be.
    """
    results: Results[ValueDifference | _TextDifference | None] = Results()
    sizes = []
    for path, expected_leaf, found_leaf in pairs:
        with locating(path):
            expected, found = numbers_of(expected_leaf), numbers_of(found_leaf)
            results.start(functools.partial(_start_comparing, tolerance), expected, found)
        sizes.append(_size_in_numbers(expected))
    mismatches = []
    for (path, _, _), difference, size in zip(pairs, results.fetch(), sizes, strict=True):
        if difference is None or not difference.elements:
            continue
        if isinstance(difference, _TextDifference):
            mismatches.append(_report_text_difference(path, difference, size))
        else:
            mismatches.append(report_difference(path, difference, size))
    return mismatches


def _comparable(array: Numbers) -> Numbers:
    if traits(as_dtype(array)).kind == "key":
        return jax.random.key_data(array)
    return array


def _size_in_numbers(array: Numbers) -> int:
    is_key = traits(as_dtype(array)).kind == "key"
    return array.size * array.dtype.itemsize // 4 if is_key else array.size


def _start_comparing(
    tolerance: Tolerance, expected: Numbers, found: Numbers
) -> ValueDifference | _TextDifference | None:
    """The difference, which devices may still be computing, or `None` if there can be none."""
    expected, found = _comparable(expected), _comparable(found)
    dtypes = as_dtype(expected), as_dtype(found)
    kinds = {traits(dtype).kind for dtype in dtypes}
    if expected.shape != found.shape or not expected.size or "float0" in kinds:
        return None
    if kinds == {"string"}:
        differs = np.asarray(expected != found)
        place, (expected_text, found_text) = first_true(np, differs, expected, found)
        return _TextDifference(count_true(np, differs), place, str(expected_text), str(found_text))
    if "string" in kinds:
        return None

    on_devices = [array for array in (found, expected) if isinstance(array, jax.Array)]
    if not on_devices:
        with np.errstate(all="ignore"):
            return difference_between(np, tolerance, expected, found)
    # The array that is spread over more devices stays where it is, and the other is moved to it.
    staying = max(on_devices, key=_reach)
    needs_x64 = any(canonical_dtype(dtype) is not dtype for dtype in dtypes)
    with own_settings(), jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
        difference: ValueDifference = _difference_compiled(
            tolerance, _moved(expected, staying.sharding), _moved(found, staying.sharding)
        )
    return difference


def _reach(array: jax.Array) -> tuple[bool, int, bool]:
    return not array.is_fully_addressable, array.sharding.num_devices, array.committed


def _moved(array: Numbers, sharding: Sharding) -> jax.Array:
    if isinstance(array, jax.Array) and array.sharding == sharding:
        return array
    if not sharding.is_fully_addressable and getattr(array, "is_fully_addressable", True):
        # `device_put` would gather the processes' copies, to see that they are equal.
        on_host = to_numpy(array)
        return jax.make_array_from_callback(
            array.shape, sharding, lambda index: on_host[index or ()]
        )
    moved: jax.Array = jax.device_put(array, sharding)
    return moved


def report_difference(path: str, difference: ValueDifference, size: int) -> ExplainedMismatch:
    """The mismatch of two arrays of `size` elements."""
    absolute, relative = difference.absolute, difference.relative
    # `[()]` gives NumPy's scalar, which prints with no more digits than its dtype has.
    expected, found = (np.asarray(value)[()] for value in absolute.values)
    if expected.dtype.kind in "iu":
        # `absolute.size` is a float, which would round a large distance.
        distance = f"{abs(int(expected) - int(found)):,}"
    else:
        # A subnormal distance comes from a device as 0.
        distance = f"{float(absolute.size) or abs(expected.item() - found.item()):.3g}"
    text = (
        f"{int(difference.elements):,} of {size:,} differ: "
        f"most by {distance}{format_index(absolute.place)} "
        f"(expected {expected!s}, found {found!s}), "
        f"and relatively by {float(relative.size):.3g}{format_index(relative.place)}"
    )
    return ExplainedMismatch(Mismatch(path, "values", expected.item(), found.item()), text)


def _report_text_difference(path: str, difference: _TextDifference, size: int) -> ExplainedMismatch:
    expected, found = str(difference.expected), str(difference.found)
    text = (
        f"{int(difference.elements):,} of {size:,} differ: first{format_index(difference.place)}, "
        f"expected {expected!r:.80}, found {found!r:.80}"
    )
    return ExplainedMismatch(Mismatch(path, "values", expected, found), text)

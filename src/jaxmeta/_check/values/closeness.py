"""How far apart the values of two arrays are."""

import contextlib
import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._meta.dtypes import as_dtype, canonical_dtype, traits
from ..._meta.errors import MetaError, locating
from ..._meta.settings import own_settings
from ..report import Mismatch
from .finding import computable, count_of, first_of, format_index, numbers_of


class Tolerance(NamedTuple):
    rtol: float = 0
    atol: float = 0


class LargestError(NamedTuple):
    """The largest difference of one kind, where it is, and both values there."""

    size: Any
    place: list[Any]
    values: list[Any]


class ValueDifference(NamedTuple):
    """How many elements differ, and the worst of them."""

    elements: Any
    absolute: LargestError
    relative: LargestError


def as_tolerance(rtol: Any, atol: Any) -> Tolerance:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} is a number, found {value!r}")
        if not 0 <= float(value) < math.inf:
            raise MetaError(f"{name} is finite and not negative, found {value}")
    return Tolerance(float(rtol), float(atol))


def difference_between(
    xp: Any, tolerance: Tolerance, expected: Any, found: Any
) -> ValueDifference | None:
    """On the host, `None` if there is none."""
    kinds = {traits(as_dtype(x)).kind for x in (expected, found)}
    a, b = (x.astype(computable(as_dtype(x))) for x in (expected, found))
    if kinds <= {"bool", "int"}:
        differs, distance = _between_integers(xp, a, b)
    else:
        is_wide = any(x.dtype.itemsize > (8 if x.dtype.kind == "c" else 4) for x in (a, b))
        working = (("float32", "float64"), ("complex64", "complex128"))["complex" in kinds][is_wide]
        a, b = a.astype(working), b.astype(working)
        distance = abs(a - b)
        differs = (a != b) & ((a == a) | (b == b))
        if any(tolerance):
            is_close = distance <= tolerance.atol + tolerance.rtol * abs(a)
            differs &= ~(is_close & xp.isfinite(distance))
    if xp is np and not differs.any():
        return None

    def worst(sizes: Any) -> LargestError:
        sizes = xp.where(differs, xp.where(xp.isnan(sizes), math.inf, sizes), -1)
        largest = sizes.max()
        return LargestError(largest, *first_of(xp, sizes == largest, a, b))

    magnitude = abs(a if a.dtype.kind in "fc" else a.astype(distance.dtype))
    return ValueDifference(count_of(xp, differs), worst(distance), worst(distance / magnitude))


def _between_integers(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Where they differ, exactly, and by about how much."""
    width = max(a.itemsize, b.itemsize)
    real = "float64" if xp is np or width == 8 else "float32"
    # As bits, which wrap, since no signed type holds both, or the difference.
    bits_a, bits_b = (x.astype(f"{x.dtype.kind}{width}").astype(f"u{width}") for x in (a, b))
    is_across = (a < 0) != (b < 0)
    near = (xp.maximum(bits_a, bits_b) - xp.minimum(bits_a, bits_b)).astype(real)
    return is_across | (bits_a != bits_b), xp.where(
        is_across, abs(a.astype(real) - b.astype(real)), near
    )


_gap_compiled = jax.jit(functools.partial(difference_between, jnp), static_argnums=0)


def gaps(
    pairs: Sequence[tuple[str, Any, Any]], tolerance: Tolerance
) -> Iterator[tuple[Mismatch, str]]:
    """For each path and two arrays of one shape, the mismatch and its words, if they differ."""
    found = []
    for path, *values in pairs:
        with locating(path):
            found.append(_start(tolerance, *map(numbers_of, values)))
    for (path, *_), (gap, size) in zip(pairs, jax.device_get(found), strict=True):
        if gap is not None and gap.elements:
            yield report_difference(path, gap, size)


def _start(tolerance: Tolerance, *arrays: Any) -> tuple[ValueDifference | None, int]:
    kinds = [traits(as_dtype(x)).kind for x in arrays]
    a, b = (
        jax.random.key_data(x) if kind == "key" else x
        for x, kind in zip(arrays, kinds, strict=True)
    )
    if a.shape != b.shape or not a.size or "float0" in kinds:
        return None, 0
    if "string" in kinds:
        return _between_texts(a, b) if kinds[0] == kinds[1] else None, a.size
    on_devices = [x for x in (b, a) if isinstance(x, jax.Array)]
    if not on_devices:
        with np.errstate(all="ignore"):
            return difference_between(np, tolerance, a, b), a.size
    is_wide = any(canonical_dtype(as_dtype(x)) is not as_dtype(x) for x in (a, b))
    # The side that is spread over more devices stays, and the other goes to it.
    home = max(on_devices, key=lambda x: (x.sharding.num_devices, x.committed)).sharding
    with own_settings(), jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        a, b = (
            x if getattr(x, "sharding", None) == home else jax.device_put(x, home) for x in (a, b)
        )
        return _gap_compiled(tolerance, a, b), a.size


def _between_texts(a: Any, b: Any) -> ValueDifference:
    differs = np.asarray(a != b)
    first = LargestError(None, *first_of(np, differs, a, b))
    return ValueDifference(count_of(np, differs), first, first)


def merge_differences(
    first: ValueDifference | None, second: ValueDifference | None
) -> ValueDifference | None:
    if first is None or second is None:
        return first or second
    worst = (max(pair, key=lambda x: x.size) for pair in zip(first[1:], second[1:], strict=True))
    return ValueDifference(first.elements + second.elements, *worst)


def report_difference(path: str, gap: ValueDifference, size: int) -> tuple[Mismatch, str]:
    worst = gap.absolute
    a, b = (np.asarray(value)[()] for value in worst.values)
    text = f"{int(gap.elements):,} of {size:,} differ: "
    if worst.size is None:
        text += f"first{format_index(worst.place)}, expected {str(a)!r:.80}, found {str(b)!r:.80}"
    else:
        distance = (
            f"{abs(int(a) - int(b)):,}" if a.dtype.kind in "iu" else f"{float(worst.size):.3g}"
        )
        text += f"most by {distance}{format_index(worst.place)} (expected {a!s}, found {b!s}), "
        text += (
            f"and relatively by {float(gap.relative.size):.3g}{format_index(gap.relative.place)}"
        )
    return Mismatch(path, "values", np.asarray(a).item(), np.asarray(b).item()), text

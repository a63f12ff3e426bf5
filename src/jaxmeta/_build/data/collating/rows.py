"""Turning one field's values into arrays of its dtype.

`_as_array` states the rules for one value. The other ways convert a whole column at once, which is
many times as quick, and give way to it for whatever they cannot vouch for.
"""

import contextlib
import itertools
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...._check.comparison import Comparison
from ...._meta.arrays import is_array
from ...._meta.dtypes import STRING, DType, dtype_name, traits
from ...._meta.errors import MetaError, located
from ...._meta.host import HostArray, fetch
from ...._meta.tensor import TensorMeta, known_dtype
from ...casting import cast_array, cast_checked
from ..inputs import compare_dtypes, given_data, is_castable
from ..shares import WHOLE
from .examples import GivenColumn

# One field's array for each example. They may be the rows of one array.
Column: TypeAlias = Sequence[HostArray] | HostArray
# Arrays of up to so many elements on average are joined, to be cast in one call.
MAX_JOINED_SIZE = 2**13


def as_arrays(path: str, meta: TensorMeta, column: GivenColumn) -> Column:
    """`meta` describes one example. Shapes are not checked here."""
    if isinstance(column, np.ndarray):
        return _as_array(path, meta, column)
    if not column:
        return []
    # After a failure, the loop below finds the example that is at fault.
    with contextlib.suppress(MetaError, TypeError):
        arrays = _all_at_once(path, meta, column)
        if arrays is not None:
            return arrays
    arrays = []
    for index, value in enumerate(column):
        try:
            arrays.append(_as_array(path, meta, value))
        except (MetaError, TypeError) as error:
            raise located(f"example {index}", error) from None
    return arrays


def _as_array(path: str, meta: TensorMeta, value: object) -> HostArray:
    dtype = known_dtype(meta)
    comparison = Comparison()
    try:
        if isinstance(value, bytes | bytearray | memoryview):
            value = _bytes_as_array(value, dtype)
        # An array of shape () counts as a number, as it does in a list.
        if traits(dtype).kind == "bool" or getattr(value, "shape", None) == ():
            return cast_checked(value, dtype)
        given = given_data(meta, value, WHOLE, cast=True)
        array = fetch(given.array)
    except (MetaError, TypeError) as error:
        raise located(path, error) from None
    # `np.array([])` is float64, whatever it would have held.
    if not array.size:
        return np.empty(array.shape, dtype)
    compare_dtypes(path, given, comparison)
    comparison.require()
    return array


def _bytes_as_array(data: bytes | bytearray | memoryview, dtype: DType) -> HostArray:
    array = np.asarray(memoryview(data))
    if array.dtype == np.uint8 and dtype != np.uint8:
        raise MetaError(
            f"bytes could be raw {dtype_name(dtype)}, or a number each; say which with "
            "np.frombuffer or list, or decode them"
        )
    return array


def _all_at_once(path: str, meta: TensorMeta, column: Sequence[Any]) -> Column | None:
    dtype, types = known_dtype(meta), set(map(type, column))
    if meta.ndim == 0:
        rows = _from_lists([column], dtype)
        return rows[0] if rows else None
    if types <= {list, tuple}:
        return _from_lists(column, dtype) if meta.ndim == 1 else None
    if types != {np.ndarray}:
        if not all(map(is_array, column)):
            return None
        column = list(map(fetch, column))

    dtypes = {array.dtype for array in column}
    if dtypes == {dtype} and dtype is not STRING:
        return column
    counts = [array.size for array in column]
    if len(dtypes) > 1 or sum(counts) > MAX_JOINED_SIZE * len(column):
        return None
    joined = np.concatenate(column, axis=None)
    joined = (
        cast_array(joined, dtype) if is_castable(joined, meta) else _as_array(path, meta, joined)
    )
    parts = _cut(joined, counts)
    if {array.ndim for array in column} == {1}:
        return parts
    return [part.reshape(array.shape) for part, array in zip(parts, column, strict=True)]


def _from_lists(rows: Sequence[Sequence[object]], dtype: DType) -> list[HostArray] | None:
    """Flat lists of numbers as arrays, or `None` if they are not that."""
    if dtype.kind in "iu" and dtype.isbuiltin == 1:
        # `struct` reads Python's ints faster than NumPy does, and refuses floats and overflows.
        with contextlib.suppress(struct.error, TypeError, OverflowError):
            arrays = []
            for row in rows:
                packed = struct.Struct(f"{len(row)}{dtype.char}").pack(*row)
                arrays.append(np.frombuffer(packed, dtype))
            return arrays
    joined = cast_checked(list(itertools.chain.from_iterable(rows)), dtype)
    return _cut(joined, list(map(len, rows))) if joined.ndim == 1 else None


def _cut(joined: HostArray, counts: Sequence[int]) -> list[HostArray]:
    starts = itertools.accumulate(counts, initial=0)
    return [joined[start:stop] for start, stop in itertools.pairwise(starts)]

"""Turning what `from_data` is given for one tensor into an array, whose shape may yet be open."""

import array
import dataclasses
import mmap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._check.comparison import Comparison
from ..._check.fields import differences
from ..._check.report import Mismatch
from ..._meta.arrays import LibraryArray, has_values, is_array, is_tensor
from ..._meta.dtypes import STRING, DType, allows_explicit_x64, as_dtype, canonical_dtype, traits
from ..._meta.errors import MetaError
from ..._meta.host import as_array, fetch, to_numpy
from ..._meta.paths import flatten_without_paths
from ..._meta.tensor import TensorMeta, known_dtype, meta_of
from ..casting import cast_array, cast_checked
from ..placing import BuiltArray
from . import raw_bytes
from .shares import ProcessShare


@dataclasses.dataclass(frozen=True)
class GivenData:
    """The data that a user gave for one tensor."""

    meta: TensorMeta
    share: ProcessShare  # the part of the tensor that it is
    array: BuiltArray  # the values, flat or in their shape, or else raw bytes as uint8
    is_raw: bool = False
    original: object = None  # what the result must share its memory with, under `copy=False`
    # The arrays that the data was, or had as rows. Numbers convert to the meta's dtype, but these
    # must have it already.
    typed_arrays: Sequence[LibraryArray] = ()


def given_data(meta: TensorMeta, data: Any, share: ProcessShare, *, cast: bool) -> GivenData:
    """`data` is a number, a sequence, an array of any library, or a buffer."""
    if _is_typed_buffer(data):
        data = np.asarray(data)
    if isinstance(data, bytes | bytearray | memoryview | mmap.mmap):
        return _given_bytes(meta, data, share)
    if is_tensor(data):
        if not has_values(data):
            raise TypeError(f"expected data, found the description {data}")
        if not is_array(data):
            data = as_array(data)  # a `Ref`, or another library's tensor

    original = data
    typed_arrays = _typed_arrays(data)
    if cast and any(is_castable(typed, meta) for typed in typed_arrays):
        # A row that is an array is cast by itself, since rows may differ in dtype.
        data = jax.tree.map(lambda row: _cast_if_castable(row, meta), data)
        typed_arrays = _typed_arrays(data)
    if not is_array(data) or not typed_arrays:
        dtype = known_dtype(meta)
        if traits(dtype).kind == "key":
            raise MetaError(
                "PRNG keys cannot be made from numbers; pass keys from jax.random, or their bytes"
            )
        data = cast_checked(data, dtype)
    if isinstance(data, np.ndarray):
        data = to_numpy(data)
    return GivenData(meta, share, data, original=original, typed_arrays=typed_arrays)


def compare_dtypes(path: str, given: GivenData, comparison: Comparison) -> None:
    """Counts the tensor as compared, and records each of its arrays' dtypes that is wrong."""
    comparison.total += 1
    one_of_each_dtype = {as_dtype(typed): typed for typed in given.typed_arrays}
    for typed in one_of_each_dtype.values():
        wanted, found = TensorMeta((), given.meta.dtype), meta_of(typed)
        for field, left, right, advice in differences(wanted, found, (None, typed), strict=False):
            if is_castable(typed, given.meta):
                advice = _advice_with_cast(advice, typed, known_dtype(given.meta))
            comparison.record(Mismatch(path, field, left, right), advice)


def _advice_with_cast(advice: str, typed: LibraryArray, dtype: DType) -> str:
    """The comparison's advice on a dtype, and `cast=True`, which casts on the host."""
    would_narrow = canonical_dtype(dtype) is not dtype and not allows_explicit_x64()
    if not advice or (isinstance(typed, jax.Array) and would_narrow):
        return "pass cast=True"
    return f"{advice}, or pass cast=True"


def _is_typed_buffer(data: object) -> bool:
    """Whether `data` is a buffer that has a dtype or a shape of its own, and so is no raw bytes."""
    if isinstance(data, memoryview):
        return data.format not in "Bc" or data.ndim != 1
    return isinstance(data, array.array)


def _given_bytes(
    meta: TensorMeta, data: bytes | bytearray | memoryview | mmap.mmap, share: ProcessShare
) -> GivenData:
    if memoryview(data).c_contiguous:
        buffer = original = np.frombuffer(data, np.uint8)
    else:
        buffer, original = np.frombuffer(bytes(data), np.uint8), None
    if meta.dtype is STRING:
        return GivenData(meta, share, raw_bytes.unpack_strings(buffer), original=original)
    return GivenData(meta, share, buffer, is_raw=True, original=original)


def _typed_arrays(data: object) -> list[LibraryArray]:
    if is_array(data):
        return [] if data.dtype == object else [data]
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    # NumPy's scalars in a list count as numbers.
    if not is_array(first) or first.ndim == 0:
        return []
    return list(filter(is_array, flatten_without_paths(data)[0]))


def is_castable(typed: LibraryArray, meta: TensorMeta) -> bool:
    """Whether `cast=True` converts an array, which it does within one kind of number."""
    source, target = as_dtype(typed), known_dtype(meta)
    kind = traits(source).kind
    if source is target or kind != traits(target).kind:
        return False
    if kind == "float":
        # Floats for a quantized tensor are likely real values, which need `quantize`, not a cast.
        return meta.quant is None
    return kind in ("int", "complex")


def _cast_if_castable(row: object, meta: TensorMeta) -> object:
    if is_array(row) and is_castable(row, meta):
        return cast_array(fetch(row), known_dtype(meta))
    return row

"""`to_bytes`."""

import numpy as np

from ..._check.checks import check
from ..._check.pairing import ComparedLeaf
from ..._meta.arrays import has_values, is_tensor
from ..._meta.dtypes import as_dtype, traits
from ..._meta.host import fetch
from ..._meta.tensor import TensorMeta, known_dtype
from ..._meta.value import is_value
from ..casting import cast_checked
from . import raw_bytes


def to_bytes(meta: TensorMeta, array: object) -> bytes:
    """An array's raw bytes, which `from_data` reads back.

    Args:
        meta: What `array` must match.
        array: A JAX, NumPy or PyTorch array.

    Returns:
        The elements, row-major, little-endian and packed with no gaps.

    Raises:
        MismatchError: `array` does not match `meta`.
        MetaError: It is a tracer, or other processes hold parts of it.

    >>> nibbles = jm.TensorMeta((3,), "int4")
    >>> jm.to_bytes(nibbles, jm.from_data(nibbles, [1, 2, 3])).hex()
    '2103'
    """
    if not isinstance(meta, TensorMeta):
        raise TypeError(f"to_bytes takes one TensorMeta, found {type(meta).__name__}")
    if is_value(array) or (is_tensor(array) and not has_values(array)):
        raise TypeError(f"expected an array, found the description {array}")
    check(meta, array)
    dtype = meta.dtype
    if dtype is None:
        dtype = known_dtype(ComparedLeaf("", array, True).meta)
    if not is_tensor(array):
        array = cast_checked(array, dtype)  # a Python scalar
    if traits(dtype).kind == "key":
        dtype = as_dtype(np.uint32)  # `fetch` gives a key's data
    return raw_bytes.pack(fetch(array), dtype)

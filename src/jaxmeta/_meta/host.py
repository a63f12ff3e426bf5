"""Arrays on the host: any library's as NumPy's, NumPy's as PyTorch's, and narrow ones packed."""

import collections
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .arrays import HostArray as HostArray
from .arrays import has_values, is_concrete, is_tensor, is_torch
from .dtypes import STRING, as_dtype, convert_dtype, traits
from .errors import MetaError

if TYPE_CHECKING:
    import torch

_PYTHON_SCALARS = frozenset([bool, int, float, complex, str])


def to_numpy(array: object) -> HostArray:
    """Any array or nested rows on the host, in its byte order, and in the same memory if it can be.

    Every user's array that is read on the host comes through here.
    """
    if isinstance(array, np.ma.MaskedArray) and np.ma.getmaskarray(array).any():
        raise MetaError("the array has masked values; say what they are with .filled(value)")
    if hasattr(getattr(array, "dtype", None), "na_object"):
        return as_text(np.asarray(array))
    if is_torch(array):
        return _from_torch(array)
    if _is_row(array):
        return _from_rows(array)
    if isinstance(array, jax.Ref):
        array = array[...]
    elif is_tensor(array) and not has_values(array):
        raise TypeError(f"expected an array, found the description {array}")
    found = np.asarray(jax.device_get(array) if is_concrete(array) else array)
    return found if found.dtype.isnative else found.astype(found.dtype.newbyteorder("="))


def _is_row(data: Any) -> bool:
    return isinstance(data, list | tuple | collections.deque | collections.UserList)


def _from_rows(rows: Any, dtype: Any = None) -> HostArray:
    rows = _with_numpy_rows(rows)
    try:
        return np.asarray(rows, dtype)
    except ValueError:
        _require_even(rows)
        raise


def _with_numpy_rows(rows: Any) -> Any:
    if _PYTHON_SCALARS.issuperset(map(type, rows)):
        return rows
    return [_with_numpy_rows(x) if _is_row(x) else _as_row(x) for x in rows]


def _as_row(item: Any) -> Any:
    return to_numpy(item)[()] if is_tensor(item) else item


def _require_even(rows: Any) -> None:
    def length(row: Any) -> str:
        has_length = _is_row(row) or isinstance(row, range) or np.ndim(row) > 0
        return f"has length {len(row)}" if has_length else "is a single value"

    level: list[tuple[list[int], Any]] = [([], rows)]
    while level and length(level[0][1]) != "is a single value":
        level = [([*index, at], item) for index, row in level for at, item in enumerate(row)]
        for index, row in level:
            if length(row) != length(level[0][1]):
                raise MetaError(
                    f"the values do not form an array: row {index} {length(row)}, and "
                    f"row {level[0][0]} {length(level[0][1])}; pad them to one length"
                ) from None


def _from_torch(array: Any) -> HostArray:
    import torch

    if array.is_meta:
        raise MetaError("a tensor on PyTorch's meta device has no values")
    if array.layout != torch.strided or array.is_nested:
        raise MetaError("the tensor is sparse or nested; make it a plain one, as .to_dense() does")
    tensor = array.detach().resolve_conj().resolve_neg().cpu()
    dtype = as_dtype(tensor)
    if dtype.isbuiltin == 1:
        return np.asarray(tensor.numpy())
    # PyTorch hands NumPy none of ml_dtypes' types, but it does hand over their bits.
    return np.asarray(tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype))


def fetch(array: object) -> HostArray:
    """`to_numpy` of an array that may be out of reach, or of PRNG keys, which give their data."""
    array = array[...] if isinstance(array, jax.Ref) else array
    if isinstance(array, jax.core.Tracer):
        raise MetaError("a tracer has no values to take to the host; call this outside jit")
    if is_concrete(array) and not (array.is_fully_addressable or array.is_fully_replicated):
        raise MetaError("other processes hold parts of this array; gather it first")
    is_key = traits(as_dtype(array)).kind == "key"
    return to_numpy(jax.random.key_data(array) if is_key else array)


def as_array(array: object) -> jax.Array | HostArray:
    """An argument as `jit` takes it rightly: JAX's own array, or NumPy's."""
    array = array[...] if isinstance(array, jax.Ref) else array
    return array if isinstance(array, jax.Array) else to_numpy(array)


def read_only(values: object) -> HostArray:
    array = np.array(values)
    # An array over `bytes` cannot be made writeable again.
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def as_text(value: object) -> HostArray:
    if isinstance(value, np.ma.MaskedArray):
        value = to_numpy(value)
    source = _from_rows(value, object) if _is_row(value) else np.asarray(value, dtype=object)
    for item in source.flat:
        if not isinstance(item, str):
            _require_even(source.tolist())
            raise MetaError(f"a string tensor holds str, found {item!r}")
    try:
        return source.astype(STRING)
    except (UnicodeError, TypeError):
        raise MetaError("a string holds a lone surrogate, which UTF-8 cannot encode") from None


def to_torch(array: HostArray) -> "torch.Tensor":
    """A tensor that shares the memory of `array`."""
    import torch

    bits = array if array.dtype.isbuiltin == 1 else array.view(f"int{8 * array.itemsize}")
    return torch.from_numpy(bits).view(convert_dtype(array.dtype, "torch"))


def pack_bits(elements: HostArray, bits: int) -> HostArray:
    """Elements of under 8 bits, one to a byte, as bytes that are filled from the low bits up."""
    stream = np.unpackbits(elements.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(stream, bitorder="little")


def unpack_bits(packed: HostArray, bits: int, count: int, skipped: int = 0) -> HostArray:
    """The reverse of `pack_bits`, for `count` elements behind some `skipped` bits."""
    if bits == 4:
        nibbles = np.stack([packed & 15, packed >> 4], axis=1).ravel()
        return nibbles[skipped // 4 :][:count]
    stream = np.unpackbits(packed, bitorder="little")[skipped:][: count * bits]
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little").ravel()


def require_bool_bytes(data: HostArray) -> None:
    if data.max(initial=0) > 1:
        raise MetaError(f"a bool's byte is 0 or 1, found {data.max()}")

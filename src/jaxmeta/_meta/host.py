"""Arrays on the host: any library's as NumPy's, NumPy's as PyTorch's, and narrow ones packed."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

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
    """Any library's array, or nested lists, as a NumPy array in this machine's byte order.

    It shares the array's memory if it can. Every user's array that is read on the host comes
    through here.
    """
    if isinstance(array, np.ma.MaskedArray) and np.ma.getmaskarray(array).any():
        raise MetaError("the array has masked values; say what they are with .filled(value)")
    if hasattr(getattr(array, "dtype", None), "na_object"):  # Strings that may have missing values.
        return as_text(np.asarray(array))
    if is_torch(array):
        return _from_torch(array)
    if _is_row(array):
        return _from_rows(array)
    if isinstance(array, jax.Ref):
        array = array[...]
    elif is_tensor(array) and not has_values(array):
        raise TypeError(f"expected an array, found the description {array}")
    if is_concrete(array):
        array = jax.device_get(array)
    on_host = np.asarray(array)
    if on_host.dtype.isnative:
        return on_host
    return on_host.astype(on_host.dtype.newbyteorder("="))


def _is_row(data: object) -> TypeGuard[Sequence[object]]:
    return isinstance(data, list | tuple | collections.deque | collections.UserList)


def _from_rows(rows: Sequence[object], dtype: type | None = None) -> HostArray:
    rows = _with_numpy_rows(rows)
    try:
        return np.asarray(rows, dtype)
    except ValueError:
        _require_even(rows)
        raise


def _with_numpy_rows(rows: Sequence[object]) -> Sequence[object]:
    """`rows`, with a NumPy array or scalar for each tensor in it, at any depth."""
    if _PYTHON_SCALARS.issuperset(map(type, rows)):
        return rows
    converted: list[object] = []
    for item in rows:
        if _is_row(item):
            converted.append(_with_numpy_rows(item))
        elif is_tensor(item):
            converted.append(to_numpy(item)[()])
        else:
            converted.append(item)
    return converted


def _require_even(rows: object) -> None:
    """Refuses ragged rows, and names the first two that differ."""
    # All the rows at one depth, each with its index.
    level: list[tuple[list[int], Any]] = [([], rows)]
    while level:
        first_index, first_row = level[0]
        expected = _length_of(first_row)
        for index, row in level:
            if _length_of(row) != expected:
                raise MetaError(
                    f"the values do not form an array: row {index} {_format_length(row)}, and "
                    f"row {first_index} {_format_length(first_row)}; pad them to one length"
                ) from None
        if expected is None:
            return
        deeper = []
        for index, row in level:
            for position, item in enumerate(row):
                deeper.append(([*index, position], item))
        level = deeper


def _length_of(row: Any) -> int | None:
    """The length of whatever NumPy takes for a row, or `None` for a single value."""
    if _is_row(row) or isinstance(row, range) or np.ndim(row) > 0:
        return len(row)
    return None


def _format_length(row: object) -> str:
    length = _length_of(row)
    return "is a single value" if length is None else f"has length {length}"


def _from_torch(array: "torch.Tensor") -> HostArray:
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
    """`to_numpy`, but PRNG keys give their data, and an array that is not all here is refused."""
    if isinstance(array, jax.Ref):
        array = array[...]
    if isinstance(array, jax.core.Tracer):
        raise MetaError("a tracer has no values to take to the host; call this outside jit")
    if is_concrete(array) and not (array.is_fully_addressable or array.is_fully_replicated):
        raise MetaError("other processes hold parts of this array; gather it first")
    if traits(as_dtype(array)).kind == "key" and isinstance(array, jax.Array):
        array = jax.random.key_data(array)
    return to_numpy(array)


def as_array(array: object) -> jax.Array | HostArray:
    """Any library's array as one that `jit` can take: JAX's own, or else NumPy's."""
    if isinstance(array, jax.Ref):
        array = array[...]
    if isinstance(array, jax.Array):
        return array
    return to_numpy(array)


def read_only(values: object) -> HostArray:
    array = np.array(values)
    # An array over `bytes` cannot be made writeable again.
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def as_text(value: object) -> HostArray:
    if isinstance(value, np.ma.MaskedArray):
        value = to_numpy(value)
    elif _is_row(value):
        value = _from_rows(value, object)
    source = np.asarray(value, dtype=object)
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

    bits = array
    if array.dtype.isbuiltin != 1:
        # PyTorch takes none of ml_dtypes' types from NumPy, but it does take their bits.
        bits = array.view(f"int{8 * array.itemsize}")
    return torch.from_numpy(bits).view(convert_dtype(array.dtype, "torch"))


def pack_bits(elements: HostArray, bits: int) -> HostArray:
    """Elements of under 8 bits, one to a byte, as bytes that are filled from the low bits up."""
    stream = np.unpackbits(elements.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(stream, bitorder="little")


def unpack_bits(packed: HostArray, bits: int, count: int, skipped: int = 0) -> HostArray:
    """The reverse of `pack_bits`, for `count` elements that start after `skipped` bits."""
    if bits == 4:
        nibbles = np.stack([packed & 15, packed >> 4], axis=1).ravel()
        return nibbles[skipped // 4 :][:count]
    stream = np.unpackbits(packed, bitorder="little")[skipped:][: count * bits]
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little").ravel()


def require_bool_bytes(data: HostArray) -> None:
    if data.max(initial=0) > 1:
        raise MetaError(f"a bool's byte is 0 or 1, found {data.max()}")

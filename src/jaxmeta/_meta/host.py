"""Arrays on the host: any library's as NumPy's, NumPy's as PyTorch's, and narrow ones packed."""

from typing import Any, TypeAlias

import jax
import numpy as np

from .arrays import is_concrete, is_torch
from .dtypes import STRING, as_dtype, convert_dtype, traits
from .errors import MetaError

HostArray: TypeAlias = np.ndarray[Any, Any]


def to_numpy(array: Any) -> HostArray:
    """`array` on the host, sharing its memory where it is there already."""
    if isinstance(array, np.ma.MaskedArray) and np.ma.getmaskarray(array).any():
        raise MetaError("the array has masked values; say what they are with .filled(value)")
    if hasattr(getattr(array, "dtype", None), "na_object"):
        return as_text(array)
    if not is_torch(array):
        return np.asarray(array)
    import torch

    if array.is_meta:
        raise MetaError("a tensor on PyTorch's meta device has no values")
    tensor = array.detach().resolve_conj().resolve_neg().cpu()
    dtype = as_dtype(tensor)
    if dtype.isbuiltin == 1:
        return np.asarray(tensor.numpy())
    # PyTorch hands NumPy none of ml_dtypes' types, but it does hand over their bits.
    return np.asarray(tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype))


def fetch(array: Any) -> HostArray:
    """`to_numpy` of an array that may be out of reach, or of PRNG keys, which give their data."""
    if isinstance(array, jax.core.Tracer):
        raise MetaError("a tracer has no values to take to the host; call this outside jit")
    if is_concrete(array) and not (array.is_fully_addressable or array.is_fully_replicated):
        raise MetaError("other processes hold parts of this array; gather it first")
    is_key = traits(as_dtype(array)).kind == "key"
    return to_numpy(jax.random.key_data(array) if is_key else array)


def as_text(value: Any) -> HostArray:
    source = np.asarray(value, dtype=object)
    for item in source.flat:
        if not isinstance(item, str):
            raise MetaError(f"a string tensor holds str, found {item!r}")
    try:
        return source.astype(STRING)
    except (UnicodeError, TypeError):
        raise MetaError("a string holds a lone surrogate, which UTF-8 cannot encode") from None


def to_torch(array: HostArray) -> Any:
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

"""Host arrays as bytes: row-major, little-endian, with no gaps between narrow elements."""

import itertools

import numpy as np

from ..._meta.dtypes import STRING, DType, traits
from ..._meta.errors import MetaError
from ..._meta.host import HostArray, pack_bits, require_bool_bytes, unpack_bits

# N strings are stored as N, then N + 1 offsets from the start of the buffer, then the UTF-8 text.
_INDEX = np.dtype("<i4")


def pack(array: HostArray, dtype: DType) -> bytes:
    if dtype is STRING:
        return _pack_strings(array)
    bits = traits(dtype).bits
    if bits == 0:  # float0
        return b""
    data = array.astype(dtype, copy=False).tobytes()
    if bits >= 8:
        return data
    return pack_bits(np.frombuffer(data, np.uint8), bits).tobytes()


def counts_in(nbytes: int, dtype: DType) -> range:
    """How many elements so many bytes may hold. Those of under 8 bits need not fill the last."""
    bits = traits(dtype).bits
    fewest = max((nbytes - 1) * 8 // bits + 1, 0)
    most = nbytes * 8 // bits
    return range(fewest, most + 1)


def unpack(buffer: HostArray, dtype: DType, count: int) -> HostArray:
    """`count` elements, flat, in the same memory if they are whole bytes."""
    row = traits(dtype)
    if row.kind == "float0":
        return np.zeros(count, dtype)
    if row.kind == "bool":
        require_bool_bytes(buffer)
    if row.bits < 8:
        buffer = unpack_bits(buffer, row.bits, count)
    return buffer.view(dtype)


def _pack_strings(array: HostArray) -> bytes:
    encoded = [text.encode() for text in array.ravel().tolist()]
    offsets = list(itertools.accumulate(map(len, encoded), initial=4 * (len(encoded) + 2)))
    if offsets[-1] > np.iinfo(_INDEX).max:
        raise MetaError(
            f"the strings take {offsets[-1]:,} bytes, but their int32 offsets cannot pass 2 GiB"
        )
    return np.array([len(encoded), *offsets], _INDEX).tobytes() + b"".join(encoded)


def unpack_strings(buffer: HostArray) -> HostArray:
    """The strings in a buffer, as a flat array."""
    count = int(buffer[:4].view(_INDEX)[0]) if len(buffer) >= 4 else 0
    start = 4 * (count + 2)
    if count < 0 or start > len(buffer):
        raise MetaError(
            f"{len(buffer):,} bytes cannot hold a count of {count:,} strings and their offsets"
        )
    offsets = buffer[4:start].view(_INDEX).astype(np.int64)
    if offsets[0] != start or offsets[-1] != len(buffer) or (np.diff(offsets) < 0).any():
        raise MetaError(
            f"the strings' offsets must rise from {start:,} to the length, {len(buffer):,}; "
            f"found {np.array2string(offsets, threshold=8)}"
        )
    data = buffer.tobytes()
    try:
        texts = [data[begin:end].decode() for begin, end in itertools.pairwise(offsets.tolist())]
    except UnicodeDecodeError as error:
        raise MetaError(f"a string is not UTF-8: {error}") from None
    return np.array(texts, STRING)

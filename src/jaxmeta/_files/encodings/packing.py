"""Codes of a few bits, packed along a tensor's last dim with the first in the lowest bits."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..._meta.dtypes import as_dtype
from ..._meta.host import HostArray, unpack_bits
from ..._meta.placement import Box
from .computed import OpenTensor


class Codes(NamedTuple):
    """What the codes stand for: `values` has a number for each of the 2**`bits` codes."""

    bits: int
    values: tuple[float, ...]


@functools.lru_cache(maxsize=32)
def integer_codes(bits: int, offset: int = 0) -> Codes:
    """Unsigned integers, from which `offset` is taken."""
    return Codes(bits, tuple(range(-offset, 2**bits - offset)))


@functools.lru_cache(maxsize=32)
def float_codes(dtype: str, bits: int) -> Codes:
    """The bit patterns of a float of up to 8 bits."""
    values = np.arange(2**bits, dtype=np.uint8).view(as_dtype(dtype)).astype(np.float32)
    return Codes(bits, tuple(values.tolist()))


E2M1 = float_codes("float4_e2m1fn", 4)


def unpack(words: OpenTensor, codes: Codes, box: Box, out: HostArray) -> None:
    """Fills `out` with the numbers in a box. Its last dim counts codes, and may cut a word."""
    word_bits = 8 * words.dtype.itemsize
    # The fewest codes that end where a word does: 8 of 4 bits in an int32, but 32 of 3 bits.
    unit = math.lcm(codes.bits, word_bits) // codes.bits
    start, stop = box[-1]
    first, end = start - start % unit, stop + -stop % unit
    word_range = first * codes.bits // word_bits, end * codes.bits // word_bits
    packed = words.read((*box[:-1], word_range))
    if (first, end) == (start, stop):
        look_up(packed, codes, out)
        return
    values = np.empty((*out.shape[:-1], end - first), np.float32)
    look_up(packed, codes, values)
    out[...] = values[..., start - first : stop - first]


def look_up(packed: HostArray, codes: Codes, out: HostArray) -> None:
    """Fills `out` with the number for each code in `packed`. Both are row-major."""
    data, numbers = packed.reshape(-1).view(np.uint8), out.reshape(-1)
    if 8 % codes.bits:
        numbers[:] = np.array(codes.values, np.float32)[unpack_bits(data, codes.bits, out.size)]
        return
    # A look-up costs the same whatever it finds, so each takes two bytes at once where it can.
    indices = data.view(np.uint16) if codes.bits == 8 and data.size % 2 == 0 else data
    table = _table(codes, 8 * indices.itemsize)
    # `take` would work on a copy of `out` in its default mode. No index is out of range.
    table.take(indices, out=numbers.view(table.dtype), mode="wrap")


@functools.lru_cache(maxsize=32)
def _table(codes: Codes, index_bits: int) -> HostArray:
    """For each index of that many bits, the float32s of all its codes as one element."""
    shifts = np.arange(0, index_bits, codes.bits)
    each_code = (np.arange(2**index_bits)[:, None] >> shifts) % 2**codes.bits
    numbers: HostArray = np.array(codes.values, np.float32)[each_code]
    nbytes = 4 * len(shifts)
    return numbers.view(f"u{nbytes}" if nbytes <= 8 else f"V{nbytes}").reshape(-1)


def as_float32(values: HostArray) -> HostArray:
    """NumPy casts floats of 16 bits one at a time, and these ways are about three times as fast."""
    widened: HostArray
    if values.dtype == np.float16:
        widened = _all_float16().take(values.view(np.uint16), mode="wrap")
    elif values.dtype == as_dtype("bfloat16"):
        widened = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    else:
        widened = values.astype(np.float32)
    return widened


@functools.cache
def _all_float16() -> HostArray:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)

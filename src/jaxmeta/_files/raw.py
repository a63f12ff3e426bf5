"""Tensors that lie in a file as they are: element after element, with no gaps."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._meta.dtypes import DType, traits
from .._meta.host import HostArray, require_bool_bytes, unpack_bits
from .._meta.placement import Box
from .errors import reading
from .file import ByteStream, File, read_exactly
from .source import Access, ReadBox


class RawTensor(NamedTuple):
    """`dtype` has the file's byte order."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: DType
    is_column_major: bool = False

    @property
    def access(self) -> Access:
        return self.file.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.file.open() as stream:
            yield lambda box, out: self.read_from(stream, box, out)

    def read_from(self, stream: ByteStream, box: Box, out: HostArray) -> None:
        if self.is_column_major:
            turned = np.empty(out.shape[::-1], out.dtype)
            by_rows = self._replace(shape=self.shape[::-1], is_column_major=False)
            by_rows.read_from(stream, box[::-1], turned)
            out[...] = turned.T
            return
        bits = traits(out.dtype).bits
        starts, length = runs_in(self.shape, box)
        rows = out.reshape(-1, length).view(np.uint8) if length else ()
        with reading(self.file.path):
            for start, row in zip(starts, rows, strict=False):
                first, skipped = divmod(start * bits, 8)
                packed = row if bits >= 8 else np.empty(-(-(skipped + length * bits) // 8), "u1")
                read_exactly(stream, self.offset + first, packed)
                if bits < 8:
                    row[:] = unpack_bits(packed, bits, length, skipped)
            if out.dtype == bool:
                require_bool_bytes(out.view(np.uint8))
        if not self.dtype.isnative:
            out.byteswap(inplace=True)


def runs_in(shape: tuple[int, ...], box: Box) -> tuple[Iterator[int], int]:
    """Where each unbroken run of a box starts in a row-major tensor, and the runs' length."""
    cut = len(shape)
    while cut and box[cut - 1] == (0, shape[cut - 1]):
        cut -= 1
    if not cut:
        return iter([0]), math.prod(shape)
    steps = [math.prod(shape[dim + 1 :]) for dim in range(cut)]
    (low, high), step = box[cut - 1], steps[-1]
    outer = [range(a * n, b * n, n) for (a, b), n in zip(box[: cut - 1], steps, strict=False)]
    return map(sum, itertools.product(*outer, [low * step])), (high - low) * step

"""Tensors that lie in a file as they are: element after element, with no gaps."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._meta.dtypes import DType, traits
from .._meta.host import HostArray, require_bool_bytes, unpack_bits
from .._meta.placement import Box, box_of
from .errors import reading
from .file import ByteStream, File, read_exactly
from .source import Access, ReadBox


class RawTensor(NamedTuple):
    """`offset` counts bytes from the file's start, and `dtype` has the file's byte order."""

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
            yield functools.partial(self.read_from, stream)

    def peek(self) -> HostArray:
        """All of a tiny tensor, for which no file should be downloaded."""
        values = np.empty(self.shape, self.dtype.newbyteorder("="))
        stream = io.BytesIO(self.file.read_range(self.offset, values.nbytes))
        self._replace(offset=0).read_from(stream, box_of((), self.shape), values)
        return values

    def read_from(self, stream: ByteStream, box: Box, out: HostArray) -> None:
        if self.is_column_major:
            transposed = np.empty(out.shape[::-1], out.dtype)
            by_rows = self._replace(shape=self.shape[::-1], is_column_major=False)
            by_rows.read_from(stream, box[::-1], transposed)
            out[...] = transposed.T
            return
        if out.size == 0:
            return
        bits = traits(out.dtype).bits
        starts, length = runs_in(self.shape, box)
        runs = out.reshape(-1, length).view(np.uint8)
        with reading(self.file.path):
            for start, run in zip(starts, runs, strict=True):
                if bits >= 8:
                    read_exactly(stream, self.offset + start * out.itemsize, run)
                else:
                    run[:] = self._read_packed(stream, start, length, bits)
            if out.dtype == bool:
                require_bool_bytes(out.view(np.uint8))
        if not self.dtype.isnative:
            out.byteswap(inplace=True)

    def _read_packed(self, stream: ByteStream, start: int, count: int, bits: int) -> HostArray:
        """Elements that share their bytes in the file, as one to a byte."""
        first_byte, skipped_bits = divmod(start * bits, 8)
        packed = np.empty(math.ceil((skipped_bits + count * bits) / 8), np.uint8)
        read_exactly(stream, self.offset + first_byte, packed)
        return unpack_bits(packed, bits, count, skipped_bits)


def runs_in(shape: tuple[int, ...], box: Box) -> tuple[Iterator[int], int]:
    """Where each unbroken run of a box starts in a row-major tensor, and the runs' length.

    Both count elements. Rows 1 and 2 of a [4,6] tensor are one run of 12 that starts at 6.
    Columns 1 and 2 are four runs of 2, which start at 1, 7, 13 and 19.
    """
    # A run goes through the last dims that the box has whole, and along the dim before those.
    run_dim = len(shape) - 1
    while run_dim >= 0 and box[run_dim] == (0, shape[run_dim]):
        run_dim -= 1
    if run_dim < 0:
        return iter([0]), math.prod(shape)
    outer_offsets = []
    for dim in range(run_dim):
        start, stop = box[dim]
        stride = math.prod(shape[dim + 1 :])
        outer_offsets.append(range(start * stride, stop * stride, stride))
    start, stop = box[run_dim]
    stride = math.prod(shape[run_dim + 1 :])
    return map(sum, itertools.product(*outer_offsets, [start * stride])), (stop - start) * stride

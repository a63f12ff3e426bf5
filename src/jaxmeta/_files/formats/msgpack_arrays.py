"""The values of an array in a Flax msgpack file, whose bytes may lie in several chunks."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._meta.dtypes import DType, traits
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..file import ByteStream, LocalFile
from ..raw import RawTensor
from ..source import Access, ReadBox


class FileExtent(NamedTuple):
    offset: int
    length: int


class FlaxArray(NamedTuple):
    """Its row-major bytes are those of `extents`, one after another."""

    file: LocalFile
    shape: tuple[int, ...]
    dtype: DType | None
    extents: Sequence[FileExtent]

    @property
    def access(self) -> Access:
        return self.file.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.file.open() as stream:
            yield functools.partial(self._read, _ConcatenatedStream(stream, self.extents))

    def _read(self, stream: ByteStream, box: Box, out: HostArray) -> None:
        # Flax gives each element of under 8 bits a byte of its own, so there is nothing to unpack.
        if traits(out.dtype).bits < 8:
            out = out.view(np.uint8)
        RawTensor(self.file, 0, self.shape, out.dtype).read_from(stream, box, out)


class _ConcatenatedStream:
    """Some extents of a file, read as if they were one file. A read stops at the end of each."""

    def __init__(self, stream: ByteStream, extents: Sequence[FileExtent]) -> None:
        self._stream = stream
        self._extents = extents
        self._ends = list(itertools.accumulate(extent.length for extent in extents))
        self._position = 0

    def seek(self, position: int) -> None:
        self._position = position

    def readinto(self, out: memoryview) -> int:
        index = bisect.bisect_right(self._ends, self._position)
        extent = self._extents[index]
        remaining = self._ends[index] - self._position
        self._stream.seek(extent.offset + extent.length - remaining)
        count = self._stream.readinto(out[:remaining]) or 0
        self._position += count
        return count

"""Tensors that lie in a file as they are: element after element, with no gaps."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._meta.dtypes import traits
from .._meta.errors import ReadError
from .._meta.host import HostArray, require_bool_bytes, unpack_bits
from .._meta.placement import Box
from .opening import reading
from .stored import ReadPart


class SeenFile:
    """A file as it was when its header was read. Offsets from then fit no later version of it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._seen = self.path.stat()

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with reading(self.path):
            file = self.path.open("rb", buffering=0)
        with file:
            yield file
            self.require_unchanged(os.fstat(file.fileno()))

    def require_unchanged(self, now: os.stat_result) -> None:
        if (now.st_size, now.st_mtime_ns) != (self._seen.st_size, self._seen.st_mtime_ns):
            with reading(self.path):
                how = "shrank" if now.st_size < self._seen.st_size else "changed"
                raise ReadError(f"it {how} while it was being read")


class RawTensor(NamedTuple):
    """`dtype` has the file's byte order."""

    file: SeenFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_column_major: bool = False

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadPart]:
        with self.file.open() as stream:
            yield lambda box, out: self.read_from(stream, box, out)

    def read_from(self, stream: Any, box: Box, out: HostArray) -> None:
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


def read_exactly(stream: Any, offset: int, out: HostArray) -> None:
    stream.seek(offset)
    rest = memoryview(out.data)
    while rest:
        count = stream.readinto(rest)
        if not count:
            raise ReadError("it shrank while it was being read")
        rest = rest[count:]

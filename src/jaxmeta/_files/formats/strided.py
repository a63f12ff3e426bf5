"""Tensors that lie in a file with any strides: transposed, sliced or broadcast."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._meta.host import HostArray, require_bool_bytes
from ..._meta.placement import Box
from ..errors import reading
from ..file import LocalFile
from ..source import Access, ReadBox

# Mapped pages count as the process's memory, so no more than this is mapped at once.
_WINDOW_BYTES = 2**23


class StridedTensor(NamedTuple):
    """`strides` count bytes, and none is negative."""

    file: LocalFile
    offset: int
    strides: tuple[int, ...]

    @property
    def access(self) -> Access:
        return self.file.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.file.open() as stream:
            yield functools.partial(self._read, stream)

    def _read(self, stream: io.FileIO, box: Box, out: HostArray) -> None:
        # If the file has shrunk, touching a mapped page past its end would end the process.
        self.file.require_unchanged(os.fstat(stream.fileno()))
        offset = self.offset
        for (start, _), stride in zip(box, self.strides, strict=True):
            offset += start * stride
        with reading(self.file.path):
            if out.size:
                self._copy(stream, offset, out.view(f"V{out.itemsize}"))
            if out.dtype == bool:
                require_bool_bytes(out.view(np.uint8))

    def _copy(self, stream: io.FileIO, offset: int, out: HostArray) -> None:
        """Fills `out` from one mapped window, or else halves it along the axis that spans most."""
        spans = [(size - 1) * stride for size, stride in zip(out.shape, self.strides, strict=True)]
        if sum(spans) < _WINDOW_BYTES:
            window = np.memmap(stream, np.uint8, "r", offset, (sum(spans) + out.itemsize,))
            out[...] = np.ndarray(out.shape, out.dtype, window, strides=self.strides)
            return
        axis = spans.index(max(spans))
        half = out.shape[axis] // 2
        first_half, second_half = np.split(out, [half], axis)
        self._copy(stream, offset, first_half)
        self._copy(stream, offset + half * self.strides[axis], second_half)

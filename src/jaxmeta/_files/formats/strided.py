"""Tensors that lie in a file with any strides: transposed, sliced or broadcast."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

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

            def read(box: Box, out: HostArray) -> None:
                # Touching a mapped page that the file has lost would end the process.
                self.file.require_unchanged(os.fstat(stream.fileno()))
                skipped = sum(low * step for (low, _), step in zip(box, self.strides, strict=True))
                with reading(self.file.path):
                    if out.size:
                        self._copy(stream, self.offset + skipped, out.view(f"V{out.itemsize}"))
                    if out.dtype == bool:
                        require_bool_bytes(out.view(np.uint8))

            yield read

    def _copy(self, stream: Any, start: int, out: HostArray) -> None:
        reaches = [(size - 1) * step for size, step in zip(out.shape, self.strides, strict=True)]
        if sum(reaches) < _WINDOW_BYTES:
            window = np.memmap(stream, np.uint8, "r", start, (sum(reaches) + out.itemsize,))
            out[...] = np.ndarray(out.shape, out.dtype, window, strides=self.strides)
            return
        axis = reaches.index(max(reaches))
        half = out.shape[axis] // 2
        first, second = np.split(out, [half], axis)
        self._copy(stream, start, first)
        self._copy(stream, start + half * self.strides[axis], second)

"""Tensors whose values came into memory when their file was opened."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..._meta.host import HostArray, to_numpy
from ..._meta.placement import Box
from ..source import RANDOM, Access, ReadBox

if TYPE_CHECKING:
    from torch import Tensor


class PreloadedTensor(NamedTuple):
    """A saved number, or an array that the format's own library could only read whole."""

    array: "HostArray | Tensor"

    @property
    def access(self) -> Access:
        return RANDOM

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        yield self._read

    def _read(self, box: Box, out: HostArray) -> None:
        slices = tuple(slice(start, stop) for start, stop in box)
        out[...] = to_numpy(self.array[slices])

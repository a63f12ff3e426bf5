"""The values of a tensor in a graph's file, which are checked and read only when asked for."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...._meta.dtypes import BY_NAME, STRING, packed_bytes
from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...._meta.placement import Box
from ...._meta.tensor import TensorMeta
from ...errors import reading
from ...file import LocalFile
from ...raw import RawTensor
from ...source import RANDOM, SEQUENTIAL, Access, ReadBox

# A shape, or the pads for one, has no more elements than this.
_LONGEST_SHAPE = 64


def is_loadable(meta: TensorMeta) -> bool:
    return meta.is_static and meta.dtype is not None and meta.dtype is not STRING


def is_shape_like(meta: TensorMeta, *dtypes: str) -> bool:
    """Whether it is a short list of such integers, as a graph has for its shapes and axes."""
    is_short = meta.is_static and meta.ndim == 1 and meta.size <= _LONGEST_SHAPE
    return is_short and any(meta.dtype is BY_NAME[name] for name in dtypes)


class Located(NamedTuple):
    """Raw elements. `locate` gives their file, their offset and how many bytes they are given."""

    path: Path
    meta: TensorMeta
    locate: Callable[[], tuple[LocalFile, int, int]]

    @property
    def access(self) -> Access:
        return RANDOM

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        shape: Any = self.meta.shape
        with reading(self.path):
            file, offset, length = self.locate()
            if length != (needed := packed_bytes(self.meta.size, self.meta.dtype)):
                raise ReadError(f"{self.meta} takes {needed:,} bytes, and is given {length:,}")
        with RawTensor(file, offset, shape, self.meta.dtype).open() as read:
            yield read


class Decoded(NamedTuple):
    """Elements in an encoding that the format's library turns into a whole array."""

    path: Path
    meta: TensorMeta
    decode: Callable[[], HostArray]

    @property
    def access(self) -> Access:
        return SEQUENTIAL

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with reading(self.path):
            try:
                values = self.decode()
                if (values.shape, values.dtype) != (self.meta.shape, self.meta.dtype):
                    raise ValueError(f"they come to {values.dtype}{list(values.shape)}")
            except ReadError:
                raise
            except (ValueError, TypeError, LookupError) as error:
                raise ReadError(f"the values of {self.meta} are damaged: {error}") from None

        def read(box: Box, out: HostArray) -> None:
            out[...] = values[tuple(slice(*span) for span in box)]

        yield read

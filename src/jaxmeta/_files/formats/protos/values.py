"""The values of a tensor in a graph's file, which are checked and read only when asked for."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...._meta.dtypes import BY_NAME, STRING, packed_bytes
from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...._meta.placement import Box
from ...._meta.shapes import static
from ...._meta.tensor import TensorMeta, known_dtype
from ...errors import reading
from ...file import LocalFile
from ...raw import RawTensor
from ...source import RANDOM, SEQUENTIAL, Access, ReadBox

# A constant that holds a shape, or the padding for one, has at most this many elements.
_LONGEST_SHAPE = 64


def is_loadable(meta: TensorMeta) -> bool:
    return meta.is_static and meta.dtype is not None and meta.dtype is not STRING


def is_shape_like(meta: TensorMeta, *dtypes: str) -> bool:
    """Whether it is a short vector of one of `dtypes`, as a graph's shapes and axes are."""
    is_short = meta.is_static and meta.ndim == 1 and meta.size <= _LONGEST_SHAPE
    return is_short and any(meta.dtype is BY_NAME[name] for name in dtypes)


class FileRegion(NamedTuple):
    file: LocalFile
    offset: int
    length: int


class LazyRawTensor(NamedTuple):
    """A `RawTensor` that is located only when it is opened, since its file may be another one.

    So a model can be described without its external weights. `path` is the model's.
    """

    path: Path
    meta: TensorMeta
    locate: Callable[[], FileRegion]

    @property
    def access(self) -> Access:
        return RANDOM

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        dtype = known_dtype(self.meta)
        with reading(self.path):
            region = self.locate()
            needed = packed_bytes(self.meta.size, dtype)
            if region.length != needed:
                raise ReadError(
                    f"{self.meta} takes {needed:,} bytes, but the file has {region.length:,} for it"
                )
        with RawTensor(region.file, region.offset, static(self.meta.shape), dtype).open() as read:
            yield read


class LibraryDecodedTensor(NamedTuple):
    """A tensor that ONNX or TensorFlow must decode whole, before a box of it can be read."""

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
                if values.shape != self.meta.shape or values.dtype != self.meta.dtype:
                    raise ValueError(f"they decode to {values.dtype}{list(values.shape)}")
            except ReadError:
                raise
            except (ValueError, TypeError, LookupError) as error:
                raise ReadError(f"the values of {self.meta} are damaged: {error}") from None

        def read(box: Box, out: HostArray) -> None:
            out[...] = values[tuple(slice(start, stop) for start, stop in box)]

        yield read

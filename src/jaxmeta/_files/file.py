"""`File`: bytes that can be read at any offset, and `LocalFile`, which has them on a disk."""

import contextlib
import io
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np

from .._meta.errors import ReadError
from .._meta.host import HostArray
from .errors import reading
from .source import RANDOM, Access


class ByteStream(Protocol):
    """What reading needs of an open file. `readinto` may fill less than it is given."""

    def seek(self, offset: int, /) -> object: ...

    def readinto(self, out: memoryview, /) -> int | None: ...


class File(Protocol):
    """One version of a file: the one that was there when this object was made.

    Offsets from its header fit no later version, so `open` raises if the file has changed by the
    time that the stream is closed.
    """

    @property
    def path(self) -> Path | str:
        """What messages call it."""

    @property
    def size(self) -> int: ...

    @property
    def access(self) -> Access: ...

    def open(self) -> AbstractContextManager[ByteStream]: ...


class LocalFile:
    access = RANDOM

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._seen = self.path.stat()
        self.size = self._seen.st_size

    @contextlib.contextmanager
    def open(self) -> Iterator[io.FileIO]:
        with reading(self.path):
            stream = io.FileIO(self.path)
        with stream:
            yield stream
            self.require_unchanged(os.fstat(stream.fileno()))

    def require_unchanged(self, now: os.stat_result) -> None:
        if (now.st_size, now.st_mtime_ns) != (self._seen.st_size, self._seen.st_mtime_ns):
            with reading(self.path):
                how = "shrank" if now.st_size < self._seen.st_size else "changed"
                raise ReadError(f"it {how} while it was being read")


def read_exactly(stream: ByteStream, offset: int, out: HostArray) -> None:
    stream.seek(offset)
    rest = memoryview(out.data)
    while rest:
        count = stream.readinto(rest)
        if not count:
            raise ReadError("it shrank while it was being read")
        rest = rest[count:]


def read_bytes(stream: ByteStream, offset: int, count: int) -> bytes:
    out = np.empty(count, np.uint8)
    read_exactly(stream, offset, out)
    return out.tobytes()

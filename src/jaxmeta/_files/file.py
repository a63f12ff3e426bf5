"""`File`: bytes that can be read at any offset, and `LocalFile`, which has them on a disk."""

import contextlib
import io
import os
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np

from .._meta.errors import ReadError, format_bytes
from .._meta.host import HostArray
from .errors import reading
from .source import RANDOM, Access

_LFS_POINTER = b"version https://git-lfs"
# Linux gives one time to all the files that are written within a tick of its clock.
_TICK_NANOSECONDS = 20_000_000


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

    def read_range(self, offset: int, count: int) -> bytes:
        """A few of its bytes, or fewer if it ends first. This downloads no file."""

    def open(self) -> AbstractContextManager[ByteStream]: ...


class LocalFile:
    access = RANDOM

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise ReadError("it is not a regular file")
        # NFS asks its server afresh only when a file is opened.
        with io.FileIO(self.path) as stream:
            self._seen = os.fstat(stream.fileno())
        self._was_just_written = abs(time.time_ns() - self._seen.st_ctime_ns) < _TICK_NANOSECONDS
        self.size = self._seen.st_size

    def read_range(self, offset: int, count: int) -> bytes:
        with self.open() as stream:
            return read_bytes(stream, offset, min(count, self.size - offset))

    @contextlib.contextmanager
    def open(self) -> Iterator[io.FileIO]:
        with reading(self.path):
            stream = io.FileIO(self.path)
        with stream:
            yield stream
            self.require_unchanged(os.fstat(stream.fileno()))

    def require_unchanged(self, now: os.stat_result) -> None:
        if self._has_changed(now):
            with reading(self.path):
                how = "shrank" if now.st_size < self._seen.st_size else "changed"
                raise ReadError(f"it {how} while it was being read")

    def _has_changed(self, now: os.stat_result) -> bool:
        """A copy may keep the size and the time of modification. Nobody can set the `ctime`."""
        seen = self._seen
        if (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns):
            return True
        has_new_ctime = now.st_ctime_ns != seen.st_ctime_ns
        if now.st_ino != seen.st_ino:
            # gcsfuse and sshfs may give a new number to a file that they had forgotten.
            return has_new_ctime or self._was_just_written
        # A new mode, owner or link moves the `ctime` too, and leaves the content.
        return has_new_ctime and _attributes_in(now) == _attributes_in(seen)


def _attributes_in(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is a str or a Path, found {type(path).__name__}")


def as_local_path(path: str | os.PathLike[str]) -> Path:
    require_path(path)
    return Path(os.path.expanduser(path))


def require_content(file: File, max_bytes: int | None = None) -> None:
    """Refuses a file that can hold no model, whatever its format."""
    if file.size == 0:
        raise ReadError("the file is empty")
    if max_bytes is not None and file.size > max_bytes:
        raise ReadError(
            f"it has {format_bytes(file.size)}, and the limit is {format_bytes(max_bytes)}"
        )
    if file.read_range(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise ReadError("it is a Git LFS pointer, and not the file; run git lfs pull")


def require_file(path: Path, max_bytes: int | None = None) -> None:
    require_content(LocalFile(path), max_bytes)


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

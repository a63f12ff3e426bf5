"""The `Sink` of a folder on this machine, or on a mount such as NFS or gcsfuse."""

import contextlib
import errno
import io
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from .sink import Kind

if sys.platform != "win32":
    import fcntl

WRITE_BACK_BYTES = 2**22
# What a file system answers if it lacks a feature, or keeps it from this user.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EACCES, errno.EPERM)


class DiskSink:
    renames = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unflushed: set[Path] = set()

    def address_of(self, name: str) -> str:
        return str(self._folder / name)

    def kind_of(self, name: str) -> Kind | None:
        path = self._folder / name
        if path.is_dir():
            return "folder"
        return "file" if os.path.lexists(path) else None

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self._folder))
        except FileNotFoundError:
            return set()

    def read(self, name: str) -> bytes | None:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def make_folder(self) -> None:
        self._make(self._folder)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator["_DiskStream"]:
        with (self._folder / name).open("xb") as file:
            yield _DiskStream(file)
            file.flush()
            # Only here, since gcsfuse uploads the whole file each time.
            os.fsync(file.fileno())

    def put(self, name: str, data: bytes, temporary: str) -> None:
        with self.create(temporary) as stream:
            stream.write(memoryview(data))
        self.copy_mode(name, temporary)
        self._make((self._folder / name).parent)
        self.move(temporary, name)

    def put_new(self, name: str, data: bytes) -> bool:
        try:
            with (self._folder / name).open("xb") as file:
                file.write(data)
        except FileExistsError:
            return False
        except OSError as error:
            # Room is made only by a save that holds the lock.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.kind_of(name):
                raise
        return True

    def can_move(self, temporary: str) -> bool:
        return True

    def move(self, source: str, target: str) -> None:
        os.replace(self._folder / source, self._folder / target)
        self._unflushed.add((self._folder / target).parent)

    def link(self, source: str, target: str) -> bool:
        try:
            os.link(self._folder / source, self._folder / target)
        except OSError:
            return False
        return True

    def copy_mode(self, source: str, target: str) -> None:
        with contextlib.suppress(OSError):
            shutil.copymode(self._folder / source, self._folder / target)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def remove_folder(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def flush(self) -> None:
        for folder in {self._folder, *self._unflushed}:
            with _where_supported(), contextlib.ExitStack() as stack:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                os.fsync(descriptor)
        self._unflushed.clear()

    @contextlib.contextmanager
    def reserve(self, name: str) -> Iterator[bool]:
        if sys.platform == "win32":
            yield False
            return
        path, is_locked = self._folder / name, False
        with path.open("ab") as file:
            try:
                with _where_supported():
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # The save that held it until now has removed it, and a third may have begun.
                    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                        raise BlockingIOError
                    is_locked = True
            except (BlockingIOError, FileNotFoundError):
                raise OSError(
                    errno.EBUSY, "another save is writing it; wait for that, or choose another path"
                ) from None
            try:
                yield is_locked
            finally:
                with contextlib.suppress(OSError):  # The file by itself keeps nobody out.
                    path.unlink()

    def _make(self, folder: Path) -> None:
        for path in (folder, *folder.parents):
            if path.exists():
                break
            self._unflushed.add(path.parent)
        folder.mkdir(parents=True, exist_ok=True)


class _DiskStream:
    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file
        self._written = 0
        self._sent = 0

    def write(self, data: memoryview, /) -> None:
        self._written += self._file.write(data)
        count = (self._written - self._sent) // WRITE_BACK_BYTES * WRITE_BACK_BYTES
        if count and sys.platform == "linux":
            # This starts the disk's work without waiting for it, so the last flush is short.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._sent, count, os.POSIX_FADV_DONTNEED)
        self._sent += count


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise

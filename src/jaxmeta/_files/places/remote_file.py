"""`RemoteFile`: a file in a store, which is read by ranges of bytes."""

import contextlib
from collections.abc import Iterator

from ..._meta.errors import ReadError
from ..errors import reading
from ..file import ByteStream, read_bytes
from ..source import REMOTE
from .store import Store


class RemoteFile:
    """`location` is the store's own name for the file, and `url` is the user's."""

    access = REMOTE

    def __init__(self, store: Store, location: str, url: str) -> None:
        self.path = url
        self._store = store
        self._location = location
        self._version = store.version(location)
        self.size = self._version.size

    def read_range(self, offset: int, count: int) -> bytes:
        with self.open() as stream:
            return read_bytes(stream, offset, min(count, self.size - offset))

    @contextlib.contextmanager
    def open(self) -> Iterator[ByteStream]:
        stream = _Requests(self)
        yield stream
        if stream.has_unchecked_bytes:
            with reading(self.path):
                self._require_unchanged()

    def cached(self, start: int, stop: int) -> bytes | None:
        """A small range, out of blocks whose version has been checked. `None` for a large one."""
        blocks = self._store.blocks
        if stop - start > blocks.block_bytes // 2:
            return None
        return blocks.read((self._location, self._version), start, stop, self._fetch_block)

    def request(self, start: int, stop: int) -> bytes:
        """A range of the file's bytes, or as much of its start as the store sends."""
        data = self._store.read(self._location, self._version, start, stop)
        if len(data) > stop - start:
            raise ReadError("the store sent more than the range that was asked for")
        return data

    def _fetch_block(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        block = b""
        while start + len(block) < stop:
            piece = self.request(start + len(block), stop)
            if not piece:
                raise ReadError("it shrank while it was being read")
            block += piece
        self._require_unchanged()
        return block

    def _require_unchanged(self) -> None:
        if self._store.version(self._location) != self._version:
            raise ReadError("it changed while it was being read")


class _Requests:
    """A stream of a remote file, in which each large read is one request."""

    def __init__(self, file: RemoteFile) -> None:
        self.has_unchecked_bytes = False
        self._file = file
        self._offset = 0

    def seek(self, offset: int) -> None:
        self._offset = offset

    def readinto(self, out: memoryview) -> int:
        start, stop = self._offset, self._offset + len(out)
        data = self._file.cached(start, stop)
        if data is None:
            self.has_unchecked_bytes = True
            data = self._file.request(start, stop)
        out[: len(data)] = data
        self._offset += len(data)
        return len(data)

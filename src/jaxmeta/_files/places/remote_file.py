"""`RemoteFile`: a file in a store, which is read by ranges of bytes."""

import contextlib
import threading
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
        self._lock = threading.Lock()
        self._open_streams = 0
        self._has_unchecked_bytes = False

    def read_range(self, offset: int, count: int) -> bytes:
        with self.open() as stream:
            return read_bytes(stream, offset, min(count, self.size - offset))

    @contextlib.contextmanager
    def open(self) -> Iterator[ByteStream]:
        """The last of the streams that are open together asks for the version, for all of them.

        A request after each would double the wait for every tensor.
        """
        with self._lock:
            self._open_streams += 1
        try:
            yield _Requests(self)
        finally:
            with self._lock:
                self._open_streams -= 1
                is_last = self._open_streams == 0
        if is_last and self._has_unchecked_bytes:
            self._has_unchecked_bytes = False
            with reading(self.path):
                if self._store.version(self._location) != self._version:
                    raise ReadError("it changed while it was being read")

    def read_into(self, start: int, out: memoryview) -> int:
        """Fills `out`, or as much of its start as the store sends. Small reads share blocks."""
        blocks = self._store.blocks
        if len(out) > blocks.block_bytes // 2:
            return self._request(start, out)
        key = self._location, self._version
        data = blocks.read(key, start, start + len(out), self._fetch_block)
        out[: len(data)] = data
        return len(data)

    def _request(self, start: int, out: memoryview) -> int:
        count = self._store.read_into(self._location, self._version, start, out)
        self._has_unchecked_bytes = True
        return count

    def _fetch_block(self, start: int, stop: int) -> bytes:
        block = bytearray(max(min(stop, self.size) - start, 0))
        filled = 0
        while filled < len(block):
            count = self._request(start + filled, memoryview(block)[filled:])
            if not count:
                raise ReadError("it shrank while it was being read")
            filled += count
        return bytes(block)


class _Requests:
    """A stream of a remote file, in which each large read is one request."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._offset = 0

    def seek(self, offset: int) -> None:
        self._offset = offset

    def readinto(self, out: memoryview) -> int:
        count = self._file.read_into(self._offset, out)
        self._offset += count
        return count

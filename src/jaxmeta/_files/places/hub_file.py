"""`HubFile`: a file on the hub that is not in its cache yet."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from ..._meta.errors import ReadError
from ..errors import reading
from ..file import ByteStream, LocalFile
from ..source import Access
from .blocks import BlockCache
from .folder import OutOfReachError
from .hub_client import Revision


class HubFile:
    """Its header and its settings are requested by ranges, and its values download all of it."""

    def __init__(self, revision: Revision, name: str, address: str, blocks: BlockCache) -> None:
        self.path = address
        self._revision = revision
        self._name = name
        self._blocks = blocks
        self._start, self.size = revision.request_range(name, 0, blocks.block_bytes)
        self._lock = threading.Lock()
        # A failure is kept too, or else each waiting thread would try the download in its turn.
        self._download: LocalFile | ReadError | None = None

    @functools.cached_property
    def access(self) -> Access:
        return Access(downloads=frozenset([self._downloaded]))

    def read_range(self, offset: int, count: int) -> bytes:
        stop = min(offset + count, self.size)
        if stop <= len(self._start):
            return self._start[offset:stop]
        if stop - offset > self._blocks.block_bytes:
            return self._request(offset, stop)
        return self._blocks.read(self._name, offset, stop, self._request)

    @contextlib.contextmanager
    def open(self) -> Iterator[ByteStream]:
        with self._downloaded().open() as stream:
            yield stream

    def _request(self, start: int, stop: int) -> bytes:
        try:
            data, size = self._revision.request_range(self._name, start, stop)
        except OutOfReachError as error:
            raise ReadError(str(error)) from None
        if size != self.size:
            raise ReadError("it changed on the hub, or the hub sent another page")
        return data

    def _downloaded(self) -> LocalFile:
        with self._lock:
            if self._download is None:
                self._download = self._try_download()
        if isinstance(self._download, ReadError):
            raise self._download
        return self._download

    def _try_download(self) -> LocalFile | ReadError:
        try:
            with reading(self.path):
                try:
                    file = LocalFile(self._revision.download(self._name))
                except OutOfReachError as error:
                    raise ReadError(str(error)) from None
                if file.size != self.size or file.read_range(0, len(self._start)) != self._start:
                    raise ReadError("it changed on the hub after its header was read")
        except ReadError as error:
            return error
        return file

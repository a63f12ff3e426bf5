"""`WebStore`: a plain HTTP server. fsspec gives only an answer's body, which proves nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

from ..._meta.errors import ReadError, import_extra
from ..formats.safetensors import INDEX, SINGLE
from .ranges import range_headers, require_range
from .retries import BUSY_STATUSES, BusyError
from .store import AbsentError, Listing, Store, Version

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

WEB_URL = re.compile(r"(?P<path>https?://[^?#]*)(?:\?(?P<query>[^#]*))?.*", re.DOTALL)
# S3 answers 403 for an absent file, to those who may not list its bucket.
_ABSENT_STATUSES = (401, 403, 404, 410)


def without_query(address: str) -> str:
    """An address for messages. The query of a presigned URL is a secret."""
    parts = WEB_URL.fullmatch(address)
    if parts is None or not parts["query"]:
        return address
    return f"{parts['path']}?..."


class _Answer(NamedTuple):
    """`nbytes` of its body were read."""

    status: int
    headers: Mapping[str, str]
    nbytes: int

    @property
    def mark(self) -> str | None:
        return self.headers.get("ETag") or self.headers.get("Last-Modified")

    def file_size(self, start: int) -> int | None:
        """The whole file's size, if it is told. It refuses a body that is not from `start`."""
        if "Content-Range" in self.headers:
            return require_range(self.headers["Content-Range"], start, self.nbytes)
        if self.status == HTTPStatus.PARTIAL_CONTENT:
            return None
        if start > 0 or "Content-Length" not in self.headers:
            raise ReadError(
                f"the server answered {self.status} to a request for a range of bytes, "
                "and not with that range; download the file"
            )
        return int(self.headers["Content-Length"])


class WebStore(Store):
    """`query` goes with the request for each file, exactly as it was signed."""

    def __init__(self, system: AbstractFileSystem, query: str | None) -> None:
        super().__init__(system)
        self._query = query
        self._aiohttp = import_extra("aiohttp", "remote")

    def is_folder(self, path: str) -> bool:
        return any(self.listing(path.rstrip("/")))

    def exists(self, path: str) -> bool:
        # A server's page of links need not show all that it serves.
        try:
            self._get_first_byte(path)
        except AbsentError:
            return False
        return True

    def version(self, path: str) -> Version:
        # A URL that is signed for GET refuses HEAD.
        answer = self._get_first_byte(path)
        if answer.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return Version(0, None)
        size = answer.file_size(0)
        if size is None:
            size = super().version(str(self._url_of(path))).size
        return Version(size, answer.mark)

    def read_into(self, path: str, version: Version, start: int, out: memoryview) -> int:
        answer = self._get(path, start, out)
        is_past_the_end = answer.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if is_past_the_end or answer.file_size(start) not in (None, version.size):
            raise ReadError("it changed while it was being read, or the server sent another page")
        if answer.mark != version.mark:
            raise ReadError("it changed while it was being read")
        if answer.nbytes > len(out):
            raise ReadError("the store sent more than the range that was asked for")
        return answer.nbytes

    def _list(self, path: str) -> Listing:
        """The links on the folder's page or, if it has none, the files with the usual names."""
        if not self._query:
            try:
                if any(listing := super()._list(f"{path}/")):
                    return listing
            except AbsentError:
                pass
        return Listing([name for name in (SINGLE, INDEX) if self.exists(f"{path}/{name}")], [])

    def _get_first_byte(self, path: str) -> _Answer:
        return self._get(path, 0, memoryview(bytearray(1)))

    def _get(self, path: str, start: int, out: memoryview) -> _Answer:
        run = import_extra("fsspec.asyn", "remote").sync
        answer: _Answer = self._request(
            lambda: run(self._system.loop, self._send, path, start, out)
        )
        return answer

    async def _send(self, path: str, start: int, out: memoryview) -> _Answer:
        # These are the user's settings for fsspec, such as a proxy or a token.
        options = dict(self._system.kwargs)
        asked = range_headers(start, start + len(out))
        options["headers"] = {**options.get("headers", {}), **asked}
        session = await self._system.set_session()
        try:
            async with session.get(self._url_of(path), **options) as response:
                _require_success(response.status, response.headers)
                nbytes = 0
                while nbytes < len(out):
                    piece = await response.content.read(len(out) - nbytes)
                    if not piece:
                        break
                    out[nbytes : nbytes + len(piece)] = piece
                    nbytes += len(piece)
                # A server that ignores the range sends the whole file, whose start is enough.
                # One byte more shows whether a range is longer than it should be.
                if response.status == HTTPStatus.PARTIAL_CONTENT:
                    nbytes += len(await response.content.read(1))
        except self._aiohttp.ClientError as error:
            raise self._without_url(error) from None
        return _Answer(response.status, response.headers, nbytes)

    def _url_of(self, path: str) -> object:
        url = self._system.encode_url(path)
        if not self._query:
            return url
        return type(url)(f"{url}?{self._query}", encoded=True)

    def _without_url(self, error: Exception) -> ReadError:
        """Some of aiohttp's errors quote the URL, with its query."""
        message = f"a request failed: {type(error).__name__}"
        if isinstance(error, self._aiohttp.ClientConnectorError):
            return ReadError(f"{message}: {error!s:.200}")
        dropped = (self._aiohttp.ServerDisconnectedError, self._aiohttp.ClientPayloadError)
        if isinstance(error, (*dropped, self._aiohttp.ClientOSError)):
            return BusyError(message)
        return ReadError(message)


def _require_success(status: int, headers: Mapping[str, str]) -> None:
    if status in _ABSENT_STATUSES:
        raise AbsentError(f"there is no such file, or the server refuses it ({status})")
    message = f"a request failed: the server answered {status}"
    if status in BUSY_STATUSES:
        raise BusyError(message, headers.get("Retry-After"))
    if status not in (200, 206, 416):
        raise ReadError(message)

"""`Store`: the calls to one of fsspec's file systems, with retries and worded errors."""

from __future__ import annotations

import contextlib
import os
import posixpath
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ..._meta.errors import MetaError, ReadError, import_extra
from .blocks import BlockCache
from .retries import BUSY_STATUSES, BusyError, with_retries

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

BLOCK_BYTES = 2**18
# What stores call the mark that changes with a file's content, from the best to the worst.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag"),
    *("mtime", "Last-Modified", "LastModified", "last_modified", "modify", "created"),
)


class AbsentError(ReadError):
    """There is no such file. A store says the same of one that the user may not know of."""


class Version(NamedTuple):
    """`mark` differs between any two contents that the store can tell apart."""

    size: int
    mark: object


class Listing(NamedTuple):
    """The sorted names of what lies right in a folder."""

    files: list[str]
    folders: list[str]


class Store:
    """It serves one call of `read` or `load`, and so lists each folder only once.

    A `path` is the file system's own name for a file.
    """

    def __init__(self, system: AbstractFileSystem) -> None:
        self.blocks = BlockCache(BLOCK_BYTES)
        self._system = system
        self._listings: dict[str, Listing] = {}
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        # fsspec does not reuse a file system that holds one connection or one open archive, as
        # FTP's and tar's do. SFTP's is reused, but its client serves one thread.
        if not system.async_impl and (not system.cachable or "sftp" in system.protocol):
            self._turn = threading.Lock()
        # The base class's `cat_file` reads 5 MiB ahead. Stores that replace it lack that option.
        base = import_extra("fsspec", "remote").AbstractFileSystem
        self._reads_ahead = getattr(system.cat_file, "__func__", None) is base.cat_file

    def is_folder(self, path: str) -> bool:
        return self._kind_of(path) == "directory"

    def exists(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        if listing := self._listings.get(folder):
            return name in listing.files or name in listing.folders
        return self._kind_of(path) is not None

    def listing(self, path: str) -> Listing:
        if path not in self._listings:
            self._listings[path] = self._list(path)
        return self._listings[path]

    def version(self, path: str) -> Version:
        def ask() -> Version:
            self._system.invalidate_cache(path)
            info = self._system.info(path)
            if info.get("size") is None:
                raise ReadError("the store does not tell its size")
            mark = next(filter(None, map(info.get, _VERSION_FIELDS)), None)
            return Version(info["size"], (mark, info.get("ino")))

        return self._request(ask)

    def read_into(self, path: str, version: Version, start: int, out: memoryview) -> int:
        """Fills `out` from `start` on, as far as the store sends, and gives the count of bytes."""
        options = {"cache_type": "none"} if self._reads_ahead else {}
        # The ends go by name, since s3fs takes a version before them.
        data: bytes = self._request(
            lambda: self._system.cat_file(path, start=start, end=start + len(out), **options)
        )
        if len(data) > len(out):
            raise ReadError("the store sent more than the range that was asked for")
        out[: len(data)] = data
        return len(data)

    def kvstore_spec(self, path: str) -> dict[str, str] | None:
        """TensorStore's own way to a folder, if it has a driver for this store."""
        bucket, _, prefix = f"{path}/".partition("/")
        spec = {"bucket": bucket, "path": prefix}
        protocols = self._system.protocol
        if isinstance(protocols, str):
            protocols = (protocols,)
        if "gs" in protocols:
            # Orbax goes by this variable too. A zonal bucket needs `gcs_grpc`.
            return {"driver": os.environ.get("TENSORSTORE_GCS_BACKEND", "gcs"), **spec}
        if "s3" not in protocols:
            return None
        # Without it, TensorStore would ask Amazon for a bucket of the same name.
        options = self._system.storage_options
        endpoint = (
            options.get("endpoint_url")
            or (options.get("client_kwargs") or {}).get("endpoint_url")
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
        )
        if endpoint:
            spec["endpoint"] = endpoint
        return {"driver": "s3", **spec}

    def _kind_of(self, path: str) -> str | None:
        # fsspec's `exists` and `isdir` would take a failed request for an absent file.
        try:
            return str(self._request(lambda: self._system.info(path))["type"])
        except AbsentError:
            return None

    def _list(self, path: str) -> Listing:
        files, folders = set(), set()
        for entry in self._request(lambda: self._system.ls(path, detail=True)):
            name = posixpath.basename(entry["name"].rstrip("/"))
            # A store may list the empty object that stands for the folder among its files.
            if entry["name"].strip("/") == path.strip("/") or name in (".", ".."):
                continue
            if entry["type"] == "file":
                files.add(name)
            elif entry["type"] == "directory":
                folders.add(name)
        return Listing(sorted(files), sorted(folders))

    def _request(self, call: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                with self._turn:
                    return call()
            except MetaError:
                raise
            except Exception as error:  # Each store's client has errors of its own.
                raise self._worded(error) from error

        return with_retries(attempt)

    def _worded(self, error: Exception) -> ReadError:
        status = getattr(error, "status", None)
        if isinstance(error, FileNotFoundError | PermissionError) or status in (401, 403):
            return AbsentError("there is no such file, or the store refuses it")
        message = f"a request failed: {type(error).__name__}: {error!s:.200}"
        if status in BUSY_STATUSES or isinstance(error, ConnectionResetError):
            headers = getattr(error, "headers", None) or {}
            return BusyError(message, headers.get("Retry-After"))
        return ReadError(message)

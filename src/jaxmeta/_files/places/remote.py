"""Object stores, servers and whatever else fsspec reaches. Files are read by ranges of bytes."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..._meta.errors import MetaError, MissingExtraError, ReadError, import_extra
from ..errors import reading
from ..file import ByteStream, File, read_bytes
from ..formats.orbax.paths import StorePath
from ..source import REMOTE
from .folder import MARKERS, Folder, Location

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_ORBAX_SCHEMES = ("gs://", "s3://")
# What stores call the mark that changes with a file's content.
_VERSION_FIELDS = ("generation", "ETag", "etag", "mtime", "created")


def locate(url: str) -> Location | None:
    if "://" not in url:
        return None
    fsspec = import_extra("fsspec", "remote")
    try:
        store, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        scheme = url.partition(":")[0]
        raise MissingExtraError(f"fsspec lacks a package for {scheme}: {error}") from error
    except ValueError as error:
        raise ReadError(
            f"expected a local path, hf://org/model or a URL of fsspec's: {error}"
        ) from None
    # A store remembers its listings, and a run may have saved since.
    store.invalidate_cache()
    with _requesting():
        is_file = path.lower().endswith((".safetensors", ".json")) or not store.isdir(path)
    if not is_file:
        return Location(RemoteFolder(store, path.rstrip("/"), url.rstrip("/")), None)
    parent, _, name = path.rpartition("/")
    return Location(RemoteFolder(store, parent, url.rpartition("/")[0]), name)


@contextlib.contextmanager
def _requesting() -> Iterator[None]:
    """Turns a store's failure into a `ReadError`."""
    try:
        yield
    except MetaError:
        raise
    except FileNotFoundError as error:
        raise ReadError("there is no such file, or the store refuses it") from error
    except Exception as error:  # Each store's client has errors of its own.
        raise ReadError(f"a request failed: {type(error).__name__}: {error!s:.200}") from error


class RemoteFolder(Folder):
    """`path` is the store's own name for the folder, and `url` is the user's."""

    def __init__(self, store: AbstractFileSystem, path: str, url: str) -> None:
        self._store = store
        self._path = path
        self._url = url

    def names(self) -> list[str]:
        return [name for name in self._list(self._path, "file") if not name.startswith(".")]

    def has(self, name: str) -> bool:
        with _requesting():
            return bool(self._store.exists(f"{self._path}/{name}"))

    def address_of(self, name: str) -> str:
        return f"{self._url}/{name}"

    def file(self, name: str) -> File:
        return _RemoteFile(self._store, f"{self._path}/{name}", self.address_of(name))

    def subfolders(self) -> dict[str, Folder]:
        folders: dict[str, Folder] = {}
        for name in self._list(self._path, "directory"):
            if not name.startswith("."):
                path = f"{self._path}/{name}"
                folders[name] = RemoteFolder(self._store, path, self.address_of(name))
        return folders

    def marked_folders(self) -> list[str]:
        folders = self._list(self._path, "directory")
        return [name for name in folders if self._has_marker(f"{self._path}/{name}", depth=1)]

    def as_path(self) -> StorePath | None:
        if not self._url.startswith(_ORBAX_SCHEMES) or not self._has_marker(self._path, depth=2):
            return None
        import_extra("orbax.checkpoint", "orbax")
        path: StorePath = import_extra("etils.epath", "orbax").Path(self._url)
        return path

    def _has_marker(self, path: str, depth: int) -> bool:
        """Whether one of the `MARKERS` is in a folder, or up to `depth` levels below it."""
        if not set(self._list(path, "file")).isdisjoint(MARKERS):
            return True
        if depth == 0:
            return False
        folders = self._list(path, "directory")
        return any(self._has_marker(f"{path}/{name}", depth - 1) for name in folders)

    def _list(self, path: str, kind: str) -> list[str]:
        with _requesting():
            entries = self._store.ls(path, detail=True)
        names = []
        for entry in entries:
            # A store may list the empty object that stands for the folder among its files.
            is_itself = entry["name"].strip("/") == path.strip("/")
            if entry["type"] == kind and not is_itself:
                names.append(posixpath.basename(entry["name"].rstrip("/")))
        return sorted(names)


class _RemoteFile:
    access = REMOTE

    def __init__(self, store: AbstractFileSystem, location: str, url: str) -> None:
        self.path = url
        self._store = store
        self._location = location
        self.size, self._version = self._size_and_version()
        # The base class's `cat_file` reads 5 MiB ahead. Stores that replace it lack that option.
        base = import_extra("fsspec", "remote").AbstractFileSystem
        self._reads_ahead = getattr(store.cat_file, "__func__", None) is base.cat_file

    def read_range(self, offset: int, count: int) -> bytes:
        return read_bytes(_Requests(self), offset, min(count, self.size - offset))

    @contextlib.contextmanager
    def open(self) -> Iterator[ByteStream]:
        yield _Requests(self)
        with reading(self.path):
            if self._size_and_version() != (self.size, self._version):
                raise ReadError("it changed while it was being read")

    def request(self, start: int, stop: int) -> bytes:
        """A range of the file's bytes, or as much of its start as the store sends."""
        options = {"cache_type": "none"} if self._reads_ahead else {}
        with _requesting():
            # The ends go by name, since s3fs takes a version before them.
            data: bytes = self._store.cat_file(self._location, start=start, end=stop, **options)
        if len(data) > stop - start:
            raise ReadError("the store sent more than the range that was asked for")
        return data

    def _size_and_version(self) -> tuple[int, object]:
        with _requesting():
            self._store.invalidate_cache(self._location)
            info = self._store.info(self._location)
        if info.get("size") is None:
            raise ReadError("the store does not tell its size")
        for field in _VERSION_FIELDS:
            if info.get(field):
                return info["size"], info[field]
        return info["size"], None


class _Requests:
    """A stream of a remote file, in which each read is one request."""

    def __init__(self, file: _RemoteFile) -> None:
        self._file = file
        self._offset = 0

    def seek(self, offset: int) -> None:
        self._offset = offset

    def readinto(self, out: memoryview) -> int:
        data = self._file.request(self._offset, self._offset + len(out))
        out[: len(data)] = data
        self._offset += len(data)
        return len(data)

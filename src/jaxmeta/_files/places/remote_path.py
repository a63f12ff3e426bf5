"""`RemotePath`: a path in a store, for a format that is a whole folder."""

import concurrent.futures
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ..errors import reading
from .folder import MAX_DOWNLOADS
from .remote_file import RemoteFile
from .store import Store

_PIECE_BYTES = 2**23


class RemotePath:
    """`path` is the store's own name for it, and `url` is the user's."""

    def __init__(self, store: Store, path: str, url: str) -> None:
        self._store = store
        self._path = path
        self._url = url

    def __str__(self) -> str:
        return self._url

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._store, f"{self._path}/{name}", f"{self._url}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def parent(self) -> Self:
        # A bucket or a host is its own parent, as a disk's root is.
        if "/" not in self._url.rpartition("://")[2] or "/" not in self._path:
            return self
        return type(self)(self._store, self._path.rpartition("/")[0], self._url.rpartition("/")[0])

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self._store.exists(self._path)

    def is_dir(self) -> bool:
        folder, name = posixpath.split(self._path)
        return name in self._store.listing(folder).folders

    def iterdir(self) -> Iterator[Self]:
        listing = self._store.listing(self._path)
        for name in sorted({*listing.files, *listing.folders}):
            yield self / name

    def file(self) -> RemoteFile:
        return RemoteFile(self._store, self._path, self._url)

    def kvstore_spec(self) -> dict[str, str] | None:
        return self._store.kvstore_spec(self._path)

    def download(self, target: Path) -> None:
        """Copies this folder's files, at any depth."""
        with concurrent.futures.ThreadPoolExecutor(MAX_DOWNLOADS) as pool:
            list(pool.map(lambda pair: _copy(*pair), self._files_for(target)))

    def _files_for(self, target: Path) -> Iterator[tuple[Self, Path]]:
        listing = self._store.listing(self._path)
        target.mkdir(exist_ok=True)
        for name in listing.folders:
            yield from (self / name)._files_for(target / name)
        for name in listing.files:
            if name not in listing.folders:
                yield self / name, target / name


def _copy(source: RemotePath, target: Path) -> None:
    with reading(source), target.open("wb") as stream:
        file = source.file()
        for offset in range(0, file.size, _PIECE_BYTES):
            stream.write(file.read_range(offset, _PIECE_BYTES))

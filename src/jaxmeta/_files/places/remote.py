"""Object stores, servers and whatever else fsspec reaches. Files are read by ranges of bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._meta.errors import MissingExtraError, ReadError, import_extra
from ..file import File
from ..formats.orbax.paths import StorePath
from .folder import MARKERS, Folder, Location
from .remote_file import RemoteFile
from .remote_path import RemotePath
from .store import Store
from .web import WEB_URL, WebStore

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


def file_system_of(url: str) -> tuple[AbstractFileSystem, str]:
    """A URL's file system, and that system's own name for it."""
    fsspec = import_extra("fsspec", "remote")
    try:
        system, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        scheme = url.partition(":")[0]
        raise MissingExtraError(f"fsspec lacks a package for {scheme}: {error}") from error
    except ValueError as error:
        raise ReadError(
            f"expected a local path, hf://org/model or a URL of fsspec's: {error}"
        ) from None
    return system, path


def locate(url: str) -> Location | None:
    if "://" not in url:
        return None
    if on_the_web := WEB_URL.fullmatch(url):
        url = on_the_web["path"]
    system, path = file_system_of(url)
    # A file system remembers its listings, and a run may have saved since.
    system.invalidate_cache()
    store = WebStore(system, on_the_web["query"]) if on_the_web else Store(system)
    if not path.lower().endswith((".safetensors", ".json")) and store.is_folder(path):
        return Location(RemoteFolder(store, path.rstrip("/"), url.rstrip("/")), None)
    parent, _, name = path.rpartition("/")
    return Location(RemoteFolder(store, parent, url.rpartition("/")[0]), name)


class RemoteFolder(Folder):
    """`path` is the store's own name for the folder, and `url` is the user's."""

    def __init__(self, store: Store, path: str, url: str) -> None:
        self._store = store
        self._path = path
        self._url = url

    def names(self) -> list[str]:
        return [name for name in self._store.listing(self._path).files if not name.startswith(".")]

    def has(self, name: str) -> bool:
        return self._store.exists(f"{self._path}/{name}")

    def address_of(self, name: str) -> str:
        return f"{self._url}/{name}"

    def file(self, name: str) -> File:
        return RemoteFile(self._store, f"{self._path}/{name}", self.address_of(name))

    def version_of(self, name: str) -> object:
        return self._store.version(f"{self._path}/{name}")

    def subfolders(self) -> dict[str, Folder]:
        folders: dict[str, Folder] = {}
        for name in self._store.listing(self._path).folders:
            if not name.startswith("."):
                path = f"{self._path}/{name}"
                folders[name] = RemoteFolder(self._store, path, self.address_of(name))
        return folders

    def marked_folders(self) -> list[str]:
        folders = self._store.listing(self._path).folders
        return [name for name in folders if self._has_marker(f"{self._path}/{name}", depth=1)]

    def as_path(self) -> StorePath | None:
        if not self._has_marker(self._path, depth=2):
            return None
        return RemotePath(self._store, self._path, self._url)

    def _has_marker(self, path: str, depth: int) -> bool:
        """Whether one of the `MARKERS` is in a folder, or up to `depth` levels below it."""
        listing = self._store.listing(path)
        if not set(listing.files).isdisjoint(MARKERS):
            return True
        if depth == 0:
            return False
        return any(self._has_marker(f"{path}/{name}", depth - 1) for name in listing.folders)

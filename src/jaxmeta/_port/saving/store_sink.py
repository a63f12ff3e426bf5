"""The `Sink` of a folder in one of fsspec's file systems, such as a bucket."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..._meta.errors import import_extra
from .sink import Kind

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from fsspec.spec import AbstractBufferedFile

_GLOB = re.compile(r"[*?\[]")
# A store that has no exclusive create looks for the file and then writes it. This keeps at least
# the threads of one process from coming between the two.
_CREATING = threading.Lock()


class StoreSink:
    """`path` is the store's own name for the folder, and `url` is the user's."""

    renames = False

    def __init__(self, system: AbstractFileSystem, path: str, url: str) -> None:
        self._system = system
        self._path = path.rstrip("/")
        self._url = url
        # The base class's `mv` copies and removes, and takes its paths for patterns.
        base = import_extra("fsspec", "remote").AbstractFileSystem
        self._has_own_move = type(system).mv is not base.mv

    def address_of(self, name: str) -> str:
        return posixpath.join(self._url, name) if name else self._url

    def kind_of(self, name: str) -> Kind | None:
        with _as_os_errors():
            self._system.invalidate_cache()
            try:
                info = self._system.info(self._at(name) if name else self._path)
            except FileNotFoundError:
                return None
        return "folder" if info["type"] == "directory" else "file"

    def names(self) -> set[str]:
        with _as_os_errors():
            self._system.invalidate_cache()
            try:
                entries = self._system.ls(self._path, detail=True)
            except FileNotFoundError:
                return set()
        # A store may list the empty object that stands for the folder among its files.
        paths = {entry["name"].strip("/") for entry in entries} - {self._path.strip("/")}
        return set(map(posixpath.basename, paths))

    def read(self, name: str) -> bytes | None:
        with _as_os_errors():
            self._system.invalidate_cache()
            try:
                return bytes(self._system.cat_file(self._at(name)))
            except FileNotFoundError:
                return None

    def make_folder(self) -> None:
        self._make(self._path)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[_StoreStream]:
        with _as_os_errors():
            file = self._system.open(self._at(name), "wb")
        try:
            yield _StoreStream(file)
        except BaseException:
            # If it were left open, it would appear when it is collected, after the cleaning up.
            with contextlib.suppress(Exception):
                file.close()
            raise
        with _as_os_errors():
            file.close()

    def put(self, name: str, data: bytes, temporary: str) -> None:
        if "/" in name:
            self._make(posixpath.dirname(self._at(name)))
        with _as_os_errors():
            self._system.pipe_file(self._at(temporary), data)
            try:
                self._move(temporary, name)
            except NotImplementedError:
                # Such a store holds objects, and an object appears whole.
                self._system.pipe_file(self._at(name), data)
                self.remove(temporary)

    def put_new(self, name: str, data: bytes) -> bool:
        with _as_os_errors(), _CREATING:
            self._system.invalidate_cache()
            try:
                self._system.pipe_file(self._at(name), data, mode="create")
            except FileExistsError:
                return False
        return True

    def can_move(self, temporary: str) -> bool:
        with _as_os_errors():
            self._system.pipe_file(self._at(temporary), b"trial")
            try:
                self._move(temporary, f"{temporary}-moved")
            except NotImplementedError:
                self.remove(temporary)
                return False
        self.remove(f"{temporary}-moved")
        return True

    def move(self, source: str, target: str) -> None:
        with _as_os_errors():
            self._move(source, target)

    def link(self, source: str, target: str) -> bool:
        return False

    def copy_mode(self, source: str, target: str) -> None:
        return

    def remove(self, name: str) -> None:
        with _as_os_errors(), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._at(name))

    def remove_folder(self, name: str) -> None:
        with _as_os_errors():
            for path in self._system.find(self._at(name)):
                self._system.rm_file(path)

    def flush(self) -> None:
        return

    def reserve(self, name: str) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)

    def _move(self, source: str, target: str) -> None:
        paths = self._at(source), self._at(target)
        if self._has_own_move and not _GLOB.search("".join(paths)):
            self._system.mv(*paths)
        else:
            self._system.cp_file(*paths)
            self.remove(source)

    def _make(self, path: str) -> None:
        # A bucket needs no folders, and may let its user write without letting them look at it.
        with _as_os_errors(), contextlib.suppress(PermissionError):
            self._system.makedirs(path, exist_ok=True)

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}"


class _StoreStream:
    def __init__(self, file: AbstractBufferedFile) -> None:
        self._file = file

    def write(self, data: memoryview, /) -> None:
        with _as_os_errors():
            # A client may keep what it is given, and this memory is about to be filled again.
            self._file.write(bytes(data))


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except NotImplementedError as error:
        raise OSError(
            errno.EROFS, "fsspec cannot write to this store; save to a disk, and upload the files"
        ) from error
    except Exception as error:  # Each store's client has errors of its own.
        raise OSError(f"a request failed: {type(error).__name__}: {error!s:.200}") from error

"""The Hugging Face hub. A header is read from afar, and a file is downloaded once it is needed."""

import contextlib
import posixpath
import re
import threading
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from ..._meta.errors import ReadError
from ..errors import reading
from ..file import ByteStream, File, LocalFile
from ..source import RANDOM
from .folder import MARKERS, Folder, Location
from .hub_client import Revision

# `Path` turns the scheme's two slashes into one.
_SCHEME = re.compile(r"hf://?")
_ADDRESS = re.compile(
    r"(?:models/(?=[^/@]+/))?(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_USAGE = "write hf://org/model, then perhaps @revision, then perhaps /path"
# Most headers fit in this, and so take one request.
_FIRST_REQUEST_BYTES = 100_000


def locate(address: str) -> Location | None:
    scheme = _SCHEME.match(address)
    if scheme is None:
        return None
    rest = address[scheme.end() :]
    parts = _ADDRESS.fullmatch(rest)
    if parts is None or rest.startswith(("datasets/", "spaces/")):
        raise ReadError(_USAGE)
    path = (parts["path"] or "").strip("/")
    if ".." in path.split("/"):
        raise ReadError(_USAGE)
    revision = Revision(parts["repository"], urllib.parse.unquote(parts["revision"] or "main"))
    if not path or any(file.startswith(f"{path}/") for file in revision.files):
        return Location(HubFolder(revision, path), None)
    return Location(HubFolder(revision, posixpath.dirname(path)), posixpath.basename(path))


class HubFolder(Folder):
    def __init__(self, revision: Revision, path: str) -> None:
        self._revision = revision
        self._prefix = f"{path}/" if path else ""
        # The files at any depth, named from this folder.
        self._files = []
        for file in sorted(revision.files):
            if file.startswith(self._prefix):
                self._files.append(file.removeprefix(self._prefix))

    def names(self) -> list[str]:
        return [name for name in self._files if "/" not in name and not name.startswith(".")]

    def has(self, name: str) -> bool:
        return self._revision.has(self._in_repository(name))

    def address_of(self, name: str) -> str:
        return f"hf://{self._revision.repository}/{self._prefix}{name}"

    def file(self, name: str) -> File:
        # An index is downloaded, so that the cache can stand in for the hub later.
        if self._revision.is_offline or not name.lower().endswith(".safetensors"):
            return LocalFile(self.local_path(name))
        self._require(name)
        return _HubFile(self._revision, self._in_repository(name), self.address_of(name))

    def local_path(self, name: str) -> Path:
        self._require(name)
        return self._revision.download(self._in_repository(name))

    def fetch(self, name: str) -> None:
        for file in self._files:
            if file == name or file.startswith(f"{name}/"):
                self.local_path(file)

    def subfolders(self) -> dict[str, Folder]:
        names = {file.partition("/")[0] for file in self._files if "/" in file}
        folders: dict[str, Folder] = {}
        for name in sorted(names):
            if not name.startswith("."):
                folders[name] = HubFolder(self._revision, self._prefix + name)
        return folders

    def marked_folders(self) -> list[str]:
        marked = set()
        for file in self._files:
            if "/" in file and posixpath.basename(file) in MARKERS:
                marked.add(file.partition("/")[0])
        return sorted(marked)

    def as_path(self) -> Path | None:
        marked = self.marked_folders()
        is_marked_itself = not set(MARKERS).isdisjoint(self.names())
        folder = None
        for file in self._files:
            if is_marked_itself or file.partition("/")[0] in marked:
                folder = self.local_path(file).parents[file.count("/")]
        return folder

    def _in_repository(self, name: str) -> str:
        return self._prefix + posixpath.normpath(name)

    def _require(self, name: str) -> None:
        if not self.has(name):
            raise ReadError("the model has no such file or folder")


class _HubFile:
    """Its start is requested by itself, and the first `open` downloads all of it."""

    access = RANDOM

    def __init__(self, revision: Revision, name: str, address: str) -> None:
        self.path = address
        self._revision = revision
        self._name = name
        self._start, self.size = revision.request_range(name, 0, _FIRST_REQUEST_BYTES)
        self._lock = threading.Lock()
        # A failure is kept too, or else each waiting thread would try the download in its turn.
        self._download: LocalFile | ReadError | None = None

    def read_range(self, offset: int, count: int) -> bytes:
        stop = min(offset + count, self.size)
        if stop <= len(self._start):
            return self._start[offset:stop]
        data, _ = self._revision.request_range(self._name, offset, stop)
        if offset == 0:
            self._start = data
        return data

    @contextlib.contextmanager
    def open(self) -> Iterator[ByteStream]:
        with self._lock:
            if self._download is None:
                self._download = self._try_download()
        if isinstance(self._download, ReadError):
            raise self._download
        with self._download.open() as stream:
            yield stream

    def _try_download(self) -> LocalFile | ReadError:
        try:
            with reading(self.path):
                file = LocalFile(self._revision.download(self._name))
                if file.size != self.size or file.read_range(0, len(self._start)) != self._start:
                    raise ReadError("it changed on the hub after its header was read")
        except ReadError as error:
            return error
        return file

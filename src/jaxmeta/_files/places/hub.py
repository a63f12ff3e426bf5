"""The Hugging Face hub. A header is read from afar, and a file is downloaded once it is needed."""

import concurrent.futures
import posixpath
import re
import urllib.parse
from pathlib import Path

from ..._meta.errors import ReadError
from ..file import File, LocalFile
from .blocks import BlockCache
from .folder import MARKERS, MAX_DOWNLOADS, Folder, Location
from .hub_client import Revision
from .hub_file import HubFile

# `Path` turns the scheme's two slashes into one.
_SCHEME = re.compile(r"hf://?")
_ADDRESS = re.compile(
    r"(?:models/(?=[^/@]+/))?(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_USAGE = "write hf://org/model, then perhaps @revision, then perhaps /path"
# Most headers fit in this, and so take one request.
_BLOCK_BYTES = 2**16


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
    name = urllib.parse.unquote(parts["revision"] or "main")
    revision = Revision(parts["repository"], name, path)
    if not path or any(file.startswith(f"{path}/") for file in revision.files):
        return Location(HubFolder(revision, path), None)
    return Location(HubFolder(revision, posixpath.dirname(path)), posixpath.basename(path))


class HubFolder(Folder):
    def __init__(self, revision: Revision, path: str) -> None:
        self._revision = revision
        self._prefix = f"{path}/" if path else ""
        self._blocks = BlockCache(_BLOCK_BYTES)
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
        path = self._in_repository(name)
        # An index is downloaded, so that the cache can stand in for the hub later.
        if self._revision.cached(path) or not name.lower().endswith(".safetensors"):
            return LocalFile(self.local_path(name))
        self._require(name)
        return HubFile(self._revision, path, self.address_of(name), self._blocks)

    def local_path(self, name: str) -> Path:
        self._require(name)
        return self._revision.download(self._in_repository(name))

    def fetch(self, name: str) -> None:
        self._download([file for file in self._files if f"{file}/".startswith(f"{name}/")])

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
        files = self._files
        if not is_marked_itself:
            files = [file for file in files if file.partition("/")[0] in marked]
        if not files:
            return None
        return self._download(files)[0].parents[files[0].count("/")]

    def _download(self, files: list[str]) -> list[Path]:
        with concurrent.futures.ThreadPoolExecutor(MAX_DOWNLOADS) as pool:
            return list(pool.map(self.local_path, files))

    def _in_repository(self, name: str) -> str:
        return self._prefix + posixpath.normpath(name)

    def _require(self, name: str) -> None:
        if not self.has(name):
            raise ReadError("the model has no such file or folder")

"""Files on this machine."""

import os
import re
from pathlib import Path

from ..file import File, LocalFile, as_local_path
from ..formats.registry import format_named
from .folder import MARKERS, Folder, Location

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")


def locate(address: str) -> Location:
    path = as_local_path(address)
    if path.is_dir():
        return Location(LocalFolder(path), None)
    if _HUB_NAME.fullmatch(address) and not path.parent.exists() and not format_named(path.name):
        raise FileNotFoundError(f"No such file or directory; on the hub, it is hf://{address}")
    return Location(LocalFolder(path.parent), path.name)


class LocalFolder(Folder):
    is_remote = False

    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        names = []
        with os.scandir(self._path) as entries:
            for entry in entries:
                # macOS leaves a hidden twin of each file on other systems' disks.
                if not entry.name.startswith(".") and not entry.is_dir():
                    names.append(entry.name)
        return sorted(names)

    def has(self, name: str) -> bool:
        return (self._path / name).exists()

    def address_of(self, name: str) -> Path:
        return self._path / name

    def file(self, name: str) -> File:
        return LocalFile(self._path / name)

    def version_of(self, name: str) -> object:
        status = (self._path / name).stat()
        return status.st_size, status.st_mtime_ns

    def local_path(self, name: str) -> Path:
        return self._path / name

    def subfolders(self) -> dict[str, Folder]:
        folders: dict[str, Folder] = {}
        for name in sorted(os.listdir(self._path)):
            if not name.startswith(".") and os.path.isdir(self._path / name):
                folders[name] = LocalFolder(self._path / name)
        return folders

    def marked_folders(self) -> list[str]:
        marked = set()
        for marker in MARKERS:
            for file in [*self._path.glob(f"*/{marker}"), *self._path.glob(f"*/*/{marker}")]:
                marked.add(file.relative_to(self._path).parts[0])
        return sorted(marked)

    def as_path(self) -> Path:
        return self._path

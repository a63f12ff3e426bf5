"""Files on this machine."""

import os
from pathlib import Path

from ..._meta.errors import ReadError
from ..._meta.paths import matches
from ..errors import reading
from ..formats.registry import FORMATS, Format
from ..opening import require_file
from ..source import ReadOptions, Source
from .folder import MARKERS, require_no_signature

_PICKLES = (".pickle", ".pkl")


class LocalFolder:
    is_remote = False

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        # macOS leaves a hidden shadow of each file on other systems' disks.
        with os.scandir(self.path) as entries:
            return sorted(x.name for x in entries if x.name[0] != "." and not x.is_dir())

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def place(self, name: str) -> Path:
        return self.path / name

    def read(self, name: str, options: ReadOptions) -> Source:
        with reading(self.path / name):
            return read_local(self.path / name, options)

    def marked_folders(self) -> list[str]:
        marked = (self.path.glob(f"{depth}/{name}") for depth in ("*", "*/*") for name in MARKERS)
        return sorted({x.relative_to(self.path).parts[0] for found in marked for x in found})

    def as_path(self) -> Path:
        return self.path


def format_named(name: str) -> Format | None:
    return next((f for f in FORMATS if any(matches(glob, name.lower()) for glob in f.names)), None)


def format_of(file: Path) -> Format | None:
    """The format that a file's name tells or, failing that, its first bytes."""
    if format := format_named(file.name):
        return format
    with file.open("rb") as stream:
        start = stream.read(64)
    return next((f for f in FORMATS if f.is_start and start and f.is_start(start)), None)


def read_local(file: Path, options: ReadOptions) -> Source:
    format = format_of(file) if file.is_file() else None
    require_file(file, format.max_bytes if format else None)
    if not (format and format.has_signatures):
        require_no_signature(options)
    if format and format.read_file:
        return format.read_file(file, options)
    pickled = "it may be a pickle, which is never opened; " if file.suffix in _PICKLES else ""
    raise ReadError(f"unknown format: {pickled}expected {', '.join(f.label for f in FORMATS)}")

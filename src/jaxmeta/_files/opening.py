"""What reading any file shares."""

import os
from pathlib import Path

from .._meta.errors import ReadError, format_bytes

_LFS_POINTER = b"version https://git-lfs"


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is a str or a Path, found {type(path).__name__}")
    return Path(os.path.expanduser(path))


def require_file(path: Path, limit: int | None = None) -> int:
    """The size of a file that may hold a model."""
    size = path.stat().st_size
    if not path.is_file():
        raise ReadError("it is not a regular file")
    if size == 0:
        raise ReadError("the file is empty")
    if limit is not None and size > limit:
        raise ReadError(f"it has {format_bytes(size)}, and the limit is {format_bytes(limit)}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ReadError("it is a Git LFS pointer, and not the file; run git lfs pull")
    return size

"""`StorePath`: the path of an Orbax checkpoint, on a disk or in an object store."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, Self, TypeAlias

from ...file import File, LocalFile


class PathInStore(Protocol):
    """As much of `pathlib.Path` as it takes to look around, and three ways to the bytes."""

    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> Self: ...

    def __truediv__(self, name: str, /) -> Self: ...

    def resolve(self) -> Self: ...

    def exists(self) -> bool: ...

    def is_dir(self) -> bool: ...

    def iterdir(self) -> Iterator[Self]: ...

    def file(self) -> File: ...

    def kvstore_spec(self) -> dict[str, str] | None:
        """TensorStore's own way to this folder, if it has a driver for the store."""

    def download(self, target: Path) -> None:
        """Copies this folder's files, at any depth."""


StorePath: TypeAlias = Path | PathInStore


def file_at(path: StorePath) -> File:
    return LocalFile(path) if isinstance(path, Path) else path.file()

"""`Folder`: what a place must offer. It deals in names and bytes, and knows no format."""

import abc
from pathlib import Path
from typing import ClassVar, NamedTuple

from ..._meta.errors import ReadError
from ..file import File
from ..formats.orbax.paths import StorePath

# Most models are files. Orbax's checkpoints and SavedModels are folders that hold one of these.
MARKERS = ("_METADATA", "_CHECKPOINT_METADATA", "checkpoint", "saved_model.pb")
MAX_DOWNLOADS = 8


class OutOfReachError(Exception):
    """A file is known to exist, and cannot be fetched now."""


class Folder(abc.ABC):
    """The four abstract methods are enough to read safetensors, sharded or not.

    A `name` is relative to the folder, and may lead into a folder below it.
    """

    # Whether a look at a file is a request, so that several are best made at once.
    is_remote: ClassVar[bool] = True

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The sorted names of the files that lie right in it. Hidden files are left out."""

    @abc.abstractmethod
    def has(self, name: str) -> bool: ...

    @abc.abstractmethod
    def address_of(self, name: str) -> Path | str:
        """What a message calls one of its files."""

    @abc.abstractmethod
    def file(self, name: str) -> File: ...

    def version_of(self, name: str) -> object:
        """What changes when a file is replaced. A place whose files never are needs none."""
        return None

    def local_path(self, name: str) -> Path:
        """One of its files on this machine, for a format whose library can open nothing else."""
        self.file(name)  # If it is not there at all, that is the error to give.
        raise ReadError("only safetensors and their index are read from a URL; download it")

    def fetch(self, name: str) -> None:  # noqa: B027 (most places have nothing to do)
        """Puts a file or a folder, if there is one, beside the files that `local_path` gives."""

    def subfolders(self) -> "dict[str, Folder]":
        """The folders right in it, by their names, sorted. Hidden ones are left out."""
        return {}

    def marked_folders(self) -> list[str]:
        """The folders right in it that hold one of the `MARKERS`, at the top or one level down."""
        return []

    def as_path(self) -> StorePath | None:
        """The folder itself, for a format that is a whole folder, or `None` if it is none."""
        return None


class Location(NamedTuple):
    """What an address names: the file `name` in a folder or, with no name, the folder itself."""

    folder: Folder
    name: str | None

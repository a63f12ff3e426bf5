"""What choosing a model needs to know of a folder, wherever that is."""

from typing import Any, Protocol

from ..._meta.errors import ReadError
from ..source import ReadOptions, Source

# Files that show a folder, or one below it, to be a model that is no single file.
MARKERS = ("_METADATA", "_CHECKPOINT_METADATA", "checkpoint", "saved_model.pb")


class OutOfReachError(Exception):
    """A file is known to exist, and cannot be fetched now."""


class Folder(Protocol):
    is_remote: bool

    def names(self) -> list[str]:
        """The files right in it, in order, but for hidden ones."""

    def has(self, name: str) -> bool:
        """Whether there is such a file, which may be in a folder below."""

    def place(self, name: str) -> Any:
        """What a message calls one of its files."""

    def read(self, name: str, options: ReadOptions) -> Source: ...

    def marked_folders(self) -> list[str]:
        """The folders right in it that have one of the `MARKERS`, or whose own folders do."""

    def as_path(self) -> Any:
        """A path for the formats that are whole folders, or `None` if it can be none of those."""


def require_no_signature(options: ReadOptions) -> None:
    if options.signature is not None:
        raise ReadError("only a SavedModel has signatures")

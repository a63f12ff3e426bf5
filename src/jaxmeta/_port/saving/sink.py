"""`Sink`: what a save needs of a folder. It deals in names and bytes, and knows no format."""

from contextlib import AbstractContextManager
from typing import Literal, Protocol, TypeAlias

from .writer import WritableStream

Kind: TypeAlias = Literal["file", "folder"]


class Sink(Protocol):
    """A `name` is relative to the folder. Every failure is an `OSError`."""

    @property
    def renames(self) -> bool:
        """Whether `move` is cheap whatever a file's size."""

    def address_of(self, name: str) -> str:
        """What messages and `read` call a file or, for `""`, the folder."""

    def kind_of(self, name: str) -> Kind | None: ...

    def names(self) -> set[str]:
        """What lies right in the folder now, hidden or not. An absent folder is empty."""

    def read(self, name: str) -> bytes | None:
        """A small file, or `None` if there is none."""

    def make_folder(self) -> None: ...

    def create(self, name: str) -> AbstractContextManager[WritableStream]:
        """A new file, which is written from start to end. A failure may leave a part of it."""

    def put(self, name: str, data: bytes, temporary: str) -> None:
        """Makes or replaces a small file, of which no reader ever sees a part."""

    def put_new(self, name: str, data: bytes) -> bool:
        """Makes a small file unless there is one. A full disk may leave it empty."""

    def can_move(self, temporary: str) -> bool:
        """Whether `move` works. It may be tried on files whose names start with `temporary`."""

    def move(self, source: str, target: str) -> None:
        """Puts a file in the place of another, of which a reader then sees one or the other."""

    def link(self, source: str, target: str) -> bool:
        """Gives a file a second name, if that can be done without copying it."""

    def copy_mode(self, source: str, target: str) -> None:
        """Gives a file the permissions of another, if there is such a thing."""

    def remove(self, name: str) -> None:
        """A file that is gone already is no error."""

    def remove_folder(self, name: str) -> None: ...

    def flush(self) -> None:
        """Has the changes of names so far outlast a loss of power."""

    def reserve(self, name: str) -> AbstractContextManager[bool]:
        """Refuses other saves with the system's lock, which a killed process lets go of.

        It gives whether there is such a lock.
        """

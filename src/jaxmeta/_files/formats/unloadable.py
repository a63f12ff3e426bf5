"""Tensors that a file describes, and whose values cannot be read."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from ..._meta.errors import unreadable
from ..source import RANDOM, Access, ReadBox


class UnloadableTensor(NamedTuple):
    """Opening it raises a `ReadError` with the reason. The file's other tensors still load."""

    path: Path
    reason: str

    @property
    def access(self) -> Access:
        return RANDOM

    def open(self) -> AbstractContextManager[ReadBox]:
        raise unreadable(self.path, self.reason)

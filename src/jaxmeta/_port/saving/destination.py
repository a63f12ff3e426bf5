"""Putting finished files in place, by steps after each of which one checkpoint is whole."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..._files.file import as_local_path
from ..._files.formats.json.parsing import parse_file
from ..._files.formats.safetensors import INDEX, SINGLE
from ..._files.shards import SAVING, parse_index
from ..._meta.errors import ExistsError, MetaError, WriteError, printable
from .layout import File, index_of

_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")


class Destination:
    """A file or a folder. New files are written in a hidden folder within it, or beside it."""

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool) -> None:
        place = as_local_path(path)
        if re.match(r"\w\w+:/", os.fspath(path)) or "\0" in str(place) or not os.fspath(path):
            raise MetaError(f"save writes to a local file or folder, found {os.fspath(path)!r}")
        self.path, self.overwrite = place.absolute(), overwrite
        self.is_one_file = self.is_file = place.name.lower().endswith(".safetensors")
        if place.name == SINGLE and (self.path.parent / INDEX).exists():
            # It stands for the folder's model, as the index does, so it replaces that.
            self.path, self.is_file = self.path.parent, False
        self.folder = self.path.parent if self.is_file else self.path
        self._prefix = f".{self.path.name[:100]}.saving-" if self.is_file else SAVING

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns the system's failure into an error that names the checkpoint."""
        try:
            yield
        except OSError as error:
            if isinstance(error, MetaError):
                raise
            named = WriteError(printable(f"cannot write {self.path}: {error.strerror or error}"))
            named.errno = error.errno
            raise named from error

    def existing(self) -> list[str]:
        """The names of the weights that are there, if those may be replaced."""
        if self.path.exists() and self.path.is_dir() == self.is_file:
            kind = "a folder" if self.is_file else "a file, and does not end in .safetensors"
            raise MetaError(printable(f"{self.path} is {kind}; choose another path"))
        if self.is_file:
            names = [self.path.name] if os.path.lexists(self.path) else []
        else:
            listed = self._listed()
            found = sorted(os.listdir(self.folder)) if self.folder.exists() else []
            # Without its index, what is left of an old checkpoint cannot pass for a model.
            names = [INDEX] * (INDEX in found)
            names += [x for x in found if x == SINGLE or _SHARD.fullmatch(x) or x in listed]
        if names and not self.overwrite:
            raise ExistsError(
                printable(f"{self.folder / names[0]} exists; pass overwrite=True to replace it")
            )
        return names

    def staging(self, token: str) -> Path:
        return self.folder / f"{self._prefix}{token}"

    def prepare(self, token: str, files: list[File]) -> None:
        """Makes the files, with their headers, and zeros for the rest."""
        self.sweep()
        self.staging(token).mkdir(parents=True)
        for file in files:
            with (self.staging(token) / file.name).open("xb") as stream:
                stream.write(file.header)
                stream.truncate(file.size)

    def commit(self, token: str, files: list[File]) -> None:
        old, staging = self.existing(), self.staging(token)
        new = [self.path.name] if self.is_file else [file.name for file in files]
        for name in old[-1:]:
            for file in files:
                with contextlib.suppress(OSError):  # A dangling link has no mode to keep.
                    shutil.copymode(self.folder / name, staging / file.name)
        stale = [name for name in old if name not in (*new, INDEX)]
        if not old or (old == new and len(new) == 1):
            for file, name in zip(files, new, strict=True):
                os.replace(staging / file.name, self.folder / name)
        else:
            # Files cannot all be replaced at once, but the index can. So it first points at the
            # new ones where they are, and then nothing reads the names that they are to have.
            self._put_index(staging, index_of(files, f"{staging.name}/"))
            for name in new:
                try:
                    os.link(staging / name, staging / "next")
                except OSError:  # Not every file system has links.
                    shutil.copy(staging / name, staging / "next")
                    sync(staging / "next")
                os.replace(staging / "next", self.folder / name)
        for name in stale:
            (self.folder / name).unlink()
        if len(files) > 1:
            self._put_index(staging, index_of(files))
        elif not self.is_file:
            (self.folder / INDEX).unlink(missing_ok=True)
        self.sweep()

    def sweep(self) -> None:
        """Removes the hidden folders of saves that are over, but one that the index points at."""
        in_use = {shard.partition("/")[0] for shard in self._listed()}
        for folder in self.folder.glob(f"{glob.escape(self._prefix)}*"):
            if folder.name not in in_use:
                shutil.rmtree(folder, ignore_errors=True)

    def _listed(self) -> set[str]:
        try:
            shards = parse_index(parse_file(self.folder / INDEX)).shards
        except (OSError, MetaError):  # With no sound index, shards are known by their names.
            return set()
        return {shard for shard in shards if shard.endswith(".safetensors")}

    def _put_index(self, staging: Path, text: bytes) -> None:
        (staging / INDEX).write_bytes(text)
        sync(staging / INDEX)
        os.replace(staging / INDEX, self.folder / INDEX)


def sync(path: Path) -> None:
    """Has a file reach the disk, as it must before it takes the place of another."""
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())

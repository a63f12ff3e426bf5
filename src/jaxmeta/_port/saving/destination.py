"""Putting finished files in place, by steps after each of which one checkpoint is whole."""

import contextlib
import glob
import io
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._files.file import as_local_path
from ..._files.formats.json.parsing import parse_file
from ..._files.formats.safetensors import INDEX, SINGLE
from ..._files.shards import SAVING, parse_index
from ..._meta.errors import ExistsError, MetaError, WriteError, printable
from .layout import FileLayout, index_of

_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")
# One letter before the colon is a drive on Windows.
_URL = re.compile(r"\w\w+:/")


class Destination:
    """A file or a folder. New files are first written to a hidden staging folder.

    Attributes:
        path: The file or the folder that is saved.
        folder: The folder that gets the files, and in which the staging folder lies.
        is_one_file: Whether the user named a file, so that there are to be no shards.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool) -> None:
        local = as_local_path(path)
        given = os.fspath(path)
        if not given or "\0" in given or _URL.match(given):
            raise MetaError(f"save writes to a local file or folder, found {given!r}")
        self.path = local.absolute()
        self.is_one_file = local.name.lower().endswith(".safetensors")
        self._overwrite = overwrite
        self._is_folder = not self.is_one_file
        if local.name == SINGLE and (self.path.parent / INDEX).exists():
            # Both this file and the index stand for the folder's model, so it replaces the shards.
            self.path = self.path.parent
            self._is_folder = True
        if self._is_folder:
            self.folder, self._staging_prefix = self.path, SAVING
        else:
            self.folder, self._staging_prefix = self.path.parent, f".{self.path.name[:100]}.saving-"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns the system's failure into an error that names the checkpoint."""
        try:
            yield
        except MetaError:
            raise
        except OSError as error:
            named = WriteError(printable(f"cannot write {self.path}: {error.strerror or error}"))
            named.errno = error.errno
            raise named from error

    def files_to_replace(self) -> list[str]:
        """The names of the weights that are there. Without `overwrite`, any is an error."""
        if self.path.exists() and self.path.is_dir() != self._is_folder:
            kind = "a file, and does not end in .safetensors" if self._is_folder else "a folder"
            raise MetaError(printable(f"{self.path} is {kind}; choose another path"))
        names = self._old_files()
        if names and not self._overwrite:
            raise ExistsError(
                printable(f"{self.folder / names[0]} exists; pass overwrite=True to replace it")
            )
        return names

    def staging_folder(self, token: str) -> Path:
        return self.folder / f"{self._staging_prefix}{token}"

    def prepare(self, staging: Path) -> None:
        self.sweep()
        staging.mkdir(parents=True)

    @contextlib.contextmanager
    def create(self, staging: Path, name: str) -> Iterator[io.BufferedWriter]:
        with (staging / name).open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def commit(self, staging: Path, files: Sequence[FileLayout]) -> None:
        old = self.files_to_replace()
        new = [file.name for file in files] if self._is_folder else [self.path.name]
        if old:
            for file in files:
                with contextlib.suppress(OSError):  # A dangling link has no mode to keep.
                    shutil.copymode(self.folder / old[-1], staging / file.name)
        if not old or (old == new and len(new) == 1):
            for file, name in zip(files, new, strict=True):
                os.replace(staging / file.name, self.folder / name)
        else:
            self._replace_behind_an_index(staging, files)
        for name in old:
            if name not in (*new, INDEX):
                (self.folder / name).unlink()
        if len(files) > 1:
            self._put_index(staging, index_of(files))
        elif self._is_folder:
            (self.folder / INDEX).unlink(missing_ok=True)
        self.sweep()

    def sweep(self) -> None:
        """Removes the staging folders of earlier saves, unless the index points into one."""
        in_use = {shard.partition("/")[0] for shard in self._indexed_shards()}
        for folder in self.folder.glob(f"{glob.escape(self._staging_prefix)}*"):
            if folder.name not in in_use:
                shutil.rmtree(folder, ignore_errors=True)

    def _old_files(self) -> list[str]:
        if not self._is_folder:
            return [self.path.name] if os.path.lexists(self.path) else []
        if not self.folder.exists():
            return []
        present = sorted(os.listdir(self.folder))
        indexed = self._indexed_shards()
        names = [INDEX] if INDEX in present else []
        for name in present:
            if name == SINGLE or _SHARD.fullmatch(name) or name in indexed:
                names.append(name)
        return names

    def _replace_behind_an_index(self, staging: Path, files: Sequence[FileLayout]) -> None:
        """Several files cannot be replaced at once, but an index can.

        So the index first points at the new files in the staging folder. From then on nothing
        reads the old ones, and they can be replaced one by one.
        """
        self._put_index(staging, index_of(files, f"{staging.name}/"))
        twin = staging / "next"
        for file in files:
            try:
                os.link(staging / file.name, twin)
            except OSError:  # Not every file system has links.
                shutil.copy(staging / file.name, twin)
                sync(twin)
            os.replace(twin, self.folder / file.name)

    def _indexed_shards(self) -> set[str]:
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

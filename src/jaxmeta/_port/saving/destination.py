"""From the user's path to the `Sink` that gets the files."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from ..._files.file import as_local_path, require_path
from ..._files.formats.registry import format_named
from ..._files.journal import SUFFIX
from ..._files.places.remote import file_system_of
from ..._files.places.web import without_query
from ..._meta.errors import MetaError, ReadError, WriteError, import_extra, printable
from .disk_sink import DiskSink
from .sink import Sink
from .store_sink import StoreSink

# What `Path` makes of a URL. One letter before the colon is a drive on Windows.
_MANGLED_URL = re.compile(r"\w\w+:/(?!/)")
_READ_ONLY_URL = re.compile(r"(.*::)?(hf|https?)://", re.IGNORECASE)
# Files of tensors that jaxmeta does not read.
_OTHER_SUFFIXES = (".h5", ".hdf5", ".keras", ".pickle", ".pkl", ".safetensor", ".tflite", ".zip")


class Destination:
    """A file or a folder, on a disk or in a store.

    Attributes:
        address: What messages call it.
        sink: The folder that gets the files.
        file_name: The file that the user named, so that there are to be no shards, or `None`.
        is_one_file: Whether the user named one.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        require_path(path)
        given = os.fspath(path)
        if not given or "\0" in given or _READ_ONLY_URL.match(given):
            raise MetaError(
                "save writes to a local file or folder, or to a store such as gs:// or s3://, "
                f"found {without_query(given)!r}; save to a disk, and upload the files"
            )
        if _MANGLED_URL.match(given):
            raise MetaError(f"a URL is a str with two slashes, and not a Path; found {given!r}")
        if "://" in given:
            self.sink, self.file_name = _in_store(given)
        else:
            self.sink, self.file_name = _on_disk(as_local_path(given))
        self.is_one_file = self.file_name is not None
        self.address = self.sink.address_of(self.file_name or "")

    @property
    def misleading_suffix(self) -> str | None:
        """A folder's suffix, if it is that of a file in another format."""
        name = posixpath.basename(self.address).lower()
        suffix = posixpath.splitext(name)[1]
        if self.file_name is None and suffix and (format_named(name) or suffix in _OTHER_SUFFIXES):
            return suffix
        return None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns the system's failure into an error that names the checkpoint."""
        try:
            yield
        except MetaError:
            raise
        except OSError as error:
            cause = error.strerror or str(error) or type(error).__name__
            named = WriteError(printable(f"cannot write {self.address}: {cause}"))
            named.errno = error.errno
            raise named from error

    def require_right_kind(self) -> None:
        if self.file_name is None and self.sink.kind_of("") == "file":
            found = f"a file, and does not end in {SUFFIX}"
        elif self.file_name is not None and self.sink.kind_of(self.file_name) == "folder":
            found = "a folder"
        else:
            return
        raise MetaError(printable(f"{self.address} is {found}; choose another path"))


def _on_disk(path: Path) -> tuple[Sink, str | None]:
    if path.name.lower().endswith(SUFFIX):
        return DiskSink(path.absolute().parent), path.name
    return DiskSink(path.absolute()), None


def _in_store(url: str) -> tuple[Sink, str | None]:
    try:
        system, path = file_system_of(url)
    except (ReadError, OSError) as error:
        raise WriteError(printable(f"cannot write {url}: {error}")) from error
    # A cache, as in simplecache::gs://, would go on showing a journal that has been replaced.
    if isinstance(
        system, import_extra("fsspec.implementations.cached", "remote").CachingFileSystem
    ):
        system = system.fs
    if isinstance(system, import_extra("fsspec.implementations.local", "remote").LocalFileSystem):
        return _on_disk(Path(path))
    path, url = path.rstrip("/"), url.rstrip("/")
    parent, _, name = path.rpartition("/")
    if name.lower().endswith(SUFFIX):
        return StoreSink(system, parent, url.removesuffix(name)), name
    return StoreSink(system, path, url), None

"""Object stores and whatever else fsspec reaches: safetensors by ranges of bytes, and Orbax."""

import contextlib
import itertools
import math
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._meta.errors import MetaError, MissingExtraError, ReadError, import_extra
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..errors import reading
from ..file import read_exactly
from ..formats.json.parsing import parse_json
from ..formats.json.schema import MAX_LENGTH
from ..formats.safetensors import MAX_HEADER_BYTES, entries_in
from ..raw import RawTensor
from ..shards import weight_map_of
from ..source import REMOTE, Access, ReadBox, ReadOptions, Source
from .folder import MARKERS, require_no_signature

# A request costs as much as this many more bytes in another.
LEAST_GAP_BYTES = 2**20
MAX_REQUEST_BYTES = 2**23
_ORBAX_SCHEMES = ("gs://", "s3://")
# What stores call the mark that changes with a file's content.
_VERSION_FIELDS = ("generation", "ETag", "etag", "mtime", "created")


def locate(url: str) -> tuple["RemoteFolder", str | None]:
    """The folder that a URL names or lies in, and the file's name if any."""
    fsspec = import_extra("fsspec", "remote")
    try:
        store, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise MissingExtraError(
            f"fsspec lacks a package for {url.partition(':')[0]}: {error}"
        ) from error
    except ValueError as error:
        raise ReadError(
            f"expected a local path, hf://org/model or a URL of fsspec's: {error}"
        ) from None
    # A store remembers its listings, and a run may have saved since.
    store.invalidate_cache()
    with _asking():
        is_file = path.lower().endswith((".safetensors", ".json")) or not store.isdir(path)
    if not is_file:
        return RemoteFolder(store, path.rstrip("/"), url.rstrip("/")), None
    folder, _, name = path.rpartition("/")
    return RemoteFolder(store, folder, url.rpartition("/")[0]), name


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except MetaError:
        raise
    except FileNotFoundError as error:
        raise ReadError("there is no such file, or the store refuses it") from error
    except Exception as error:  # Each store's client has errors of its own.
        raise ReadError(f"a request failed: {type(error).__name__}: {error!s:.200}") from error


class RemoteFolder:
    is_remote = True

    def __init__(self, store: Any, path: str, url: str) -> None:
        self._store, self._path, self._url = store, path, url

    def names(self) -> list[str]:
        return [name for name in self._listed(self._path, "file") if name[0] != "."]

    def has(self, name: str) -> bool:
        with _asking():
            return bool(self._store.exists(f"{self._path}/{name}"))

    def place(self, name: str) -> str:
        return f"{self._url}/{name}"

    def read(self, name: str, options: ReadOptions) -> Source:
        with reading(self.place(name)):
            require_no_signature(options)
            file = _RemoteFile(self._store, f"{self._path}/{name}", self.place(name))
            if name.lower().endswith(".safetensors"):
                return _by_header(file)
            if name.lower().endswith(".json") and file.size <= MAX_LENGTH:
                return Source([], weight_map=weight_map_of(parse_json(file.start(file.size))))
            raise ReadError("only safetensors and their index are read from a URL; download it")

    def marked_folders(self) -> list[str]:
        below = self._listed(self._path, "directory")
        return [name for name in below if self._is_marked(f"{self._path}/{name}", 1)]

    def as_path(self) -> Any:
        if not self._url.startswith(_ORBAX_SCHEMES) or not self._is_marked(self._path, 2):
            return None
        import_extra("orbax.checkpoint", "orbax")
        return import_extra("etils.epath", "orbax").Path(self._url)

    def _is_marked(self, path: str, depth: int) -> bool:
        if not set(self._listed(path, "file")).isdisjoint(MARKERS):
            return True
        below = self._listed(path, "directory") if depth else ()
        return any(self._is_marked(f"{path}/{name}", depth - 1) for name in below)

    def _listed(self, path: str, kind: str) -> list[str]:
        with _asking():
            entries = self._store.ls(path, detail=True)
        # A store may list a folder's own placeholder among its files.
        paths = (x["name"].rstrip("/") for x in entries if x["type"] == kind)
        return sorted(posixpath.basename(x) for x in paths if x.strip("/") != path.strip("/"))


class _RemoteFile:
    """A file as it was when its header was read. Each stream of it is a series of requests."""

    def __init__(self, store: Any, location: str, url: str) -> None:
        self.store, self.location, self.path = store, location, url
        self.size, self._version = self._seen()
        base = import_extra("fsspec", "remote").AbstractFileSystem
        # The base class would read 5 MiB ahead. The stores that replace it take no such option.
        is_buffered = getattr(store.cat_file, "__func__", None) is base.cat_file
        self.options = {"cache_type": "none"} if is_buffered else {}

    def start(self, count: int) -> bytes:
        out = np.empty(count, np.uint8)
        read_exactly(_Stream(self), 0, out)
        return out.tobytes()

    @contextlib.contextmanager
    def open(self) -> Iterator["_Stream"]:
        yield _Stream(self)
        with reading(self.path):
            if self._seen() != (self.size, self._version):
                raise ReadError("it changed while it was being read")

    def _seen(self) -> tuple[int, Any]:
        with _asking():
            self.store.invalidate_cache(self.location)
            info = self.store.info(self.location)
        if info.get("size") is None:
            raise ReadError("the store does not tell its size")
        return info["size"], next(filter(None, map(info.get, _VERSION_FIELDS)), None)


class _Stream:
    def __init__(self, file: _RemoteFile) -> None:
        self._file, self._offset = file, 0

    def seek(self, offset: int) -> None:
        self._offset = offset

    def readinto(self, out: memoryview) -> int:
        file, start = self._file, self._offset
        with _asking():
            # By name, since s3fs takes a version before them.
            data = file.store.cat_file(
                file.location, start=start, end=start + len(out), **file.options
            )
        if len(data) > len(out):
            raise ReadError("the store sent more than the range that was asked for")
        out[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _by_header(file: _RemoteFile) -> Source:
    claimed = int.from_bytes(file.start(min(8, file.size)), "little")
    header = file.start(min(8 + claimed if claimed <= MAX_HEADER_BYTES else 64, file.size))
    # safetensors validates only local files, so it gets the header, and a hole for the rest.
    with tempfile.TemporaryDirectory() as folder:
        stand_in = Path(folder, "header")
        with stand_in.open("wb") as stream:
            stream.write(header)
            stream.truncate(file.size)
        entries = entries_in(stand_in, shown_as=file.path)
    moved = (x._replace(data=x.data and _RemoteTensor(x.data._replace(file=file))) for x in entries)  # type: ignore[attr-defined]
    return Source(list(moved))


class _RemoteTensor(NamedTuple):
    raw: RawTensor
    access: Access = REMOTE

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.raw.open() as read:
            yield lambda box, out: self._in_few_requests(read, box, out)

    def _in_few_requests(self, read: ReadBox, box: Box, out: HostArray) -> None:
        """Reads whole rows where they are short, and cuts the box out of them."""
        shape = self.raw.shape
        rows = [math.prod(shape[dim + 1 :]) * out.itemsize for dim in range(len(shape))]
        dim = next((dim for dim, nbytes in enumerate(rows) if nbytes <= LEAST_GAP_BYTES), 0)
        whole = tuple((0, size) for size in shape[dim + 1 :])
        if box[dim + 1 :] == whole or not out.size:
            read(box, out)
            return
        (first, last), count = box[dim], MAX_REQUEST_BYTES // rows[dim]
        inner = [slice(*ends) for ends in box[dim + 1 :]]
        for outer in itertools.product(*(range(*ends) for ends in box[:dim])):
            into = out[*(at - start for at, (start, _) in zip(outer, box, strict=False))]
            for start in range(first, last, count):
                stop = min(start + count, last)
                band = np.empty((stop - start, *shape[dim + 1 :]), out.dtype)
                read((*((at, at + 1) for at in outer), (start, stop), *whole), band)
                into[start - first : stop - first] = band[:, *inner]

"""`.npy` and `.npz`. Nothing in them is unpickled."""

import contextlib
import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from numpy.lib import format as npy

from ..._meta.dtypes import STRING, as_dtype
from ..._meta.errors import MetaError, ReadError, locating
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..._meta.tensor import TensorMeta
from ..._meta.tree import as_tree
from ..._meta.value import altered
from ..errors import reading
from ..file import LocalFile
from ..raw import RawTensor
from ..source import SEQUENTIAL, Access, ReadBox, ReadOptions, Source, StoredTensor

MAX_HEADER_BYTES = 10_000  # NumPy's own limit
MAX_ARRAYS = 10**6


def read_npy(path: Path, _: ReadOptions) -> Source:
    """Several calls of `np.save` on one open file make a list."""
    entries: list[StoredTensor] = []
    seen, size, start = LocalFile(path), path.stat().st_size, 0
    with path.open("rb") as file:
        while not entries or file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            if len(entries) == MAX_ARRAYS:
                raise ReadError(f"it holds over {MAX_ARRAYS:,} arrays, which is the limit")
            file.seek(start)
            meta, data, length = _read_header(file, size - start, seen)
            data = data and data._replace(offset=start + data.offset)
            entries.append(StoredTensor(str(len(entries)), meta, data))
            start = file.seek(start + length)
    if len(entries) == 1:
        return Source([entries[0]._replace(key="")], as_tree(meta))
    return Source(entries)


def read_npz(path: Path, _: ReadOptions) -> Source:
    entries, shared = {}, _Archive(LocalFile(path))
    with _zip_errors(), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # macOS adds a shadow of each file to an archive that it makes.
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
                key = member.filename.removesuffix(".npy")
                if key in entries:
                    raise ReadError(f"it holds {key!r} twice")
                with locating(key), archive.open(member) as file:
                    meta, raw, _length = _read_header(file, member.file_size, shared.file)
                data = None if raw is None else _Member(shared, member, raw)
                entries[key] = StoredTensor(key, altered(meta, name=key), data)
        if archive.infolist() and not entries:
            raise ReadError("it is a zip file with no .npy file in it")
    return Source(list(entries.values()))


@contextlib.contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise ReadError(f"it is truncated or damaged, or is no .npz file: {error}") from None


class _Archive:
    """Opening an archive lists all of it, so one that is open serves member after member.

    It serves one at a time: in some releases of Python 3.12 and 3.13, members that are open
    together move each other's place in the file, and give each other's bytes.
    """

    def __init__(self, file: LocalFile) -> None:
        self.file = file
        self._idle: list[zipfile.ZipFile] = []

    @contextlib.contextmanager
    def open(self, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        try:
            archive = self._idle.pop()
        except IndexError:
            archive = zipfile.ZipFile(self.file.path)
        with archive.open(member) as stream:
            yield stream
        self._idle.append(archive)


class _Member(NamedTuple):
    """It is read through `zipfile` even if it is not compressed, which checks a whole one's CRC."""

    archive: _Archive
    info: zipfile.ZipInfo
    raw: RawTensor

    @property
    def access(self) -> Access:
        return SEQUENTIAL

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        file = self.archive.file
        with contextlib.ExitStack() as stack:
            stack.enter_context(file.open())
            with reading(file.path), _zip_errors():
                stream = stack.enter_context(self.archive.open(self.info))
                if self.raw.is_column_major:
                    # Each part has bytes from all over it, and going back means starting again.
                    stream = io.BytesIO(stream.read())
                stream.read(self.raw.offset)

            def read(box: Box, out: HostArray) -> None:
                with reading(file.path), _zip_errors():
                    self.raw.read_from(stream, box, out)

            yield read


def _read_header(
    file: IO[bytes], size: int, seen: LocalFile
) -> tuple[TensorMeta, RawTensor | None, int]:
    """The meta, the data, and the bytes up to the array's end. A pickle is taken to have all."""
    # NumPy would read as much as the header claims before it applied its limit.
    head = file.read(12 + MAX_HEADER_BYTES)
    # NumPy saves float8_e5m2 under a name that it cannot read back.
    start = io.BytesIO(head.replace(b"'descr': '<f1'", b"'descr': '|V1'", 1))
    try:
        is_first_version = npy.read_magic(start) == (1, 0)
        reader = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_column_major, stored = reader(start)
    except (
        ValueError,
        TypeError,
        SyntaxError,
        RecursionError,
        MemoryError,
        tokenize.TokenError,
    ) as error:
        raise ReadError(
            f"its header is truncated, wrong or over {MAX_HEADER_BYTES:,} bytes: {error!s:.200}"
        ) from None
    if any(type(dim) is not int or dim < 0 for dim in shape):
        raise ReadError(f"its header gives the shape {shape}")
    needed, held = math.prod(shape) * stored.itemsize, size - start.tell()
    if needed > held and not stored.hasobject:
        raise ReadError(
            f"it is truncated: its header calls for {needed:,} bytes, and {held:,} follow"
        )
    length = size if stored.hasobject else start.tell() + needed
    try:
        meta = TensorMeta(shape, as_dtype(stored))
    except MetaError:
        # Objects are never unpickled, and NumPy saves bfloat16 and its kind as nameless bytes.
        return TensorMeta(shape, None), None, length
    data = RawTensor(seen, start.tell(), shape, stored, is_column_major)
    return meta, None if meta.dtype is STRING else data, length

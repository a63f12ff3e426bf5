"""`.npy` and `.npz`. Nothing in them is unpickled."""

import contextlib
import functools
import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from numpy.lib import format as npy

from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.errors import MetaError, ReadError, locating
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..._meta.tensor import TensorMeta
from ..._meta.tree import as_tree
from ..errors import reading
from ..file import ByteStream, LocalFile
from ..raw import RawTensor
from ..source import SEQUENTIAL, Access, ReadBox, ReadOptions, Source, StoredTensor

MAX_HEADER_BYTES = 10_000  # NumPy's own limit
MAX_ARRAYS = 10**6
# The magic, the version and the header's length come before the header.
_PREFIX_BYTES = 12
# NumPy parses a header as Python source, and passes on whatever that raises.
_HEADER_ERRORS = (
    ValueError,
    TypeError,
    SyntaxError,
    RecursionError,
    MemoryError,
    tokenize.TokenError,
)


class _NpyHeader(NamedTuple):
    """`stored_dtype` has the file's byte order. The offsets count from the header's start."""

    shape: tuple[int, ...]
    stored_dtype: DType
    is_column_major: bool
    data_start: int
    data_end: int

    def dtype(self) -> DType | None:
        try:
            return as_dtype(self.stored_dtype)
        except MetaError:
            # Objects are never unpickled, and NumPy saves bfloat16 and its kind as nameless bytes.
            return None

    def data(self, file: LocalFile, header_offset: int) -> RawTensor | None:
        """The array's elements, if they are numbers of a known dtype."""
        dtype = self.dtype()
        if dtype is None or traits(dtype).kind == "string":
            return None
        offset = header_offset + self.data_start
        return RawTensor(file, offset, self.shape, self.stored_dtype, self.is_column_major)


def read_npy(path: Path, _: ReadOptions) -> Source:
    """One array, or the list that several calls of `np.save` on one open file make."""
    file = LocalFile(path)
    tensors: list[StoredTensor] = []
    offset = 0
    with path.open("rb") as stream:
        while True:
            header = _read_header(stream, file.size - offset)
            meta = TensorMeta(header.shape, header.dtype())
            tensors.append(StoredTensor(str(len(tensors)), meta, header.data(file, offset)))
            offset = stream.seek(offset + header.data_end)
            if stream.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                break
            if len(tensors) == MAX_ARRAYS:
                raise ReadError(f"it holds over {MAX_ARRAYS:,} arrays, which is the limit")
            stream.seek(offset)
    if len(tensors) == 1:
        return Source([tensors[0]._replace(key="")], as_tree(tensors[0].meta))
    return Source(tensors)


def read_npz(path: Path, _: ReadOptions) -> Source:
    pool = _ZipFilePool(LocalFile(path))
    tensors: dict[str, StoredTensor] = {}
    with _zip_errors(), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # macOS adds a file of attributes, of the same name, for each file that it archives.
            if not member.filename.endswith(".npy") or member.filename.startswith("__MACOSX/"):
                continue
            key = member.filename.removesuffix(".npy")
            if key in tensors:
                raise ReadError(f"it holds {key!r} twice")
            with locating(key), archive.open(member) as stream:
                header = _read_header(stream, member.file_size)
            meta = TensorMeta(header.shape, header.dtype(), name=key)
            raw = header.data(pool.file, 0)
            data = None if raw is None else _NpzArray(pool, member, raw)
            tensors[key] = StoredTensor(key, meta, data)
        if archive.infolist() and not tensors:
            raise ReadError("it is a zip file with no .npy file in it")
    return Source(list(tensors.values()))


def _read_header(stream: IO[bytes], size: int) -> _NpyHeader:
    """The header that is next in a stream which has `size` bytes left."""
    # NumPy would read as much as the header claims before it applied its limit.
    start = stream.read(_PREFIX_BYTES + MAX_HEADER_BYTES)
    # NumPy saves float8_e5m2 under a name that it cannot read back.
    head = io.BytesIO(start.replace(b"'descr': '<f1'", b"'descr': '|V1'", 1))
    try:
        if npy.read_magic(head) == (1, 0):
            shape, is_column_major, dtype = npy.read_array_header_1_0(head)
        else:
            shape, is_column_major, dtype = npy.read_array_header_2_0(head)
    except _HEADER_ERRORS as error:
        raise ReadError(
            f"its header is truncated, wrong or over {MAX_HEADER_BYTES:,} bytes: {error!s:.200}"
        ) from None
    if any(type(dim) is not int or dim < 0 for dim in shape):
        raise ReadError(f"its header gives the shape {shape}")

    data_start = head.tell()
    if dtype.hasobject:
        # A pickle follows. It does not state its length, so it is taken to be all the rest.
        return _NpyHeader(shape, dtype, is_column_major, data_start, size)
    needed = math.prod(shape) * dtype.itemsize
    available = size - data_start
    if needed > available:
        raise ReadError(
            f"it is truncated: its header calls for {needed:,} bytes, and {available:,} follow"
        )
    return _NpyHeader(shape, dtype, is_column_major, data_start, data_start + needed)


@contextlib.contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise ReadError(f"it is truncated or damaged, or is no .npz file: {error}") from None


class _ZipFilePool:
    """Open `ZipFile`s of one archive. They are kept, since opening one lists all the members.

    Each has one member open at a time. In some releases of Python 3.12 and 3.13, members that are
    open together move each other's place in the file, and give each other's bytes.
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


class _NpzArray(NamedTuple):
    """Even if it is not compressed, it is read through `zipfile`, which checks the CRC at its end.

    The offset of `raw` counts from the start of the member.
    """

    pool: _ZipFilePool
    member: zipfile.ZipInfo
    raw: RawTensor

    @property
    def access(self) -> Access:
        return SEQUENTIAL

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        file = self.pool.file
        # The file itself is opened so that it raises if it has changed.
        with file.open(), contextlib.ExitStack() as stack:
            with reading(file.path), _zip_errors():
                # A member has `readinto`, which its declared type, `IO[bytes]`, lacks.
                stream: Any = stack.enter_context(self.pool.open(self.member))
                if self.raw.is_column_major:
                    # A box then has bytes from all over the member, and `zipfile` seeks backward
                    # by reading from the start again.
                    stream = io.BytesIO(stream.read())
                # Seeking past the header would turn the check of the CRC off.
                stream.read(self.raw.offset)
            yield functools.partial(self._read, stream)

    def _read(self, stream: ByteStream, box: Box, out: HostArray) -> None:
        with reading(self.pool.file.path), _zip_errors():
            self.raw.read_from(stream, box, out)

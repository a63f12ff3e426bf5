"""What Flax's `to_bytes` and `msgpack_serialize` wrote.

An array is a msgpack extension value that holds its shape, its dtype's name and its bytes.
"""

import io
import math
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ..._meta.dtypes import BY_NAME, DType, traits
from ..._meta.errors import ReadError, import_extra
from ..._meta.tensor import TensorMeta
from ..file import LocalFile
from ..source import ReadOptions, Source, StoredTensor
from .leaves import require_bounded, source_of
from .msgpack_arrays import FileExtent, FlaxArray

if TYPE_CHECKING:
    from msgpack import Unpacker

MAX_KEY_BYTES = 2**16
# The codes of Flax's extension types.
_NDARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
# What Flax and Orbax write in place of an array that they keep in another file.
_PLACEHOLDERS = (b"//GDAPlaceholder:", b"PLACEHOLDER://")
# A map whose first key is text, or a lone array.
_START = re.compile(
    rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]"
    rb"|(\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03]\x93",
    re.DOTALL,
)

# A value's first byte, its marker, tells its type.
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_BINARY = frozenset([0xC4, 0xC5, 0xC6])
_TEXT = frozenset([*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB])
_EXTENSION = frozenset([*range(0xD4, 0xD9), 0xC7, 0xC8, 0xC9])
# After these markers, so many bytes give the value's length. The others imply it.
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}


def is_start(start: bytes) -> bool:
    return bool(_START.match(start))


def read_file(path: Path, _: ReadOptions) -> Source:
    msgpack = import_extra("msgpack", "msgpack")
    file = LocalFile(path)
    with path.open("rb") as stream:
        scanner = _MsgpackScanner(msgpack, stream, file)
        try:
            root = scanner.value(depth=0)
        except ReadError:
            raise
        except (msgpack.UnpackException, ValueError, TypeError) as error:
            cause = str(error) or type(error).__name__
            raise ReadError(f"it is truncated, or Flax did not write it: {cause:.200}") from None
    unread = file.size - scanner.position
    if unread:
        raise ReadError(f"it is damaged, or Flax did not write it: {unread:,} bytes follow its end")
    return source_of(root, _tensor_of)


def _tensor_of(key: str, value: object) -> StoredTensor | None:
    if not isinstance(value, FlaxArray):
        return None
    meta = TensorMeta(value.shape, value.dtype)
    if value.dtype is None:
        return StoredTensor(key, meta)
    return StoredTensor(key, meta, value)


class _MsgpackScanner:
    """Parses a file without reading its arrays' bytes.

    The msgpack library reads even what it is told to skip. So it is given only the small values,
    and this seeks past the others.
    """

    def __init__(self, msgpack: ModuleType, stream: io.BufferedReader, file: LocalFile) -> None:
        self.position = 0
        self._msgpack = msgpack
        self._stream = stream
        self._file = file
        self._value_count = 0

    def value(self, depth: int) -> object:
        """The next value, with a `FlaxArray` for each array, and `None` for text and bytes."""
        marker = self._peek_byte()
        if marker in _MAPS:
            return self._map(depth + 1)
        if marker in _LISTS:
            return self._list(depth + 1)
        if marker in _EXTENSION:
            return self._extension(marker)
        if marker in _TEXT or marker in _BINARY:
            length = self._length(marker)
            if marker in _TEXT and self._peek(min(length, 32)).startswith(_PLACEHOLDERS):
                raise ReadError(
                    "some of its arrays are kept in other files, and it only has their "
                    "placeholders; if Orbax wrote it, name its folder"
                )
            self.position += length
            return None
        return self._unpack()

    def _map(self, depth: int) -> dict[object, object] | FlaxArray:
        count = self._map_length()
        self._count_values(count, depth)
        items: dict[object, object] = {}
        for _ in range(count):
            key = self._unpack()
            if key in items:
                raise ReadError(f"it holds the key {key!r:.80} twice")
            items[key] = self.value(depth)
        if _CHUNKED in items:
            return self._chunked_array(items)
        return items

    def _list(self, depth: int) -> list[object]:
        count = self._list_length()
        self._count_values(count, depth)
        return [self.value(depth) for _ in range(count)]

    def _count_values(self, count: int, depth: int) -> None:
        # Each value takes a byte or more.
        self._require(count)
        self._value_count += count
        require_bounded(self._value_count, depth)

    def _extension(self, marker: int) -> complex | FlaxArray:
        length = self._length(marker)
        self._require(1 + length)
        code = self._peek_byte()
        self.position += 1
        end = self.position + length
        value: complex | FlaxArray
        if code == _COMPLEX:
            value = self._complex()
        elif code in (_NDARRAY, _SCALAR):
            value = self._array()
        else:
            raise ReadError(f"it has a value of the extension type {code}, which is not Flax's")
        if self.position != end:
            raise ReadError("its header is wrong: a value does not have the length that it claims")
        return value

    def _complex(self) -> complex:
        parts = self._unpack()
        if not isinstance(parts, list):
            raise ReadError("its header is wrong: a complex number is not a pair of numbers")
        return complex(*parts)

    def _array(self) -> FlaxArray:
        field_count = self._list_length()
        shape = _as_shape(self._unpack())
        dtype_name = self._unpack()
        if field_count != 3 or not isinstance(dtype_name, str) or self._peek_byte() not in _BINARY:
            raise ReadError("its header is wrong: an array is not a shape, a dtype and bytes")
        length = self._length(self._peek_byte())
        extent = FileExtent(self.position, length)
        self.position += length
        dtype = BY_NAME.get(dtype_name)
        if dtype is not None and not traits(dtype).bits:
            dtype = None  # Strings and float0 have no bytes of a fixed size.
        return self._checked_array(shape, dtype, [extent])

    def _chunked_array(self, fields: dict[object, object]) -> FlaxArray:
        """Flax cuts an array of over 1 GiB into flat chunks."""
        shape = _as_shape(_as_list(fields.get("shape")))
        dtypes: set[DType | None] = set()
        extents: list[FileExtent] = []
        for chunk in _as_list(fields.get("chunks")):
            if isinstance(chunk, FlaxArray):
                dtypes.add(chunk.dtype)
                extents += chunk.extents
            else:
                dtypes.add(None)
        if len(dtypes) != 1 or None in dtypes:
            raise ReadError("its header is wrong: an array's chunks are not of one known dtype")
        return self._checked_array(shape, dtypes.pop(), extents)

    def _checked_array(
        self, shape: tuple[int, ...], dtype: DType | None, extents: list[FileExtent]
    ) -> FlaxArray:
        if dtype is not None:
            needed = math.prod(shape) * dtype.itemsize
            stored = sum(extent.length for extent in extents)
            if needed != stored:
                raise ReadError(
                    f"its header is wrong: {TensorMeta(shape, dtype)} takes {needed:,} bytes, "
                    f"and has {stored:,}"
                )
        return FlaxArray(self._file, shape, dtype, extents)

    def _length(self, marker: int) -> int:
        """The bytes in the text, binary or extension value that is next. Moves past its header."""
        header_size = 1 + _LENGTH_BYTES.get(marker, 0)
        self._require(header_size)
        if marker in _LENGTH_BYTES:
            length = int.from_bytes(self._peek(header_size)[1:], "big")
        elif marker in _TEXT:
            length = marker - 0xA0  # fixstr, of 0 to 31 bytes
        else:
            length = 1 << (marker - 0xD4)  # fixext, of 1, 2, 4, 8 or 16 bytes
        self.position += header_size
        self._require(length)
        return length

    def _unpack(self) -> object:
        """The whole of the next value, which must be small."""
        unpacker = self._unpacker()
        value = unpacker.unpack()
        self.position += unpacker.tell()
        return value

    def _map_length(self) -> int:
        unpacker = self._unpacker()
        length: int = unpacker.read_map_header()
        self.position += unpacker.tell()
        return length

    def _list_length(self) -> int:
        unpacker = self._unpacker()
        length: int = unpacker.read_array_header()
        self.position += unpacker.tell()
        return length

    def _unpacker(self) -> "Unpacker":
        """A new one that starts at `position`. An unpacker reads ahead, and cannot seek."""
        self._require(1)
        self._stream.seek(self.position)
        return self._msgpack.Unpacker(self._stream, read_size=256, max_buffer_size=MAX_KEY_BYTES)

    def _peek_byte(self) -> int:
        self._require(1)
        return self._peek(1)[0]

    def _peek(self, count: int) -> bytes:
        self._stream.seek(self.position)
        return self._stream.read(count)

    def _require(self, count: int) -> None:
        end = self.position + count
        if end > self._file.size:
            raise ReadError(
                f"it is truncated, or its header is wrong: it calls for {end:,} bytes, "
                f"and the file has {self._file.size:,}"
            )


def _as_shape(dims: object) -> tuple[int, ...]:
    if not isinstance(dims, list) or any(type(dim) is not int or dim < 0 for dim in dims):
        raise ReadError(f"its header gives the shape {dims!r:.80}")
    return tuple(dims)


def _as_list(items: object) -> list[object]:
    """Flax writes the tuple `(a, b)` as the map `{"0": a, "1": b}`."""
    if isinstance(items, dict):
        keys = list(map(str, range(len(items))))
        if items.keys() == set(keys):
            return [items[key] for key in keys]
    raise ReadError("its header is wrong: a chunked array lacks its shape or some chunks")

"""What Flax's `to_bytes` and `msgpack_serialize` wrote."""

import bisect
import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..._meta.dtypes import BY_NAME, traits
from ..._meta.errors import ReadError, import_extra
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..._meta.tensor import TensorMeta
from ..file import LocalFile
from ..raw import RawTensor
from ..source import Access, ReadBox, ReadOptions, Source
from .leaves import Leaf, contents_in, require_bounded

MAX_KEY_BYTES = 2**16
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
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
# By the marker that starts a value, how many bytes then give its length.
_BINARY = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_TEXT = dict.fromkeys(range(0xA0, 0xC0), 0) | {0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSION = dict.fromkeys(range(0xD4, 0xD9), 0) | {0xC7: 1, 0xC8: 2, 0xC9: 4}


def is_start(start: bytes) -> bool:
    return bool(_START.match(start))


def read_file(path: Path, _: ReadOptions) -> Source:
    msgpack, seen = import_extra("msgpack", "msgpack"), LocalFile(path)
    with path.open("rb") as stream:
        scanner = _Scanner(msgpack, stream, seen, path.stat().st_size)
        try:
            root = scanner.value(0)
        except ReadError:
            raise
        except (msgpack.UnpackException, ValueError, TypeError) as error:
            cause = str(error) or type(error).__name__
            raise ReadError(f"it is truncated, or is no msgpack of Flax's: {cause:.200}") from None
    if extra := scanner.size - scanner.at:
        raise ReadError(
            f"it is damaged, or is no msgpack of Flax's: {extra:,} bytes follow its end"
        )
    return contents_in(root, lambda _, value: value if isinstance(value, Leaf) else None)


class _Scanner:
    """msgpack reads all that it skips, so it only gets the small values. This seeks past others."""

    def __init__(self, msgpack: Any, stream: IO[bytes], file: LocalFile, size: int) -> None:
        self.msgpack, self.stream, self.file, self.size = msgpack, stream, file, size
        self.at = self.count = 0

    def value(self, depth: int) -> Any:
        marker = self._marker()
        if marker in _MAPS:
            return self._map(depth + 1)
        if marker in _LISTS:
            return [self.value(depth + 1) for _ in self._items("read_array_header", depth + 1)]
        if marker in _EXTENSION:
            return self._extension(marker)
        if marker in _TEXT or marker in _BINARY:
            length = self._length(marker)
            if marker in _TEXT and self._peek(min(length, 32)).startswith(_PLACEHOLDERS):
                raise ReadError(
                    "some of its arrays are kept in other files, and it only has their "
                    "placeholders; if Orbax wrote it, name its folder"
                )
            self.at += length
            return None
        return self._decode("unpack")

    def _map(self, depth: int) -> Any:
        found = {}
        for _ in self._items("read_map_header", depth):
            key = self._decode("unpack")
            if key in found:
                raise ReadError(f"it holds the key {key!r:.80} twice")
            found[key] = self.value(depth)
        return self._joined(found) if _CHUNKED in found else found

    def _items(self, header: str, depth: int) -> range:
        count = self._decode(header)
        self._require(count)
        self.count += count
        require_bounded(self.count, depth)
        return range(count)

    def _extension(self, marker: int) -> Any:
        length = self._length(marker)
        self._require(1 + length)
        code, end = self._marker(), self.at + 1 + length
        self.at += 1
        if code not in (_NDARRAY, _COMPLEX, _SCALAR):
            raise ReadError(f"it has a value of the extension type {code}, which is not Flax's")
        value = complex(*self._decode("unpack")) if code == _COMPLEX else self._array()
        if self.at != end:
            raise ReadError("its header is wrong: a value does not have the length that it claims")
        return value

    def _array(self) -> Leaf:
        fields = self._decode("read_array_header")
        shape, name = _as_shape(self._decode("unpack")), self._decode("unpack")
        if fields != 3 or (marker := self._marker()) not in _BINARY:
            raise ReadError("its header is wrong: an array is not a shape, a dtype and bytes")
        length = self._length(marker)
        span, self.at = (self.at, length), self.at + length
        dtype = BY_NAME.get(name)
        is_known = dtype is not None and traits(dtype).bits
        return self._leaf(shape, dtype if is_known else None, [span])

    def _joined(self, fields: dict[Any, Any]) -> Leaf:
        """Flax cuts an array of over 1 GiB into flat chunks."""
        shape, chunks = _as_shape(_in_order(fields.get("shape"))), _in_order(fields.get("chunks"))
        dtypes = {x.meta.dtype if isinstance(x, Leaf) else None for x in chunks}
        if len(dtypes) != 1 or (dtype := dtypes.pop()) is None:
            raise ReadError("its header is wrong: an array's chunks are not of one known dtype")
        return self._leaf(shape, dtype, [span for x in chunks for span in x.data.spans])

    def _leaf(self, shape: tuple[int, ...], dtype: Any, spans: list[tuple[int, int]]) -> Leaf:
        meta, held = TensorMeta(shape, dtype), sum(length for _, length in spans)
        if dtype is None:
            return Leaf(meta)
        if (needed := math.prod(shape) * dtype.itemsize) != held:
            raise ReadError(f"its header is wrong: {meta} takes {needed:,} bytes, and has {held:,}")
        return Leaf(meta, _Array(self.file, shape, spans))

    def _length(self, marker: int) -> int:
        """Moves past a marker and the length that it comes with."""
        width = _BINARY.get(marker) or _TEXT.get(marker) or _EXTENSION.get(marker, 0)
        self._require(1 + width)
        length = int.from_bytes(self._peek(1 + width)[1:])
        if not width:
            length = marker - 0xA0 if marker in _TEXT else 1 << (marker - 0xD4)
        self.at += 1 + width
        self._require(length)
        return length

    def _decode(self, method: str) -> Any:
        self._require(1)
        self.stream.seek(self.at)
        unpacker = self.msgpack.Unpacker(self.stream, read_size=256, max_buffer_size=MAX_KEY_BYTES)
        value = getattr(unpacker, method)()
        self.at += unpacker.tell()
        return value

    def _marker(self) -> int:
        self._require(1)
        return self._peek(1)[0]

    def _peek(self, count: int) -> bytes:
        self.stream.seek(self.at)
        return self.stream.read(count)

    def _require(self, count: int) -> None:
        if self.at + count > self.size:
            raise ReadError(
                f"it is truncated, or its header is wrong: it calls for {self.at + count:,} "
                f"bytes, and the file has {self.size:,}"
            )


def _as_shape(dims: Any) -> tuple[int, ...]:
    if not isinstance(dims, list) or any(type(dim) is not int or dim < 0 for dim in dims):
        raise ReadError(f"its header gives the shape {dims!r:.80}")
    return tuple(dims)


def _in_order(items: Any) -> list[Any]:
    """Flax writes a tuple as a map from each index."""
    if not isinstance(items, dict) or items.keys() != set(map(str, range(len(items)))):
        raise ReadError("its header is wrong: a chunked array lacks its shape or some chunks")
    return [items[str(index)] for index in range(len(items))]


class _Array(NamedTuple):
    """`spans` give the offset and the length of each stretch of its bytes."""

    file: LocalFile
    shape: tuple[int, ...]
    spans: Sequence[tuple[int, int]]

    @property
    def access(self) -> Access:
        return self.file.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.file.open() as stream:
            joined = _Joined(stream, self.spans)

            def read(box: Box, out: HostArray) -> None:
                # Flax gives each element of under 8 bits a byte of its own.
                out = out.view(np.uint8) if traits(out.dtype).bits < 8 else out
                RawTensor(self.file, 0, self.shape, out.dtype).read_from(joined, box, out)

            yield read


class _Joined:
    """Stretches of a file, as one stream. A read stops at the end of each."""

    def __init__(self, stream: Any, spans: Sequence[tuple[int, int]]) -> None:
        self.stream, self.spans, self.at = stream, spans, 0
        self.ends = list(itertools.accumulate(length for _, length in spans))

    def seek(self, at: int) -> None:
        self.at = at

    def readinto(self, out: memoryview) -> int:
        index = bisect.bisect_right(self.ends, self.at)
        left = self.ends[index] - self.at
        self.stream.seek(sum(self.spans[index]) - left)
        count: int = self.stream.readinto(out[:left])
        self.at += count
        return count

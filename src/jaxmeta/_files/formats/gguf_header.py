"""The header of a GGUF file, of version 2 or 3 and of either byte order.

A file has, one after another:

- `GGUF`, the version, the number of tensors and the number of metadata keys;
- each key, with the type of its value and the value;
- each tensor's name, rank, dims, GGML type and offset;
- padding up to a multiple of the alignment, and then the data, from which the offsets count.

`gguf.GGUFReader` is not used, as it trusts every count and takes seconds to list a vocabulary.
"""

import mmap
import struct
from pathlib import Path
from typing import Literal, NamedTuple

from ..._meta.errors import ReadError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 10**8
MAX_ENTRIES = 10**5
MAX_RANK = 64  # NumPy's own limit
MAX_ARRAY_DEPTH = 64
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32

# The types of metadata values, by their codes in the file. The letters are those of `struct`.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_INTEGERS = {0: "B", 1: "b", 2: "H", 3: "h", _UINT32: "I", 5: "i", 10: "Q", 11: "q"}
_SCALARS = {**_INTEGERS, 6: "f", 7: "?", 12: "d"}


class GgufEntry(NamedTuple):
    """A tensor as the header lists it, but with NumPy's order of dims and the file's offset."""

    name: str
    shape: tuple[int, ...]
    type_code: int
    offset: int


class GgufHeader(NamedTuple):
    """`integers` has every metadata key, with `None` for a value that is no integer."""

    byte_order: Literal["<", ">"]
    integers: dict[str, int | None]
    entries: list[GgufEntry]


def read_header(path: Path) -> GgufHeader:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ReadError("it does not start as a GGUF file does")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _GgufParser(data).parse()


def require_within(end: int, size: int) -> None:
    """Refuses a file of `size` bytes whose header points as far as `end`."""
    if end > size:
        raise ReadError(
            f"it is truncated, or its header is wrong: it calls for {end:,} bytes, "
            f"and the file has {size:,}"
        )


class _GgufParser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._position = len(MAGIC)
        # The file does not state its byte order. But the version is a small 32-bit number, so it
        # starts with zeros only if it is big-endian.
        is_big_endian = data[4:6] == b"\0\0"
        self._byte_order: Literal["<", ">"] = ">" if is_big_endian else "<"

    def parse(self) -> GgufHeader:
        version = self._integer("I")
        if version not in _VERSIONS:
            raise ReadError(f"it is GGUF version {version}, and only 2 and 3 can be read")
        tensor_count, key_count = self._integers("QQ")
        largest = max(tensor_count, key_count)
        if largest > MAX_ENTRIES:
            raise ReadError(
                f"its header claims {largest:,} tensors or keys, and the limit is {MAX_ENTRIES:,}"
            )

        integers: dict[str, int | None] = {}
        alignment = _DEFAULT_ALIGNMENT
        for _ in range(key_count):
            key = self._text()
            if key in integers:
                raise ReadError(f"its header is wrong: it has the key {key!r:.80} twice")
            value_type = self._integer("I")
            integers[key] = self._value(value_type)
            if key == "general.alignment":
                alignment = _as_alignment(value_type, integers[key])

        listed = [self._entry() for _ in range(tensor_count)]
        padding = -self._position % alignment
        data_start = self._position + padding
        entries = [entry._replace(offset=data_start + entry.offset) for entry in listed]
        return GgufHeader(self._byte_order, integers, entries)

    def _entry(self) -> GgufEntry:
        name = self._text()
        rank = self._integer("I")
        if rank > MAX_RANK:
            raise ReadError(
                f"its header is wrong: {name!r:.80} has {rank:,} dims, and the limit is {MAX_RANK}"
            )
        *dims, type_code, offset = self._integers(f"{rank}QIQ")
        return GgufEntry(name, tuple(reversed(dims)), type_code, offset)

    def _value(self, value_type: int) -> int | None:
        """Moves past a metadata value, and gives it if it is an integer."""
        if value_type in _INTEGERS:
            return self._integer(_INTEGERS[value_type])
        self._skip_values(value_type, count=1, depth=0)
        return None

    def _skip_values(self, value_type: int, count: int, depth: int) -> None:
        if value_type in _SCALARS:
            self._advance(count * struct.calcsize(self._byte_order + _SCALARS[value_type]))
        elif value_type == _STRING:
            self._skip_strings(count)
        elif value_type == _ARRAY:
            self._skip_arrays(count, depth + 1)
        else:
            raise ReadError(f"its header is wrong: {value_type} is not a valid type of metadata")

    def _skip_arrays(self, count: int, depth: int) -> None:
        if depth > MAX_ARRAY_DEPTH:
            raise ReadError(f"its metadata nests over {MAX_ARRAY_DEPTH} deep")
        # Even an empty array takes 12 bytes, so a wrong count is refused before the loop.
        self._require(self._position + 12 * count)
        for _ in range(count):
            item_type, length = self._integers("IQ")
            self._skip_values(item_type, length, depth)

    def _skip_strings(self, count: int) -> None:
        """Each is its length in 8 bytes, and then its text."""
        self._require(self._position + 8 * count)
        # A vocabulary has 100,000 strings or more, so the loop calls none of our own methods.
        unpack_length = struct.Struct(f"{self._byte_order}Q").unpack_from
        data, position = self._data, self._position
        last_start = len(data) - 8
        for _ in range(count):
            if position > last_start:
                position += 8
                break
            position += 8 + unpack_length(data, position)[0]
        self._advance(position - self._position)

    def _text(self) -> str:
        start = self._advance(self._integer("Q"))
        try:
            return self._data[start : self._position].decode()
        except UnicodeDecodeError:
            raise ReadError(
                f"its header is wrong: the name at byte {start:,} is not UTF-8"
            ) from None

    def _integer(self, letter: str) -> int:
        return self._integers(letter)[0]

    def _integers(self, letters: str) -> tuple[int, ...]:
        layout = self._byte_order + letters
        return struct.unpack_from(layout, self._data, self._advance(struct.calcsize(layout)))

    def _advance(self, nbytes: int) -> int:
        """Moves past some bytes, and gives the position at which they start."""
        start = self._position
        self._require(start + nbytes)
        self._position = start + nbytes
        return start

    def _require(self, end: int) -> None:
        require_within(end, len(self._data))
        if end > MAX_HEADER_BYTES:
            raise ReadError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")


def _as_alignment(value_type: int, value: int | None) -> int:
    if value_type != _UINT32 or value is None:
        raise ReadError("its header is wrong: general.alignment must be a uint32")
    if value.bit_count() != 1:
        raise ReadError(
            f"its header is wrong: general.alignment must be a power of two, found {value:,}"
        )
    return value

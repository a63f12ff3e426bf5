"""Parsing a protobuf file without reading its large tensors' values.

Protobuf's parser takes a whole message, weights and all. So the file's bytes are walked here first.
A large tensor's values are skipped, and the tensor gets a short, unique *mark* in another of its
fields. Protobuf parses what is left, and the mark later tells where in the file the values are.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar

from ...._meta.errors import ReadError
from ...file import LocalFile
from .values import FileRegion

if TYPE_CHECKING:
    from google.protobuf.message import Message

M = TypeVar("M", bound="Message")

# Smaller tensors keep their values, since shape inference reads shapes and axes from them.
_LARGEST_KEPT_BYTES = 2**13
_MAX_DEPTH = 100  # protobuf's own limit
# protobuf's wire types
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT_BYTES = 10


class SkimSchema(NamedTuple):
    """Where a format's messages keep tensors.

    Attributes:
        routes: For each kind of message, the fields that lead toward a `"tensor"`.
            `{"graph": {1: "node"}}` says that field 1 of a graph is a node.
        value_fields: The numbers of the fields that hold a tensor's values.
        mark_field: The number of a tensor's string or bytes field that takes the mark.
    """

    routes: Mapping[str, Mapping[int, str]]
    value_fields: Set[int]
    mark_field: int


class WireField(NamedTuple):
    """One field of a message. Its tag is at `start`, and its contents are `payload` to `stop`."""

    number: int
    is_delimited: bool
    start: int
    payload: int
    stop: int


class SkippedTensor(NamedTuple):
    """A tensor whose values were skipped. Its whole message is `start` to `stop` in the file.

    `values` is the field that holds them, if they are all in one run of bytes.
    """

    start: int
    stop: int
    values: WireField | None


class SkimmedFile:
    def __init__(self, path: Path, schema: SkimSchema) -> None:
        self.file = LocalFile(path)
        self._schema = schema
        # It is random, so that no text in the file can be mistaken for a mark.
        self._mark_prefix = uuid.uuid4().hex
        self._skipped: dict[bytes, SkippedTensor] = {}

    def parse_into(self, message: M, kind: str, label: str) -> M:
        """`kind` is the message's name in the schema, and `label` is what an error calls it."""
        from google.protobuf.message import DecodeError

        with self.file.path.open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            try:
                message.ParseFromString(self._skim(stream, kind, 0, size, depth=0))
            except (DecodeError, _MalformedError):
                raise ReadError(f"it is truncated, or is not {label}") from None
        return message

    def skipped(self, mark: str | bytes) -> SkippedTensor | None:
        """The tensor that has `mark` in its mark field, or `None` if that one kept its values."""
        if isinstance(mark, str):
            mark = mark.encode()
        return self._skipped.get(mark)

    def region_of(self, field: WireField) -> FileRegion:
        return FileRegion(self.file, field.payload, field.stop - field.payload)

    def with_values(self, tensor: M, mark: str | bytes) -> M:
        """`tensor` itself if it kept its values, and otherwise its whole message, from the file."""
        from google.protobuf.message import DecodeError

        skipped = self.skipped(mark)
        if skipped is None:
            return tensor
        # An unbuffered read may return fewer bytes than were asked for.
        with self.file.open() as stream, open(stream.fileno(), "rb", closefd=False) as buffered:
            encoded = _bytes_at(buffered, skipped.start, skipped.stop)
        whole: M = type(tensor)()
        try:
            whole.ParseFromString(encoded)
        except DecodeError:
            raise ValueError("protobuf cannot parse them") from None
        return whole

    def _skim(self, stream: BinaryIO, kind: str, start: int, stop: int, depth: int) -> bytes:
        """The message from `start` to `stop`, encoded again without its large tensors' values."""
        if depth > _MAX_DEPTH:
            raise _MalformedError
        routes = self._schema.routes.get(kind, {})
        pieces = []
        copied_to = start
        # Only the count and the last are kept, as an unpacked list has a field for each number.
        value_count = 0
        last_values = None
        for field in _fields_in(stream, start, stop):
            holds_values = kind == "tensor" and field.number in self._schema.value_fields
            is_large = field.is_delimited and field.stop - field.payload > _LARGEST_KEPT_BYTES
            if not holds_values and not (is_large and field.number in routes):
                continue
            if copied_to < field.start:
                pieces.append(_bytes_at(stream, copied_to, field.start))
            copied_to = field.stop
            if holds_values:
                value_count += 1
                last_values = field
            else:
                inner_kind = routes[field.number]
                inner = self._skim(stream, inner_kind, field.payload, field.stop, depth + 1)
                pieces.append(_encode_field(field.number, inner))
        pieces.append(_bytes_at(stream, copied_to, stop))

        if last_values is not None:
            is_one_run = value_count == 1 and last_values.is_delimited
            mark = f"{self._mark_prefix}{len(self._skipped)}".encode()
            self._skipped[mark] = SkippedTensor(start, stop, last_values if is_one_run else None)
            pieces.append(_encode_field(self._schema.mark_field, mark))
        return b"".join(pieces)


class _MalformedError(Exception):
    """The bytes are not in protobuf's wire format."""


def _fields_in(stream: BinaryIO, start: int, stop: int) -> Iterator[WireField]:
    while start < stop:
        head = _bytes_at(stream, start, start + 2 * _LONGEST_VARINT_BYTES)  # a tag and a length
        tag, head_size = _decode_varint(head, 0)
        number, wire_type = divmod(tag, 8)
        if wire_type == _DELIMITED:
            length, head_size = _decode_varint(head, head_size)
        elif wire_type == _VARINT:
            _, varint_stop = _decode_varint(head, head_size)
            length = varint_stop - head_size
        elif wire_type == _FIXED64:
            length = 8
        elif wire_type == _FIXED32:
            length = 4
        else:
            raise _MalformedError
        payload = start + head_size
        field_stop = payload + length
        if field_stop > stop or number == 0:
            raise _MalformedError
        yield WireField(number, wire_type == _DELIMITED, start, payload, field_stop)
        start = field_stop


def _bytes_at(stream: BinaryIO, start: int, stop: int) -> bytes:
    stream.seek(start)
    return stream.read(stop - start)


def _decode_varint(data: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and the index after it. Each byte has seven bits and a "more" flag."""
    value = shift = 0
    for index in range(start, len(data)):
        value |= (data[index] & 0x7F) << shift
        if data[index] < 0x80:
            return value, index + 1
        shift += 7
    raise _MalformedError


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append((value & 0x7F) | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _encode_field(number: int, payload: bytes) -> bytes:
    """A length-delimited field."""
    return _encode_varint(number * 8 + _DELIMITED) + _encode_varint(len(payload)) + payload

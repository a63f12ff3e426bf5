"""Parsing a protobuf file without its large tensors' values, whose places are noted instead."""

import uuid
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

from ...._meta.errors import ReadError
from ...file import LocalFile

# Shape inference reads the values of small tensors only: shapes, axes and the like.
_LARGEST_KEPT_BYTES = 2**13
_MAX_DEPTH = 100  # protobuf's own
# protobuf's wire types
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


class Schema(NamedTuple):
    """`routes` gives, by message and field number, the messages on the way to a `"tensor"`.

    A large tensor loses its `value_fields`, and gains a mark in `mark_field`.
    """

    routes: Mapping[str, Mapping[int, str]]
    value_fields: Set[int]
    mark_field: int


class Field(NamedTuple):
    """Offsets in the file: of the tag, of what follows the tag and any length, and of the end."""

    number: int
    is_delimited: bool
    start: int
    payload: int
    stop: int


class Gap(NamedTuple):
    """Where a tensor's whole message is, and the one field with its values, if it has just one."""

    start: int
    stop: int
    values: Field | None


class Skimmed:
    def __init__(self, path: Path, schema: Schema) -> None:
        self.file, self._schema = LocalFile(path), schema
        # No file can hold a mark that is drawn only now.
        self._prefix = uuid.uuid4().hex.encode()
        self._gaps: dict[bytes, Gap] = {}

    def parse_into(self, message: Any, kind: str, label: str) -> Any:
        """`kind` is the message's name in the schema, and `label` its name in an error."""
        from google.protobuf.message import DecodeError

        with self.file.path.open("rb") as stream:
            try:
                message.ParseFromString(self._skim(stream, kind, 0, stream.seek(0, 2), 0))
            except (DecodeError, _MalformedError):
                raise ReadError(f"it is truncated, or is no {label}") from None
        return message

    def gap(self, mark: str | bytes) -> Gap | None:
        return self._gaps.get(mark.encode() if isinstance(mark, str) else mark)

    def fill(self, tensor: Any, gap: Gap) -> Any:
        """A message like `tensor`, with the values that it lacks."""
        from google.protobuf.message import DecodeError

        with self.file.open() as stream, open(stream.fileno(), "rb", closefd=False) as buffered:
            whole = _bytes_at(buffered, gap.start, gap.stop)
        try:
            return type(tensor).FromString(whole)
        except DecodeError:
            raise ValueError("they do not decode") from None

    def _skim(self, stream: Any, kind: str, start: int, stop: int, depth: int) -> bytes:
        if depth > _MAX_DEPTH:
            raise _MalformedError
        pieces, kept_from, dropped, count = [], start, None, 0
        routes = self._schema.routes.get(kind, {})
        for field in _fields(stream, start, stop):
            is_values = kind == "tensor" and field.number in self._schema.value_fields
            is_large = field.is_delimited and field.stop - field.payload > _LARGEST_KEPT_BYTES
            if not is_values and not (is_large and field.number in routes):
                continue
            if kept_from < field.start:
                pieces.append(_bytes_at(stream, kept_from, field.start))
            kept_from = field.stop
            if is_values:
                dropped, count = field, count + 1
            else:
                inner = routes[field.number], field.payload, field.stop
                pieces.append(_delimited(field.number, self._skim(stream, *inner, depth + 1)))
        pieces.append(_bytes_at(stream, kept_from, stop))
        if dropped:
            mark = b"%s%d" % (self._prefix, len(self._gaps))
            is_one_run = count == 1 and dropped.is_delimited
            self._gaps[mark] = Gap(start, stop, dropped if is_one_run else None)
            pieces.append(_delimited(self._schema.mark_field, mark))
        return b"".join(pieces)


class _MalformedError(Exception):
    """The bytes are not protobuf's."""


def _fields(stream: Any, start: int, stop: int) -> Iterator[Field]:
    while start < stop:
        head = _bytes_at(stream, start, start + 20)  # A tag and a length take ten bytes at most.
        tag, used = _varint(head, 0)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, used = _varint(head, used)
        elif wire_type == _VARINT:
            length = _varint(head, used)[1] - used
        elif wire_type in _FIXED_BYTES:
            length = _FIXED_BYTES[wire_type]
        else:
            raise _MalformedError
        end = start + used + length
        if end > stop or tag < 8:
            raise _MalformedError
        yield Field(tag >> 3, wire_type == _DELIMITED, start, start + used, end)
        start = end


def _bytes_at(stream: Any, start: int, stop: int) -> bytes:
    stream.seek(start)
    return stream.read(stop - start)  # type: ignore[no-any-return]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts there, and the index after it."""
    value = shift = 0
    for index in range(at, len(data)):
        value |= (data[index] & 127) << shift
        if data[index] < 128:
            return value, index + 1
        shift += 7
    raise _MalformedError


def _delimited(number: int, payload: bytes) -> bytes:
    head = bytearray()
    for value in (number << 3 | _DELIMITED, len(payload)):
        while value > 127:
            head.append(value & 127 | 128)
            value >>= 7
        head.append(value)
    return bytes(head) + payload

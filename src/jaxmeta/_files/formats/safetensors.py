"""One file of safetensors: the length of a header, that header in JSON, and then the tensors."""

import functools
import json
from typing import TypeAlias, TypeGuard

from ..._meta.dtypes import BY_SAFETENSORS, traits
from ..._meta.errors import ReadError, format_bytes
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..file import File
from ..raw import RawTensor
from ..source import Source, StoredTensor
from .header_notes import NOTES_KEY, parse_notes

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
METADATA_KEY = "__metadata__"
# transformers goes by this entry of the metadata to tell how the tensors are laid out.
FORMAT_ENTRY = ("format", "pt")
MAX_HEADER_BYTES = 10**8  # the format's own limit
LENGTH_BYTES = 8


# A tensor's start and end, counted from the header's end, and its key, dtype code and shape.
_HeaderEntry: TypeAlias = tuple[int, int, str, str, tuple[int, ...]]


def read_file(file: File) -> Source:
    """The safetensors package opens only local files and gives no offsets, so it is not used."""
    header = _read_header(file)
    data_start = LENGTH_BYTES + len(header)
    entries, metadata = _parse_header(header)
    notes = parse_notes(metadata.pop(NOTES_KEY, None))
    tensors = []
    end = 0
    for start, stop, key, code, shape in entries:
        if start != end or stop < start:
            raise _wrong(f"{key!r} has the offsets {start} to {stop}, and should start at {end}")
        end = stop
        meta, bits = _meta_and_bits(shape, code)
        data = None
        # A dtype that is newer than jaxmeta leaves the tensor with a shape, and no values.
        if meta.dtype is not None:
            if bits != 8 * (stop - start):
                raise _wrong(f"{key!r} is {meta}, which does not take its {stop - start:,} bytes")
            data = RawTensor(file, data_start + start, shape, meta.dtype)
        tensors.append(
            StoredTensor(key, altered(meta, name=key), data, note=notes.tensors.get(key))
        )
    if data_start + end != file.size:
        raise _wrong(f"it calls for {data_start + end:,} bytes, and the file has {file.size:,}")
    own_metadata = dict(entry for entry in metadata.items() if entry != FORMAT_ENTRY)
    return Source(tensors, flags=notes.flags, metadata=own_metadata)


def is_cut_short(file: File) -> bool:
    """Whether it ends before its header says it does, as while it is being written."""
    length = int.from_bytes(file.read_range(0, LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        return False  # It is no safetensors file at all.
    if file.size < LENGTH_BYTES + length:
        return True
    entries, _ = _parse_header(_read_header(file))
    end = max((stop for _, stop, *_ in entries), default=0)
    return file.size < LENGTH_BYTES + length + end


def _read_header(file: File) -> bytes:
    length = int.from_bytes(file.read_range(0, LENGTH_BYTES), "little")
    if length > min(file.size - LENGTH_BYTES, MAX_HEADER_BYTES):
        raise ReadError(
            f"it is truncated, or is no safetensors file: its header claims {length:,} "
            f"bytes, the file has {file.size:,}, and the limit is {format_bytes(MAX_HEADER_BYTES)}"
        )
    return file.read_range(0, LENGTH_BYTES + length)[LENGTH_BYTES:]


def _parse_header(header: bytes) -> tuple[list[_HeaderEntry], dict[str, str]]:
    """The tensors that a header lists, in the order of their bytes, and its metadata."""
    try:
        listing = json.loads(header.decode())
    except (ValueError, RecursionError) as error:
        raise _wrong(f"it is no JSON: {error}") from None
    if not isinstance(listing, dict):
        raise _wrong("it is no JSON object")
    metadata = listing.pop(METADATA_KEY, None)
    if metadata is not None and not _is_text_by_key(metadata):
        raise _wrong(f"its {METADATA_KEY} must map text to text")
    entries = []
    for key, fields in listing.items():
        if not isinstance(fields, dict):
            raise _wrong(f"the entry for {key!r} is no JSON object")
        code, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
        if not (isinstance(code, str) and _are_sizes(shape) and _are_sizes(offsets)):
            raise _wrong(f"{key!r} needs a dtype, and lists of sizes as its shape and data_offsets")
        if len(offsets) != 2:
            raise _wrong(f"{key!r} needs two data_offsets, found {len(offsets):,}")
        entries.append((offsets[0], offsets[1], key, code, tuple(shape)))
    return sorted(entries), metadata or {}


def _is_text_by_key(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(text, str) for text in value.values())


def _are_sizes(value: object) -> TypeGuard[list[int]]:
    if not isinstance(value, list):
        return False
    for size in value:  # noqa: SIM110 (this runs twice for each tensor, and `all` is slower)
        if type(size) is not int or not 0 <= size < 2**64:
            return False
    return True


@functools.lru_cache(maxsize=4096)
def _meta_and_bits(shape: tuple[int, ...], code: str) -> tuple[TensorMeta, int]:
    """Most of a model's tensors share a few shapes. An unknown dtype counts no bits."""
    meta = TensorMeta(shape, BY_SAFETENSORS.get(code))
    if meta.dtype is None or 0 in shape:
        return meta, 0
    bits = traits(meta.dtype).bits
    for size in shape:
        bits *= size
        # No file is that long, and multiplying on through a million dims would take minutes.
        if bits >= 2**67:
            raise _wrong(f"a tensor of {len(shape):,} dims has more bytes than a file can hold")
    return meta, bits


def _wrong(cause: str) -> ReadError:
    return ReadError(f"it is truncated, or its header is wrong: {cause:.300}")

"""Which file each tensor goes to, and where in it: safetensors as Hugging Face lays them out."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..._files.formats.safetensors import MAX_HEADER_BYTES, SINGLE
from ..._files.source import StoredTensor
from ..._meta.dtypes import traits
from ..._meta.errors import MetaError, format_bytes, located
from ..._meta.tensor import TensorMeta

_METADATA = "__metadata__"


class File(NamedTuple):
    """`header` is its first bytes, and `offsets` are from its start."""

    name: str
    header: bytes
    offsets: dict[str, int]
    size: int


def as_metadata(metadata: Any) -> dict[str, str]:
    given = {} if metadata is None else metadata
    if not isinstance(given, Mapping) or not all(
        isinstance(text, str) for item in given.items() for text in item
    ):
        raise TypeError(f"metadata is a dict of str to str, found {metadata!r}")
    try:
        json.dumps(dict(given), ensure_ascii=False).encode()
    except UnicodeError:
        raise MetaError("metadata holds a lone surrogate, which UTF-8 cannot encode") from None
    # transformers goes by this to tell how the tensors are laid out.
    return {"format": "pt", **given}


def lay_out(
    entries: Iterable[StoredTensor], max_file_bytes: float, metadata: dict[str, str]
) -> list[File]:
    """A tensor that is larger than a file may be gets one to itself."""
    shards: list[list[StoredTensor]] = [[]]
    held = 0
    for entry in sorted(entries, key=lambda entry: _in_numeric_order(entry.key)):
        try:
            nbytes = _require_storable(entry.key, entry.meta)
        except MetaError as error:
            raise located(entry.key, error) from None
        if shards[-1] and held + nbytes > max_file_bytes:
            shards.append([])
            held = 0
        shards[-1].append(entry)
        held += nbytes
    if len(shards) == 1:
        return [_file(SINGLE, shards[0], metadata)]
    return [
        _file(f"model-{number:05}-of-{len(shards):05}.safetensors", shard, metadata)
        for number, shard in enumerate(shards, 1)
    ]


def index_of(files: list[File], folder: str = "") -> bytes:
    """The index of shards, which may be in a folder below it."""
    weight_map = {key: folder + file.name for file in files for key in file.offsets}
    total = sum(file.size - len(file.header) for file in files)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()


def _in_numeric_order(key: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].rjust(20, "0"), key) + "\0" + key


def _require_storable(key: str, meta: TensorMeta) -> int:
    row = traits(meta.dtype)
    if not key:
        raise MetaError('a stored tensor needs a name; save a dict, such as {"weight": array}')
    if key == _METADATA or any("\ud800" <= char <= "\udfff" for char in key if not key.isascii()):
        raise MetaError("safetensors cannot hold this name; give it another with a Rule")
    if row.safetensors is None:
        wider = {"int": "int8", "float": "bfloat16", "complex": "complex64"}[row.kind]
        raise MetaError(
            f'safetensors has no {row.name}; cast it with .astype("{wider}"), which load casts back'
        )
    shape: Any = meta.shape
    if math.prod(shape) * row.bits % 8:
        raise MetaError(
            f"safetensors holds whole bytes, and {meta} is not; "
            'cast it with .astype("float8_e4m3fn"), which load casts back'
        )
    return meta.nbytes


def _file(name: str, entries: list[StoredTensor], metadata: dict[str, str]) -> File:
    listing: dict[str, Any] = {_METADATA: metadata}
    starts, end = {}, 0
    # With the widest elements first, every tensor is aligned.
    for key, meta, *_ in sorted(entries, key=lambda entry: -traits(entry.meta.dtype).bits):
        starts[key], end = end, end + meta.nbytes
        code = traits(meta.dtype).safetensors
        listing[key] = {"dtype": code, "shape": meta.shape, "data_offsets": [starts[key], end]}
    text = json.dumps(listing, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise MetaError(
            f"a header would pass safetensors' limit of {format_bytes(MAX_HEADER_BYTES)}; "
            "save to a folder with a lower max_file_bytes, or with less metadata"
        )
    header = len(text).to_bytes(8, "little") + text
    return File(
        name, header, {key: len(header) + at for key, at in starts.items()}, len(header) + end
    )

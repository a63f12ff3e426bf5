"""Which file each tensor goes to, and where in it: safetensors as Hugging Face lays them out."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._files.formats.header_notes import NOTES_KEY, HeaderNotes, notes_as_metadata
from ..._files.formats.json.schema import MAX_LENGTH
from ..._files.formats.safetensors import (
    FORMAT_ENTRY,
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    METADATA_KEY,
    SINGLE,
)
from ..._files.source import StoredTensor
from ..._meta.dtypes import traits
from ..._meta.errors import MetaError, format_bytes, locating
from ..._meta.folding import natural_key
from ..._meta.tensor import known_dtype
from .names import FileNames

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_RANK = 64
_WIDER_DTYPES = {"int": "int8", "float": "bfloat16", "complex": "complex64"}


class FileLayout(NamedTuple):
    """A file to write. `header` is its first bytes, and `tensors` follow in their order.

    `name` tells it from the others. Its name in the folder is settled when the save begins.
    """

    name: str
    header: bytes
    tensors: Sequence[StoredTensor]


class HeaderText(NamedTuple):
    """What every file's header has beside its tensors."""

    metadata: Mapping[str, str]
    flags: Mapping[str, bool]


def as_metadata(metadata: object, inherited: Mapping[str, str]) -> dict[str, str]:
    checked = dict([FORMAT_ENTRY, *inherited.items()])
    if metadata is None:
        return checked
    wrong_type = TypeError(f"metadata is a dict of str to str, found {metadata!r}")
    if not isinstance(metadata, Mapping):
        raise wrong_type
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise wrong_type
        if _SURROGATE.search(key + value):
            raise MetaError("metadata holds a lone surrogate, which UTF-8 cannot encode")
        if key == NOTES_KEY:
            raise MetaError(f"metadata's key {key!r} holds jaxmeta's own notes; leave it out")
        checked[key] = value
    return checked


def lay_out(
    tensors: Sequence[StoredTensor], max_file_bytes: float, metadata: HeaderText
) -> list[FileLayout]:
    """A tensor that is larger than `max_file_bytes` gets a file to itself."""
    shards: list[list[StoredTensor]] = [[]]
    shard_bytes = 0
    for tensor in sorted(tensors, key=lambda tensor: natural_key(tensor.key)):
        with locating(tensor.key):
            _require_storable(tensor)
        nbytes = tensor.meta.nbytes
        if shards[-1] and shard_bytes + nbytes > max_file_bytes:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(tensor)
        shard_bytes += nbytes
    # Within a file, the layers of a stack stay together, so that each stack is fetched in one go.
    order = {tensor.key: index for index, tensor in enumerate(tensors)}
    for shard in shards:
        shard.sort(key=lambda tensor: order[tensor.key])
    files = []
    for name, shard in zip(FileNames(SINGLE).weights(len(shards)), shards, strict=True):
        files.append(_lay_out_file(name, shard, metadata))
    return files


def index_of(files: Sequence[FileLayout], names: Sequence[str]) -> bytes:
    """The text of an index of these files, which have these names in the folder."""
    weight_map = {}
    total_size = 0
    for file, name in zip(files, names, strict=True):
        for tensor in file.tensors:
            weight_map[tensor.key] = name
            total_size += tensor.meta.nbytes
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()


def require_readable_index(files: Sequence[FileLayout]) -> None:
    # A tensor's line in the index is its name, its file's name and folder, and some punctuation.
    length = 0
    for file in files if len(files) > 1 else ():
        keys = [tensor.key for tensor in file.tensors]
        length += len(json.dumps(keys)) + len(keys) * (len(json.dumps(file.name)) + 64)
    if length > MAX_LENGTH:
        raise MetaError(
            f"the index would pass the limit of {format_bytes(MAX_LENGTH)} that load reads; "
            "save fewer tensors to one folder, or give them shorter names"
        )


def _require_storable(tensor: StoredTensor) -> None:
    key, meta = tensor.key, tensor.meta
    dtype = traits(known_dtype(meta))
    if not key:
        raise MetaError('a stored tensor needs a name; save a dict, such as {"weight": array}')
    if key == METADATA_KEY or _SURROGATE.search(key):
        raise MetaError("safetensors cannot hold this name; give it another with a Rule")
    if meta.ndim > _MAX_RANK:
        raise MetaError(f"it would have {meta.ndim} dims, and NumPy moves at most {_MAX_RANK}")
    if dtype.safetensors is None:
        raise MetaError(
            f"safetensors has no {dtype.name}; "
            f'cast it with .astype("{_WIDER_DTYPES[dtype.kind]}"), which load casts back'
        )
    if dtype.bits < 8 and meta.size * dtype.bits % 8:
        raise MetaError(
            f"safetensors holds whole bytes, and {meta} is not; "
            'cast it with .astype("float8_e4m3fn"), which load casts back'
        )


def _lay_out_file(name: str, tensors: list[StoredTensor], metadata: HeaderText) -> FileLayout:
    notes = {tensor.key: tensor.note for tensor in tensors if tensor.note is not None}
    noted = notes_as_metadata(HeaderNotes(metadata.flags, notes))
    listing: dict[str, object] = {METADATA_KEY: {**metadata.metadata, **noted}}
    end = 0
    # With the widest elements first, every tensor is aligned.
    tensors = sorted(tensors, key=lambda tensor: -traits(known_dtype(tensor.meta)).bits)
    for tensor in tensors:
        start, end = end, end + tensor.meta.nbytes
        listing[tensor.key] = {
            "dtype": traits(known_dtype(tensor.meta)).safetensors,
            "shape": tensor.meta.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(listing, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise MetaError(
            f"a header would pass safetensors' limit of {format_bytes(MAX_HEADER_BYTES)}; "
            "save to a folder with a lower max_file_bytes, or with less metadata"
        )
    header = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return FileLayout(name, header, tensors)

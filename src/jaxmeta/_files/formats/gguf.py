"""GGUF: one file, or the files of a split model.

A quantized tensor is given as it is stored, as rows of bytes. `encodings/ggml.py` decodes it.
"""

import itertools
import math
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..._meta.dtypes import BY_NAME
from ..._meta.errors import ReadError, import_extra
from ..._meta.layouts import Blocks
from ..._meta.tensor import TensorMeta
from ..errors import reading
from ..file import LocalFile, require_content
from ..raw import RawTensor
from ..shards import merge_shards
from ..source import ReadOptions, Source, StoredTensor
from .gguf_header import MAGIC, MAX_ENTRIES, GgufEntry, GgufHeader, read_header, require_within
from .unloadable import UnloadableTensor

_SPLIT_NAME = re.compile(r"(.*-)\d{5}(-of-\d{5}\.gguf)", re.IGNORECASE | re.DOTALL)
# The GGML types that are not quantized.
_PLAIN_DTYPES = {
    "F16": BY_NAME["float16"],
    "F32": BY_NAME["float32"],
    "F64": BY_NAME["float64"],
    "BF16": BY_NAME["bfloat16"],
    "I8": BY_NAME["int8"],
    "I16": BY_NAME["int16"],
    "I32": BY_NAME["int32"],
    "I64": BY_NAME["int64"],
}


class _GgufSplit(NamedTuple):
    """What a file says of its place in a model. `number` counts from 0."""

    number: int
    file_count: int
    tensor_count: int | None


class _GgufFile(NamedTuple):
    tensors: list[StoredTensor]
    split: _GgufSplit


def is_start(start: bytes) -> bool:
    return start.startswith(MAGIC)


def read_file(path: Path, options: ReadOptions) -> Source:
    """The tensors of the whole model. Any one file of a split model stands for all."""
    given = _read_one(path)
    tensors = given.tensors
    if given.split.file_count > 1:
        tensors = _read_split_model(path, given, options)
    expected = given.split.tensor_count
    if expected is not None and expected != len(tensors):
        raise ReadError(f"its header counts {expected:,} tensors, and {len(tensors):,} are there")
    return Source(tensors)


def _read_split_model(path: Path, given: _GgufFile, options: ReadOptions) -> list[StoredTensor]:
    names = _shard_names(path.name, given.split)
    for name in names:
        if not path.with_name(name).exists():
            raise ReadError(f"the shard {name} is missing")
    shards = {}
    for number, name in enumerate(options.progress(names)):
        shard = given
        if name != path.name:
            with reading(path.with_name(name)):
                shard = _read_one(path.with_name(name))
        split = shard.split
        if split != given.split._replace(number=number):
            raise ReadError(
                f"{name} is misnamed or of another model: it says that it is part "
                f"{split.number + 1} of {split.file_count}, "
                f"with {split.tensor_count} tensors in all"
            )
        shards[name] = shard.tensors
    return list(merge_shards(shards).values())


def _shard_names(name: str, split: _GgufSplit) -> list[str]:
    """The names of all a model's files, from one such as `m-00002-of-00003.gguf`."""
    match = _SPLIT_NAME.fullmatch(name)
    if match:
        prefix, suffix = match.groups()
        names = [f"{prefix}{number + 1:05}{suffix}" for number in range(split.file_count)]
        if name in names:
            return names
    raise ReadError(
        f"it is part {split.number + 1} of {split.file_count}, and the others are found by its "
        f"name, which must end in -{split.number + 1:05}-of-{split.file_count:05}.gguf"
    )


def _read_one(path: Path) -> _GgufFile:
    file = LocalFile(path)
    require_content(file)
    header = read_header(path)
    gguf = import_extra("gguf", "gguf")
    tensors: dict[str, StoredTensor] = {}
    extents = []
    for entry in header.entries:
        if entry.name in tensors:
            raise ReadError(f"its header is wrong: it lists {entry.name!r} twice")
        blocks = _blocks_of(gguf, entry)
        end = entry.offset + math.prod(entry.shape) // blocks.length * blocks.nbytes
        # An empty tensor may be listed anywhere, even past the file's end.
        if end > entry.offset:
            require_within(end, file.size)
            extents.append((entry.offset, end, entry.name))
        tensors[entry.name] = _tensor_of(file, entry, blocks, header)
    for (_, end, name), (start, _, next_name) in itertools.pairwise(sorted(extents)):
        if end > start:
            raise ReadError(f"its header is wrong: {name!r} overlaps {next_name!r}")

    split = _GgufSplit(
        number=_count(header, "split.no") or 0,
        # A file that was merged from a split model says that it has 0.
        file_count=_count(header, "split.count") or 1,
        tensor_count=_count(header, "split.tensors.count"),
    )
    return _GgufFile(list(tensors.values()), split)


def _count(header: GgufHeader, key: str) -> int | None:
    if key not in header.integers:
        return None
    count = header.integers[key]
    if count is None:
        raise ReadError(f"its header is wrong: {key} is no integer")
    if not 0 <= count <= MAX_ENTRIES:
        raise ReadError(f"its {key} is {count:,}, and the limit is {MAX_ENTRIES:,}")
    return count


def _blocks_of(gguf: ModuleType, entry: GgufEntry) -> Blocks:
    """The entry's type, which its shape must fit. A plain type has blocks of one element."""
    try:
        ggml_type = gguf.GGMLQuantizationType(entry.type_code)
        blocks = Blocks(ggml_type.name, *gguf.GGML_QUANT_SIZES[ggml_type])
    except (ValueError, KeyError):
        raise ReadError(
            f"the type of {entry.name!r:.80}, {entry.type_code}, is not a valid GGML type; "
            "its header is wrong, or the gguf package is older than the file"
        ) from None
    row_length = entry.shape[-1] if entry.shape else 1
    if row_length % blocks.length:
        raise ReadError(
            f"its header is wrong: {entry.name!r:.80} has rows of {row_length:,} elements, "
            f"and {blocks.encoding} needs a multiple of {blocks.length}"
        )
    # The file's size does not bound the other dims of an empty tensor, but NumPy does.
    nonzero_dims = filter(None, entry.shape)
    if 0 in entry.shape and math.prod(nonzero_dims) // blocks.length * blocks.nbytes > sys.maxsize:
        raise ReadError(f"its header is wrong: {entry.name!r:.80} has the shape {entry.shape}")
    return blocks


def _tensor_of(
    file: LocalFile, entry: GgufEntry, blocks: Blocks, header: GgufHeader
) -> StoredTensor:
    key, type_name = entry.name, blocks.encoding
    if type_name in _PLAIN_DTYPES:
        shape, dtype = entry.shape, _PLAIN_DTYPES[type_name]
        encoding = None
    else:
        row_bytes = entry.shape[-1] // blocks.length * blocks.nbytes
        shape, dtype = (*entry.shape[:-1], row_bytes), BY_NAME["uint8"]
        encoding = type_name
    meta = TensorMeta(shape, dtype, name=key)

    is_swapped = not np.dtype(f"{header.byte_order}u2").isnative
    if is_swapped and (encoding or type_name == "BF16"):
        # Writers differ in whether they swap the bytes within these, and the file does not say.
        reason = f"{key!r} is {type_name} in a big-endian file, which gguf does not decode"
        return StoredTensor(key, meta, UnloadableTensor(file.path, reason), encoding)
    if is_swapped:
        dtype = dtype.newbyteorder()
    return StoredTensor(key, meta, RawTensor(file, entry.offset, shape, dtype), encoding)

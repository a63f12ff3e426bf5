"""GGUF: one file, or the files of a split model."""

import contextlib
import functools
import itertools
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._meta.dtypes import BY_NAME
from ..._meta.errors import ReadError, import_extra
from ..._meta.host import HostArray
from ..._meta.layouts import Blocks
from ..._meta.placement import Box
from ..._meta.tensor import TensorMeta
from ..errors import reading
from ..file import LocalFile, require_file
from ..raw import RawTensor
from ..source import Access, ReadBox, ReadOptions, Source, StoredTensor, TensorData
from .leaves import Unloadable

MAX_HEADER_BYTES = 10**8
MAX_ENTRIES = 10**5
_SPLIT_NAME = re.compile(r"(.*-)\d{5}(-of-\d{5}\.gguf)", re.IGNORECASE | re.DOTALL)
# gguf's decoders hold several temporaries for each element, which this many keep in the cache.
_DECODED_AT_ONCE = 2**17


class _File(NamedTuple):
    """`number` counts from 0 up to `files`, and `total` is the tensors in all of those."""

    entries: list[StoredTensor]
    number: int
    files: int
    total: int | None


def is_start(start: bytes) -> bool:
    return start.startswith(b"GGUF")


def read_file(path: Path, options: ReadOptions) -> Source:
    given = _read_one(path)
    if given.files == 1:
        return Source(_require_total(given.entries, given.total))
    named = _SPLIT_NAME.fullmatch(path.name)
    names = [f"{named[1]}{at + 1:05}{named[2]}" for at in range(given.files)] if named else []
    if path.name not in names:
        raise ReadError(
            f"it is part {given.number + 1} of {given.files}, and the others are found by its "
            f"name, which must end in -{given.number + 1:05}-of-{given.files:05}.gguf"
        )
    for name in names:
        if not path.with_name(name).exists():
            raise ReadError(f"the shard {name} is missing")
    found: dict[str, tuple[str, StoredTensor]] = {}
    for index, name in enumerate(options.progress(names)):
        with reading(path.with_name(name)):
            part = given if name == path.name else _read_one(path.with_name(name))
        if (part.number, part.files, part.total) != (index, given.files, given.total):
            raise ReadError(
                f"{name} is misnamed or of another model: it says that it is part "
                f"{part.number + 1} of {part.files}, with {part.total} tensors in all"
            )
        for entry in part.entries:
            if (first := found.setdefault(entry.key, (name, entry))[0]) != name:
                raise ReadError(f"{entry.key!r} is in both {first} and {name}")
    return Source(_require_total([entry for _, entry in found.values()], given.total))


def _require_total(entries: list[StoredTensor], total: int | None) -> list[StoredTensor]:
    if total not in (None, len(entries)):
        raise ReadError(f"its header counts {total:,} tensors, and {len(entries):,} are there")
    return entries


def _read_one(path: Path) -> _File:
    seen = LocalFile(path)
    require_file(path)
    with path.open("rb") as file:
        if not is_start(file.read(4)):
            raise ReadError("it does not start as a GGUF file does")
    gguf = import_extra("gguf", "gguf")
    try:
        with np.errstate(over="raise"):
            reader = _reader_class(gguf)(path)
    except ReadError:
        raise
    except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
        raise ReadError(
            f"its header is wrong, or is too old or too new for the gguf package: {error!s:.200}"
        ) from None
    in_order = sorted((x for x in reader.tensors if x.n_bytes), key=lambda x: x.data_offset)
    for before, after in itertools.pairwise(in_order):
        if before.data_offset + before.n_bytes > after.data_offset:
            raise ReadError(f"its header is wrong: {before.name!r} overlaps {after.name!r}")
    entries = [_entry(gguf, seen, x, is_swapped=reader.byte_order == "S") for x in reader.tensors]
    # A file that was merged from parts says that it has 0.
    files = _count(reader, "split.count") or 1
    return _File(
        entries, _count(reader, "split.no") or 0, files, _count(reader, "split.tensors.count")
    )


def _count(reader: Any, name: str) -> int | None:
    if name not in reader.fields:
        return None
    value = reader.fields[name].parts[-1]
    if len(reader.fields[name].parts) != 4 or value.dtype.kind not in "iu":
        raise ReadError(f"its header is wrong: {name} is no integer")
    if not 0 <= value[0] <= MAX_ENTRIES:
        raise ReadError(f"its {name} is {value[0]:,}, and the limit is {MAX_ENTRIES:,}")
    return int(value[0])


@functools.cache
def _reader_class(gguf: Any) -> Any:
    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        """The library's own trusts every count, and takes seconds to list a vocabulary."""

        def require(self, end: int) -> None:
            if end > len(self.data):
                raise ReadError(
                    f"it is truncated, or its header is wrong: it calls for {end:,} bytes, "
                    f"and the file has {len(self.data):,}"
                )
            if end > MAX_HEADER_BYTES and not hasattr(self, "data_offset"):
                raise ReadError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if count:
                self.require(int(offset) + int(count) * np.dtype(dtype).itemsize)
            # A slice of a plain array costs a tenth of a `memmap`'s.
            self.data: HostArray = np.asarray(self.data)
            return super()._get(offset, dtype, count, override_order)

        def _build_fields(self, offs: int, count: int) -> Any:
            most = max(count, self.fields["GGUF.tensor_count"].contents())
            if most > MAX_ENTRIES:
                raise ReadError(
                    f"its header claims {most:,} tensors or keys, and the limit is {MAX_ENTRIES:,}"
                )
            return super()._build_fields(offs, count)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            return self.end_of_array(orig_offs) - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

        def end_of_array(self, start: int) -> int:
            order, data = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">", self.data.data
            self.require(end := start + 12)
            code, count = struct.unpack_from(f"{order}IQ", data, start)
            kind = gguf.GGUFValueType(code)
            if scalar := self.gguf_scalar_to_np.get(kind):
                end += count * np.dtype(scalar).itemsize
            elif kind == gguf.GGUFValueType.STRING:
                self.require(end + 8 * count)
                length_at, last = struct.Struct(f"{order}Q").unpack_from, len(data) - 8
                for _ in range(count):
                    end += 8 + (length_at(data, end)[0] if end <= last else 0)
            else:
                self.require(end + 12 * count)
                for _ in range(count):
                    end = self.end_of_array(end)
            self.require(end)
            return end

    return Reader


def _entry(gguf: Any, file: LocalFile, tensor: Any, *, is_swapped: bool) -> StoredTensor:
    key, kind, shape = tensor.name, tensor.tensor_type, tuple(tensor.shape.tolist()[::-1])
    raw = RawTensor(file, tensor.data_offset, tensor.data.shape, tensor.data.dtype)
    if raw.dtype != np.uint8:
        return StoredTensor(key, TensorMeta(shape, raw.dtype, name=key), raw)
    data: TensorData
    if kind.name == "BF16":
        meta = TensorMeta(shape, "bfloat16", name=key)
        data = raw._replace(shape=shape, dtype=BY_NAME["bfloat16"])
    else:
        blocks = Blocks(kind.name, *gguf.GGML_QUANT_SIZES[kind])
        meta = TensorMeta(shape, "float32", name=key, layout=str(blocks))
        data = _Dequantized(key, raw, kind, blocks)
    if is_swapped:
        # Writers differ in whether they swap the bytes within these, and the file does not say.
        reason = f"{key!r} is {kind.name} in a big-endian file, which gguf does not decode"
        data = Unloadable(file.path, reason)
    return StoredTensor(key, meta, data)


class _Dequantized(NamedTuple):
    """`raw` is the tensor with each row as the bytes of its blocks."""

    key: str
    raw: RawTensor
    kind: Any
    blocks: Blocks

    @property
    def access(self) -> Access:
        return self.raw.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        _, length, nbytes = self.blocks
        with self.raw.open() as read_bytes:

            def read(box: Box, out: HostArray) -> None:
                low, high = box[-1]
                first, last = low // length, -(-high // length)
                packed = np.empty((*out.shape[:-1], (last - first) * nbytes), np.uint8)
                read_bytes((*box[:-1], (first * nbytes, last * nbytes)), packed)
                if (low, high) == (first * length, last * length):
                    self._decode(packed, out)
                else:
                    whole = np.empty((*out.shape[:-1], (last - first) * length), np.float32)
                    self._decode(packed, whole)
                    out[...] = whole[..., low - first * length : high - first * length]

            yield read

    def _decode(self, packed: HostArray, out: HostArray) -> None:
        gguf, step = import_extra("gguf", "gguf"), _DECODED_AT_ONCE // self.blocks.length
        packed, out = packed.reshape(-1, self.blocks.nbytes), out.reshape(-1, self.blocks.length)
        try:
            with np.errstate(all="ignore"):
                for at in range(0, len(packed), step):
                    values = gguf.dequantize(packed[at : at + step].reshape(1, -1), self.kind)
                    out[at : at + step] = values.reshape(-1, self.blocks.length)
        except NotImplementedError:
            with reading(self.raw.file.path):
                raise ReadError(
                    f"{self.key!r} is {self.kind.name}, which the gguf package cannot dequantize"
                ) from None

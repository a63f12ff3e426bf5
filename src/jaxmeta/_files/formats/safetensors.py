"""One file of safetensors."""

import functools
from pathlib import Path

from ..._meta.dtypes import BY_SAFETENSORS
from ..._meta.errors import ReadError, format_bytes
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..errors import reading
from ..file import LocalFile
from ..opening import require_file
from ..raw import RawTensor
from ..source import ReadOptions, Source, StoredTensor

MAX_HEADER_BYTES = 10**8  # the format's own limit
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_file(path: Path, _: ReadOptions) -> Source:
    return Source(entries_in(path))


def entries_in(path: Path, shown_as: str | None = None) -> list[StoredTensor]:
    from safetensors import SafetensorError, safe_open

    with reading(shown_as or path):
        seen, size = LocalFile(path), require_file(path)
        with path.open("rb") as start:
            header_size = int.from_bytes(start.read(8), "little")
        if header_size > min(size - 8, MAX_HEADER_BYTES):
            raise ReadError(
                f"it is truncated, or is no safetensors file: its header claims {header_size:,} "
                f"bytes, the file has {size:,}, and the limit is {format_bytes(MAX_HEADER_BYTES)}"
            )
        entries, offset = [], 8 + header_size
        try:
            with safe_open(path, "numpy") as file:
                # The library gives no offsets, but it does refuse a gap between two tensors.
                for key in file.offset_keys():
                    part = file.get_slice(key)
                    shape = tuple(part.get_shape())
                    meta, nbytes = header_type(shape, part.get_dtype())
                    data = RawTensor(seen, offset, shape, meta.dtype)
                    entries.append(StoredTensor(key, altered(meta, name=key), data))
                    # Nothing can be found behind a tensor whose dtype is newer than jaxmeta.
                    if meta.dtype is None or offset < 0:
                        entries[-1], offset, nbytes = entries[-1]._replace(data=None), -1, 0
                    offset += nbytes
        except SafetensorError as error:
            raise ReadError(f"it is truncated, or its header is wrong: {error}") from None
    return entries


@functools.lru_cache(maxsize=4096)
def header_type(shape: tuple[int, ...], code: str) -> tuple[TensorMeta, int]:
    """The meta and the bytes of a header's entry."""
    meta = TensorMeta(shape, BY_SAFETENSORS.get(code))
    return meta, 0 if meta.dtype is None else meta.nbytes

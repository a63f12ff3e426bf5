"""safetensors: one file, or shards with an index or without."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from .._meta.dtypes import BY_SAFETENSORS
from .._meta.errors import ReadError, format_bytes
from .._meta.tensor import TensorMeta
from .._meta.value import altered
from .json.parsing import parse_file
from .opening import only_one, reading, require_file, visible_names
from .raw import RawTensor, SeenFile
from .stored import Contents, Options, Stored

MAX_HEADER_BYTES = 10**8  # the format's own limit
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_file(path: Path, _: Options) -> Contents:
    return Contents(entries_in(path))


def read_folder(folder: Path, options: Options) -> Contents | None:
    for pattern in (INDEX, SINGLE, "*.safetensors.index.json", "*.safetensors"):
        names = visible_names(folder, pattern)
        if shards := _whole_set(names):
            return Contents([entry for _, entry in _read_shards(folder, shards, options).values()])
        if names:
            file = folder / only_one(names)
            with reading(file):
                if file.suffix == ".json":
                    return read_index(folder, parse_file(file), options)
                return read_file(file, options)
    return None


def entries_in(path: Path) -> list[Stored]:
    from safetensors import SafetensorError, safe_open

    with reading(path):
        seen, size = SeenFile(path), require_file(path)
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
                    entries.append(Stored(key, altered(meta, name=key), data))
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


def weight_map_of(index: Any) -> dict[str, str]:
    """Each tensor's shard."""
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise ReadError("its weight_map must give each tensor's file")
    for shard in sorted(set(weight_map.values())):
        # By name and not by target, since the hub's cache links to files in another folder.
        place = PureWindowsPath(shard)
        if place.anchor or ".." in place.parts or "\0" in shard:
            raise ReadError(f"the shard {shard!r} is outside its folder")
    return weight_map


def read_index(folder: Path, index: Any, options: Options) -> Contents:
    weight_map = weight_map_of(index)
    found = _read_shards(folder, sorted(set(weight_map.values())), options)
    for key, shard in weight_map.items():
        if key not in found or found[key][0] != shard:
            raise ReadError(f"it lists {key!r} in {shard}, which does not hold it")
    return Contents([entry for _, entry in found.values()])


def _read_shards(
    folder: Path, shards: Sequence[str], options: Options
) -> dict[str, tuple[str, Stored]]:
    """Each tensor's shard and entry."""
    for shard in shards:
        if not (folder / shard).exists():
            raise ReadError(f"the shard {shard} is missing")
    found: dict[str, tuple[str, Stored]] = {}
    for shard in options.progress(shards):
        for entry in entries_in(folder / shard):
            if (first := found.setdefault(entry.key, (shard, entry))[0]) != shard:
                raise ReadError(f"{entry.key!r} is in both {first} and {shard}")
    return found


def _whole_set(names: Sequence[str]) -> list[str] | None:
    """All the shards' names, if these are some of one set such as `model-00001-of-00004`."""
    parts = [re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", name) for name in names]
    sets = {part and (part[1], part[3], int(part[4])) for part in parts}
    if len(sets) != 1 or (only := sets.pop()) is None:
        return None
    first = 0 if any(part and int(part[2]) == 0 for part in parts) else 1
    return sorted({*names, *(f"{only[0]}{i:05}{only[1]}" for i in range(first, first + only[2]))})

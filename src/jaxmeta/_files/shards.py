"""A model in several files: an index of them, or names that count them."""

import concurrent.futures
import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from .._meta.errors import ReadError
from .._meta.tensor import TensorMeta
from .places.folder import Folder, OutOfReachError
from .source import ReadOptions, Source, StoredTensor

# While `save` replaces a model, its index points into a folder whose name starts so.
SAVING = ".model.saving-"
MAX_REQUESTS = 16
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([-_]of[-_]([0-9]{1,9})\D.*)", re.IGNORECASE | re.DOTALL)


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


def set_of(name: str) -> str:
    """What all the files of a set such as `model-00001-of-00004` have in common, or the name."""
    parts = _NUMBERED.fullmatch(name)
    return f"{parts[1]}*{parts[3]}" if parts else name


def require_whole_set(names: Sequence[str]) -> None:
    """Refuses some files of one set, if another is missing. A set may count from 0 or from 1."""
    found = {int(parts[2]): parts for parts in map(_NUMBERED.fullmatch, names) if parts}
    if found:
        parts, first = found[min(found)], 0 if 0 in found else 1
        for number in range(first, first + int(parts[4])):
            if number not in found:
                name = f"{parts[1]}{number:0{len(parts[2])}}{parts[3]}"
                raise ReadError(f"the shard {name} is missing")


def merge_shards(shards: Mapping[str, Sequence[StoredTensor]]) -> dict[str, StoredTensor]:
    """The tensors of several files, by key. `shards` gives each file's under its name."""
    tensors: dict[str, StoredTensor] = {}
    shard_of: dict[str, str] = {}
    for shard, held in shards.items():
        for tensor in held:
            first = shard_of.setdefault(tensor.key, shard)
            if first != shard:
                raise ReadError(f"{tensor.key!r} is in both {first} and {shard}")
            tensors.setdefault(tensor.key, tensor)
    return tensors


def read_shards(
    folder: Folder, shards: Sequence[str], options: ReadOptions, listed: Mapping[str, str]
) -> Source:
    """The tensors of all the shards. Of two with one key, the `listed` one counts."""
    for shard in shards:
        if not folder.has(shard):
            raise ReadError(f"the shard {shard} is missing")

    def read(shard: str) -> Sequence[StoredTensor] | OutOfReachError:
        try:
            return folder.read(shard, options).tensors
        except OutOfReachError as error:
            return error

    parts, lacking = {}, {}
    with concurrent.futures.ThreadPoolExecutor(MAX_REQUESTS) as pool:
        results = pool.map(read, shards) if folder.is_remote else map(read, shards)
        for shard, entries in zip(options.progress(shards), results, strict=True):
            if isinstance(entries, OutOfReachError):
                lacking[shard] = str(entries)
            else:
                parts[shard] = [x for x in entries if listed.get(x.key, shard) == shard]
    found = merge_shards(parts)
    out_of_reach = {key: lacking[shard] for key, shard in listed.items() if shard in lacking}
    for key, shard in listed.items():
        if key not in found and key not in out_of_reach:
            raise ReadError(f"it lists {key!r} in {shard}, which does not hold it")
    unseen = [StoredTensor(key, TensorMeta(None, None, name=key)) for key in out_of_reach]
    return Source([*found.values(), *unseen], out_of_reach=out_of_reach)


def read_with_shards(folder: Folder, name: str, options: ReadOptions) -> Source:
    """A file's contents or, if it is an index, those of its shards."""
    contents = folder.read(name, options)
    if contents.weight_map is None:
        return contents
    return read_shards(
        folder, sorted(set(contents.weight_map.values())), options, contents.weight_map
    )

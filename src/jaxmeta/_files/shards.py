"""A model in several files: the index that lists them, their numbered names, and their merger."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

from .._meta.errors import ReadError
from .source import Source, StoredTensor

# While earlier releases replaced a model, its index pointed into a folder whose name starts so.
SAVING = ".model.saving-"
# As in model-00002-of-00004.safetensors
_NUMBERED = re.compile(
    r"(?P<stem>.*?)(?P<number>[0-9]{1,9})(?P<rest>[-_]of[-_](?P<count>[0-9]{1,9})\D.*)",
    re.IGNORECASE | re.DOTALL,
)
_SHARD_NUMBER = re.compile(r"[-_][0-9]{1,9}[-_]of[-_][0-9]{1,9}", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class ShardIndex:
    """An `index.json`. Its `weight_map` gives the name of the file that holds each tensor."""

    weight_map: Mapping[str, str]

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.weight_map.values()))


def parse_index(document: object) -> ShardIndex:
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise ReadError("its weight_map must give each tensor's file")
    index = ShardIndex(weight_map)
    for shard in index.shards:
        # Only the name is judged, and not where a link leads: the hub's cache is made of links.
        path = PureWindowsPath(shard)
        if path.anchor or ".." in path.parts or "\0" in shard:
            raise ReadError(f"the shard {shard!r} is outside its folder")
    return index


def shard_group_of(name: str) -> str:
    """What the names of one model's numbered files have in common. Any other name is its own."""
    parts = _NUMBERED.fullmatch(name)
    if parts is None:
        return name
    return f"{parts['stem']}*{parts['rest']}"


def without_shard_number(name: str) -> str:
    """`model-00002-of-00004.safetensors` is a part of `model.safetensors`."""
    return _SHARD_NUMBER.sub("", name)


def missing_shard(names: Sequence[str]) -> str | None:
    """The first file that these numbered files lack. They may count from 0 or from 1."""
    by_number = {}
    for name in names:
        if parts := _NUMBERED.fullmatch(name):
            by_number[int(parts["number"])] = parts
    if not by_number:
        return None
    example = by_number[min(by_number)]
    first = min(1, *by_number)
    for number in range(first, first + int(example["count"])):
        if number not in by_number:
            digits = str(number).zfill(len(example["number"]))
            return f"{example['stem']}{digits}{example['rest']}"
    return None


def require_whole_set(names: Sequence[str]) -> None:
    if missing := missing_shard(names):
        raise ReadError(f"the shard {missing} is missing")


def shard_sets(names: Sequence[str]) -> list[list[str]]:
    """These names, with those of one model's numbered files together."""
    sets: dict[str, list[str]] = {}
    for name in names:
        sets.setdefault(shard_group_of(name), []).append(name)
    return list(sets.values())


def merge_flags(shards: Mapping[str, Source]) -> dict[str, bool]:
    flags: dict[str, bool] = {}
    for shard, source in shards.items():
        for name, flag in source.flags.items():
            if flags.setdefault(name, flag) != flag:
                raise ReadError(f"{shard} is from another save than the rest: {name!r} differs")
    return flags


def merge_metadata(shards: Mapping[str, Source]) -> dict[str, str]:
    """An entry on which the shards differ is there for each of them, as `SHARD/KEY`."""
    by_key: dict[str, dict[str, str]] = {}
    for shard, source in shards.items():
        for key, text in source.metadata.items():
            by_key.setdefault(key, {})[shard] = text
    metadata = {}
    for key, texts in by_key.items():
        is_agreed = len(set(texts.values())) == 1
        for shard, text in texts.items():
            metadata[key if is_agreed else f"{shard}/{key}"] = text
    return metadata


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

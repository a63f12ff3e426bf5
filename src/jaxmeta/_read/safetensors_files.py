"""safetensors: one file, shards with an index, or a model on the Hugging Face hub."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from .._meta.arrays import ArraySpec
from .._meta.dtypes import BY_SAFETENSORS
from .._meta.errors import ReadError, format_bytes, import_extra
from .._meta.tensor import TensorMeta, meta_of_spec
from .files import reading, require_file

MAX_HEADER_BYTES = 10**8  # the format's own limit
Progress = Callable[[Sequence[str]], Iterable[str]]


def read_file(path: Path) -> list[TensorMeta]:
    from safetensors import SafetensorError, safe_open

    with reading(path):
        size = require_file(path)
        with path.open("rb") as start:
            header_size = int.from_bytes(start.read(8), "little")
        if header_size > min(size - 8, MAX_HEADER_BYTES):
            raise ReadError(
                f"it is truncated, or is no safetensors file: its header claims {header_size:,} "
                f"bytes, the file has {size:,}, and the limit is {format_bytes(MAX_HEADER_BYTES)}"
            )
        try:
            with safe_open(path, "numpy") as file:
                slices = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
                return [_meta(name, part.get_shape(), part.get_dtype()) for name, part in slices]
        except SafetensorError as error:
            raise ReadError(f"it is truncated, or its header is wrong: {error}") from None


def _meta(name: str, shape: list[int], code: str) -> TensorMeta:
    return meta_of_spec(ArraySpec(tuple(shape), BY_SAFETENSORS.get(code), None, False))._with(
        name=name
    )


def read_index(folder: Path, weight_map: Any, progress: Progress) -> list[TensorMeta]:
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise ReadError("its weight_map must give each tensor's file")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        # By name and not by target, since the hub's cache links to files in another folder.
        place = PureWindowsPath(shard)
        if place.anchor or ".." in place.parts or "\0" in shard:
            raise ReadError(f"the shard {shard!r} is outside its folder")
    found = read_shards(folder, shards, progress)
    for name, shard in weight_map.items():
        if name not in found or found[name][0] != shard:
            raise ReadError(f"it lists {name!r} in {shard}, which does not hold it")
    return [meta for _, meta in found.values()]


def read_shards(
    folder: Path, shards: Sequence[str], progress: Progress
) -> dict[Any, tuple[str, TensorMeta]]:
    """Each tensor's shard and meta."""
    for shard in shards:
        if not (folder / shard).exists():
            raise ReadError(f"the shard {shard} is missing")
    found: dict[Any, tuple[str, TensorMeta]] = {}
    for shard in progress(shards):
        for meta in read_file(folder / shard):
            if (first := found.setdefault(meta.name, (shard, meta))[0]) != shard:
                raise ReadError(f"{meta.name!r} is in both {first} and {shard}")
    return found


def whole_set(names: Sequence[str]) -> list[str] | None:
    """All the shards' names, if these are some of one set such as `model-00001-of-00004`."""
    parts = [re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", name) for name in names]
    sets = {part and (part[1], part[3], int(part[4])) for part in parts}
    if len(sets) != 1 or (only := sets.pop()) is None:
        return None
    first = 0 if any(part and int(part[2]) == 0 for part in parts) else 1
    return sorted({*names, *(f"{only[0]}{i:05}{only[1]}" for i in range(first, first + only[2]))})


def read_hub(address: str) -> list[TensorMeta]:
    """`address` is `org/model`, perhaps with `@revision`, perhaps with `/file.safetensors`."""
    parts = re.fullmatch(r"([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.+\.safetensors))?/?", address)
    if parts is None:
        raise ReadError(
            "write hf://org/model, hf://org/model@revision or hf://org/model/x.safetensors"
        )
    repository, revision, file = parts.groups()
    hub = import_extra("huggingface_hub", "hub")
    try:
        if file:
            headers = [hub.parse_safetensors_file_metadata(repository, file, revision=revision)]
        else:
            headers = hub.get_safetensors_metadata(
                repository, revision=revision
            ).files_metadata.values()
    except Exception as error:  # Its errors, and its HTTP client's, have no common base.
        raise ReadError(" ".join(f"{type(error).__name__}: {error}".split())) from error
    return [
        _meta(name, x.shape, x.dtype) for header in headers for name, x in header.tensors.items()
    ]

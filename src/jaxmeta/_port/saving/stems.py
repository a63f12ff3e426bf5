"""The stem of a folder's files, such that the folder's own tool does not open older weights."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ..._files.journal import SUFFIX
from ..._files.opening import open_path
from ..._meta.errors import MetaError, printable
from .names import FileNames
from .sink import Sink

MODEL = "model"
ADAPTER = "adapter_model"
DIFFUSION = "diffusion_pytorch_model"
LORA = "pytorch_lora_weights"
# Their tools open no shards, so these stems always have one file.
ADAPTERS = (ADAPTER, LORA)


class _Tool(NamedTuple):
    """It opens the files that `weights` matches, in a folder that has one of its `configs`."""

    label: str
    stem: str
    weights: str
    configs: tuple[str, ...]


_PEFT = _Tool("peft", ADAPTER, rf"{ADAPTER}\.(safetensors|bin)", ("adapter_config.json",))
_DIFFUSERS = _Tool(
    "diffusers", DIFFUSION, rf"{DIFFUSION}\.(safetensors|bin)(\.index\.json)?", ("config.json",)
)
_DIFFUSERS_LORA = _Tool("diffusers", LORA, rf"{LORA}\.(safetensors|bin)", ())
_VLLM = _Tool(
    "vLLM", "consolidated", r"consolidated.*\.safetensors", ("params.json", "config.json")
)
# `load` takes these first too, and needs no config.
_TRANSFORMERS = _Tool(
    "transformers or jaxmeta", MODEL, r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?", ()
)


class _Rival(NamedTuple):
    """A file that a tool opens, and its tensors' names if it can be read."""

    tool: _Tool
    file: str
    keys: frozenset[str] | None


def choose_stem(
    sink: Sink, wanted: str, keys: frozenset[str], beside: Collection[str], *, is_given: bool
) -> str:
    """`wanted` gives way to the folder's own stem, unless it `is_given` by the user.

    `keys` are the names of the tensors to save, and `beside` those of the small files.
    """
    present = sink.names()
    stem = wanted
    rivals = _rivals_of(stem, sink, present, beside)
    for rival in rivals:
        if (
            not is_given
            and rival.tool in (_PEFT, _DIFFUSERS, _DIFFUSERS_LORA)
            and rival.keys == keys
        ):
            stem = rival.tool.stem
            rivals = _rivals_of(stem, sink, present, beside)
            break
    names = FileNames(stem + SUFFIX)
    has_own_files = names.single in present or names.index in present
    for rival in rivals:
        if _would_hide(rival, stem, keys, is_meant=is_given or has_own_files):
            is_same_model = rival.keys is not None and not rival.keys.isdisjoint(keys)
            can_replace = is_same_model and len(rivals) == 1 and not has_own_files
            raise _passed_over(rival, stem, sink, can_replace=can_replace)
    return stem


def _rivals_of(stem: str, sink: Sink, present: set[str], beside: Collection[str]) -> list[_Rival]:
    """For each tool, the first file that it would open in the place of those with this stem."""
    own = FileNames(stem + SUFFIX)
    rivals = []
    for tool in (_PEFT, _DIFFUSERS, _DIFFUSERS_LORA, _VLLM, _TRANSFORMERS):
        # `load` takes diffusers' files before any but a model's, with or without a config.
        is_preferred = tool is _DIFFUSERS and stem != MODEL
        if tool.configs and {*present, *beside}.isdisjoint(tool.configs) and not is_preferred:
            continue
        if tool.stem == stem:
            continue  # Each takes safetensors before PyTorch's files.
        files = [name for name in present if re.fullmatch(tool.weights, name)]
        files = [name for name in files if name != own.single and not own.is_usual_shard(name)]
        if files:
            first = min(files, key=lambda name: (SUFFIX not in name, name))
            rivals.append(_Rival(tool, first, _keys_in(sink.address_of(first))))
    return rivals


def _keys_in(address: str) -> frozenset[str] | None:
    try:
        return frozenset(tensor.key for tensor in open_path(address).tensors)
    except MetaError:
        return None


def _would_hide(rival: _Rival, stem: str, keys: frozenset[str], *, is_meant: bool) -> bool:
    """Whether a rival is an older version of these tensors, and not something else beside them."""
    if rival.keys is not None and not rival.keys.isdisjoint(keys):
        # An adapter may hold a few of its model's tensors, such as a head.
        is_pair = {stem, rival.tool.stem} == {MODEL, ADAPTER}
        if rival.keys == keys or not is_pair:
            return True
    if stem in ADAPTERS or rival.tool is _DIFFUSERS_LORA:
        return False
    if rival.tool is _VLLM and stem == MODEL:
        return True  # It is the same model, with other names for its tensors.
    if rival.keys is None and rival.tool is not _PEFT:
        return True
    return not is_meant


def _passed_over(rival: _Rival, stem: str, sink: Sink, *, can_replace: bool) -> MetaError:
    advice = "choose another folder, or remove those weights"
    if can_replace:
        advice = f'pass name="{rival.tool.stem}" and overwrite=True to replace them, or {advice}'
    elif rival.tool is _PEFT:
        advice += " and their config"
    return MetaError(
        printable(
            f"{rival.tool.label} would still open {sink.address_of(rival.file)}, "
            f"and not the new {stem}{SUFFIX}; {advice}"
        )
    )

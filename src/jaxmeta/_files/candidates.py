"""Which of a folder's files may be its model, going by their names."""

import re
from collections.abc import Sequence

from .formats.registry import PYTORCH, SAFETENSORS, Format, format_named
from .shards import without_shard_number

INDEX_SUFFIX = ".index.json"
# In the order in which peft looks for them.
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# What transformers' Trainer keeps beside the weights.
_TRAINERS_OWN = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pth?|bin)"
)
# As in model.fp16.safetensors
_VARIANT = re.compile(r"(?P<stem>[^.]+)\.(?P<variant>.+)\.(?P<suffix>[^.]+)")


def files_of(format: Format, names: Sequence[str]) -> list[str]:
    """A format's files among these, and the indexes of such files."""
    if not format.counts_in_folder:
        return []
    files = []
    for name in names:
        is_of_format = format.is_name(name.lower().removesuffix(INDEX_SUFFIX))
        if is_of_format and not _TRAINERS_OWN.fullmatch(name):
            files.append(name)
    return files


def is_index(name: str) -> bool:
    return name.lower().endswith(INDEX_SUFFIX)


def usual_among(format: Format, files: Sequence[str]) -> list[str]:
    """The file that has the first of the format's usual names, and its index."""
    for usual_name in format.usual_names:
        if found := [name for name in files if name.removesuffix(INDEX_SUFFIX) == usual_name]:
            return found
    return []


def has_adapter(names: Sequence[str]) -> bool:
    return any(name in names for name in ADAPTER_FILES)


def is_distributed_checkpoint(names: Sequence[str]) -> bool:
    return any(name.endswith(".distcp") for name in names)


def without_side_files(names: Sequence[str]) -> list[str]:
    """These names, less the weights that transformers and diffusers take only when asked to.

    Those are variants and adapters. Each still counts where there is nothing better.
    """
    kept = list(names)
    if is_distributed_checkpoint(kept):
        # Megatron keeps the few values that are not split in this file.
        kept = [name for name in kept if name != "common.pt"]
    if any(map(_is_plain, kept)):
        kept = [name for name in kept if not _is_variant(name)]
    if _has_model_besides_adapter(kept):
        kept = [name for name in kept if name not in ADAPTER_FILES]
    safetensors = files_of(SAFETENSORS, kept)
    has_usual_safetensors = usual_among(SAFETENSORS, safetensors) or any(
        map(_is_plain, safetensors)
    )
    if _has_usual_model(PYTORCH, kept) and not has_usual_safetensors:
        kept = [name for name in kept if name not in safetensors]
    return kept


def index_of_variant(shard: str) -> str | None:
    """transformers lists `model.fp16-1-of-2.bin` in `model.bin.index.fp16.json`."""
    whole = without_shard_number(shard)
    parts = _VARIANT.fullmatch(whole)
    if parts is None or whole == shard:
        return None
    return f"{parts['stem']}.{parts['suffix']}.index.{parts['variant']}.json"


def _is_plain(name: str) -> bool:
    """Whether it has a usual name, or is a shard of such a file."""
    format = format_named(name)
    return format is not None and without_shard_number(name) in format.usual_names


def _is_variant(name: str) -> bool:
    parts = _VARIANT.fullmatch(without_shard_number(name))
    return parts is not None and _is_plain(f"{parts['stem']}.{parts['suffix']}")


def _has_usual_model(format: Format, names: Sequence[str]) -> bool:
    """An index alone is none: a download of `*.json` brings those of every format."""
    files = files_of(format, names)
    if not usual_among(format, files):
        return False
    return not all(is_index(name) or _is_variant(name) or name in ADAPTER_FILES for name in files)


def _has_model_besides_adapter(names: Sequence[str]) -> bool:
    if any(_is_plain(name) or _is_variant(name) for name in names):
        return True
    if _has_usual_model(SAFETENSORS, names) or _has_usual_model(PYTORCH, names):
        return True
    # Any safetensors come before an adapter that is in PyTorch's format.
    safetensors = files_of(SAFETENSORS, names)
    return bool(safetensors) and not has_adapter(safetensors)

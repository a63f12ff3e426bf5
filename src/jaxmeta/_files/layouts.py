"""Errors for folders that hold weights, but not as one model: what is there, and how to go on."""

import re
from collections.abc import Sequence

from .._meta.errors import ReadError
from .candidates import files_of, index_of_variant, is_distributed_checkpoint
from .formats.registry import FORMATS
from .places.folder import Folder
from .steps import several_models

_PIPELINE_FILE = "model_index.json"
_MAX_FOLDERS_SEARCHED = 64
_NUMBER = re.compile(r"[0-9]+")
# As in consolidated.01.pth, mp_rank_01_model_states.pt and model1-mp8.safetensors
_RANK = re.compile(r"^consolidated\.[0-9]|^shard-[0-9]|(?<![a-z])rank[-_]?[0-9]|[0-9]-mp[0-9]")


def distributed_checkpoint() -> ReadError:
    return ReadError(
        "this is a PyTorch distributed checkpoint, whose list of tensors is a pickle that is never "
        "opened; if you trust it, make one file of its folder, and read that: "
        "python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt"
    )


def no_model(folder: Folder, names: Sequence[str]) -> ReadError:
    """The error for a folder in which no file is a model."""
    if is_distributed_checkpoint(names):
        return distributed_checkpoint()
    parts = _folders_with_weights(folder)
    if not parts:
        labels = []
        for format in FORMATS:
            if format.read_folder or format.counts_in_folder:
                labels.append(format.label)
        return ReadError(f"the folder holds no model; expected {', '.join(labels)}")
    what = "the folder holds no model of its own, but has one"
    if _PIPELINE_FILE in names:
        what = "it is a diffusers pipeline, with a model"
    return ReadError(
        f"{what} in each of these folders: {', '.join(parts)}; name one of them, or take each "
        f'under its name with {{name: f"{{path}}/{{name}}" for name in {parts}}}'
    )


def several_files(files: Sequence[str], names: Sequence[str]) -> ReadError:
    """The error for files, or first shards, that are not one model. `names` are the folder's."""
    is_one_series = len({_NUMBER.sub("", name) for name in files}) == 1
    if is_one_series and all(map(_RANK.search, files)):
        ranks = sorted(files, key=lambda name: list(map(int, _NUMBER.findall(name))))
        return ReadError(
            f"it holds a model that is split over {len(ranks)} ranks; pass "
            f'[f"{{path}}/{{name}}" for name in {ranks}], whose tensors are named 0.w, 1.w and '
            'so on, and join each along the dim that was split, as Rule("{r}.w", "w", '
            '"o i -> (r o) i") does for rows'
        )
    choices = []
    for name in files:
        # A shard that is named is read alone, so the choice to offer is its index.
        index = index_of_variant(name)
        choices.append(index if index is not None and index in names else name)
    return several_models(choices)


def _folders_with_weights(folder: Folder) -> list[str]:
    parts = []
    for name, subfolder in list(folder.subfolders().items())[:_MAX_FOLDERS_SEARCHED]:
        try:
            names = subfolder.names()
        except PermissionError:  # A disk's lost+found, for one.
            continue
        if is_distributed_checkpoint(names) or any(files_of(format, names) for format in FORMATS):
            parts.append(name)
    return parts

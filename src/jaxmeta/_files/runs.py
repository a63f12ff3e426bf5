"""A run whose steps are folders of plain weights, as transformers' Trainer writes them.

Orbax's steps have records of their own, and `formats/orbax/folders.py` goes by those.
"""

import re

from .._meta.errors import ReadError
from .candidates import files_of, is_distributed_checkpoint, is_index, without_side_files
from .errors import reading
from .file import File
from .formats import safetensors
from .formats.registry import FORMATS, SAFETENSORS
from .formats.torch_archive import is_unfinished_archive
from .places.folder import Folder
from .shards import missing_shard
from .steps import series_in

# Only these words count, since `rank_1`, `fold_4` and `text_encoder_2` are no later steps.
_STEP = re.compile(
    r"((checkpoint|ckpt|(global[-_]?)?steps?|epoch|iter|iteration)[-_=]?)?[0-9]+", re.IGNORECASE
)
# Some releases of the Trainer write a step under this prefix, and then rename it.
_UNFINISHED_PREFIX = "tmp-"
# The Trainer writes this file last.
_TRAINER_STATE = "trainer_state.json"


def last_finished_step(root: Folder) -> tuple[str, Folder] | None:
    """That step's name and folder, or `None` if this is no such run."""
    folders = root.subfolders()
    steps = series_in(filter(_STEP.fullmatch, folders))
    for name in steps:
        if folders[name].has(_TRAINER_STATE):
            return name, folders[name]
    for name in steps:
        if _is_written(folders[name]):
            return name, folders[name]
    for name, folder in folders.items():
        if _STEP.fullmatch(name.removeprefix(_UNFINISHED_PREFIX)) and _weights_in(folder):
            raise ReadError(f"it holds no finished step; {name} is only partly written")
    return None


def _weights_in(step: Folder) -> list[str]:
    """The files of the first format that it has any of."""
    names = without_side_files(step.names())
    for format in FORMATS:
        if files := files_of(format, names):
            return [name for name in files if not is_index(name)]
    return []


def _is_written(step: Folder) -> bool:
    """Whether a step that has no mark of its end holds something, and lacks no part of that.

    Any other fault is left for the reader to raise, so that no earlier step hides it.
    """
    weights = _weights_in(step)
    if not weights:
        return is_distributed_checkpoint(step.names()) or bool(step.subfolders())
    if missing_shard(weights) is not None:
        return False
    for name in weights:
        with reading(step.address_of(name)):
            if _is_cut_short(name, step.file(name)):
                return False
    return True


def _is_cut_short(name: str, file: File) -> bool:
    if SAFETENSORS.is_name(name):
        return safetensors.is_cut_short(file)
    return file.size == 0 or is_unfinished_archive(file)

"""Orbax's folders: a manager's root holds steps, and a step holds items.

In `run/100/params`, `run` is the root, `100` is a step and `params` is an item.
"""

from collections.abc import Mapping
from pathlib import Path

from ...._meta.errors import ReadError
from ...._meta.paths import join
from ...._meta.tree import as_tree
from ...source import ReadOptions, Source
from ...steps import FLAX_PREFIX, is_step_folder, prefix_of, series_in, several_models
from .arrays import OCDBT_MANIFEST
from .items import OrbaxItem, is_item, read_item, read_record
from .outline import TREE_FILE
from .paths import StorePath, file_at

_STEP_FILE = "_CHECKPOINT_METADATA"
_COMMIT_FILE = "commit_success.txt"
# It is in the name of a folder that Orbax is still writing.
_UNFINISHED = ".orbax-checkpoint-tmp"
_TREE_HANDLERS = ("PyTreeCheckpointHandler", "StandardCheckpointHandler", "PyTreeHandler")


def latest_step(root: StorePath) -> StorePath | None:
    """A manager's last finished step, or `None` if this is no manager's folder."""
    if is_item(root) or (root / _STEP_FILE).exists():
        return None
    folders = {folder.name: folder for folder in _folders_in(root)}
    checkpoints = []
    for name, folder in folders.items():
        if _UNFINISHED not in name and _is_checkpoint(folder):
            checkpoints.append(name)
    steps = series_in(filter(is_step_folder, checkpoints))
    if not steps:
        if any(map(_is_unfinished_step, folders)):
            raise ReadError("it holds no finished step")
        return None

    prefix = prefix_of(steps[0])
    items = []
    for name in checkpoints:
        if not is_step_folder(name) and is_item(folders[name]):
            items.append(name)
    if items and prefix not in ("", FLAX_PREFIX) and is_item(folders[steps[0]]):
        # Beside the item `actor`, `critic_1` and `critic_2` may be items as well as steps.
        raise several_models([*steps, *items])

    # A step that has lost its files counts too. Orbax would take it and fail, so reading an
    # earlier one in its place would hide the loss.
    numbered = [name for name in folders if is_step_folder(name) and prefix_of(name) == prefix]
    last_first = [folders[name] for name in series_in(numbered)]
    for index, step in enumerate(last_first):
        if not _awaits_commit(step, last_first[index + 1 :]) and _is_finished(step):
            return step
    raise ReadError("it holds no finished step")


def _awaits_commit(step: StorePath, earlier: list[StorePath]) -> bool:
    """Whether a step is being written in its place, where only its commit file ends it.

    Older releases wrote no such file on a disk, so the step before shows what to expect.
    """
    if (step / _COMMIT_FILE).exists():
        return False
    for before in earlier:
        if (before / _COMMIT_FILE).exists():
            return not isinstance(before, Path) or not _was_renamed(before)
        if _is_checkpoint(before) and _is_finished(before):
            break
    return False


def _was_renamed(step: Path) -> bool:
    """An item's commit file names the folder that the item was written in."""
    for file in step.glob(f"*/{_COMMIT_FILE}"):
        if _UNFINISHED.encode() in file_at(file).read_range(0, 2**13):
            return True
    return False


def read_folder(folder: StorePath, _: ReadOptions) -> Source | None:
    """The item or the step that the folder is, or `None` if it is neither."""
    if not _is_checkpoint(folder):
        return None
    return read_step(folder)


def read_step(folder: StorePath) -> Source:
    """An item, or a step. Several items make a dict of them."""
    if is_item(folder):
        # A step is renamed or marked only when all its items are finished.
        _require_finished(folder, folder.resolve().parent)
        return _source_of({"": read_item(folder)})
    children = _folders_in(folder)
    _require_finished(folder, *children)
    items = {child.name: child for child in children if is_item(child)}
    _require_listed_items(folder, items)
    for child in children:
        if child.name not in items and _holds_arrays(child):
            raise ReadError(f"the item {child.name!r} of {folder.name} has lost its {TREE_FILE}")
    if not items:
        raise ReadError(f"{folder.name} holds no item with a {TREE_FILE} file, so no arrays")
    return _source_of({name: read_item(item) for name, item in items.items()})


def _require_listed_items(step: StorePath, items: dict[str, StorePath]) -> None:
    """Refuses a step that lacks one of the items that its own record lists."""
    handlers = _record_of(step).get("item_handlers")
    if not isinstance(handlers, dict):
        return
    for name, handler in handlers.items():
        if str(handler).endswith(_TREE_HANDLERS):
            is_there = name in items
        else:
            is_there = (step / name).exists()
        if not is_there:
            raise ReadError(f"{step.name} has lost its item {name!r}; name one of those it has")


def _source_of(items: dict[str, OrbaxItem]) -> Source:
    if len(items) == 1:
        (item,) = items.values()
        return Source(item.tensors, as_tree(item.tree))
    tensors = []
    trees = {}
    for name, item in items.items():
        trees[name] = item.tree
        for tensor in item.tensors:
            tensors.append(tensor._replace(key=join(name, tensor.key)))
    return Source(tensors, as_tree(trees))


def _holds_arrays(folder: StorePath) -> bool:
    """Whether it has TensorStore's files: one OCDBT database, or a zarr folder for each array."""
    if (folder / OCDBT_MANIFEST).exists():
        return True
    for child in _folders_in(folder):
        if (child / ".zarray").exists() or (child / "zarr.json").exists():
            return True
    return False


def _folders_in(folder: StorePath) -> list[StorePath]:
    children = [child for child in folder.iterdir() if child.is_dir()]
    return sorted(children, key=lambda child: child.name)


def _is_checkpoint(folder: StorePath) -> bool:
    """Whether it is a step or an item."""
    if (folder / _STEP_FILE).exists() or is_item(folder):
        return True
    return any(map(is_item, _folders_in(folder)))


def _is_unfinished_step(name: str) -> bool:
    return _UNFINISHED in name and is_step_folder(name.partition(_UNFINISHED)[0])


def _record_of(folder: StorePath) -> Mapping[str, object]:
    if not (folder / _STEP_FILE).exists():
        return {}
    return read_record(folder / _STEP_FILE)


def _is_finished(folder: StorePath) -> bool:
    """Orbax renames a finished folder or, where it cannot rename, records the time."""
    if _UNFINISHED in folder.resolve().name:
        return False
    # Older releases record no time at all. Newer ones record null until they finish.
    return _record_of(folder).get("commit_timestamp_nsecs", 0) is not None


def _require_finished(*folders: StorePath) -> None:
    if not all(map(_is_finished, folders)):
        raise ReadError("its saving has not finished")

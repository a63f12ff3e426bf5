"""Orbax's folders: a manager's root holds steps, and a step holds items.

A path here is `pathlib`'s or, for an object store, that of `etils`.
"""

from typing import Any

from ...._meta.errors import ReadError
from ...._meta.paths import join
from ...._meta.tree import as_tree
from ...source import ReadOptions, Source
from ...steps import FLAX_PREFIX, is_step_folder, prefix_of, series_in, several
from .items import TREE_FILE, Item, is_item, read_item, read_record

_STEP_FILE = "_CHECKPOINT_METADATA"
_UNFINISHED = ".orbax-checkpoint-tmp"
_TREE_HANDLERS = ("PyTreeCheckpointHandler", "StandardCheckpointHandler", "PyTreeHandler")


def latest_step(root: Any) -> Any:
    """A manager's last finished step, or `None` if this is no manager's folder."""
    if is_item(root) or (root / _STEP_FILE).exists():
        return None
    folders = {child.name: child for child in _folders_in(root)}
    held = [name for name, x in folders.items() if _UNFINISHED not in name and _is_checkpoint(x)]
    steps = series_in(filter(is_step_folder, held))
    if not steps:
        if any(
            is_step_folder(name.partition(_UNFINISHED)[0])
            for name in folders
            if _UNFINISHED in name
        ):
            raise ReadError("it holds no finished step")
        return None
    # Orbax would take a later step that has lost its files too, and fail.
    prefix = prefix_of(steps[0])
    others = [name for name in held if not is_step_folder(name) and is_item(folders[name])]
    if others and prefix not in ("", FLAX_PREFIX) and is_item(folders[steps[0]]):
        # Beside `actor`, `critic_1` and `critic_2` may be items as well as steps.
        raise several([*steps, *others])
    for name in series_in(x for x in folders if is_step_folder(x) and prefix_of(x) == prefix):
        if _is_finished(folders[name]):
            return folders[name]
    raise ReadError("it holds no finished step")


def read_folder(folder: Any, _: ReadOptions) -> Source | None:
    return read_step(folder) if _is_checkpoint(folder) else None


def read_step(folder: Any) -> Source:
    """An item, or a step. Several items make a dict of them."""
    if is_item(folder):
        # A step is renamed or marked only when all its items are finished.
        _require_finished(folder, folder.resolve().parent)
        return _contents({"": read_item(folder)})
    children = _folders_in(folder)
    _require_finished(folder, *children)
    items = {child.name: child for child in children if is_item(child)}
    handlers = _record_of(folder).get("item_handlers")
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        is_tree = str(handler).endswith(_TREE_HANDLERS)
        if not (name in items if is_tree else (folder / name).exists()):
            raise ReadError(f"{folder.name} has lost its item {name!r}; name one of those it has")
    for child in children:
        if child.name not in items and _holds_arrays(child):
            raise ReadError(f"the item {child.name!r} of {folder.name} has lost its {TREE_FILE}")
    if not items:
        raise ReadError(f"{folder.name} holds no item with a {TREE_FILE} file, so no arrays")
    return _contents({name: read_item(item) for name, item in items.items()})


def _contents(items: dict[str, Item]) -> Source:
    if len(items) == 1:
        (item,) = items.values()
        return Source(item.stored, as_tree(item.tree))
    stored = [x._replace(key=join(name, x.key)) for name in items for x in items[name].stored]
    return Source(stored, as_tree({name: item.tree for name, item in items.items()}))


def _holds_arrays(folder: Any) -> bool:
    arrays = (x / name for x in _folders_in(folder) for name in (".zarray", "zarr.json"))
    return (folder / "manifest.ocdbt").exists() or any(file.exists() for file in arrays)


def _folders_in(folder: Any) -> list[Any]:
    return sorted((child for child in folder.iterdir() if child.is_dir()), key=lambda x: x.name)


def _is_checkpoint(folder: Any) -> bool:
    return (
        (folder / _STEP_FILE).exists() or is_item(folder) or any(map(is_item, _folders_in(folder)))
    )


def _record_of(folder: Any) -> dict[str, Any]:
    return read_record(folder / _STEP_FILE) if (folder / _STEP_FILE).exists() else {}


def _is_finished(folder: Any) -> bool:
    """Orbax renames a finished folder or, where it cannot rename, records the time."""
    if _UNFINISHED in folder.resolve().name:
        return False
    return _record_of(folder).get("commit_timestamp_nsecs", 0) is not None


def _require_finished(*folders: Any) -> None:
    if not all(map(_is_finished, folders)):
        raise ReadError("its saving has not finished")

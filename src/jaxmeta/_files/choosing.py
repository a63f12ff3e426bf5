"""Which model a folder stands for: the one that its own tool would take, or else none."""

import collections
from pathlib import Path

from .._meta.errors import ReadError
from .._meta.paths import as_strings, matches
from .opening import reading
from .orbax import folders as orbax
from .places.folder import Folder, require_no_signature
from .places.local import format_named, format_of
from .registry import FORMATS, Format
from .shards import SAVING, read_shards, read_with_shards, require_whole_set, set_of
from .steps import prefix_of, series_in, several, step_of
from .stored import Contents, Options

_INDEX = ".index.json"


def read_folder(folder: Folder, options: Options) -> Contents:
    names, path = folder.names(), folder.as_path()
    wanted = [x for x in FORMATS if options.signature is None or x.has_signatures]
    step = orbax.latest_step(path) if path and options.signature is None else None
    if step is not None:
        if exports := _files_of(FORMATS[0], names):
            raise several([step.name, *exports[:1]])
        return _read_latest(folder, [step.name], options)
    for format in wanted:
        if format.read_folder and path and (found := format.read_folder(path, options)) is not None:
            return found
        if files := _files_of(format, names):
            return _read_model(folder, format, files, options)
    require_no_signature(options)
    if isinstance(path, Path) and _step_files(folder):
        return _read_latest(folder, [], options)
    labels = (format.label for format in FORMATS if format.read_folder or format.in_folder)
    raise ReadError(f"the folder holds no model; expected {', '.join(labels)}")


def _step_files(folder: Folder) -> list[str]:
    """Flax once saved each step as a file with no suffix."""
    path = folder.as_path()
    named = [name for name in folder.names() if step_of(name) and not format_named(name)]
    known = (
        x for x in named if isinstance(path, Path) and (path / x).is_file() and format_of(path / x)
    )
    # A step that is damaged beyond telling is still a step, and no earlier one stands in for it.
    prefixes = set(map(prefix_of, known))
    return [name for name in named if prefix_of(name) in prefixes]


def _read_latest(folder: Folder, folders: list[str], options: Options) -> Contents:
    name = series_in([*folders, *_step_files(folder)])[0]
    if name not in folders:
        return folder.read(name, options)
    return orbax.read_step(folder.as_path() / name)


def _files_of(format: Format, names: list[str]) -> list[str]:
    """A format's files, and the indexes of such files."""
    globs = as_strings(format.in_folder or ())
    return [
        x for x in names if any(matches(glob, x.lower().removesuffix(_INDEX)) for glob in globs)
    ]


def _read_model(folder: Folder, format: Format, files: list[str], options: Options) -> Contents:
    indexes = [name for name in files if name.lower().endswith(_INDEX)]
    if usual := [name for name in files if name.removesuffix(_INDEX) == format.usual_name]:
        files, indexes = usual, [name for name in usual if name in indexes]
    if len(indexes) > 1:
        raise several(indexes)
    if indexes:
        single = indexes[0][: -len(_INDEX)]
        name = _index_or_single(folder, indexes[0], single) if single in files else indexes[0]
        with reading(folder.place(name)):
            return read_with_shards(folder, name, options)
    sets = collections.defaultdict(list)
    for name in files:
        sets[set_of(name)].append(name)
    if len(sets) > 1:
        raise several([names[0] for names in sets.values()])
    require_whole_set(files)
    if len(files) == 1 or format.reads_its_set:
        return folder.read(files[0], options)
    return read_shards(folder, files, options, {})


def _index_or_single(folder: Folder, index: str, single: str) -> str:
    """transformers leaves the index of a sharded model behind when it saves an unsharded one."""
    shards = set((folder.read(index, Options()).weight_map or {}).values())
    if single in shards or any(shard.startswith(SAVING) for shard in shards):
        return index
    if shards and all(map(folder.has, shards)):
        raise several([index, single])
    return single

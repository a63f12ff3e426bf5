"""Which model a folder stands for: the one that its own tool would take, or else none."""

import collections
import re

from .._meta.errors import ReadError
from .._meta.paths import as_strings, matches
from .errors import reading
from .formats.orbax import folders as orbax
from .formats.registry import FORMATS, Format
from .places.folder import Folder, require_no_signature
from .places.local import format_named, format_of
from .shards import SAVING, read_shards, read_with_shards, require_whole_set, set_of
from .source import ReadOptions, Source
from .steps import FLAX_PREFIX, is_step_folder, prefix_of, series_in, several, step_of

_INDEX = ".index.json"
# What transformers' Trainer keeps beside the weights.
_TRAINERS_OWN = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pth?|bin)"
)


def read_folder(folder: Folder, options: ReadOptions) -> Source:
    names = folder.names()
    if options.signature is not None:
        return _read_by_format(folder, names, [x for x in FORMATS if x.has_signatures], options)
    flax_steps = [x for x in names if prefix_of(x) == FLAX_PREFIX and not format_named(x)]
    if exports := _files_of(FORMATS[0], names):
        if steps := [*filter(is_step_folder, folder.marked_folders()), *flax_steps]:
            raise several([max(steps, key=lambda name: step_of(name) or ()), exports[0]])
        return _read_model(folder, FORMATS[0], exports, options)
    has_steps = not folder.is_remote or any(map(is_step_folder, folder.marked_folders()))
    path = folder.as_path() if has_steps else None
    if step := path and orbax.latest_step(path):
        if flax_steps and (name := series_in([step.name, *flax_steps])[0]) != step.name:
            return folder.read(name, options)
        return orbax.read_step(step)
    if flax_steps:
        return folder.read(series_in(flax_steps)[0], options)
    return _read_by_format(folder, names, FORMATS, options)


def _read_by_format(
    folder: Folder, names: list[str], formats: list[Format], options: ReadOptions
) -> Source:
    files = {format: found for format in formats if (found := _files_of(format, names))}
    usual = [x for x in files if x.usual_name in {name.removesuffix(_INDEX) for name in files[x]}]
    for format in formats:
        # A remote folder may have to be downloaded for this, which a model's own file spares.
        if format.read_folder and not (folder.is_remote and usual) and (path := folder.as_path()):
            contents = format.read_folder(path, options)
            if contents is not None:
                return contents
        if format in files and not (format.may_be_stray and usual and format not in usual):
            rivals = [x for x in files if x.may_be_stray] if format.may_be_stray else []
            if len(rivals) > 1 and not usual:
                raise several([files[x][0] for x in rivals])
            return _read_model(folder, format, files[format], options)
    require_no_signature(options)
    if steps := _step_files(folder, names):
        return folder.read(series_in(steps)[0], options)
    labels = (format.label for format in FORMATS if format.read_folder or format.in_folder)
    raise ReadError(f"the folder holds no model; expected {', '.join(labels)}")


def _step_files(folder: Folder, names: list[str]) -> list[str]:
    """Flax's steps under a prefix of the user's, which only their first bytes tell."""
    named = [name for name in names if step_of(name) and not format_named(name)]
    known = (
        x for x in named if not folder.is_remote and folder.has(x) and format_of(folder.place(x))
    )
    # A step that is damaged beyond telling is still a step, and no earlier one stands in for it.
    prefixes = set(map(prefix_of, known))
    return [name for name in named if prefix_of(name) in prefixes]


def _files_of(format: Format, names: list[str]) -> list[str]:
    """A format's files, and the indexes of such files."""
    globs = as_strings(format.in_folder or ())
    files = [
        x for x in names if any(matches(glob, x.lower().removesuffix(_INDEX)) for glob in globs)
    ]
    return [name for name in files if not _TRAINERS_OWN.fullmatch(name)]


def _read_model(folder: Folder, format: Format, files: list[str], options: ReadOptions) -> Source:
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
    shards = set((folder.read(index, ReadOptions()).weight_map or {}).values())
    if single in shards or any(shard.startswith(SAVING) for shard in shards):
        return index
    if shards and all(map(folder.has, shards)):
        raise several([index, single])
    return single

"""Picks the files in a folder that are the model, as the tool that wrote them would."""

import dataclasses
from typing import NamedTuple

from .._meta.errors import ReadError
from .candidates import (
    INDEX_SUFFIX,
    files_of,
    has_adapter,
    is_index,
    usual_among,
    without_side_files,
)
from .errors import reading
from .formats.orbax import folders as orbax
from .formats.registry import FORMATS, SAFETENSORS, Format, format_by_start, format_named
from .headers import (
    one_version_of,
    read_header,
    read_model,
    read_shards,
    require_no_signature,
    source_from,
)
from .journal import leftovers_in
from .layouts import no_model, several_files
from .places.folder import Folder
from .runs import last_finished_step
from .shards import (
    SAVING,
    ShardIndex,
    missing_shard,
    require_whole_set,
    shard_sets,
    without_shard_number,
)
from .source import ReadOptions, Source
from .steps import FLAX_PREFIX, is_step_folder, prefix_of, series_in, several_models, step_of


class Chosen(NamedTuple):
    """A source and the folder that its files are in, which is a `step` of a run if that is set."""

    source: Source
    folder: Folder
    step: str | None = None


def read_folder(folder: Folder, options: ReadOptions) -> Chosen:
    """The folder's own model or, if it has none, that in its last finished step's folder."""
    source = _read_own_model(folder, options)
    if source is not None:
        return Chosen(source, folder)
    last_step = last_finished_step(folder)
    if last_step is None:
        raise no_model(folder, folder.names())
    name, step = last_step
    with reading(folder.address_of(name)):
        source = _read_own_model(step, options)
        if source is None:
            raise no_model(step, step.names())
    return Chosen(source, step, name)


def _read_own_model(folder: Folder, options: ReadOptions) -> Source | None:
    """Safetensors come first, then Orbax's or Flax's last step, and then the other formats."""
    all_names = _settled_names(folder)
    if options.signature is not None:
        with_signatures = [format for format in FORMATS if format.has_signatures]
        return _read_first_format(folder, all_names, with_signatures, options)
    flax_steps = [name for name in all_names if _is_flax_step(name)]
    if exports := files_of(SAFETENSORS, all_names):
        steps = [*filter(is_step_folder, folder.marked_folders()), *flax_steps]
        if steps:
            raise several_models([max(steps, key=lambda name: step_of(name) or ()), exports[0]])
    elif (last_step := _read_last_step(folder, flax_steps, options)) is not None:
        return last_step
    names = without_side_files(all_names)
    source = _read_first_format(folder, names, FORMATS, options)
    if source is not None and has_adapter(all_names) and not has_adapter(names):
        return dataclasses.replace(source, has_adapter_beside=True)
    return source


def _settled_names(folder: Folder) -> list[str]:
    """Its names, less those that a save has not yet committed or removed, unless they are all."""
    names = folder.names()
    if leftovers := leftovers_in(folder, names):
        settled = [name for name in names if name not in leftovers]
        if any(files_of(format, settled) for format in FORMATS):
            return settled
    return names


def _is_flax_step(name: str) -> bool:
    return prefix_of(name) == FLAX_PREFIX and not format_named(name)


def _read_last_step(folder: Folder, flax_steps: list[str], options: ReadOptions) -> Source | None:
    """Orbax's steps are folders, and Flax's are files. One run may have changed between them."""
    orbax_step = None
    # `as_path` may have to download a remote folder, so that is spared where it has no steps.
    if not folder.is_remote or any(map(is_step_folder, folder.marked_folders())):
        path = folder.as_path()
        if path is not None:
            orbax_step = orbax.latest_step(path)
    if orbax_step is None:
        return read_model(folder, series_in(flax_steps)[0], options) if flax_steps else None
    last = series_in([orbax_step.name, *flax_steps])[0]
    if last == orbax_step.name:
        return orbax.read_step(orbax_step)
    return read_model(folder, last, options)


def _read_first_format(
    folder: Folder, names: list[str], formats: list[Format], options: ReadOptions
) -> Source | None:
    files: dict[Format, list[str]] = {}
    for format in formats:
        if found := files_of(format, names):
            files[format] = found
    with_usual_name = [format for format in files if usual_among(format, files[format])]
    # A file with a usual name is the model, and spares downloading the folders beside it.
    tries_folders = not (folder.is_remote and with_usual_name)

    for format in formats:
        if format.read_folder and tries_folders and (path := folder.as_path()):
            source = format.read_folder(path, options)
            if source is not None:
                return source
        if format not in files:
            continue
        if format.may_be_stray and format not in with_usual_name:
            if with_usual_name:
                continue
            rivals = [files[other][0] for other in files if other.may_be_stray]
            if len(rivals) > 1:
                raise several_models(rivals)
        return _read_one_model(folder, format, files[format], options)

    require_no_signature(options)
    if steps := _steps_with_other_prefixes(folder, names):
        return read_model(folder, series_in(steps)[0], options)
    return None


def _steps_with_other_prefixes(folder: Folder, names: list[str]) -> list[str]:
    """Flax's steps under a prefix that the user chose, which only their first bytes give away."""
    if folder.is_remote:
        return []
    numbered = [name for name in names if step_of(name) and not format_named(name)]
    prefixes = set()
    for name in numbered:
        if folder.has(name) and format_by_start(folder.file(name)):
            prefixes.add(prefix_of(name))
    # A step whose start is damaged counts too, so that no earlier step is loaded in its place.
    return [name for name in numbered if prefix_of(name) in prefixes]


def _read_one_model(
    folder: Folder, format: Format, files: list[str], options: ReadOptions
) -> Source:
    """The model that these files of one format make up. If they are several, it is an error."""
    chosen = usual_among(format, files) or files
    indexes = list(filter(is_index, chosen))
    if len(indexes) > 1:
        raise several_models(indexes)
    if indexes:
        (index,) = indexes
        with one_version_of(folder, index):
            found = read_header(folder, index, options)
            listed = found.shards if isinstance(found, ShardIndex) else []
            chosen = _successors_of(folder, index, listed, files)
            if not chosen:
                with reading(folder.address_of(index)):
                    return source_from(folder, found, options)
    sets = shard_sets(chosen)
    if len(sets) > 1:
        raise several_files([names[0] for names in sets], folder.names())
    require_whole_set(chosen)
    if len(chosen) == 1 or format.reads_its_set:
        return read_model(folder, chosen[0], options)
    return read_shards(folder, chosen, options, weight_map={})


def _successors_of(folder: Folder, index: str, listed: list[str], files: list[str]) -> list[str]:
    """What has replaced a stale `x.index.json`, if anything: a file `x`, or whole shards of `x`.

    transformers leaves the index of a sharded model behind when it saves an unsharded one, and
    tools that convert a model copy the index along with the config.
    """
    single = index[: -len(INDEX_SUFFIX)]
    shards = [name for name in files if name != single and without_shard_number(name) == single]
    whole_sets = [names for names in shard_sets(shards) if missing_shard(names) is None]
    if single not in files and not whole_sets:
        return []
    if single in listed or any(shard.startswith(SAVING) for shard in listed):
        return []
    missing = [shard for shard in listed if shard not in files and not folder.has(shard)]
    if single in files:
        if listed and not missing:
            raise several_models([index, single])
        return [single]
    if not missing or any(names[0] in listed for names in whole_sets):
        return []
    if missing == listed and len(whole_sets) == 1:
        return whole_sets[0]
    # The index's shards may be the newer ones, and still on their way.
    raise ReadError(
        f"the shard {missing[0]} is missing, which {index} lists; if the model is "
        f"{whole_sets[0][0]} and its set, which is whole, remove the index and all other shards"
    )

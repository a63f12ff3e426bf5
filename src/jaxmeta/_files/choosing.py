"""Picks the files in a folder that are the model, as the tool that wrote them would."""

import collections
import re

from .._meta.errors import ReadError
from .errors import reading
from .formats.orbax import folders as orbax
from .formats.registry import FORMATS, SAFETENSORS, Format, format_named, format_of
from .headers import read_header, read_model, read_shards, require_no_signature
from .places.folder import Folder
from .shards import SAVING, ShardIndex, require_whole_set, shard_group_of
from .source import ReadOptions, Source
from .steps import FLAX_PREFIX, is_step_folder, prefix_of, series_in, several_models, step_of

_INDEX_SUFFIX = ".index.json"
# What transformers' Trainer keeps beside the weights.
_TRAINERS_OWN = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pth?|bin)"
)


def read_folder(folder: Folder, options: ReadOptions) -> Source:
    """Safetensors come first, then the last step of a run, and then the other formats in order."""
    names = folder.names()
    if options.signature is not None:
        with_signatures = [format for format in FORMATS if format.has_signatures]
        return _read_first_format(folder, names, with_signatures, options)
    flax_steps = [name for name in names if _is_flax_step(name)]
    if safetensors_files := _files_of(SAFETENSORS, names):
        steps = [*filter(is_step_folder, folder.marked_folders()), *flax_steps]
        if steps:
            raise several_models(
                [max(steps, key=lambda name: step_of(name) or ()), safetensors_files[0]]
            )
        return _read_one_model(folder, SAFETENSORS, safetensors_files, options)
    last_step = _read_last_step(folder, flax_steps, options)
    if last_step is not None:
        return last_step
    return _read_first_format(folder, names, FORMATS, options)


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
) -> Source:
    files: dict[Format, list[str]] = {}
    for format in formats:
        if found := _files_of(format, names):
            files[format] = found
    with_usual_name = [format for format in files if _usual_among(format, files[format])]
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
    labels = [format.label for format in FORMATS if format.read_folder or format.counts_in_folder]
    raise ReadError(f"the folder holds no model; expected {', '.join(labels)}")


def _steps_with_other_prefixes(folder: Folder, names: list[str]) -> list[str]:
    """Flax's steps under a prefix that the user chose, which only their first bytes give away."""
    if folder.is_remote:
        return []
    numbered = [name for name in names if step_of(name) and not format_named(name)]
    prefixes = set()
    for name in numbered:
        if folder.has(name) and format_of(folder.local_path(name)):
            prefixes.add(prefix_of(name))
    # A step whose start is damaged counts too, so that no earlier step is loaded in its place.
    return [name for name in numbered if prefix_of(name) in prefixes]


def _files_of(format: Format, names: list[str]) -> list[str]:
    """A format's files among these, and the indexes of such files."""
    if not format.counts_in_folder:
        return []
    files = []
    for name in names:
        is_of_format = format.is_name(name.lower().removesuffix(_INDEX_SUFFIX))
        if is_of_format and not _TRAINERS_OWN.fullmatch(name):
            files.append(name)
    return files


def _usual_among(format: Format, files: list[str]) -> list[str]:
    """The file that has the format's usual name, and its index."""
    return [name for name in files if name.removesuffix(_INDEX_SUFFIX) == format.usual_name]


def _read_one_model(
    folder: Folder, format: Format, files: list[str], options: ReadOptions
) -> Source:
    """The model that these files of one format make up. If they are several, it is an error."""
    files = _usual_among(format, files) or files
    indexes = [name for name in files if name.lower().endswith(_INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise several_models(indexes)
    if indexes:
        name = _index_or_single(folder, indexes[0], files)
        with reading(folder.address_of(name)):
            return read_model(folder, name, options)
    sets = collections.defaultdict(list)
    for name in files:
        sets[shard_group_of(name)].append(name)
    if len(sets) > 1:
        raise several_models([names[0] for names in sets.values()])
    require_whole_set(files)
    if len(files) == 1 or format.reads_its_set:
        return read_model(folder, files[0], options)
    return read_shards(folder, files, options, weight_map={})


def _index_or_single(folder: Folder, index: str, files: list[str]) -> str:
    """Which is current, if `x.index.json` has a file `x` beside it.

    transformers leaves the index of a sharded model behind when it saves an unsharded one.
    """
    single = index[: -len(_INDEX_SUFFIX)]
    if single not in files:
        return index
    found = read_header(folder, index, ReadOptions())
    shards = found.shards if isinstance(found, ShardIndex) else []
    if single in shards or any(shard.startswith(SAVING) for shard in shards):
        return index
    if shards and all(map(folder.has, shards)):
        raise several_models([index, single])
    return single

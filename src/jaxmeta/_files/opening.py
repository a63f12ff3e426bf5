"""The open stage: from a path to the `Source` of the model that is there. No weight is read."""

import dataclasses
import functools
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._meta.errors import ReadError
from .candidates import ADAPTER_FILES
from .choosing import Chosen, read_folder
from .errors import reading
from .file import require_content, require_path
from .formats.json.schema import MAX_LENGTH
from .headers import read_model
from .places.folder import Folder, OutOfReachError
from .places.registry import locate
from .places.web import without_query
from .runs import last_finished_step
from .source import ReadOptions, Source

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = "PathLike | Sequence[Paths] | Mapping[str, Paths]"
AdapterOption: TypeAlias = PathLike | Sequence[PathLike] | None

_NO_OPTIONS = ReadOptions()
_ADAPTER_CONFIG = "adapter_config.json"


class Opened(NamedTuple):
    """A source, the folder that its files are in, and the file that the path named, if any."""

    source: Source
    folder: Folder
    name: str | None


def paths_in(source: object) -> dict[str | None, PathLike] | None:
    """The paths of a source by their keys, or `None` if it is anything but paths.

    A path by itself has the key `None`. `{"a": [x, y]}` has the keys `a.0` and `a.1`.
    """
    if isinstance(source, str | os.PathLike):
        return {None: source}
    if not isinstance(source, dict | list | tuple) or not source:
        return None
    paths: dict[str | None, PathLike] = {}
    for key, child in source.items() if isinstance(source, dict) else enumerate(source):
        inner_paths = paths_in(child)
        if inner_paths is None:
            return None
        for inner_key, path in inner_paths.items():
            whole_key = str(key) if inner_key is None else f"{key}.{inner_key}"
            if whole_key in paths:
                raise ReadError(f"two sources have the key {whole_key!r}")
            paths[whole_key] = path
    return paths


def open_path(path: PathLike, options: ReadOptions = _NO_OPTIONS) -> Source:
    return open_in_place(path, options).source


def open_in_place(path: PathLike, options: ReadOptions = _NO_OPTIONS) -> Opened:
    def read(folder: Folder, name: str | None) -> Chosen:
        if name is None:
            return read_folder(folder, options)
        return Chosen(read_model(folder, name, options), folder)

    return _open(path, read)


def open_adapters(adapter: AdapterOption) -> list[Source]:
    if adapter is None:
        return []
    if isinstance(adapter, str | os.PathLike):
        return [_open(adapter, _read_adapter).source]
    if not isinstance(adapter, Sequence) or isinstance(adapter, bytes):
        raise TypeError(f"adapter is a path or a list of paths, found {type(adapter).__name__}")
    return [_open(path, _read_adapter).source for path in adapter]


def _read_adapter(folder: Folder, name: str | None) -> Chosen:
    """A folder stands for the file that peft would open, even if a model lies beside it."""
    step = None
    if name in (None, _ADAPTER_CONFIG):
        name = _adapter_in(folder)
    if name is None and (last_step := last_finished_step(folder)):
        step, folder = last_step
        name = _adapter_in(folder)
    if name is None:
        holder = step or "the folder"
        raise ReadError(f"{holder} holds no adapter; expected {' or '.join(ADAPTER_FILES)}")
    return Chosen(read_model(folder, name, _NO_OPTIONS), folder, step)


def _adapter_in(folder: Folder) -> str | None:
    return next(filter(folder.has, ADAPTER_FILES), None)


def _open(path: PathLike, read: Callable[[Folder, str | None], Chosen]) -> Opened:
    require_path(path)
    address = os.fspath(path)
    with reading(without_query(address)):
        if "\0" in address:
            raise ReadError("a path cannot hold a null character")
        folder, name = locate(address)
        try:
            source, folder, step = read(folder, name)
        except OutOfReachError as error:
            raise ReadError(str(error)) from None
    address = without_query(address)
    if step is not None:
        address = posixpath.join(address, step)
    read_beside = functools.partial(_read_small_file, folder)
    source = dataclasses.replace(source, address=address, read_beside=read_beside)
    return Opened(source, folder, name)


def _read_small_file(folder: Folder, name: str) -> bytes | None:
    with reading(folder.address_of(name)):
        if not folder.has(name):
            return None
        try:
            file = folder.file(name)
        except OutOfReachError as error:
            raise ReadError(str(error)) from None
        require_content(file, MAX_LENGTH)
        return file.read_range(0, file.size)

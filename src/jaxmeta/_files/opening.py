"""The open stage: from a path to the `Source` of the model that is there. No weight is read."""

import dataclasses
import functools
import os

from .._meta.errors import ReadError
from .choosing import read_folder
from .errors import reading
from .file import require_content, require_path
from .formats.json.schema import MAX_LENGTH
from .headers import read_model
from .places.folder import Folder, OutOfReachError
from .places.registry import locate
from .source import ReadOptions, Source

_NO_OPTIONS = ReadOptions()


def open_path(path: str | os.PathLike[str], options: ReadOptions = _NO_OPTIONS) -> Source:
    require_path(path)
    address = os.fspath(path)
    with reading(path):
        if "\0" in address:
            raise ReadError("a path cannot hold a null character")
        folder, name = locate(address)
        try:
            if name is None:
                source = read_folder(folder, options)
            else:
                source = read_model(folder, name, options)
        except OutOfReachError as error:
            raise ReadError(str(error)) from None
    read_beside = functools.partial(_read_small_file, folder)
    return dataclasses.replace(source, address=address, read_beside=read_beside)


def _read_small_file(folder: Folder, name: str) -> bytes | None:
    with reading(folder.address_of(name)):
        if not folder.has(name):
            return None
        try:
            file = folder.file(name)
        except OutOfReachError as error:
            raise ReadError(str(error)) from None
        require_content(file, MAX_LENGTH)
        return file.read_start(file.size)

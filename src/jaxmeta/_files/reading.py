"""`read` and `read_graph`: telling a path's format, and handing it to that format's reader."""

import os
import re
from pathlib import Path

from .._meta.errors import ReadError
from .._meta.graph import GraphMeta
from .._meta.paths import matches
from .._meta.tree import TreeMeta
from .opening import as_path, only_one, reading, require_file, visible_names
from .registry import FORMATS, Format
from .stored import Contents, Options

_PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
# `Path` turns the two slashes into one.
_URL = re.compile(r"(\w+)://?(.*)", re.DOTALL)
_NO_OPTIONS = Options()


def read(path: str | os.PathLike[str]) -> TreeMeta:
    """The metas of a checkpoint's tensors, without its weights.

    Args:
        path: safetensors (a file, an index, a folder or `hf://org/model`), Orbax (an item, a step
            or a manager's root), `.npy`, `.npz`, a graph's constants or jaxmeta's JSON.

    Returns:
        A `TreeMeta`. Dots in a name part its path, and `name` keeps the file's spelling.

    Raises:
        ReadError: The file is absent, damaged, unfinished, of no known format or past a limit.
        MetaError: The format needs an extra that is not installed.

    >>> np.savez("model.npz", **{"h.0.w": np.ones((2, 3), "int32")})
    >>> print(jm.read("model.npz")["h/0/w"])
    h.0.w: int32[2,3]
    """
    with reading(path):
        return whole_contents(path).tree()


def read_graph(path: str | os.PathLike[str], *, signature: str | None = None) -> GraphMeta:
    """The graph in a model's file. Nothing runs, and no external weights are opened.

    Args:
        path: An `.onnx` file, a frozen TensorFlow `.pb`, a SavedModel or jaxmeta's JSON.
        signature: Which of a SavedModel's signatures to read.

    Returns:
        A `GraphMeta`.

    Raises:
        ReadError: The file is absent or damaged, or holds no graph or no such signature.
        MetaError: The format needs an extra that is not installed.

    >>> with open("graph.json", "w") as file:
    ...     print(jm.to_json(jm.trace(jnp.sin, jm.TensorMeta((2,), "float32"))), file=file)
    >>> jm.read_graph("graph.json").operations[0].type
    'sin'
    """
    with reading(path):
        graph = whole_contents(path, Options(signature, needs_graph=True)).structure
        if not isinstance(graph, GraphMeta):
            raise ReadError("it holds tensors, and no graph")
    return graph


def whole_contents(path: str | os.PathLike[str], options: Options = _NO_OPTIONS) -> Contents:
    """`contents_of`, if every tensor can be described."""
    contents = contents_of(path, options)
    for reason in contents.out_of_reach.values():
        with reading(path):
            raise ReadError(reason)
    return contents


def contents_of(path: str | os.PathLike[str], options: Options = _NO_OPTIONS) -> Contents:
    place = as_path(path)
    with reading(path):
        url = _URL.fullmatch(os.fspath(path))
        for format in FORMATS if url else ():
            if url and format.read_url and format.scheme == url[1]:
                _require_options(format, options)
                return format.read_url(url[2], options)
        if "://" in os.fspath(path) or "\0" in str(place):
            urls = " or ".join(format.label for format in FORMATS if format.scheme)
            raise ReadError(f"expected a local path, or {urls}")
        return _read_folder(place, options) if place.is_dir() else _read_file(place, options)


def _require_options(format: Format | None, options: Options) -> None:
    if options.signature is not None and not (format and format.has_signatures):
        raise ReadError("only a SavedModel has signatures")


def _read_folder(folder: Path, options: Options) -> Contents:
    for format in FORMATS:
        if options.signature is not None and not format.has_signatures:
            continue
        if format.read_folder and (contents := format.read_folder(folder, options)) is not None:
            return contents
        if format.in_folder and (names := visible_names(folder, format.in_folder)):
            file = folder / only_one(names)
            with reading(file):
                return _read_file(file, options)
    _require_options(None, options)
    labels = (format.label for format in FORMATS if format.read_folder or format.in_folder)
    raise ReadError(f"the folder holds no model; expected {', '.join(labels)}")


def _read_file(file: Path, options: Options) -> Contents:
    name = file.name.lower()
    format = next((f for f in FORMATS if any(matches(glob, name) for glob in f.names)), None)
    require_file(file, format.max_bytes if format else None)
    _require_options(format, options)
    if format and format.read_file:
        return format.read_file(file, options)
    pickled = "it may be a pickle, which is never opened; " if name.endswith(_PICKLES) else ""
    raise ReadError(f"unknown format: {pickled}expected {', '.join(f.label for f in FORMATS)}")

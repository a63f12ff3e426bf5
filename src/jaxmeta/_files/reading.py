"""`read` and `read_graph`: from a path to its place, and to the model that is there."""

import os
import re

from .._meta.errors import ReadError
from .._meta.graph import GraphMeta
from .._meta.tree import TreeMeta
from .choosing import read_folder
from .encodings.registry import derive
from .errors import reading
from .opening import as_path
from .places import hub, remote
from .places.folder import Folder, OutOfReachError
from .places.local import LocalFolder, format_named
from .shards import read_with_shards
from .source import ReadOptions, Source

# `Path` turns the two slashes into one.
_HUB = re.compile(r"hf://?(.*)", re.DOTALL)
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
_NO_OPTIONS = ReadOptions()


def read(path: str | os.PathLike[str]) -> TreeMeta:
    """The metas of a checkpoint's tensors, without its weights.

    Args:
        path: A file, an index of shards or a folder, here, at `hf://org/model` or at an fsspec URL.
            The formats are safetensors, Orbax, PyTorch, GGUF, Flax's msgpack, `.npy`, `.npz`, a
            graph's constants and jaxmeta's JSON.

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
        graph = whole_contents(path, ReadOptions(signature, needs_graph=True)).structure
        if not isinstance(graph, GraphMeta):
            raise ReadError("it holds tensors, and no graph")
    return graph


def whole_contents(path: str | os.PathLike[str], options: ReadOptions = _NO_OPTIONS) -> Source:
    """`contents_of`, if every tensor can be described."""
    contents = contents_of(path, options)
    for reason in contents.out_of_reach.values():
        with reading(path):
            raise ReadError(reason)
    return contents


def contents_of(path: str | os.PathLike[str], options: ReadOptions = _NO_OPTIONS) -> Source:
    place, text = as_path(path), os.fspath(path)
    with reading(path):
        if "\0" in text:
            raise ReadError("a path cannot hold a null character")
        folder: Folder
        if address := _HUB.fullmatch(text):
            folder, name = hub.locate(address[1])
        elif "://" in text:
            folder, name = remote.locate(text)
        elif place.is_dir():
            folder, name = LocalFolder(place), None
        elif _HUB_NAME.fullmatch(text) and not (place.parent.exists() or format_named(place.name)):
            raise FileNotFoundError(f"No such file or directory; on the hub, it is hf://{text}")
        else:
            folder, name = LocalFolder(place.parent), place.name
        try:
            return derive(
                read_folder(folder, options)
                if name is None
                else read_with_shards(folder, name, options)
            )
        except OutOfReachError as error:
            raise ReadError(str(error)) from None

"""`read` and `read_graph`: the first two stages of loading, shown as metas."""

import os

from .._meta.errors import ReadError, unreadable
from .._meta.graph import GraphMeta
from .._meta.tree import TreeMeta
from .encodings.registry import derive
from .errors import reading
from .opening import open_path
from .source import ReadOptions, Source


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
        return whole_source(path, ReadOptions()).tree()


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
        graph = whole_source(path, ReadOptions(signature, needs_graph=True)).structure
        if not isinstance(graph, GraphMeta):
            raise ReadError("it holds tensors, and no graph")
    return graph


def whole_source(path: str | os.PathLike[str], options: ReadOptions) -> Source:
    """The source at a path, if every one of its tensors can be described."""
    source = derive(open_path(path, options))
    if source.out_of_reach:
        raise unreadable(path, next(iter(source.out_of_reach.values())))
    return source

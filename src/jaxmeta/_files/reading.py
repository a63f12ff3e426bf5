"""`read` and `read_graph`: the first two stages of loading, shown as metas."""

from typing import Literal, overload

from .._meta.errors import ReadError, unreadable
from .._meta.graph import GraphMeta
from .._meta.tree import TreeMeta
from .deriving import ALONE, derive, warn_of_unused_adapters
from .errors import reading
from .opening import AdapterOption, PathLike, Paths, open_adapters, open_path, paths_in
from .source import ReadOptions, Source


@overload
def read(
    path: Paths,
    *,
    decode: bool = False,
    adapter: AdapterOption = None,
    metadata: Literal[False] = False,
) -> TreeMeta: ...
@overload
def read(
    path: Paths, *, decode: bool = False, adapter: AdapterOption = None, metadata: Literal[True]
) -> tuple[TreeMeta, dict[str, str]]: ...
def read(
    path: Paths, *, decode: bool = False, adapter: AdapterOption = None, metadata: bool = False
) -> TreeMeta | tuple[TreeMeta, dict[str, str]]:
    """The metas of a checkpoint's tensors, without its weights.

    Args:
        path: A file, an index of shards or a folder, here, at `hf://org/model` or at an fsspec URL.
            The formats are safetensors, Orbax, PyTorch, GGUF, Flax's msgpack, `.npy`, `.npz`, a
            graph's constants and jaxmeta's JSON. A list or dict of paths has each under its key.
        decode: Whether a quantized or weight-normed weight is one tensor of floats, in place of
            the tensors that it is stored as.
        adapter: A PEFT LoRA adapter to merge, or a list of them. It may add or resize tensors.
        metadata: Whether to give the text in the headers of safetensors too, as `save` takes it.

    Returns:
        A `TreeMeta`. Dots in a name part its path, and `name` keeps the file's spelling. With
        `metadata=True`, a pair of that and a dict, which is empty for other formats.

    Raises:
        ReadError: The file is absent, damaged, unfinished, of no known format or past a limit. Or
            it cannot be decoded, or an adapter does not fit it.
        MetaError: The format needs an extra that is not installed.

    >>> np.savez("model.npz", **{"h.0.w": np.ones((2, 3), "int32")})
    >>> print(jm.read("model.npz")["h/0/w"])
    h.0.w: int32[2,3]
    """
    if not isinstance(decode, bool | None):
        raise TypeError(f"decode is a bool, found {decode!r}")
    if not isinstance(metadata, bool):
        raise TypeError(f"metadata is a bool, found {metadata!r}")
    paths = paths_in(path)
    if paths is None:
        raise TypeError(
            f"a path is a str or a Path, or a list or dict of those, found {type(path).__name__}"
        )
    opened = {key: open_path(one_path) for key, one_path in paths.items()}
    if adapter is None:
        warn_of_unused_adapters(opened)
    source = _whole(derive(opened, open_adapters(adapter), decode=bool(decode)))
    with reading(source.address):
        tree = source.tree()
    if metadata:
        return tree, dict(source.metadata)
    return tree


def read_graph(path: PathLike, *, signature: str | None = None) -> GraphMeta:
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


def whole_source(path: PathLike, options: ReadOptions, *, decode: bool = False) -> Source:
    """The source at a path, if every one of its tensors can be described."""
    return _whole(derive({ALONE: open_path(path, options)}, (), decode=decode))


def _whole(source: Source) -> Source:
    if source.out_of_reach:
        raise unreadable(source.address, next(iter(source.out_of_reach.values())))
    return source

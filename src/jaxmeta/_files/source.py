"""`Source`: named tensors, each with a meta and a way to read a box of it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from .._meta.dtypes import DType
from .._meta.errors import MetaError
from .._meta.graph import GraphMeta
from .._meta.host import HostArray
from .._meta.notes import TensorNote, with_note
from .._meta.placement import Box
from .._meta.tensor import TensorMeta, known_dtype
from .._meta.tree import TreeMeta
from .nesting import nest

# `read(box, out)` fills `out` with that box of a tensor. `out` is row-major, and has the box's
# shape and the tensor's `read_dtype`.
ReadBox: TypeAlias = Callable[[Box, HostArray], None]


class Access(NamedTuple):
    """How a tensor is best read, which the schedule goes by.

    `is_sequential`: opening it is costly, so one thread reads all its boxes, in order.
    `is_remote`: each read is a request, so reads are few and large, and many are made at once.
    `downloads`: each brings one of its files to this machine, as opening it otherwise would.
    """

    is_sequential: bool = False
    is_remote: bool = False
    downloads: frozenset[Callable[[], object]] = frozenset()


RANDOM, SEQUENTIAL, REMOTE = Access(), Access(is_sequential=True), Access(is_remote=True)


class TensorData(Protocol):
    """Where a tensor's values are. Several threads may each have it open."""

    @property
    def access(self) -> Access: ...

    def open(self) -> AbstractContextManager[ReadBox]: ...


class StoredTensor(NamedTuple):
    """`key` is the file's own name for the tensor. Without `data`, it is only described.

    `encoding` is set where the file itself says that the elements are a weight in packed form,
    as GGUF does with `"Q8_0"`. The derive stage puts the weight in the place of such a tensor.
    `computed_in` is set for a weight that is worked out in a wider dtype than its meta shows.
    `key_impl` is set where the file says that the elements are PRNG keys, as in `"rbg"`.
    `note` is set where `save` wrote one in the header.
    """

    key: str
    meta: TensorMeta
    data: TensorData | None = None
    encoding: str | None = None
    computed_in: DType | None = None
    key_impl: str | None = None
    note: TensorNote | None = None

    @property
    def read_dtype(self) -> DType:
        """The dtype of the arrays that `data` fills."""
        return known_dtype(self.meta) if self.computed_in is None else self.computed_in

    def open(self) -> AbstractContextManager[ReadBox]:
        if self.data is None:
            raise MetaError(f"{self.key!r} is only described, and has no values")
        return self.data.open()


def _no_file(name: str) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors of a checkpoint, or of a tree of arrays.

    Attributes:
        tensors: No two have the same key.
        structure: The tree or the graph, for a format that has more of one than the keys tell.
        out_of_reach: For each tensor that an index lists in a shard that cannot be fetched now,
            the reason. Such a tensor is among `tensors`, with an unknown shape and dtype.
        address: The user's path, or its chosen step's, for messages. Arrays in memory have none.
        read_beside: Gives the bytes of a small file beside the weights, such as `config.json`, or
            `None` if there is no such file. An encoding takes its settings from there.
        has_adapter_beside: Whether its folder also holds an adapter, which it does not include.
        unscaled: The `quant_method` of each weight that is quantized and has no scale among
            `tensors`, as in one shard of several.
        untied_head: The key of a head that was the embedding until an adapter changed one of them.
        flags: Python's bools, by name. They are no tensors.
        metadata: The text in the files' headers, without jaxmeta's own notes.
    """

    tensors: Sequence[StoredTensor]
    structure: TreeMeta | GraphMeta | None = None
    out_of_reach: Mapping[str, str] = dataclasses.field(default_factory=dict)
    address: str | None = None
    read_beside: Callable[[str], bytes | None] = _no_file
    has_adapter_beside: bool = False
    unscaled: Mapping[str, str] = dataclasses.field(default_factory=dict)
    untied_head: str | None = None
    flags: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def described(cls, structure: TreeMeta | GraphMeta) -> "Source":
        """A source that has the metas of a tree, or of a graph's constants, and no values."""
        tree = structure.constants if isinstance(structure, GraphMeta) else structure
        return cls([StoredTensor(path, meta) for path, meta in tree.items()], structure)

    def tree(self) -> TreeMeta:
        if isinstance(self.structure, TreeMeta):
            return self.structure
        return nest((tensor.key, with_note(tensor.meta, tensor.note)) for tensor in self.tensors)


def _do_nothing(name: str) -> None:
    pass


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What a caller may ask of a format.

    Attributes:
        signature: Which of a SavedModel's signatures to read.
        progress: Goes through the names of a model's files, and may show how far it is.
        fetch_beside: Makes a file that the model refers to appear beside it, if the model itself
            had to be downloaded.
        needs_graph: Whether it is an error that a file's tensors can be listed, but not its graph.
    """

    signature: str | None = None
    progress: Callable[[Sequence[str]], Iterable[str]] = iter
    fetch_beside: Callable[[str], None] = _do_nothing
    needs_graph: bool = False

"""What every format gives: for each tensor a key, a meta and a way to read part of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeAlias

from .._meta.graph import GraphMeta
from .._meta.host import HostArray
from .._meta.placement import Box
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta
from .nesting import nest

# It fills a row-major array, of the box's shape and the meta's dtype, with that part of a tensor.
ReadPart: TypeAlias = Callable[[Box, HostArray], None]


class Data(Protocol):
    """Where a tensor's values are. Several threads may each have it open.

    It may also say that it `is_sequential`, if its parts are best read in order after one `open`,
    and that it `is_remote`, if a read mostly waits.
    """

    def open(self) -> AbstractContextManager[ReadPart]: ...


class Stored(NamedTuple):
    """`key` is the file's own name for the tensor. Without `data`, it is only described."""

    key: str
    meta: TensorMeta
    data: Data | None = None


class Contents(NamedTuple):
    """A file's tensors. `structure` is for a format that has more of it than their keys tell.

    `out_of_reach` says, by key, why a tensor that is known to exist cannot even be described.
    An index has only a `weight_map`, which gives the file beside it that holds each tensor.
    """

    stored: Sequence[Stored]
    structure: TreeMeta | GraphMeta | None = None
    out_of_reach: Mapping[str, str] = MappingProxyType({})
    weight_map: Mapping[str, str] | None = None

    @classmethod
    def described(cls, structure: TreeMeta | GraphMeta) -> "Contents":
        tree = structure.constants if isinstance(structure, GraphMeta) else structure
        return cls([Stored(path, meta) for path, meta in tree.items()], structure)

    def tree(self) -> TreeMeta:
        if isinstance(self.structure, TreeMeta):
            return self.structure
        return nest((entry.key, entry.meta) for entry in self.stored)


class Options(NamedTuple):
    """What a caller may ask of a format. `progress` goes through the names of a model's files.

    With `needs_graph`, a format whose tensors can be listed without its graph says why it has none.
    """

    signature: str | None = None
    progress: Callable[[Sequence[str]], Iterable[str]] = iter
    # Has a file that lies beside this one downloaded, if the folder is a remote one's copy.
    fetch_beside: Callable[[str], object] = id
    needs_graph: bool = False

"""Arrays that are in memory, from any library, as a source to load from or as a model to save."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from .._build.casting import cast_checked
from .._files.source import Access, ReadBox, StoredTensor
from .._meta.arrays import has_values, is_concrete, is_number, is_tensor, is_torch, require_alive
from .._meta.dtypes import traits
from .._meta.errors import MetaError
from .._meta.flat import FlatTree
from .._meta.host import HostArray, fetch
from .._meta.paths import flatten_with_paths
from .._meta.placement import Box, box_of, require_whole_values
from .._meta.spellings import key_as_source
from .._meta.tensor import TensorMeta, meta_of
from .._meta.tree import flat_view
from .._meta.value import is_value
from .matching.dtypes import as_stored
from .rules.templates import as_path

# A Python number keeps all its digits in a file, and comes back from one as a Python number.
NUMBERS = {
    kind: TensorMeta((), dtype, weak_type=True)
    for kind, dtype in ((int, "int64"), (float, "float64"), (complex, "complex64"))
}


def view_with_numbers(tree: Any, entries: Iterable[StoredTensor] = ()) -> FlatTree:
    """The flat view, with `NUMBERS` for Python's. One that is carried counts if it is stored."""
    flat = flat_view(tree)
    paths, values, _ = flatten_with_paths(tree, is_value)
    numbers = {path: x for path, x in zip(paths, values, strict=True) if is_number(x)}
    if carried := [x for x in zip(flat.leaf_paths, flat.leaves, strict=True) if is_number(x[1])]:
        stored = {as_path(entry.key) for entry in entries}
        numbers |= {path: x for path, x in carried if as_path(path) in stored}
    if not numbers:
        return flat
    leaves = (
        NUMBERS[type(numbers[path])] if path in numbers else leaf
        for path, leaf in zip(flat.leaf_paths, flat.leaves, strict=True)
    )
    return FlatTree(flat.structure, leaves, flat.leaf_paths)


def values_in(tree: Any, flat: FlatTree) -> list[Any]:
    """The array or the number for each of a tree's tensors, or `None` where it has only a meta."""
    paths, leaves, _ = flatten_with_paths(tree, is_value)
    held = {
        path: leaf
        for path, leaf in zip(paths, leaves, strict=True)
        if is_number(leaf) or (is_tensor(leaf) and has_values(leaf))
    }
    return [held.get(path) for path in flat.paths]


def entries_in(tree: Any) -> list[StoredTensor]:
    """A tree's tensors as stored ones. Those that `read` described have the file's keys."""
    if isinstance(tree, Mapping) and jax.tree_util.all_leaves([tree]):
        tree = dict(tree)
    flat = view_with_numbers(tree)
    entries = []
    for path, meta, values in zip(flat.paths, flat.metas, values_in(tree, flat), strict=True):
        key = key_as_source(path, meta.name, flat.aliases.get(path))
        entries.append(
            StoredTensor(key, as_stored(meta), None if values is None else _InMemory(values))
        )
    return entries


def require_values(array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise MetaError("a tracer has no values; call this outside jit")
    if is_concrete(array):
        require_alive(array)
        require_whole_values(array.sharding)
    if is_torch(array) and array.is_meta:
        raise MetaError("a tensor on PyTorch's meta device has no values")


def shards_of(array: Any, *, firsts_only: bool = False) -> dict[Box, Callable[[], HostArray]]:
    """The distinct parts of an array that this process holds, each with a way to the host.

    With `firsts_only`, a part that several processes hold is only one's.
    """
    array = array[...] if isinstance(array, jax.Ref) else array
    meta: TensorMeta = meta_of(array)
    shape: Any = as_stored(meta).shape
    if is_number(array):
        return {(): lambda: cast_checked(array, NUMBERS[type(array)].dtype)}
    if not is_concrete(array):
        return {box_of((), shape): lambda: fetch(array)}
    is_on_cpu = next(iter(array.sharding.device_set)).platform == "cpu"
    get = _view_of_shard if is_on_cpu and traits(meta.dtype).kind != "key" else _fetch_shard
    return {
        box_of(index, shape): functools.partial(get, data)
        for index, data in _shards_held(array, firsts_only=firsts_only)
    }


def _shards_held(array: Any, *, firsts_only: bool) -> list[tuple[Any, Any]]:
    if array.sharding.num_devices == 1 and array.is_fully_addressable:
        return [((), array)]
    shards = array.addressable_shards
    return [(x.index, x.data) for x in shards if not (firsts_only and x.replica_id)]


def _view_of_shard(data: Any) -> Any:
    # `device_get` and `np.asarray` spend more on finding this out than on a small tensor's bytes.
    return data.__array__()


def _fetch_shard(data: Any) -> HostArray:
    # An array keeps its copy on the host for good, so a twin that is let go makes it.
    return fetch(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data]))


class _InMemory(NamedTuple):
    array: Any

    @property
    def access(self) -> Access:
        return Access(is_sequential=self.is_sequential)

    @property
    def is_sequential(self) -> bool:
        # What is on an accelerator comes to the host once for each `open`.
        if is_concrete(self.array):
            return any(device.platform != "cpu" for device in self.array.sharding.device_set)
        return is_torch(self.array) and self.array.device.type != "cpu"

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        require_values(self.array)
        shards, fetched = shards_of(self.array), dict[Box, HostArray]()

        def read(box: Box, out: HostArray) -> None:
            filled = 0
            for held, get in shards.items():
                common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, held, strict=True)]
                if all(start < stop for start, stop in common):
                    if held not in fetched:
                        fetched[held] = get()
                    values = fetched[held][_index(common, held)]
                    out[_index(common, box)] = values
                    filled += values.size
            if filled < out.size:
                raise MetaError("other processes hold parts of it that this one needs")

        yield read


def _index(part: list[tuple[int, int]], box: Box) -> Any:
    return *(slice(a - c, b - c) for (a, b), (c, _) in zip(part, box, strict=True)), ...

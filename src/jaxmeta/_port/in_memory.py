"""Arrays that are in memory, from any library: their shards, and a `Source` made of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from .._build.casting import cast_checked
from .._files.source import RANDOM, SEQUENTIAL, Access, ReadBox, Source, StoredTensor
from .._meta.arrays import Shaped, is_concrete, is_number, is_torch, require_alive
from .._meta.errors import MetaError
from .._meta.host import HostArray, fetch
from .._meta.notes import TensorNote, note_of
from .._meta.placement import (
    Box,
    box_of,
    index_within,
    overlap_of,
    platform_of,
    require_whole_values,
    volume,
)
from .._meta.shapes import static
from .._meta.spellings import key_as_source
from .._meta.tensor import known_dtype, meta_of
from .._meta.types import PyTree
from .matching.dtypes import as_stored
from .matching.prng_keys import impl_of
from .scalars import lost_digits
from .schemes import notes_in_tree
from .user_tree import flatten_arrays, number_meta


def open_arrays(arrays: PyTree) -> Source:
    """The open stage for a tree. Metas in it give tensors that are only described."""
    tree = flatten_arrays(arrays)
    flat = tree.flat
    tensors = []
    notes = notes_in_tree(flat)
    for position, (path, meta) in enumerate(zip(flat.paths, flat.metas, strict=True)):
        key = key_as_source(path, meta.name, flat.aliases.get(path))
        data = ArrayData(tree.values[path]) if path in tree.values else None
        note = notes.get(position) or note_of(meta)
        if exact := lost_digits(tree.values.get(path)):
            note = TensorNote(exact=exact)
        tensors.append(StoredTensor(key, as_stored(meta), data, key_impl=impl_of(meta), note=note))
    return Source(tensors, flags=tree.flags)


def require_values(array: object) -> None:
    if isinstance(array, jax.core.Tracer):
        raise MetaError("a tracer has no values; call this outside jit")
    if is_concrete(array):
        require_alive(array)
        require_whole_values(array.sharding)
    if is_torch(array) and array.is_meta:
        raise MetaError("a tensor on PyTorch's meta device has no values")


def current_value(array: Shaped | complex) -> Shaped | complex:
    """The array that a `Ref` holds now. Any other array is its own."""
    return array[...] if isinstance(array, jax.Ref) else array


def shards_of(array: Shaped | complex) -> dict[Box, Callable[[], HostArray]]:
    """The distinct boxes of an array that this process holds, each with a way to fetch it."""
    array = current_value(array)
    if is_number(array) or isinstance(array, bool):
        return {(): functools.partial(cast_checked, array, known_dtype(number_meta(array)))}
    shape = static(as_stored(meta_of(array)).shape)
    if not is_concrete(array):
        return {box_of((), shape): functools.partial(fetch, array)}
    is_key = len(shape) > array.ndim
    to_host = _view_of if platform_of(array.sharding) == "cpu" and not is_key else _copy_of
    if array.sharding.num_devices == 1 and array.is_fully_addressable:
        return {box_of((), shape): functools.partial(to_host, array)}
    shards: dict[Box, Callable[[], HostArray]] = {}
    boxes = _boxes_by_device(array.sharding, array.shape, shape)
    for shard in array.addressable_shards:
        shards[boxes[shard.device]] = functools.partial(to_host, shard.data)
    return shards


@functools.lru_cache(maxsize=1024)
def _boxes_by_device(
    sharding: jax.sharding.Sharding, shape: tuple[int, ...], host_shape: tuple[int, ...]
) -> dict[jax.Device, Box]:
    indices = sharding.addressable_devices_indices_map(shape)
    return {device: box_of(index, host_shape) for device, index in indices.items()}


def _view_of(shard: jax.Array) -> HostArray:
    # `device_get` and `np.asarray` end up here too, and take longer than saving a small tensor.
    return shard.__array__()


def _copy_of(shard: jax.Array) -> HostArray:
    # An array keeps any copy that is made of it on the host. So the copy is made from a second
    # array over the same buffer, which is then dropped.
    return fetch(jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard]))


class ArrayData(NamedTuple):
    """The `TensorData` of an array. It can read the boxes that this process holds."""

    array: Shaped | complex

    @property
    def access(self) -> Access:
        # What is on an accelerator comes to the host once for each `open`.
        if is_concrete(self.array) and platform_of(self.array.sharding) != "cpu":
            return SEQUENTIAL
        if is_torch(self.array) and self.array.device.type != "cpu":
            return SEQUENTIAL
        return RANDOM

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        require_values(self.array)
        shards = shards_of(self.array)
        fetched: dict[Box, HostArray] = {}

        def read(box: Box, out: HostArray) -> None:
            filled = 0
            for shard_box, fetch_shard in shards.items():
                overlap = overlap_of(box, shard_box)
                if overlap is None:
                    continue
                if shard_box not in fetched:
                    fetched[shard_box] = fetch_shard()
                out[index_within(overlap, box)] = fetched[shard_box][
                    index_within(overlap, shard_box)
                ]
                filled += volume(overlap)
            if filled < out.size:
                raise MetaError("other processes hold parts of it that this one needs")

        yield read

"""What `from_data` is given, and the shape that it comes to."""

import array
import math
import mmap
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from ..._check.comparison import Comparison
from ..._check.dims import DimSolver, solve
from ..._check.fields import differences
from ..._check.report import Mismatch
from ..._meta.arrays import has_values, is_array, is_tensor
from ..._meta.dtypes import STRING, as_dtype, dtype_name, packed_bytes, traits
from ..._meta.errors import MetaError
from ..._meta.expressions import Polynomial
from ..._meta.host import as_array, fetch, to_numpy
from ..._meta.placement import splits_of
from ..._meta.settings import is_tracing, own_settings
from ..._meta.shapes import format_shape, has_rank
from ..._meta.tensor import TensorMeta, meta_of
from ..casting import cast_array, cast_checked
from . import raw_bytes

_ASK = "give shape=, or bind the meta's dims"


class Data:
    """One tensor's data. `shape` is that of the whole stored array, once it is known."""

    def __init__(
        self, path: str, meta: TensorMeta, data: Any, local_to: Any, *, cast: bool
    ) -> None:
        self.path, self.meta, self.original = path, meta, data
        self.shape: Any = None
        self.share = () if local_to is None else _share_of_process(local_to)
        is_typed_view = isinstance(data, memoryview) and (data.format not in "Bc" or data.ndim != 1)
        if is_typed_view or isinstance(data, array.array):
            data = self.original = np.asarray(data)
        if is_tensor(data) and not is_array(data) and has_values(data):
            data = self.original = as_array(data)
        self.is_raw = isinstance(data, bytes | bytearray | memoryview | mmap.mmap)
        self.typed = _typed_arrays(data)
        if cast and any(_is_castable(x, meta) for x in self.typed):
            # A row that is a whole array is cast by itself, since rows may differ in dtype.
            data = jax.tree.map(lambda x: _cast(x, meta), data)
            self.typed = _typed_arrays(data)
        if self.is_raw:
            is_whole = memoryview(data).c_contiguous
            data = np.frombuffer(data if is_whole else bytes(data), np.uint8)
            self.original = data if is_whole else None
            if meta.dtype is STRING:
                data, self.is_raw = raw_bytes.unpack_strings(data), False
        elif is_tensor(data) and not has_values(data):
            raise TypeError(f"expected data, found the description {data}")
        elif not is_array(data) or not self.typed:
            if traits(meta.dtype).kind == "key":
                raise MetaError("PRNG keys come from keys or their bytes, and not from numbers")
            data = cast_checked(data, meta.dtype)
        self.data = to_numpy(data) if isinstance(data, np.ndarray) else data

    @property
    def is_flat(self) -> bool:
        return bool(self.data.ndim == 1 or (self.data.ndim == 0 and has_rank(self.meta.shape)))

    def compare(self, comparison: Comparison) -> None:
        """Records what disagrees with the meta, and takes the shape of data that has one."""
        comparison.total += 1
        for typed in {as_dtype(x): x for x in self.typed}.values():
            wanted, found = TensorMeta((), self.meta.dtype), meta_of(typed)
            for field, left, right, note in differences(wanted, found, (None, typed), strict=False):
                if _is_castable(typed, self.meta):
                    note = (
                        f"{note}, or pass cast=True"
                        if ".astype" in note or ".to(" in note
                        else "pass cast=True"
                    )
                comparison.record(Mismatch(self.path, field, left, right), note)
        if not self.is_flat:
            shape = tuple(self.data.shape)
            whole = [self._scaled(size, axis) for axis, size in enumerate(shape)]
            self.take(tuple(whole), comparison.dims)

    def take(self, shape: tuple[Any, ...], dims: DimSolver) -> None:
        self.shape = shape
        dims.match_meta(self.path, self.meta, shape)

    def infer(self, dims: DimSolver, *, is_last_chance: bool) -> None:
        """Takes the one shape that the count of flat data allows, if the names so far tell it."""
        pattern = self.meta.storage_shape
        shown = format_shape(pattern)
        pattern = dims.spread(pattern)
        if not has_rank(pattern):
            if is_last_chance:
                raise MetaError(f"flat data cannot tell the rank of {shown}; {_ASK}")
            return
        sizes = [dims.value_of(dim) if isinstance(dim, str) else dim for dim in pattern]
        shapes = [shape for count in self._counts(sizes) for shape in _shapes_of(sizes, count)]
        if len(shapes) == 1 and shapes[0] is not None:
            self.take(shapes[0], dims)
        elif not shapes:
            raise MetaError(self._wrong_count(sizes))
        elif is_last_chance:
            raise MetaError(f"{self._amount()} fit {shown} in more than one way; {_ASK}")

    def values(self) -> Any:
        """The data that this process holds, in its shape."""
        shape = list(self.shape)
        for axis, (held, ways) in enumerate(self.share):
            shape[axis] = shape[axis] * held // ways
        dtype = self.meta.dtype
        if not self.is_raw:
            return (
                self.data if tuple(self.data.shape) == tuple(shape) else _reshape(self.data, shape)
            )
        if traits(dtype).kind == "key":
            return self.data.view(np.uint32).reshape(*shape, dtype.itemsize // 4)
        return raw_bytes.unpack(self.data, dtype, math.prod(shape)).reshape(shape)

    def _scaled(self, size: int, axis: int) -> int:
        held, ways = self.share[axis] if axis < len(self.share) else (1, 1)
        if size % held:
            raise MetaError(
                f"axis {axis} is {size}, which this process's {held} shards cannot share"
            )
        return size * ways // held

    def _fraction(self) -> tuple[int, int]:
        return math.prod(held for held, _ in self.share), math.prod(ways for _, ways in self.share)

    def _counts(self, sizes: list[Any]) -> list[int]:
        """The numbers of elements that the whole array may have."""
        held, ways = self._fraction()
        if self.is_raw and traits(self.meta.dtype).kind == "float0":
            # No bytes stand for any number of elements, so an open dim has several sizes.
            known = math.prod(size for size in sizes if isinstance(size, int))
            return [] if len(self.data) else sorted({0, known})
        counts = (
            raw_bytes.counts_in(self.data, self.meta.dtype)
            if self.is_raw
            else [math.prod(self.data.shape)]
        )
        return [count * ways // held for count in counts if count % held == 0]

    def _amount(self) -> str:
        return f"{math.prod(self.data.shape):,} {'bytes' if self.is_raw else 'values'}"

    def _wrong_count(self, sizes: list[Any]) -> str:
        held, ways = self._fraction()
        count = math.prod(size for size in sizes if isinstance(size, int))
        is_exact = all(isinstance(size, int) for size in sizes) or count == 0
        count = count * held // ways if is_exact else count
        needed = f"{count:,} values"
        if self.is_raw and (is_exact or count * traits(self.meta.dtype).bits % 8 == 0):
            needed = f"{packed_bytes(count, self.meta.dtype):,} bytes"
        subject = dtype_name(self.meta.dtype) + format_shape(sizes)
        if is_exact:
            part = " in this process" if held != ways else ""
            return f"{subject} takes {needed}{part}, found {self._amount()}"
        if sum(not isinstance(size, int) for size in sizes) > 1:
            return f"no sizes of {subject} come to {self._amount()}"
        return f"{subject} takes a multiple of {needed}, found {self._amount()}"


def _typed_arrays(data: Any) -> list[Any]:
    """The arrays that `data` is, or has as rows. They keep their dtype, where numbers convert."""
    if is_array(data):
        return [] if data.dtype == object else [data]
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return (
        [x for x in jax.tree.leaves(data) if is_array(x)] if is_array(first) and first.ndim else []
    )


def _is_castable(array: Any, meta: TensorMeta) -> bool:
    kind = traits(as_dtype(array)).kind
    is_stored = meta.quant is not None and kind == "float"
    is_alike = kind == traits(meta.dtype).kind and kind in ("int", "float", "complex")
    return is_alike and not is_stored and as_dtype(array) is not meta.dtype


def _cast(data: Any, meta: TensorMeta) -> Any:
    return (
        cast_array(fetch(data), meta.dtype) if is_array(data) and _is_castable(data, meta) else data
    )


def _reshape(data: Any, shape: list[int]) -> Any:
    if not isinstance(data, jax.Array):
        return data.reshape(shape)
    with own_settings():
        sharding: Any = jax.typeof(data).sharding
        if sharding.mesh.explicit_axes:
            # JAX will not say how an Explicit split of flat data falls on the new dims.
            sharding = sharding if is_tracing() else data.sharding
            data = jax.device_put(data, NamedSharding(sharding.mesh, jax.P()))
        return data.reshape(shape)


def _shapes_of(sizes: list[Any], count: int) -> list[tuple[int, ...] | None]:
    """The shapes of `count` elements that fit `sizes`. `None` stands for many."""
    known = math.prod(size for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if not isinstance(size, int)]
    if not unknown or known == 0:
        return [] if count != known else [None if unknown else tuple(sizes)]
    if count % known:
        return []
    if len(unknown) == 1:
        return [tuple(size if isinstance(size, int) else count // known for size in sizes)]
    roots = None if None in unknown else solve(math.prod(unknown), count // known)
    if roots is None or len(roots) > 1:
        return [None]
    return [
        tuple(
            s.evaluate(dict.fromkeys(s.names, root)) if isinstance(s, Polynomial) else s
            for s in sizes
        )
        for root in roots
    ]


def _share_of_process(sharding: Any) -> tuple[tuple[int, int], ...]:
    """For each leading dim, how many of its parts this process holds, and how many there are."""
    if not isinstance(sharding, NamedSharding) or sharding.is_fully_addressable:
        return ()
    ways = tuple(
        math.prod(sharding.mesh.shape[a] for a in axes)
        for axes in splits_of(sharding.spec, len(sharding.spec))
    )
    indices: Any = sharding.addressable_devices_indices_map(ways).values()
    share = [(len({index[axis].start for index in indices}), n) for axis, n in enumerate(ways)]
    return tuple(share)

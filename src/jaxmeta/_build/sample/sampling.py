"""`sample`."""

import collections
import contextlib
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ..._meta.arrays import is_concrete
from ..._meta.dtypes import as_dtype, canonical_dtype, traits
from ..._meta.errors import MetaError
from ..._meta.flat import FlatTree
from ..._meta.placement import for_computing, is_offloaded
from ..._meta.settings import is_tracing, needs_own_settings, own_settings, settings
from ..._meta.symbolic import buildable_shape
from ..._meta.tensor import TensorMeta
from ..._meta.tree import flat_view
from ..._meta.value import altered
from ..._quant.layouts import without_scale
from ..fill.programs import MAX_OUTPUTS
from ..memory import require_room
from ..placing import Library, Target, place
from ..resolving import library_of, resolve
from .draws import Law
from .limits import law_of
from .programs import ROW, first_rows, leaf_program, pool_program

MAX_PLANS = 64
# A program's start costs more than its work on so few elements, so such leaves share one.
_MAX_POOLED_SIZE = 2**12


@overload
def sample(metas: TensorMeta, key: Any, *, device: Any = None, xp: None = None) -> jax.Array: ...
@overload
def sample(metas: object, key: Any, *, device: Any = None, xp: Any = None) -> Any: ...
def sample(metas: Any, key: Any, *, device: Any = None, xp: Any = None) -> Any:
    """Random arrays within their bounds, born in their shards. It works under `jit` and `vmap`.

    Integers are uniform. A float is uniform between two bounds, exponential beside one, and normal
    with none. A leaf's values depend on the key, its path and its meta, and not on its sharding.

    Args:
        metas: A meta, or a tree of metas and arrays. Every dim must be a size.
        key: One PRNG key of JAX's.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.

    Returns:
        Arrays in the structure of `metas`. A quantized meta gives stored values.

    Raises:
        MetaError: As for `zeros`, or a tensor holds strings, or no value lies within its bounds.

    >>> dice = jm.TensorMeta((1000,), "int8", bounds=(1, 6))
    >>> np.unique(jm.sample(dice, jax.random.key(0)))
    array([1, 2, 3, 4, 5, 6], dtype=int8)
    """
    flat, library = flat_view(metas), library_of(xp)
    key = _as_key(key)
    if is_tracing() or any(meta.quant for meta in flat.metas):
        # Scales may be large or traced, so they are not to be kept.
        plan = _Plan(flat, library, device)
    else:
        plan = _kept_plan(flat.paths, flat.metas, library, device, settings())
    return flat.rebuild(plan.run(key))


def _as_key(key: Any) -> Any:
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and key.dtype == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not is_array or traits(as_dtype(key.dtype)).kind != "key":
        raise TypeError(f"key is one of jax.random.key's, found {key!r:.80}")
    if key.shape:
        raise TypeError(f"sample takes one key, found {key.shape} of them; use jax.vmap")
    return key


@functools.lru_cache(maxsize=MAX_PLANS)
def _kept_plan(paths: Any, metas: Any, library: Library, device: Any, _: Any) -> "_Plan":
    return _Plan(FlatTree(jax.tree.structure([0] * len(paths)), metas, paths), library, device)


class _Plan:
    def __init__(self, flat: FlatTree, library: Library, device: Any) -> None:
        is_traced = is_tracing()
        if is_traced and library != "jax":
            raise MetaError(f"a trace cannot give {library}'s arrays; call sample outside jit")
        self._targets = list(filter(None, resolve(flat, "data", library, device)))
        if not is_traced:
            require_room(self._targets)
        # Each program, its arguments behind the key, where it runs, and its outputs' positions.
        self._steps: list[tuple[Any, tuple[Any, ...], Any, Sequence[int] | int]] = []
        self._pools: dict[Law, list[tuple[int, Any, list[Any]]]] = collections.defaultdict(list)
        flat.each(self._add, range(len(flat.metas)))
        for law, pool in self._pools.items():
            for start in range(0, len(pool), MAX_OUTPUTS):
                self._add_pool(law, *zip(*pool[start : start + MAX_OUTPUTS], strict=True))
        self._unplaced = [
            (position, target)
            for position, target in enumerate(self._targets)
            if target.library != "jax" or target.varying or is_offloaded(target.sharding)
        ]
        self._is_wide = any(canonical_dtype(x.dtype) is not x.dtype for x in self._targets)
        self._needs_own_settings = needs_own_settings() or self._is_wide

    def run(self, key: Any) -> list[Any]:
        if not self._needs_own_settings:
            return self._draw(key)
        with own_settings(), jax.enable_x64(True) if self._is_wide else contextlib.nullcontext():
            return self._draw(key)

    def _draw(self, key: Any) -> list[Any]:
        arrays: list[Any] = [np.zeros(())] * len(self._targets)
        # A key that is placed would pull a program to its own devices.
        keys = {None: key} if is_concrete(key) and key.committed else None
        for program, arguments, home, positions in self._steps:
            if keys is not None and home not in keys:
                keys[home] = jax.device_put(key, home)
            made = program(key if keys is None else keys[home], *arguments)
            if isinstance(positions, int):
                arrays[positions] = made
            else:
                for position, array in zip(positions, made, strict=True):
                    arrays[position] = array
        for position, target in self._unplaced:
            if traits(target.dtype).kind == "float0":
                arrays[position] = np.zeros(target.shape, target.dtype)
            else:
                arrays[position] = place(arrays[position], target, copy=target.library != "jax")
        return arrays

    def _add(self, path: str, meta: TensorMeta, position: int) -> None:
        target, row = self._targets[position], traits(meta.dtype)
        if row.kind == "string":
            raise MetaError("strings cannot be sampled; leave them out with .filter")
        if row.kind == "float0":
            return
        shape = buildable_shape(meta.shape) + (row.bits // 32,) * (row.kind == "key")
        law, limits = law_of(meta, shape)
        hashed = np.frombuffer(
            hashlib.sha256(path.encode(errors="surrogatepass")).digest(), "<u4", 2
        )
        is_plain = (
            shape == target.shape and target.sharding is None and not any(map(np.ndim, limits))
        )
        if is_plain and isinstance(size := math.prod(shape), int) and 0 < size <= _MAX_POOLED_SIZE:
            self._pools[law].append((position, hashed, limits))
            return
        padded = None
        if meta.storage_shape != meta.shape:
            padded = without_scale(altered(meta, name=None, sharding=None, bounds=None))
        home = for_computing(target.sharding)
        if isinstance(home, NamedSharding):
            home = NamedSharding(home.mesh, PartitionSpec())
        self._steps.append(
            (leaf_program(target, law, shape), (hashed, limits, padded), home, position)
        )

    def _add_pool(self, law: Law, positions: Any, hashes: Any, limits: Any) -> None:
        targets: tuple[Target, ...] = tuple(self._targets[position] for position in positions)
        starts = np.array(first_rows(targets))

        def by_row(values: Any) -> Any:
            return np.repeat(np.array(values), np.diff(starts), axis=0)[:, None]

        firsts = ROW * (np.arange(starts[-1])[:, None] - by_row(starts[:-1]))
        paths = np.stack([by_row(words) for words in zip(*hashes, strict=True)])
        columns = [by_row(column) for column in zip(*limits, strict=True)]
        arguments = paths, firsts.astype(np.uint32), columns
        self._steps.append((pool_program(targets, law), arguments, None, positions))

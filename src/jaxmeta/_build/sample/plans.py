"""The plan of a sample: which programs draw a tree's leaves, and with which arguments."""

import collections
import contextlib
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from ..._meta.arrays import is_concrete
from ..._meta.dtypes import canonical_dtype, traits
from ..._meta.errors import MetaError
from ..._meta.flat import FlatTree
from ..._meta.host import HostArray
from ..._meta.placement import for_computing, is_offloaded
from ..._meta.settings import is_tracing, needs_own_settings, own_settings
from ..._meta.symbolic import buildable_shape
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..._quant.layouts import without_scale
from ..fill.programs import MAX_OUTPUTS
from ..memory import require_room
from ..placing import BuiltArray, Library, Target, place
from ..resolving import DeviceOption, resolve
from .draws import Distribution, DrawLimits
from .limits import distribution_of
from .programs import ROW, first_rows, leaf_program, pool_program

# Starting a program costs more than drawing so few elements, so such leaves share one: a pool.
_MAX_POOLED_SIZE = 2**12


class _SampleStep(NamedTuple):
    """One call, `program(key, *arguments)`, which gives the arrays for `positions`."""

    program: Callable[..., Sequence[jax.Array]]
    arguments: tuple[object, ...]
    key_sharding: Sharding | None  # where a committed key must go, to be with the outputs
    positions: Sequence[int]


class _PooledLeaf(NamedTuple):
    position: int
    path_hash: HostArray
    limits: DrawLimits


class SamplePlan:
    """Draws an array for each tensor of a tree."""

    def __init__(self, flat: FlatTree, library: Library, device: DeviceOption) -> None:
        is_traced = is_tracing()
        if is_traced and library != "jax":
            raise MetaError(f"a trace cannot give {library}'s arrays; call sample outside jit")
        self._targets = resolve(flat, "data", library, device)
        if not is_traced:
            require_room(self._targets)

        self._steps: list[_SampleStep] = []
        self._pools: dict[Distribution, list[_PooledLeaf]] = collections.defaultdict(list)
        flat.each(self._add_leaf, range(len(flat.metas)))
        for distribution, leaves in self._pools.items():
            for start in range(0, len(leaves), MAX_OUTPUTS):
                self._add_pool(distribution, leaves[start : start + MAX_OUTPUTS])

        self._left_to_place: dict[int, Target] = {}
        self._needs_x64 = False
        for position, target in enumerate(self._targets):
            if target.library != "jax" or target.varying or is_offloaded(target.sharding):
                self._left_to_place[position] = target
            if canonical_dtype(target.dtype) is not target.dtype:
                self._needs_x64 = True
        self._needs_own_settings = needs_own_settings() or self._needs_x64

    def run(self, key: jax.Array) -> list[BuiltArray]:
        if not self._needs_own_settings:
            return self._draw(key)
        with own_settings(), jax.enable_x64(True) if self._needs_x64 else contextlib.nullcontext():
            return self._draw(key)

    def _draw(self, key: jax.Array) -> list[BuiltArray]:
        # No step draws a float0 tensor, so this 0 is what it keeps until the last loop.
        arrays: list[BuiltArray] = [np.zeros(())] * len(self._targets)
        is_committed = is_concrete(key) and key.committed
        keys: dict[Sharding | None, jax.Array] = {None: key}
        for step in self._steps:
            step_key = key
            if is_committed:
                # A committed key would pull the program to its own devices.
                if step.key_sharding not in keys:
                    keys[step.key_sharding] = jax.device_put(key, step.key_sharding)
                step_key = keys[step.key_sharding]
            drawn = step.program(step_key, *step.arguments)
            for position, array in zip(step.positions, drawn, strict=True):
                arrays[position] = array
        for position, target in self._left_to_place.items():
            if traits(target.dtype).kind == "float0":
                arrays[position] = np.zeros(target.shape, target.dtype)
            else:
                arrays[position] = place(arrays[position], target, copy=target.library != "jax")
        return arrays

    def _add_leaf(self, path: str, meta: TensorMeta, position: int) -> None:
        """Gives a leaf a step of its own, or puts it in a pool."""
        target = self._targets[position]
        row = traits(target.dtype)
        if row.kind == "string":
            raise MetaError("strings cannot be sampled; leave them out with .filter")
        if row.kind == "float0":
            return
        shape = buildable_shape(meta.shape)
        if row.kind == "key":
            shape += (row.bits // 32,)  # a key is drawn as its uint32 data
        distribution, limits = distribution_of(meta, shape)
        path_hash = _hash_of(path)
        if _can_pool(target, shape, limits):
            self._pools[distribution].append(_PooledLeaf(position, path_hash, limits))
            return

        padded_meta = None
        if meta.storage_shape != meta.shape:
            padded_meta = without_scale(altered(meta, name=None, sharding=None, bounds=None))
        key_sharding = for_computing(target.sharding)
        if isinstance(key_sharding, NamedSharding):
            key_sharding = NamedSharding(key_sharding.mesh, PartitionSpec())
        program = leaf_program(target, distribution, shape)
        arguments = path_hash, limits, padded_meta
        self._steps.append(_SampleStep(program, arguments, key_sharding, [position]))

    def _add_pool(self, distribution: Distribution, leaves: Sequence[_PooledLeaf]) -> None:
        positions = [leaf.position for leaf in leaves]
        targets = tuple(self._targets[position] for position in positions)
        starts = np.array(first_rows(targets))

        def by_row(*by_leaf: object) -> HostArray:
            """A column in which each leaf's value is repeated for all its rows."""
            return np.repeat(np.array(by_leaf), np.diff(starts), axis=0)[:, None]

        row_in_leaf = np.arange(starts[-1])[:, None] - by_row(*starts[:-1])
        first_indices = (ROW * row_in_leaf).astype(np.uint32)
        hashes = np.array([leaf.path_hash for leaf in leaves])
        path_hashes = np.stack([by_row(*hashes[:, 0]), by_row(*hashes[:, 1])])
        limits = jax.tree.map(by_row, *[leaf.limits for leaf in leaves])
        program = pool_program(targets, distribution)
        arguments = path_hashes, first_indices, limits
        self._steps.append(_SampleStep(program, arguments, None, positions))


def _hash_of(path: str) -> HostArray:
    """Two uint32 words, which are the same in every process."""
    digest = hashlib.sha256(path.encode(errors="surrogatepass")).digest()
    return np.frombuffer(digest, "<u4", count=2)


def _can_pool(target: Target, drawn_shape: tuple[int, ...], limits: DrawLimits) -> bool:
    """Whether a leaf is small and unplaced, stored as it is drawn, and has scalar limits."""
    if drawn_shape != target.shape or target.sharding is not None:
        return False
    if limits is not None and any(limit.ndim for limit in limits):
        return False
    size = math.prod(drawn_shape)  # symbolic, if a dim is
    return isinstance(size, int) and 0 < size <= _MAX_POOLED_SIZE

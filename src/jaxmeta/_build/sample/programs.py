"""The programs that draw: one for a leaf, or one for a pool of small leaves."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from ..._meta.dtypes import key_impl, traits
from ..._meta.placement import for_computing
from ..._meta.tensor import TensorMeta
from ..._quant.layouts import to_storage
from ..placing import Target, explicit_part, using_mesh_of, with_weak_type
from .draws import Distribution, DrawLimits, Words, draw, leaf_key

# A pool is drawn as one array with rows of this many elements. Each leaf starts on a new row.
ROW = 32


@functools.lru_cache(maxsize=256)
def leaf_program(
    target: Target, distribution: Distribution, shape: tuple[int, ...]
) -> Callable[..., Sequence[jax.Array]]:
    """The program for one leaf, which is drawn in `shape`, before any padding."""
    sharding = for_computing(target.sharding)
    explicit = explicit_part(sharding) if isinstance(sharding, NamedSharding) else None

    def sample(
        key: jax.Array, path_hash: jax.Array, limits: DrawLimits, padded_meta: TensorMeta | None
    ) -> list[jax.Array]:
        own_key = leaf_key(key, (path_hash[0], path_hash[1]))
        # A split may be even only with the padding, so a padded leaf is split after it is drawn.
        drawn_sharding = explicit if padded_meta is None else None

        def broadcast(limit: jax.Array) -> jax.Array:
            dims = range(len(shape) - limit.ndim, len(shape))
            return lax.broadcast_in_dim(limit, shape, dims, out_sharding=drawn_sharding)

        with using_mesh_of(explicit):
            index = _indices(shape, drawn_sharding)
            values = draw(distribution, own_key, index, jax.tree.map(broadcast, limits))
            if padded_meta is not None:
                values = to_storage(jnp, padded_meta, values)
                if explicit is not None:
                    values = jax.sharding.reshard(values, explicit)
            return [_in_target_dtype(values, target)]

    if sharding is None:
        return jax.jit(sample)
    return jax.jit(sample, out_shardings=sharding)


def _indices(shape: tuple[int, ...], sharding: NamedSharding | None) -> Words:
    """Each element's row-major index. The leading dims that would pass 2**32 get a second word."""
    zeros = lax.broadcast_in_dim(np.uint32(0), shape, (), out_sharding=sharding)
    words = [zeros, zeros]
    word, stride = 0, 1
    for axis in reversed(range(len(shape))):
        span = stride * shape[axis]  # symbolic, if a dim is
        if isinstance(span, int) and span > 2**32:
            word, stride = 1, 1
        along_axis = lax.broadcasted_iota(np.uint32, shape, axis, out_sharding=sharding)
        words[word] += along_axis * jnp.asarray(stride % 2**32, np.uint32)
        stride *= shape[axis]
    return words[0], words[1]


@functools.lru_cache(maxsize=256)
def pool_program(
    targets: tuple[Target, ...], distribution: Distribution
) -> Callable[..., Sequence[jax.Array]]:
    """The program for a pool. Each argument after the key has one value for each row."""

    def sample(
        key: jax.Array, path_hashes: jax.Array, first_indices: jax.Array, limits: DrawLimits
    ) -> list[jax.Array]:
        row_keys = leaf_key(key, (path_hashes[0], path_hashes[1]))
        index = first_indices + lax.broadcasted_iota(np.uint32, (1, ROW), 1)
        rows = draw(distribution, row_keys, (index, jnp.uint32(0)), limits)
        # The barrier hides the starts from XLA. Leaves of one shape then share their code, which
        # compiles ten times faster.
        starts = [np.uint32(ROW * row) for row in first_rows(targets)[:-1]]
        pool, starts = lax.optimization_barrier((rows.ravel(), starts))
        arrays = []
        for target, start in zip(targets, starts, strict=True):
            values = lax.dynamic_slice(pool, [start], [math.prod(target.shape)])
            arrays.append(_in_target_dtype(values.reshape(target.shape), target))
        return arrays

    return jax.jit(sample)


def first_rows(targets: Sequence[Target]) -> list[int]:
    """The row at which each leaf of a pool starts, and then the number of rows."""
    starts = [0]
    for target in targets:
        starts.append(starts[-1] + math.ceil(math.prod(target.shape) / ROW))
    return starts


def _in_target_dtype(values: jax.Array, target: Target) -> jax.Array:
    if traits(target.dtype).kind == "key":
        keys: jax.Array = jax.random.wrap_key_data(values, impl=key_impl(target.dtype))
        return keys
    if target.library != "jax":
        # It is cast on the host, since XLA cannot build every dtype that NumPy can.
        return values
    return with_weak_type(values.astype(target.dtype), target.weak_type)

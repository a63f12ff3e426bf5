"""The programs that draw: one for a leaf, or one for many small leaves together."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from ..._meta.dtypes import key_impl, traits
from ..._meta.placement import for_computing
from ..._quant.layouts import to_storage
from ..placing import Target, explicit_part, with_weak_type
from .draws import Law, Words, draw, leaf_key

# Small leaves are drawn as the rows of one array, of this many elements each.
ROW = 32


@functools.lru_cache(maxsize=256)
def leaf_program(target: Target, law: Law, shape: tuple[Any, ...]) -> Any:
    """A function of a key, a path's hash, the limits and, if the layout is padded, the meta."""
    sharding = for_computing(target.sharding)
    typed = explicit_part(sharding) if isinstance(sharding, NamedSharding) else None

    def sample(key: Any, path: Any, limits: list[Any], padded: Any) -> Any:
        words = leaf_key(key, (path[0], path[1]))
        with jax.sharding.use_abstract_mesh(typed.mesh) if typed else contextlib.nullcontext():
            # Padding may be what makes a split even.
            own = None if padded else typed
            index = _indices(shape, own)
            ranked = [
                lax.broadcast_in_dim(
                    x, shape, range(len(shape) - x.ndim, len(shape)), out_sharding=own
                )
                for x in limits
            ]
            values = draw(law, words, index, ranked)
            if padded:
                values = to_storage(jnp, padded, values)
                values = jax.sharding.reshard(values, typed) if typed else values
            return _finished(values, target)

    return jax.jit(sample) if sharding is None else jax.jit(sample, out_shardings=sharding)


def _indices(shape: tuple[Any, ...], typed: Any) -> Words:
    """Each element's place in row-major order, in two words if the dims in front pass 2**32."""
    words = [lax.broadcast_in_dim(np.uint32(0), shape, (), out_sharding=typed)] * 2
    word, step = 0, 1
    for axis in reversed(range(len(shape))):
        if isinstance(step * shape[axis], int) and step * shape[axis] > 2**32:
            word, step = 1, 1
        counting = lax.broadcasted_iota(np.uint32, shape, axis, out_sharding=typed)
        words[word] += counting * jnp.asarray(step % 2**32, np.uint32)
        step *= shape[axis]
    return words[0], words[1]


@functools.lru_cache(maxsize=256)
def pool_program(targets: tuple[Target, ...], law: Law) -> Any:
    """A function of a key and, for each row, its path's hash, its first index and its limits."""

    def sample(key: Any, paths: Any, firsts: Any, limits: list[Any]) -> list[Any]:
        index = firsts + lax.broadcasted_iota(np.uint32, (1, ROW), 1), np.uint32(0)
        rows = draw(law, leaf_key(key, (paths[0], paths[1])), index, limits)
        # With the starts hidden, leaves of one shape share their code, which is ten times sooner.
        starts = [np.uint32(ROW * row) for row in first_rows(targets)[:-1]]
        flat, starts = lax.optimization_barrier((rows.ravel(), starts))
        return [
            _finished(lax.dynamic_slice(flat, [start], [math.prod(x.shape)]).reshape(x.shape), x)
            for x, start in zip(targets, starts, strict=True)
        ]

    return jax.jit(sample)


def first_rows(targets: Sequence[Target]) -> list[int]:
    """The row at which each leaf starts, and then the number of rows."""
    return list(itertools.accumulate((-(-math.prod(x.shape) // ROW) for x in targets), initial=0))


def _finished(values: Any, target: Target) -> Any:
    if traits(target.dtype).kind == "key":
        return jax.random.wrap_key_data(values, impl=key_impl(target.dtype))
    # Another library gets the working dtype, since XLA cannot build all that NumPy can.
    return (
        values
        if target.library != "jax"
        else with_weak_type(values.astype(target.dtype), target.weak_type)
    )

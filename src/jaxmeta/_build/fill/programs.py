"""Making arrays from seeds: by compiled programs, each of which makes many, or on the host.

A seed is an argument, so no new value compiles again. It is either small enough to broadcast, or a
template of the full shape that only needs copying.
"""

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Format
from jax.sharding import NamedSharding

from ..._meta.dtypes import traits
from ..._meta.placement import for_computing
from ..placing import Target, explicit_part, host_shape, with_weak_type
from .seeds import RealSeed

# Compile time grows faster than the number of outputs.
MAX_OUTPUTS = 512


class Batch(NamedTuple):
    """What one program makes: how many arrays of each target, and their places in the result."""

    counts: tuple[tuple[Target, int], ...]
    positions: tuple[int, ...]


def batches(positions_of: Mapping[Target, list[int]]) -> Iterator[Batch]:
    """Divides the arrays among as few distinct programs as it can."""
    by_devices: dict[Hashable, dict[Target, list[int]]] = collections.defaultdict(dict)
    for target, positions in positions_of.items():
        # One program runs on one set of devices.
        devices = getattr(target.sharding, "mesh", for_computing(target.sharding)), target.device
        by_devices[devices][target] = list(positions)
    for groups in by_devices.values():
        # Dealing each target out evenly makes the rounds equal, so they share one program.
        rounds = -(-sum(map(len, groups.values())) // MAX_OUTPUTS)
        shares = tuple((t, len(p) // rounds) for t, p in groups.items() if len(p) >= rounds)
        for _ in range(rounds if shares else 0):
            yield Batch(shares, tuple(groups[t].pop() for t, n in shares for _ in range(n)))
        rest = [(t, position) for t, positions in groups.items() for position in positions]
        for start in range(0, len(rest), MAX_OUTPUTS):
            targets, places = zip(*rest[start : start + MAX_OUTPUTS], strict=True)
            yield Batch(tuple(collections.Counter(targets).items()), places)


@functools.lru_cache(maxsize=256)
def program(
    counts: tuple[tuple[Target, int], ...], seed_shardings: tuple[Any, ...] | None, donate: bool
) -> Any:
    """A function of one seed for each target and then, with `donate`, the arrays to reuse."""

    def fill(*arguments: Any) -> list[Any]:
        # XLA gives each output a buffer of its own, so repeating a value only costs a copy.
        return [
            array
            for (target, count), seed in zip(counts, arguments, strict=False)
            for array in [_grow(seed, target, may_be_nested=seed_shardings is None)] * count
        ]

    options: dict[str, Any] = {}
    shardings = [_place_of(target) for target, count in counts for _ in range(count)]
    if shardings[0] is not None:
        options["out_shardings"] = shardings
        if seed_shardings is not None:
            # Stated, so that a seed from the host and one on the device share a compilation.
            options["in_shardings"] = (*seed_shardings, *(shardings if donate else ()))
    if donate:
        donated = tuple(range(len(counts), len(counts) + len(shardings)))
        options.update(donate_argnums=donated, keep_unused=True)
    compiled, device = jax.jit(fill, **options), counts[0][0].device

    def on_its_device(*arguments: Any) -> Any:
        with jax.default_device(device):
            return compiled(*arguments)

    return compiled if device is None else on_its_device


@functools.lru_cache(maxsize=256)
def constant_program(shape: Any, dtype: Any, value: int) -> Any:
    """A function of nothing, for which `jit` itself follows the settings."""
    return jax.jit(lambda: lax.full(shape, np.array(value, dtype)))


def _place_of(target: Target) -> Any:
    sharding = for_computing(target.sharding)
    return sharding if target.layout is None else Format(target.layout, sharding)


def _grow(seed: Any, target: Target, *, may_be_nested: bool) -> Any:
    seed = seed.stored(jnp) if isinstance(seed, RealSeed) else seed
    # The mesh and its Explicit splits are part of the type, which `out_shardings` leaves alone.
    typed = explicit_part(target.sharding) if isinstance(target.sharding, NamedSharding) else None
    with jax.sharding.use_abstract_mesh(typed.mesh) if typed else contextlib.nullcontext():
        if traits(target.dtype).kind == "key":
            seed = jnp.zeros((), target.dtype)
        if seed.shape == target.shape and typed is None:
            # Called by itself, `jit` copies anyway, and leaving that to it halves the first call.
            array = lax.copy_p.bind(seed) if may_be_nested else seed
        else:
            dims = range(len(target.shape) - seed.ndim, len(target.shape))
            array = lax.broadcast_in_dim(seed, target.shape, dims, out_sharding=typed)
        return with_weak_type(array, target.weak_type)


def host_views(target: Target, count: int, seed: Any) -> list[Any]:
    """The values of `count` arrays, as views that take no memory until they are placed."""
    seed = seed.stored(np) if isinstance(seed, RealSeed) else seed
    return [np.broadcast_to(seed, host_shape(target))] * count


def over_tracers(target: Target, seed: Any, *tracers: Any) -> list[Any]:
    """New values that are tied to old ones, whose shardings, unknown in a trace, carry over."""
    if traits(target.dtype).kind == "key":
        seed = jnp.zeros((), target.dtype)
    elif seed.ndim:
        seed = jnp.broadcast_to(seed, target.shape)

    def over(old: Any) -> Any:
        if jax.typeof(old).memory_space == jax.memory.Space.Host:
            filled = over(jax.device_put(old, jax.memory.Space.Device))
            return jax.device_put(filled, jax.memory.Space.Host)
        return with_weak_type(jnp.where(True, seed, old), target.weak_type)

    return tracers if traits(target.dtype).kind == "float0" else list(map(over, tracers))  # type: ignore[return-value]

"""Making arrays from seeds: by compiled programs, each of which makes many, or on the host.

A seed is an argument of its program, so a new fill value compiles nothing.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, Sharding

from ..._meta.dtypes import traits
from ..._meta.host import HostArray
from ..._meta.placement import for_computing
from ..placing import Target, explicit_part, host_shape, using_mesh_of, with_weak_type
from .seeds import RealSeed

# Compile time grows faster than the number of outputs.
MAX_OUTPUTS = 512

# Each target that a program makes, and how many arrays of it.
Counts: TypeAlias = tuple[tuple[Target, int], ...]


class FillBatch(NamedTuple):
    """The arrays that one call of a program makes, and their positions in the plan."""

    counts: Counts
    positions: tuple[int, ...]


def batches(positions_of: Mapping[Target, list[int]]) -> Iterator[FillBatch]:
    """Divides the arrays among as few distinct programs as it can."""
    # One program runs on one set of devices.
    by_devices: dict[Hashable, dict[Target, list[int]]] = collections.defaultdict(dict)
    for target, positions in positions_of.items():
        if isinstance(target.sharding, NamedSharding):
            devices: Hashable = target.sharding.mesh
        else:
            devices = for_computing(target.sharding)
        by_devices[devices, target.device][target] = list(positions)
    for remaining in by_devices.values():
        yield from _take_equal_batches(remaining)
        yield from _batches_in_order(remaining)


def _take_equal_batches(remaining: dict[Target, list[int]]) -> list[FillBatch]:
    """Batches with the same counts, which share one program. Their positions leave `remaining`.

    For example, 1,001 arrays of one target and 300 of another need three calls. Each gets 333 and
    100, and two arrays remain.
    """
    total = sum(map(len, remaining.values()))
    calls = -(-total // MAX_OUTPUTS)
    counts = []
    for target, positions in remaining.items():
        if len(positions) >= calls:
            counts.append((target, len(positions) // calls))
    if not counts:
        return []
    equal_batches = []
    for _ in range(calls):
        taken = []
        for target, count in counts:
            for _ in range(count):
                taken.append(remaining[target].pop())
        equal_batches.append(FillBatch(tuple(counts), tuple(taken)))
    return equal_batches


def _batches_in_order(positions_of: Mapping[Target, list[int]]) -> Iterator[FillBatch]:
    targets: list[Target] = []
    positions: list[int] = []
    for target, own_positions in positions_of.items():
        targets += [target] * len(own_positions)
        positions += own_positions
    for start in range(0, len(targets), MAX_OUTPUTS):
        part = slice(start, start + MAX_OUTPUTS)
        counts = collections.Counter(targets[part])
        yield FillBatch(tuple(counts.items()), tuple(positions[part]))


@functools.lru_cache(maxsize=256)
def program(
    counts: Counts, seed_shardings: tuple[Sharding | None, ...] | None, donate: bool
) -> Callable[..., Sequence[jax.Array]]:
    """A function of one seed for each target and then, with `donate`, of the arrays to reuse.

    Only a cached plan gives `seed_shardings`, so a program that has them never runs under a trace.
    """

    def fill(*arguments: jax.Array | RealSeed) -> list[jax.Array]:
        arrays = []
        for (target, count), seed in zip(counts, arguments, strict=False):
            # XLA gives each output a buffer of its own, so repeating a value only costs a copy.
            arrays += [_broadcast(seed, target, may_be_nested=seed_shardings is None)] * count
        return arrays

    placements = []
    for target, count in counts:
        placements += [_placement_of(target)] * count
    options: dict[str, Any] = {}
    if placements[0] is not None:
        options["out_shardings"] = placements
        if seed_shardings is not None:
            # Stated, so that a seed from the host and one on the device share a compilation.
            options["in_shardings"] = seed_shardings
            if donate:
                options["in_shardings"] += tuple(placements)
    if donate:
        options["donate_argnums"] = tuple(range(len(counts), len(counts) + len(placements)))
        options["keep_unused"] = True
    compiled: Callable[..., Sequence[jax.Array]] = jax.jit(fill, **options)

    first_target, _ = counts[0]
    if first_target.device is None:
        return compiled

    def on_its_device(*arguments: object) -> Sequence[jax.Array]:
        with jax.default_device(first_target.device):
            return compiled(*arguments)

    return on_its_device


def _placement_of(target: Target) -> Sharding | Format | None:
    sharding = for_computing(target.sharding)
    if target.layout is None:
        return sharding
    return Format(target.layout, sharding)


def _broadcast(seed: jax.Array | RealSeed, target: Target, *, may_be_nested: bool) -> jax.Array:
    array: jax.Array = seed.stored(jnp) if isinstance(seed, RealSeed) else seed
    # The mesh and its Explicit splits are part of the type, which `out_shardings` leaves alone.
    explicit = (
        explicit_part(target.sharding) if isinstance(target.sharding, NamedSharding) else None
    )
    with using_mesh_of(explicit):
        if traits(target.dtype).kind == "key":
            array = jnp.zeros((), target.dtype)
        if array.shape != target.shape or explicit is not None:
            dims = range(len(target.shape) - array.ndim, len(target.shape))
            array = lax.broadcast_in_dim(array, target.shape, dims, out_sharding=explicit)
        elif may_be_nested:
            # An outermost `jit` copies an argument that it returns, and compiles that twice as
            # fast as a stated copy. Inside another trace, nothing would copy it.
            array = lax.copy_p.bind(array)
        return with_weak_type(array, target.weak_type)


def fill_on_host(target: Target, count: int, seed: HostArray | RealSeed) -> Sequence[HostArray]:
    """The values of `count` arrays, as views that take no memory until they are placed."""
    values = seed.stored(np) if isinstance(seed, RealSeed) else seed
    return [np.broadcast_to(values, host_shape(target))] * count


def fill_tracers(target: Target, seed: jax.Array, *tracers: jax.Array) -> Sequence[jax.Array]:
    """New values that depend on the old ones, and so inherit shardings that a trace cannot see."""
    kind = traits(target.dtype).kind
    if kind == "float0":
        return tracers
    if kind == "key":
        seed = jnp.zeros((), target.dtype)
    elif seed.ndim:
        seed = jnp.broadcast_to(seed, target.shape)

    def overwrite(old: jax.Array) -> jax.Array:
        if jax.typeof(old).memory_space == jax.memory.Space.Host:
            on_device = overwrite(jax.device_put(old, jax.memory.Space.Device))
            on_host: jax.Array = jax.device_put(on_device, jax.memory.Space.Host)
            return on_host
        return with_weak_type(jnp.where(True, seed, old), target.weak_type)

    return [overwrite(tracer) for tracer in tracers]

"""The compiled programs, each of which turns a few seeds into many arrays.

A seed is a fill value in its final dtype. It is an argument, so no new value compiles again. It is
either small enough to broadcast, or a template of the full shape that only needs copying.
"""

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from .._meta.arrays import ArraySpec
from .._meta.dtypes import traits
from .._meta.placement import is_abstract, is_offloaded, spec_of, splits_of
from .targets import is_tracing

# Compile time grows faster than the number of outputs.
MAX_OUTPUTS = 512


class Batch(NamedTuple):
    """What one program makes: how many arrays of each type, and their places in the result."""

    counts: tuple[tuple[ArraySpec, int], ...]
    positions: tuple[int, ...]


def batches(specs: dict[int, ArraySpec]) -> Iterator[Batch]:
    """Divides the arrays among as few distinct programs as it can."""
    by_devices: dict[Hashable, dict[ArraySpec, list[int]]] = collections.defaultdict(dict)
    by_spec = collections.defaultdict(list)
    for position, spec in specs.items():
        by_spec[spec].append(position)
    for spec, positions in by_spec.items():
        # One program runs on one set of devices.
        by_devices[getattr(spec.sharding, "mesh", spec.sharding)][spec] = positions
    for groups in by_devices.values():
        # Dealing each type out evenly makes the rounds equal, so they share one program.
        rounds = -(-sum(map(len, groups.values())) // MAX_OUTPUTS)
        shares = tuple((spec, len(p) // rounds) for spec, p in groups.items() if len(p) >= rounds)
        for _ in range(rounds if shares else 0):
            yield Batch(shares, tuple(groups[spec].pop() for spec, n in shares for _ in range(n)))
        rest = [(spec, position) for spec, positions in groups.items() for position in positions]
        for start in range(0, len(rest), MAX_OUTPUTS):
            types, places = zip(*rest[start : start + MAX_OUTPUTS], strict=True)
            yield Batch(tuple(collections.Counter(types).items()), places)


@functools.lru_cache(maxsize=256)
def program(
    counts: tuple[tuple[ArraySpec, int], ...],
    seed_shardings: tuple[Any, ...] | None = None,
    *,
    donate: bool = False,
) -> Any:
    """A jitted function of one seed for each type and then, with `donate`, the arrays to reuse."""

    def fill(*arguments: Any) -> list[Any]:
        # XLA gives each output a buffer of its own, so repeating a value only costs a copy.
        return [
            array
            for (spec, count), seed in zip(counts, arguments, strict=False)
            for array in [_grow(seed, spec, may_be_nested=seed_shardings is None)] * count
        ]

    options: dict[str, Any] = {}
    shardings = [spec.sharding for spec, count in counts for _ in range(count)]
    if isinstance(shardings[0], jax.sharding.Sharding):
        options["out_shardings"] = shardings
        if seed_shardings is not None:
            # Stated, so that a seed from the host and one on the device share a compilation.
            options["in_shardings"] = (*seed_shardings, *(shardings if donate else ()))
    if donate:
        donated = tuple(range(len(counts), len(counts) + len(shardings)))
        options.update(donate_argnums=donated, keep_unused=True)
    return jax.jit(fill, **options)


def _grow(seed: Any, spec: ArraySpec, *, may_be_nested: bool) -> Any:
    # The mesh and its Explicit splits are part of the type, which `out_shardings` leaves alone.
    typed = _explicit_part(spec.sharding) if isinstance(spec.sharding, NamedSharding) else None
    with jax.sharding.use_abstract_mesh(typed.mesh) if typed else contextlib.nullcontext():
        if traits(spec.dtype).kind == "key":
            seed = jnp.zeros((), spec.dtype)
        if seed.shape == spec.shape and typed is None:
            # Called by itself, `jit` copies anyway, and leaving that to it halves the first call.
            array = lax.copy_p.bind(seed) if may_be_nested else seed
        else:
            dims = range(len(spec.shape) - seed.ndim, len(spec.shape))
            array = lax.broadcast_in_dim(seed, spec.shape, dims, out_sharding=typed)
        return with_weak_type(array, spec.weak_type)


def _explicit_part(sharding: NamedSharding) -> Any:
    mesh = sharding.mesh.abstract_mesh
    splits = [
        tuple(a for a in axes if a in mesh.explicit_axes) for axes in splits_of(sharding.spec)
    ]
    return NamedSharding(mesh, spec_of(splits))


def move(array: Any, sharding: Any, weak_type: bool, *, copy: bool = False) -> Any:
    """`array` with this weak type and sharding, inside a trace or outside. `None` leaves it put."""
    if is_tracing():
        return _constrain(with_weak_type(array, weak_type), sharding)
    with own_settings():
        if is_offloaded(array.sharding) and (
            copy or getattr(array, "weak_type", False) != weak_type
        ):
            # Nothing can be computed in host memory, not even a copy.
            sharding = sharding or array.sharding
            array = jax.device_put(array, array.sharding.with_memory_kind("device"))
        array = with_weak_type(array, weak_type)
        if copy:
            # `device_put` may alias shards that are in place already, whatever it is asked.
            array = array.copy()
        is_in_place = sharding is None or (array.committed and array.sharding == sharding)
        return array if is_in_place else jax.device_put(array, sharding)


def _constrain(array: Any, sharding: Any) -> Any:
    if sharding is None:
        return array
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(array, sharding)
    if sharding.mesh.explicit_axes:
        array = jax.sharding.reshard(array, _explicit_part(sharding))
    if sharding.mesh.auto_axes or not is_abstract(sharding):
        array = jax.jit(_identity, out_shardings=sharding.with_memory_kind("device"))(array)
    return jax.device_put(array, sharding) if is_offloaded(sharding) else array


def _identity(array: Any) -> Any:
    return array


def with_weak_type(array: Any, weak_type: bool) -> Any:
    if getattr(array, "weak_type", False) == weak_type:
        return array
    # No function of JAX's makes a weak type of a chosen dtype, but the primitive does.
    return lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=weak_type, sharding=None
    )


@contextlib.contextmanager
def own_settings(device: Any = None) -> Iterator[None]:
    """Sets aside an ambient mesh, which would clash with other devices, and `disable_jit`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.disable_jit(False))
        stack.enter_context(jax.set_mesh(None))
        if isinstance(device, jax.Device):
            stack.enter_context(jax.default_device(device))
        yield


def run_once(specs: dict[int, ArraySpec], seeds: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Each position with its array. Arrays of one type must have the same seed."""
    by_spec = {spec: seeds[position] for position, spec in specs.items()}
    for counts, positions in batches(specs):
        arrays = program(counts)(*(by_spec[spec] for spec, _ in counts))
        yield from zip(positions, arrays, strict=True)

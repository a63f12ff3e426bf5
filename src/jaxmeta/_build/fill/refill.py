"""`refill`: new values in old arrays' memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.layout import Layout

from ..._meta.arrays import (
    buffers_of,
    is_array,
    is_concrete,
    is_number,
    is_tensor,
    require_alive,
    spec_of_array,
)
from ..._meta.containers import require_no_hidden_tensors
from ..._meta.dtypes import as_dtype
from ..._meta.errors import MetaError, located
from ..._meta.paths import flatten_with_paths
from ..._meta.placement import is_offloaded, require_whole_values
from ..._meta.settings import default_device, is_tracing, settings
from ..._meta.tree import flatten
from ..._meta.value import is_value
from ..casting import SCALARS, scalar_if_possible
from ..placing import BuiltArray, Target, is_weak
from ..resolving import Verb, require_dtype
from .cache import PLANS
from .plans import FillPlan, PathOf

Arrays = TypeVar("Arrays")
Item = TypeVar("Item")
Result = TypeVar("Result")


def refill(arrays: Arrays, value: object = 0) -> Arrays:
    """Fills arrays anew, keeping their shardings and, where XLA can, their memory.

    Args:
        arrays: An array or a tree. Its JAX arrays are donated, and must not be used again. A
            `Ref` is written in place.
        value: As for `full`. `refill` sees no metas, so this is the stored value.

    Returns:
        The new arrays, in the same structure.

    Raises:
        MetaError: A dtype cannot hold `value`, an array is deleted, or two share a buffer. The
            arrays are then untouched.

    >>> jm.refill({"sum": jnp.ones(2)})
    {'sum': Array([0., 0.], dtype=float32)}
    """
    leaves, structure = flatten(arrays)
    positions = []
    for position, leaf in enumerate(leaves):
        # A meta in a training state is not an array, and its scales stay as they are.
        if (is_tensor(leaf) and not is_value(leaf)) or is_number(leaf):
            positions.append(position)
    is_lone = structure.num_nodes == 1
    if is_lone and leaves and not positions:
        raise TypeError(f"expected arrays, found {arrays!r}; zeros and full take metas")

    # Paths would slow every call, so they are worked out only for an error's message.
    def path_of_leaf(position: int) -> str:
        paths, _, _ = flatten_with_paths(arrays, is_value)
        return paths[position]

    def path_of_array(index: int) -> str:
        return path_of_leaf(positions[index])

    if len(positions) < len(leaves) or not all(map(is_array, leaves)):
        _each(lambda leaf: require_no_hidden_tensors([""], [leaf]), leaves, path_of_leaf)
    old = [leaves[position] for position in positions]
    new = _refill(old, scalar_if_possible(value), path_of_array, is_lone=is_lone)
    for position, array in zip(positions, new, strict=True):
        if isinstance(leaves[position], jax.Ref):
            leaves[position][...] = array
        else:
            leaves[position] = array
    refilled: Arrays = structure.unflatten(leaves)
    return refilled


def _refill(
    old: Sequence[Any], value: object, path_of: PathOf, *, is_lone: bool
) -> Sequence[BuiltArray | None]:
    is_traced, default = is_tracing(), default_device()
    targets = _each(lambda array: _target_of(array, value, default, is_traced), old, path_of)
    reused = _reusable_positions(old, is_traced)
    is_zero = type(value) is int and value == 0

    is_cached = isinstance(value, SCALARS) and not is_traced
    key = plan = None
    if is_cached:
        key = (tuple(targets), "refill", reused, is_zero, settings())
        plan = PLANS.get(key)
    if plan is None:
        verb: Verb = "zeros" if is_zero else "full"

        def require_fillable(target: Target) -> None:
            require_dtype(as_dtype(target.dtype), verb, target.library)

        _each(require_fillable, targets, path_of)
        plan = FillPlan(
            targets,
            in_tree=not is_lone,
            encoded={},
            reused=reused,
            is_cached=is_cached,
            is_constant=is_zero,
        )
        if is_cached:
            PLANS.add(key, plan)

    if is_traced:
        return plan.run(value, path_of, old)
    _require_own_buffers(old, path_of)
    new = plan.run(value, path_of, old)
    for position in reused:
        # An array in the host's memory is given to no program, so donation has not freed it.
        if is_offloaded(targets[position].sharding):
            old[position].delete()
    return new


def _each(fn: Callable[[Item], Result], items: Sequence[Item], path_of: PathOf) -> list[Result]:
    """`fn` of each item. An error gains the path of its item."""
    results: list[Result] = []
    try:
        for item in items:
            results.append(fn(item))
    except (MetaError, TypeError) as error:
        raise located(path_of(len(results)), error) from None
    return results


def _reusable_positions(old: Sequence[object], is_traced: bool) -> frozenset[int]:
    """The positions of the arrays to donate or, under a trace, of the tracers to write over."""
    positions = []
    for position, array in enumerate(old):
        if isinstance(array, jax.Array) and (not is_traced or isinstance(array, jax.core.Tracer)):
            positions.append(position)
    return frozenset(positions)


def _target_of(array: Any, value: object, default: jax.Device, is_traced: bool) -> Target:
    """The target of the array that replaces a JAX array, a tracer, a `Ref` or host values."""
    if is_concrete(array):
        return _target_on_devices(array, default, is_traced)
    is_numpy = isinstance(array, np.ndarray | np.generic)
    if not (is_numpy or isinstance(array, jax.Array | jax.Ref) or is_number(array)):
        raise TypeError(f"refill takes JAX's and NumPy's arrays, found {type(array).__name__}")
    spec = spec_of_array(array)
    dtype = as_dtype(spec.dtype)
    if is_numpy and not isinstance(value, jax.core.Tracer):
        return Target(np.shape(array), dtype, "numpy")
    require_whole_values(spec.sharding)
    sharding = spec.sharding if isinstance(array, jax.Ref) else None
    # The spec has names for a tracer's symbolic dims, and a program needs the dims themselves.
    shape = () if is_number(array) else array.shape
    return Target(shape, dtype, "jax", sharding, spec.weak_type)


def _target_on_devices(array: jax.Array, default: jax.Device, is_traced: bool) -> Target:
    require_alive(array)
    weak_type = is_weak(array)
    if array.committed:
        require_whole_values(array.sharding)
        layout = None if is_traced else _layout_to_keep(array)
        return Target(array.shape, array.dtype, "jax", array.sharding, weak_type, layout=layout)
    (device,) = array.sharding.device_set
    if device is default or is_traced:
        return Target(array.shape, array.dtype, "jax", None, weak_type)
    return Target(array.shape, array.dtype, "jax", None, weak_type, device)


def _layout_to_keep(array: jax.Array) -> Layout | None:
    """The array's order in memory, unless it is the one that a new array would have anyway."""
    rank = len(array.shape)
    if rank < 2:
        return None
    # JAX's arrays of PRNG keys have no format.
    layout: Layout | None = getattr(getattr(array, "format", None), "layout", None)
    if layout is None:
        return None
    # Row-major is the default, except on a TPU: its layouts are tiled, and the shape decides.
    is_default = layout.major_to_minor == tuple(range(rank)) and not layout.tiling
    return None if is_default else layout


def _require_own_buffers(arrays: Sequence[object], path_of: PathOf) -> None:
    """Refuses two arrays that share memory. XLA would notice only after deleting some."""
    owners: dict[int, int] = {}
    for index, array in enumerate(arrays):
        if not is_concrete(array):
            continue
        buffers = buffers_of(array) if array.size else []
        # Without addresses, it is still possible to notice one array that occurs twice.
        for buffer in buffers or [id(array)]:
            owner = owners.setdefault(buffer, index)
            if owner != index:
                raise MetaError(
                    f"{path_of(owner)!r} and {path_of(index)!r} share one buffer, which "
                    "cannot be donated twice; copy one of them, or call zeros(describe(arrays))"
                )

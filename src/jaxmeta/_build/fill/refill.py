"""`refill`: new values in old arrays' memory."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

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
from ..placing import Target
from ..resolving import require_dtype
from .cache import PLANS
from .plans import PathOf, Plan

Arrays = TypeVar("Arrays")


def refill(arrays: Arrays, value: Any = 0) -> Arrays:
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
    # Metas that ride in a state are no arrays, and keep their scales.
    places = [i for i, x in enumerate(leaves) if (is_tensor(x) and not is_value(x)) or is_number(x)]
    is_lone = structure.num_nodes == 1
    if is_lone and leaves and not places:
        raise TypeError(f"expected arrays, found {arrays!r}; zeros and full take metas")

    def paths() -> list[str]:
        return flatten_with_paths(arrays, is_value)[0]

    if len(places) < len(leaves) or not all(map(is_array, leaves)):
        require_no_hidden_tensors(paths(), leaves)
    old = [leaves[place] for place in places]
    new = _refill(old, scalar_if_possible(value), lambda i: paths()[places[i]], is_lone=is_lone)
    for place, array in zip(places, new, strict=True):
        if isinstance(leaves[place], jax.Ref):
            leaves[place][...] = array
        else:
            leaves[place] = array
    refilled: Arrays = structure.unflatten(leaves)
    return refilled


def _refill(old: list[Any], value: Any, path_of: PathOf, *, is_lone: bool) -> Sequence[Any]:
    is_traced, default = is_tracing(), default_device()
    targets = _each(lambda x: _target_of(x, value, default, is_traced=is_traced), old, path_of)
    if is_traced:
        reused = frozenset(
            i for i, x in enumerate(old) if is_array(x) and isinstance(x, jax.core.Tracer)
        )
    else:
        reused = frozenset(i for i, x in enumerate(old) if isinstance(x, jax.Array))
    is_zero = type(value) is int and value == 0
    is_kept = isinstance(value, SCALARS) and not is_traced
    key = (tuple(targets), "refill", reused, is_zero, settings()) if is_kept else None
    plan = PLANS.get(key)
    if plan is None:
        verb: Any = "zeros" if is_zero else "full"
        _each(lambda t: require_dtype(as_dtype(t.dtype), verb, t.library), targets, path_of)
        plan = Plan(
            targets,
            in_tree=not is_lone,
            encoded={},
            reused=reused,
            for_scalars=is_kept,
            is_constant=is_zero,
        )
        if is_kept:
            PLANS.add(key, plan)
    if is_traced:
        return plan.run(value, path_of, old)
    _require_own_buffers(old, path_of)
    new = plan.run(value, path_of, old)
    for position in reused:
        # No program takes these, so none has used them up.
        if is_offloaded(targets[position].sharding):
            old[position].delete()
    return new


def _each(fn: Callable[[Any], Any], items: list[Any], path_of: PathOf) -> list[Any]:
    results: list[Any] = []
    try:
        for item in items:
            results.append(fn(item))
    except (MetaError, TypeError) as error:
        raise located(path_of(len(results)), error) from None
    return results


def _target_of(array: Any, value: Any, default: Any, *, is_traced: bool) -> Target:
    if is_concrete(array):
        require_alive(array)
        weak_type = getattr(array, "weak_type", False)
        if array.committed:
            require_whole_values(array.sharding)
            layout = None if is_traced else _layout_to_keep(array)
            return Target(array.shape, array.dtype, "jax", array.sharding, weak_type, layout=layout)
        (home,) = array.sharding.device_set
        away = None if home is default or is_traced else home
        return Target(array.shape, array.dtype, "jax", None, weak_type, away)
    if not isinstance(array, jax.Array | jax.Ref | np.ndarray | np.generic) and not is_number(
        array
    ):
        raise TypeError(f"refill takes JAX's and NumPy's arrays, found {type(array).__name__}")
    spec = spec_of_array(array)
    if isinstance(array, np.ndarray | np.generic) and not isinstance(value, jax.core.Tracer):
        return Target(spec.shape, spec.dtype, "numpy")
    require_whole_values(spec.sharding)
    if isinstance(array, jax.Ref):
        return Target(array.shape, spec.dtype, "jax", spec.sharding, spec.weak_type)
    shape = array.shape if isinstance(array, jax.core.Tracer) else spec.shape
    return Target(shape, spec.dtype, "jax", None, spec.weak_type)


def _layout_to_keep(array: Any) -> Any:
    """The array's order in memory, unless it is the one that a new array would have anyway."""
    rank = len(array.shape)
    layout = getattr(getattr(array, "format", None), "layout", None) if rank > 1 else None
    if layout is None or layout.major_to_minor != tuple(range(rank)):
        return layout
    # Row-major is the default but on a TPU, where the shape decides.
    return layout if layout.tiling else None


def _require_own_buffers(arrays: list[Any], path_of: PathOf) -> None:
    """Refuses two arrays that share memory. XLA would notice only after deleting some."""
    owners: dict[Any, int] = {}
    for index, array in enumerate(arrays):
        if not is_concrete(array):
            continue
        for buffer in (array.size and buffers_of(array)) or [id(array)]:
            if owners.setdefault(buffer, index) != index:
                raise MetaError(
                    f"{path_of(owners[buffer])!r} and {path_of(index)!r} share one buffer, which "
                    "cannot be donated twice; copy one of them, or call zeros(describe(arrays))"
                )

"""`refill`: new values in old arrays' memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._meta.arrays import ArraySpec, is_array, is_concrete, is_number, is_torch, spec_of_array
from .._meta.dtypes import traits
from .._meta.errors import MetaError, located
from .._meta.tree import TreeMeta, as_tree, flatten, is_value
from . import host
from .constructors import grow, seeds_for
from .plans import PLANS, Plan, settings
from .programs import own_settings, program, with_weak_type
from .targets import default_device, is_tracing, require_dtype
from .values import SCALARS, scalar_if_possible


def refill(arrays: Any, value: Any = 0) -> Any:
    """`arrays` filled with `value`, keeping their shardings and, where XLA can, their memory.

    The JAX arrays given are donated, and must not be used again. If the call is refused, they are
    untouched. `refill` sees no metas, so for a quantized array `value` is the stored value.

    >>> refill({"sum": jnp.ones(2)})
    {'sum': Array([0., 0.], dtype=float32)}
    """
    value = scalar_if_possible(value)
    leaves, treedef = flatten(arrays)
    is_plain = isinstance(value, SCALARS) and not is_tracing()
    if is_plain and all(map(_is_donatable, leaves)) and not _shared_buffer(leaves):
        try:
            return treedef.unflatten(_run_plan(leaves, value))
        except MetaError:
            # A plan knows no paths. Going leaf by leaf meets the same fault, and names its place.
            pass
    # Metas that ride in a state are no arrays, and keep their scales.
    places = [i for i, leaf in enumerate(leaves) if is_array(leaf) or is_number(leaf)]
    if treedef.num_nodes == 1 and leaves and not places:
        raise TypeError(f"expected arrays, found {arrays!r}; zeros and full take metas")
    tree = as_tree(treedef.unflatten([None if is_value(leaf) else leaf for leaf in leaves]))
    new = _refill_each(tree, [leaves[place] for place in places], value)
    for place, array in zip(places, new, strict=True):
        leaves[place] = array
    return treedef.unflatten(leaves)


def _is_donatable(x: Any) -> bool:
    return is_concrete(x) and not x.is_deleted()


def _shared_buffer(arrays: list[Any]) -> tuple[int, int] | None:
    """Two of the arrays that share memory. XLA would notice only after deleting some."""
    owners: dict[Any, int] = {}
    for index, array in enumerate(arrays):
        if not _is_donatable(array):
            continue
        if not array.size:
            buffers = [id(array)]
        elif array.sharding.num_devices == 1:
            buffers = [array.unsafe_buffer_pointer()]
        else:
            buffers = [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]
        for buffer in buffers:
            if owners.setdefault(buffer, index) != index:
                return owners[buffer], index
    return None


def _homed_spec(array: Any, default: Any) -> ArraySpec:
    """The array's type. One that is uncommitted and off the default device names its device."""
    sharding = array.sharding
    if not array.committed:
        (sharding,) = sharding.device_set
        sharding = None if sharding is default else sharding
    return ArraySpec(array.shape, array.dtype, sharding, getattr(array, "weak_type", False))


def _run_plan(arrays: list[Any], value: Any) -> Any:
    default = default_device()
    specs = tuple(_homed_spec(array, default) for array in arrays)
    is_zero = type(value) is int and value == 0
    key = (specs, "refill", is_zero, settings())
    plan = PLANS.get(key)
    if plan is None:
        for array in arrays:
            require_dtype(spec_of_array(array).dtype, "zeros" if is_zero else "full", "jax")
        plan = PLANS.add(key, Plan(specs, constant=0 if is_zero else None, donate=True))
    new = plan.run(value, arrays)
    for position in plan.on_host:
        arrays[position].delete()
    return new


def _refill_each(tree: TreeMeta, old: list[Any], value: Any) -> list[Any]:
    is_traced = is_tracing()
    specs = [spec_of_array(array) for array in old]
    is_zero = type(value) is int and value == 0
    for path, array, spec in zip(tree._paths, old, specs, strict=True):
        try:
            _require_refillable(array, spec, is_zero=is_zero)
        except (MetaError, TypeError) as error:
            raise located(path, error) from None
    seeds = seeds_for(tree, specs, value, "jax")
    if not is_traced and (pair := _shared_buffer(old)):
        first, second = (tree._paths[index] for index in pair)
        raise MetaError(
            f"{first!r} and {second!r} share one buffer, which cannot be donated twice; "
            "copy one of them, or call zeros(describe(arrays))"
        )

    new: list[Any] = [None] * len(old)
    donated = []
    for index, (array, spec, seed) in enumerate(zip(old, specs, seeds, strict=True)):
        if isinstance(array, jax.core.Tracer):
            new[index] = _overwrite_traced(array, spec, seed)
        elif isinstance(array, np.ndarray | np.generic) and not isinstance(seed, jax.core.Tracer):
            new[index] = host.numpy_array(spec.shape, seed)
        elif is_traced or is_number(array):
            (new[index],) = grow([spec], [seed])
        elif seed.ndim:
            new[index] = _overwrite(array, seed)
        else:
            donated.append(index)
    if donated:
        for index, array in zip(donated, _run_plan([old[i] for i in donated], value), strict=True):
            new[index] = array
    return new


def _require_refillable(array: Any, spec: ArraySpec, *, is_zero: bool) -> None:
    if is_torch(array) or isinstance(array, jax.ShapeDtypeStruct):
        raise TypeError(f"refill takes JAX's and NumPy's arrays, found {type(array).__name__}")
    if is_concrete(array) and array.is_deleted():
        raise MetaError("the array was deleted or donated; use what that call returned")
    library: Any = "numpy" if isinstance(array, np.ndarray | np.generic) else "jax"
    require_dtype(spec.dtype, "zeros" if is_zero else "full", library)


def _overwrite(array: Any, seed: Any) -> Any:
    spec = _homed_spec(array, default_device())
    if host.needs_no_program(spec):
        return grow([spec], [seed])[0]
    with own_settings(spec.sharding):
        return program(((spec, 1),), donate=True)(seed, array)[0]


def _overwrite_traced(array: Any, spec: ArraySpec, seed: Any) -> Any:
    kind = traits(spec.dtype).kind
    if kind == "float0":
        return array
    if jax.typeof(array).memory_space == jax.memory.Space.Host:
        filled = _overwrite_traced(jax.device_put(array, jax.memory.Space.Device), spec, seed)
        return jax.device_put(filled, jax.memory.Space.Host)
    seed = jnp.zeros((), spec.dtype) if kind == "key" else seed
    if seed.ndim:
        seed = jnp.broadcast_to(seed, array.shape)
    # Unlike `full_like`, this ties the result to the old array, whose sharding then carries over.
    return with_weak_type(jnp.where(True, seed, array), spec.weak_type)

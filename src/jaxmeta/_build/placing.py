"""The one step that gives values the library, the type and the place that they are to have."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding

from .._meta.arrays import is_torch, varying_axes
from .._meta.dtypes import STRING, DType, key_impl, traits
from .._meta.host import HostArray, fetch, to_torch
from .._meta.placement import for_computing, is_abstract, is_offloaded, spec_of, splits_of
from .._meta.settings import is_tracing, own_settings

Library: TypeAlias = Literal["jax", "numpy", "torch"]


class Target(NamedTuple):
    """Exactly which array to make."""

    shape: tuple[Any, ...]
    dtype: DType
    library: Library = "jax"
    sharding: Any = None
    weak_type: bool = False
    device: Any = None  # PyTorch's, or that of an uncommitted array away from JAX's default
    varying: frozenset[str] = frozenset()  # axes of the `shard_map` around it
    layout: Any = None  # XLA's, if it is to be kept


def place(values: Any, target: Target, *, copy: bool = False) -> Any:
    """`values`, from any library, as `target` says. Without `copy` they may share their memory.

    On the host, PRNG keys are their uint32 data, and a sharded array may be this process's part.
    A JAX array stays where it is if the target has no sharding.
    """
    values = values[...] if isinstance(values, jax.Ref) else values
    if target.library == "torch" and is_torch(values):
        return values.detach().to(target.device, copy=copy)
    if target.library == "jax" and isinstance(values, jax.Array):
        return _constrain(values, target) if is_tracing() else _move(values, target, copy=copy)
    array = fetch(values)
    if traits(target.dtype).kind != "key":
        array = array.astype(target.dtype, copy=False)
    if target.library == "torch":
        return _as_torch(array, target, copy=copy)
    if target.library == "numpy":
        return _copied(array) if copy else array
    with own_settings():
        return _upload(array, target, copy=copy)


def explicit_part(sharding: NamedSharding) -> Any:
    """What of `sharding` belongs to an array's type."""
    mesh = sharding.mesh.abstract_mesh
    splits = [
        tuple(a for a in axes if a in mesh.explicit_axes) for axes in splits_of(sharding.spec)
    ]
    return NamedSharding(mesh, spec_of(splits))


def with_weak_type(array: Any, weak_type: bool) -> Any:
    if getattr(array, "weak_type", False) == weak_type:
        return array
    # No function of JAX's makes a weak type of a chosen dtype, but the primitive does.
    return jax.lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=weak_type, sharding=None
    )


def _move(array: Any, target: Target, *, copy: bool) -> Any:
    sharding = target.sharding
    with own_settings():
        is_computed = copy or getattr(array, "weak_type", False) != target.weak_type
        if is_computed and is_offloaded(array.sharding):
            sharding = sharding or array.sharding
            array = jax.device_put(array, for_computing(array.sharding))
        array = with_weak_type(array, target.weak_type)
        if copy:
            # `device_put` may alias shards that are in place already, whatever it is asked.
            array = array.copy()
        is_in_place = sharding is None or (array.committed and array.sharding == sharding)
        return array if is_in_place else jax.device_put(array, sharding)


def _constrain(array: Any, target: Target) -> Any:
    array, sharding = with_weak_type(array, target.weak_type), target.sharding
    if missing := target.varying - varying_axes(jax.typeof(array)):
        array = jax.lax.pcast(array, tuple(sorted(missing)), to="varying")
    if isinstance(sharding, NamedSharding):
        if sharding.mesh.explicit_axes:
            array = jax.sharding.reshard(array, explicit_part(sharding))
        if sharding.mesh.auto_axes or not is_abstract(sharding):
            array = jax.jit(_identity, out_shardings=for_computing(sharding))(array)
        if not is_offloaded(sharding):
            return array
    return array if sharding is None else jax.device_put(array, sharding)


def _identity(array: Any) -> Any:
    return array


def _upload(array: HostArray, target: Target, *, copy: bool) -> Any:
    # JAX reads host memory later, or keeps it for good, so it must get memory of its own.
    own: Any = _copied if copy else np.asarray
    sharding = landing(target)
    if is_tracing():
        return _constrain(_as_keys(jax.numpy.asarray(own(array)), target), target)
    if sharding is None:
        return finish(jax.device_put(own(array)), target)
    whole = host_shape(target)
    if array.shape != whole:
        return finish(jax.make_array_from_process_local_data(sharding, own(array), whole), target)
    landed = jax.make_array_from_callback(
        whole, sharding, lambda at: own(array[at or ...]), array.dtype
    )
    return finish(landed, target)


def host_shape(target: Target) -> tuple[int, ...]:
    is_key = traits(target.dtype).kind == "key"
    return (*target.shape, target.dtype.itemsize // 4) if is_key else target.shape


def _is_retyped(target: Target) -> bool:
    """Whether the type is one that no data from the host has."""
    return target.weak_type or traits(target.dtype).kind == "key"


def landing(target: Target) -> Any:
    """Where data from the host goes first."""
    return for_computing(target.sharding) if _is_retyped(target) else target.sharding


def finish(landed: Any, target: Target) -> Any:
    """What has landed, with its last touches."""
    return _move(_as_keys(landed, target), target, copy=False) if _is_retyped(target) else landed


def _as_keys(data: Any, target: Target) -> Any:
    is_key = traits(target.dtype).kind == "key"
    return jax.random.wrap_key_data(data, impl=key_impl(target.dtype)) if is_key else data


def _as_torch(array: HostArray, target: Target, *, copy: bool) -> Any:
    if copy and 0 in array.strides:
        # What repeats is spread on the device, and not on the way there.
        source = to_torch(_unbroadcast(array).copy())
        return source.new_empty(array.shape, device=target.device).copy_(source)
    is_usable = array.flags.writeable and min(array.strides, default=0) >= 0
    return to_torch(array if is_usable and not copy else array.copy()).to(target.device)


def _copied(array: HostArray) -> HostArray:
    # The system hands out zeroed pages for nothing.
    if array.dtype != STRING and not any(array.strides) and not any(_unbroadcast(array).tobytes()):
        return np.zeros(array.shape, array.dtype)
    return array.copy()


def _unbroadcast(array: HostArray) -> HostArray:
    return array[*(slice(None if stride else 1) for stride in array.strides), ...]

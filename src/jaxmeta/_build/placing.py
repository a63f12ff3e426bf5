"""The last step of making an array: giving its values their library, type and devices."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.experimental.layout import Layout
from jax.sharding import NamedSharding, Sharding

from .._meta.arrays import is_torch, varying_axes
from .._meta.dtypes import STRING, DType, key_impl, traits
from .._meta.host import HostArray, fetch, to_torch
from .._meta.placement import for_computing, is_abstract, is_offloaded, spec_of, splits_of
from .._meta.settings import is_tracing, needs_own_settings, own_settings

if TYPE_CHECKING:
    import torch

Library: TypeAlias = Literal["jax", "numpy", "torch"]
# An array of one of those libraries.
BuiltArray: TypeAlias = "jax.Array | HostArray | torch.Tensor"


class Target(NamedTuple):
    """Exactly which array to make."""

    shape: tuple[int, ...]  # as in JAX's own annotations, a dim may be symbolic under a trace
    dtype: DType
    library: Library = "jax"
    sharding: Sharding | None = None
    weak_type: bool = False
    # PyTorch's device, or that of an uncommitted JAX array that is not on the default device.
    device: jax.Device | torch.device | None = None
    varying: frozenset[str] = frozenset()  # the `shard_map` axes that its values vary along
    layout: Layout | None = None  # XLA's order in memory, where `refill` must keep it


def place(values: BuiltArray, target: Target, *, copy: bool = False) -> BuiltArray:
    """`values` as the array that `target` describes. Without `copy`, the two may share memory.

    Values on the host give PRNG keys as their uint32 data, and may be only this process's part of a
    sharded array. A JAX array stays where it is if the target has no sharding.
    """
    if target.library == "torch" and is_torch(values):
        return values.detach().to(target.device, copy=copy)
    if target.library == "jax" and isinstance(values, jax.Array):
        return place_jax(values, target, copy=copy)
    array = fetch(values)
    if not _is_key(target):
        array = array.astype(target.dtype, copy=False)
    if target.library == "torch":
        return _as_torch(array, target, copy=copy)
    if target.library == "numpy":
        return _copied(array) if copy else array
    with own_settings():
        return _upload(array, target, copy=copy)


def place_fresh(array: HostArray, target: Target) -> BuiltArray:
    """`place`, in half the time, for an array that was just made in the target's dtype.

    It is for use outside a trace, and not for PRNG keys.
    """
    if target.library == "numpy":
        return array
    is_plain = array.shape == target.shape and not target.weak_type
    if target.sharding is None or not is_plain or needs_own_settings():
        return place(array, target)
    return jax.make_array_from_callback(
        array.shape, target.sharding, array.__getitem__, array.dtype
    )


def place_jax(array: jax.Array, target: Target, *, copy: bool = False) -> jax.Array:
    """`place` for a JAX array that is to stay one."""
    if is_tracing():
        return _constrain(array, target)
    return _move(array, target, copy=copy)


def host_shape(target: Target) -> tuple[int, ...]:
    """The shape of the target's data on the host, where each PRNG key is a row of uint32."""
    if _is_key(target):
        return (*target.shape, target.dtype.itemsize // 4)
    return target.shape


def landing(target: Target) -> Sharding | None:
    """The sharding to send host data to. `finish` takes it from there."""
    if _needs_conversion(target):
        return for_computing(target.sharding)
    return target.sharding


def finish(landed: jax.Array, target: Target) -> jax.Array:
    """The target's array, from host data that was sent to `landing(target)`."""
    if _needs_conversion(target):
        return _move(_wrap_keys(landed, target), target, copy=False)
    return landed


def explicit_part(sharding: NamedSharding) -> NamedSharding:
    """The part of `sharding` that is in an array's type: its mesh, and its Explicit splits."""
    mesh = sharding.mesh.abstract_mesh
    splits = []
    for axes in splits_of(sharding.spec):
        splits.append(tuple(axis for axis in axes if axis in mesh.explicit_axes))
    return NamedSharding(mesh, spec_of(splits))


def using_mesh_of(sharding: NamedSharding | None) -> contextlib.AbstractContextManager[object]:
    """A context in which a traced program makes its values on the mesh of `sharding`, if any."""
    if sharding is None:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh)


def with_weak_type(array: jax.Array, weak_type: bool) -> jax.Array:
    if is_weak(array) == weak_type:
        return array
    # No function of JAX's makes a weak type of a chosen dtype, but the primitive does.
    converted: jax.Array = jax.lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=weak_type, sharding=None
    )
    return converted


def is_weak(array: jax.Array) -> bool:
    # JAX's arrays of PRNG keys lack the attribute.
    return getattr(array, "weak_type", False)


def _is_key(target: Target) -> bool:
    return traits(target.dtype).kind == "key"


def _needs_conversion(target: Target) -> bool:
    """Whether the device must compute the target's type, which data from the host cannot have."""
    return target.weak_type or _is_key(target)


def _wrap_keys(data: jax.Array, target: Target) -> jax.Array:
    if _is_key(target):
        keys: jax.Array = jax.random.wrap_key_data(data, impl=key_impl(target.dtype))
        return keys
    return data


def _move(array: jax.Array, target: Target, *, copy: bool) -> jax.Array:
    """Places a JAX array outside a trace."""
    sharding = target.sharding
    with own_settings():
        needs_computing = copy or is_weak(array) != target.weak_type
        if needs_computing and is_offloaded(array.sharding):
            sharding = sharding or array.sharding
            array = jax.device_put(array, for_computing(array.sharding))
        array = with_weak_type(array, target.weak_type)
        if copy:
            # `device_put` may alias shards that are in place already, whatever it is asked.
            array = array.copy()
        if sharding is not None and not (array.committed and array.sharding == sharding):
            array = jax.device_put(array, sharding)
        return array


def _constrain(array: jax.Array, target: Target) -> jax.Array:
    """Places a JAX array under a trace."""
    array = with_weak_type(array, target.weak_type)
    missing_axes = target.varying - varying_axes(jax.typeof(array))
    if missing_axes:
        array = jax.lax.pcast(array, tuple(sorted(missing_axes)), to="varying")
    sharding = target.sharding
    if isinstance(sharding, NamedSharding):
        if sharding.mesh.explicit_axes:
            array = jax.sharding.reshard(array, explicit_part(sharding))
        if sharding.mesh.auto_axes or not is_abstract(sharding):
            array = jax.jit(_identity, out_shardings=for_computing(sharding))(array)
        if not is_offloaded(sharding):
            return array
    if sharding is not None:
        array = jax.device_put(array, sharding)
    return array


def _identity(array: jax.Array) -> jax.Array:
    return array


def _upload(array: HostArray, target: Target, *, copy: bool) -> jax.Array:
    def handed_over(part: HostArray) -> HostArray:
        # JAX reads host memory later, or keeps it for good, so a copy must be made here.
        return _copied(part) if copy else np.asarray(part)

    def shard_at(index: tuple[slice, ...] | None) -> HostArray:
        return handed_over(array[index or ...])

    if is_tracing():
        constant = jax.numpy.asarray(handed_over(array))
        return _constrain(_wrap_keys(constant, target), target)
    sharding, shape = landing(target), host_shape(target)
    if sharding is None:
        landed = jax.device_put(handed_over(array))
    elif array.shape != shape:
        landed = jax.make_array_from_process_local_data(sharding, handed_over(array), shape)
    else:
        landed = jax.make_array_from_callback(shape, sharding, shard_at, array.dtype)
    return finish(landed, target)


def _as_torch(array: HostArray, target: Target, *, copy: bool) -> torch.Tensor:
    if copy and 0 in array.strides:
        # Send only the distinct values of a broadcast array, and repeat them on the device.
        source = to_torch(_unbroadcast(array).copy())
        return source.new_empty(array.shape, device=target.device).copy_(source)
    can_share = array.flags.writeable and min(array.strides, default=0) >= 0
    if copy or not can_share:
        array = array.copy()
    return to_torch(array).to(target.device)


def _copied(array: HostArray) -> HostArray:
    is_one_number = array.dtype != STRING and not any(array.strides)
    if is_one_number and not any(_unbroadcast(array).tobytes()):
        # This writes nothing, since the operating system hands out pages that are zero already.
        return np.zeros(array.shape, array.dtype)
    return array.copy()


def _unbroadcast(array: HostArray) -> HostArray:
    """A view in which each axis that only repeats its values has size 1."""
    index = [slice(None) if stride else slice(1) for stride in array.strides]
    return array[*index, ...]

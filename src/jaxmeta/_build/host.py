"""Arrays that the host fills: NumPy's, PyTorch's, strings, and those in host memory."""

from typing import Any

import jax
import numpy as np

from .._meta.arrays import ArraySpec
from .._meta.dtypes import STRING, convert_dtype, traits
from .._meta.errors import MetaError
from .._meta.placement import as_sharding, is_offloaded, platform_of
from .programs import with_weak_type
from .values import HostArray, cast_checked


def needs_no_program(spec: ArraySpec) -> bool:
    kind = traits(spec.dtype).kind
    is_placed = isinstance(spec.sharding, jax.sharding.Sharding)
    return kind in ("string", "float0") or (is_placed and is_offloaded(spec.sharding))


def seed_for(value: Any, dtype: Any) -> HostArray:
    """`value` in `dtype`, or in the dtype of a key's data."""
    if dtype is STRING and type(value) is int and value == 0:
        value = ""
    return cast_checked(value, np.dtype(np.uint32) if traits(dtype).kind == "key" else dtype)


def numpy_array(shape: tuple[int, ...], seed: HostArray) -> HostArray:
    # The system hands out zeroed pages for nothing.
    is_zero = seed.dtype != STRING and seed.ndim == 0 and not any(seed.tobytes())
    return np.zeros(shape, seed.dtype) if is_zero else np.full(shape, seed, seed.dtype)


def fill_on_host(spec: ArraySpec, value: Any) -> Any:
    seed = seed_for(value, spec.dtype)
    if spec.sharding is None:
        return numpy_array(spec.shape, seed)
    if traits(spec.dtype).kind == "key" or spec.weak_type:
        # Only a JAX computation makes these types.
        grown = (
            jax.numpy.zeros(spec.shape, spec.dtype)
            if not spec.weak_type
            else jax.numpy.full(spec.shape, seed)
        )
        return jax.device_put(with_weak_type(grown, spec.weak_type), spec.sharding)
    part = spec.sharding.shard_shape(spec.shape)
    return jax.make_array_from_callback(
        spec.shape, spec.sharding, lambda _: numpy_array(part, seed), spec.dtype
    )


def require_host(device: Any) -> None:
    name = device if isinstance(device, str) else platform_of(as_sharding(device))
    if device is not None and name not in ("cpu", "cpu:0"):
        raise MetaError(f"NumPy's arrays live on the host, and cannot go to {device}")


def torch_device(device: Any, sharding: Any) -> Any:
    """PyTorch's device for a `device=` argument or, without one, for a meta's sharding."""
    import torch

    if not isinstance(device, str | torch.device):
        target = as_sharding(device) or sharding
        if target is None:
            return torch.get_default_device()
        if target.num_devices > 1 or platform_of(target) is None:
            raise MetaError(
                'a PyTorch tensor cannot be sharded; choose its place with device="cpu"'
            )
        (only,) = target.device_set
        device = "cpu" if only.platform == "cpu" else f"{only.platform}:{only.local_hardware_id}"
    try:
        found = torch.device(str(device).lower().replace("gpu", "cuda"))
        torch.empty(0, device=found)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MetaError(f"device {str(device)!r} is absent from PyTorch: {error}") from None
    return found


def to_torch(array: HostArray) -> Any:
    """A tensor that shares the memory of `array`."""
    import torch

    bits = array if array.dtype.isbuiltin == 1 else array.view(f"int{8 * array.itemsize}")
    return torch.from_numpy(bits).view(convert_dtype(array.dtype, "torch"))


def torch_array(shape: tuple[int, ...], seed: HostArray, device: Any) -> Any:
    source = to_torch(seed)
    return source.new_empty(shape, device=device).copy_(source)

"""Seeds. A seed is a fill value that is cast to a target's dtype, and ready to be broadcast."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from ..._meta.dtypes import STRING, DType, traits
from ..._meta.encoding import spread
from ..._meta.errors import MetaError
from ..._meta.host import HostArray
from ..._meta.quant import QuantParams, is_plain_zero, stored_range
from ..._meta.shapes import format_shape, require_broadcast
from ..._meta.symbolic import buildable_shape
from ..._meta.tensor import TensorMeta, is_encoded, known_dtype
from ..._meta.value import altered
from ..._quant.arithmetic import encode, require_usable_scale, scale_and_zero_point, working_dtype
from ..._quant.layouts import to_storage, without_scale
from ..casting import SCALARS, cast_checked
from ..placing import Target


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RealSeed:
    """The seed of a quantized or padded tensor, which still holds the real value.

    Scales can be as large as the tensor, so only the step that makes the array encodes the value.
    """

    meta: TensorMeta
    value: jax.Array | HostArray | None  # `None` is a real 0, whose stored value is the zero point
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # without padding

    def stored(self, xp: ModuleType) -> Any:
        """All the tensor's stored values, as an array of `xp`."""
        meta, shape, dtype = self.meta, self.shape, known_dtype(self.meta)
        if self.value is None:
            stored = spread(xp, meta, "zero_point", shape)
        elif meta.quant is None:
            stored = xp.asarray(self.value)
        else:
            real = xp.expand_dims(self.value, list(range(len(shape) - self.value.ndim)))
            scale, zero_point = scale_and_zero_point(xp, meta, shape)
            with np.errstate(all="ignore"):
                stored, _ = encode(xp, meta, real, scale, zero_point)
        return to_storage(xp, meta, xp.broadcast_to(stored.astype(dtype), shape))


Seed: TypeAlias = jax.Array | HostArray | np.generic | RealSeed


class ScalarSeeder(NamedTuple):
    """Makes the seeds of a cached plan from scalars, more quickly than `plain_seed` would."""

    cast_scalar: Callable[[object], np.generic]
    dtype: DType
    shape: tuple[int, ...]  # the target's own for a template, and otherwise ()
    sharding: Sharding | None

    def quickest(self, *, is_kept: bool) -> Callable[[object], Seed]:
        """The better of the two methods, given whether the plan keeps the seed for later calls."""
        # `jit` takes an array from the host faster than `device_put` does. On a mesh, though, it
        # would have another type than a kept seed, and compile again.
        if is_kept or isinstance(self.sharding, NamedSharding):
            return self.on_device
        return self.on_host

    def on_host(self, value: object) -> HostArray | np.generic:
        if not self.shape:
            return self.cast_scalar(value)
        template = np.empty(self.shape, self.dtype)
        template.fill(self.cast_scalar(value))
        return template

    def on_device(self, value: object) -> jax.Array:
        if self.sharding is None:
            seed: jax.Array = jax.device_put(np.asarray(self.on_host(value)))
            return seed
        shard = np.empty(self.sharding.shard_shape(self.shape), self.dtype)
        shard.fill(self.cast_scalar(value))
        return jax.make_array_from_callback(self.shape, self.sharding, lambda _: shard, self.dtype)


def seed_dtype(dtype: DType) -> DType:
    if traits(dtype).kind == "key":
        return np.dtype(np.uint32)
    return dtype


def plain_seed(target: Target, value: object, *, in_tree: bool) -> Seed:
    """The seed for a scalar, an array or a tracer that is stored as it is."""
    seed: jax.Array | HostArray
    if isinstance(value, jax.core.Tracer):
        if traits(target.dtype).kind in ("string", "float0", "key"):
            raise MetaError(f"a traced value cannot fill {traits(target.dtype).name}")
        if target.library != "jax":
            raise MetaError(f"a traced value cannot fill {target.library}'s arrays")
        seed = value.astype(target.dtype)
    else:
        if target.dtype is STRING and type(value) is int and value == 0:
            value = ""  # what `zeros` gives a tensor of strings
        seed = cast_checked(value, seed_dtype(target.dtype))
    _require_fill_shape(seed.shape, target.shape, in_tree=in_tree)
    return seed


def needs_encoding(meta: TensorMeta, value: object) -> bool:
    """Whether any stored element of a tensor that is filled with `value` would differ from it."""
    if not is_encoded(meta):
        return False
    # Padding is 0.0, so even -0.0 differs from it.
    if not _is_zero(value) or np.signbit(np.asarray(value, complex).real):
        return True
    return meta.quant is not None and not is_plain_zero(meta.quant.zero_point)


def real_seed(meta: TensorMeta, target: Target, value: object, *, in_tree: bool) -> Seed:
    """The seed for a tensor that `needs_encoding`."""
    shape, quant = buildable_shape(meta.shape), meta.quant
    # The meta is an argument of the program, which would compile again for these fields.
    meta = altered(meta, name=None, sharding=None, bounds=None)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((meta, value)))
    if is_traced and target.library != "jax":
        raise MetaError("traced values cannot fill an array on the host")

    real_dtype = known_dtype(meta)
    if quant is not None:
        if _is_zero(value):
            return RealSeed(without_scale(meta), None, shape)
        require_usable_scale(quant, on_host=target.library != "jax")
        real_dtype = working_dtype(quant.scale.dtype)
    if isinstance(value, jax.core.Tracer):
        _require_fill_shape(value.shape, shape, in_tree=in_tree)
        return RealSeed(meta, value, shape)
    real = cast_checked(value, real_dtype)
    _require_fill_shape(real.shape, shape, in_tree=in_tree)
    if quant is not None and not is_traced:
        _require_in_range(meta, quant, real, shape)
    return RealSeed(meta, real, shape)


def _is_zero(value: object) -> bool:
    return isinstance(value, SCALARS) and bool(value == 0)


def _require_fill_shape(found: tuple[int, ...], shape: tuple[int, ...], *, in_tree: bool) -> None:
    if found and in_tree:
        raise MetaError(f"a tree's fill value must be a scalar, found shape {format_shape(found)}")
    require_broadcast("a value", found, shape)


def _require_in_range(
    meta: TensorMeta, quant: QuantParams, real: HostArray, shape: tuple[int, ...]
) -> None:
    # A scalar can be tried against the scales as they are, without spreading them over the tensor.
    scale, zero_point = quant.scale, quant.zero_point
    if real.ndim or isinstance(scale, TensorMeta) or isinstance(zero_point, TensorMeta):
        scale, zero_point = scale_and_zero_point(np, meta, shape)
    real, scale, zero_point = np.broadcast_arrays(real, np.asarray(scale), np.asarray(zero_point))
    with np.errstate(all="ignore"):
        _, is_inside = encode(np, meta, real, scale, zero_point)
    if is_inside.all():
        return
    first = tuple(np.argwhere(~is_inside)[0])
    step, offset = float(scale[first]), float(zero_point[first])
    low, high = stored_range(meta.dtype, quant.bits, quant.narrow)
    raise MetaError(
        f"the value {float(real[first]):g} is outside the quantized range, "
        f"{(low - offset) * step:g} to {(high - offset) * step:g}; change it, or the scale"
    )

"""Filling a quantized or padded tensor, whose stored values are not the real value given."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._meta.arrays import ArraySpec
from .._meta.errors import MetaError
from .._meta.placement import is_offloaded
from .._meta.quant import is_plain_zero, stored_range
from .._meta.symbolic import buildable_shape
from .._meta.tensor import TensorMeta
from .codec import encode, spread, working_dtype
from .programs import move, own_settings
from .storage import to_storage, without_scale
from .targets import is_tracing
from .values import SCALARS, cast_checked, require_broadcast


def is_zero(value: Any) -> bool:
    return isinstance(value, SCALARS) and value == 0


def stores_value_as_it_is(meta: TensorMeta, value: Any) -> bool:
    if not meta._is_encoded:
        return True
    is_positive_zero = is_zero(value) and not np.signbit(complex(value).real)
    return is_positive_zero and (meta.quant is None or is_plain_zero(meta.quant.zero_point))


def fill_encoded(meta: TensorMeta, spec: ArraySpec, value: Any, *, on_host: bool) -> Any:
    shape = buildable_shape(meta.shape)
    meta = meta._with(name=None, sharding=None)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((meta, value)))
    if on_host and is_traced:
        raise MetaError("traced values cannot fill an array on the host")
    if meta.quant is not None and is_zero(value):
        meta, value = without_scale(meta), None
    elif not isinstance(value, jax.core.Tracer):
        real = meta.dtype if meta.quant is None else working_dtype(meta.quant.scale.dtype)
        value = cast_checked(value, real)
    if value is not None:
        require_broadcast(value.shape, shape)
        if meta.quant is not None and not is_traced:
            _require_in_range(meta, value, shape)
    if on_host:
        with np.errstate(all="ignore"):
            return np.array(_fill(np, meta, value, shape))
    if is_tracing():
        return move(_fill(jnp, meta, value, shape), spec.sharding, spec.weak_type)
    sharding = (
        spec.sharding.with_memory_kind("device") if is_offloaded(spec.sharding) else spec.sharding
    )
    with own_settings():
        return move(_compiled(sharding)(meta, value, shape), spec.sharding, spec.weak_type)


def _require_in_range(meta: Any, value: Any, shape: tuple[int, ...]) -> None:
    scale, zero_point = meta.quant.scale, meta.quant.zero_point
    if value.ndim or isinstance(scale, TensorMeta) or isinstance(zero_point, TensorMeta):
        scale, zero_point = (spread(np, meta, field, shape) for field in ("scale", "zero_point"))
    value, scale, zero_point = np.broadcast_arrays(value, np.asarray(scale), np.asarray(zero_point))
    with np.errstate(all="ignore"):
        is_outside = ~encode(np, meta, value, scale, zero_point)[1]
    if is_outside.any():
        bad, step, point = (float(x[is_outside][0]) for x in (value, scale, zero_point))
        low, high = stored_range(meta.dtype, meta.quant.bits, meta.quant.narrow)
        raise MetaError(
            f"the value {bad:g} is outside the quantized range, "
            f"{(low - point) * step:g} to {(high - point) * step:g}; change it, or the scale"
        )


def _fill(xp: Any, meta: Any, value: Any, shape: tuple[Any, ...]) -> Any:
    if value is None:
        stored = spread(xp, meta, "zero_point", shape)
    elif meta.quant is None:
        stored = xp.asarray(value)
    else:
        x = xp.expand_dims(value, list(range(len(shape) - value.ndim)))
        parameters = (spread(xp, meta, field, shape) for field in ("scale", "zero_point"))
        stored = encode(xp, meta, x, *parameters)[0]
    return to_storage(xp, meta, xp.broadcast_to(stored.astype(meta.dtype), shape))


@functools.lru_cache(maxsize=64)
def _compiled(sharding: Any) -> Any:
    return jax.jit(functools.partial(_fill, jnp), static_argnums=2, out_shardings=sharding)

"""The arithmetic between real and stored values, on logical shapes, in NumPy or in JAX."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from .._meta.dtypes import DType, as_dtype, canonical_dtype, traits
from .._meta.encoding import ArrayT, spread
from .._meta.errors import MetaError
from .._meta.quant import QuantParams, scale_extremes, stored_range
from .._meta.tensor import TensorMeta, known_dtype


def quant_of(meta: TensorMeta) -> QuantParams:
    """The quantization of a meta that must have one."""
    if meta.quant is None:
        raise MetaError(f"{meta} is not quantized; use calibrate, or .replace(quant=...)")
    return meta.quant


def working_dtype(*dtypes: DType | None) -> DType:
    """The dtype to compute in: float64 if one of `dtypes` is, and otherwise float32."""
    if any(dtype == np.float64 for dtype in dtypes):
        return as_dtype("float64")
    return as_dtype("float32")


def require_usable_scale(quant: QuantParams, *, on_host: bool = False) -> None:
    """Refuses a scale that the arithmetic would take for 0 or for infinity."""
    working = working_dtype(quant.scale.dtype)
    if on_host:
        limits, least = ml_dtypes.finfo(working), 0.0
    else:
        # XLA flushes subnormal numbers to 0.
        limits = ml_dtypes.finfo(canonical_dtype(working))
        least = float(limits.tiny)
    for scale in scale_extremes(quant) or ():
        if not least <= scale <= float(limits.max):
            raise MetaError(
                f"the scale {scale:.3g} is outside {limits.tiny:.3g} to {limits.max:.3g}, the "
                f"range of {limits.dtype} in XLA; rescale the tensor, or use float64 with x64 on"
            )


def scale_and_zero_point(
    xp: ModuleType, meta: TensorMeta, shape: tuple[int, ...]
) -> tuple[Any, Any]:
    """Both as arrays of `xp`, ready to broadcast against a tensor of `shape`."""
    return spread(xp, meta, "scale", shape), spread(xp, meta, "zero_point", shape)


def encode(
    xp: ModuleType, meta: TensorMeta, real: ArrayT, scale: ArrayT, zero_point: ArrayT
) -> tuple[ArrayT, ArrayT]:
    """The stored values for real ones, and whether each was within the stored range."""
    quant, dtype = quant_of(meta), known_dtype(meta)
    low, high = stored_range(dtype, quant.bits, quant.narrow)
    working = working_dtype(real.dtype, scale.dtype)
    divide = np.divide if xp is np else _divide_exactly
    ratio = divide(real.astype(working), scale.astype(working))
    offset = zero_point.astype(working)

    if traits(dtype).kind == "float":
        # XLA drops the addition of a constant 0, which would have turned -0.0 into 0.0.
        exact = xp.where(ratio + offset == 0, 0, ratio + offset)
        if not _has_nan(dtype):
            exact = xp.where(xp.isnan(exact), offset, exact)
        # A calibrated maximum may come back a rounding error above the limit.
        is_inside = xp.abs(ratio + offset) <= high * (1 + 4 * float(ml_dtypes.finfo(working).eps))
        return xp.clip(exact, low, high).astype(dtype), is_inside

    steps = xp.rint(ratio)
    if quant.rounding == "half_away":
        # Adding the zero point first could round a near-tie into a tie.
        away = ratio + xp.where(ratio + offset < 0, -0.5, 0.5).astype(working)
        steps = xp.where(abs(ratio - steps) == 0.5, away, steps)
    is_inside = (steps + offset >= float(low)) & (steps + offset <= float(high))
    steps = xp.where(xp.isnan(steps), 0, steps)
    if traits(dtype).bits < 32:
        return xp.clip(steps + offset, low, high).astype(dtype), is_inside
    return _add_as_integers(xp, zero_point, steps, dtype, int(low), int(high)), is_inside


def _has_nan(dtype: DType) -> bool:
    return bool(np.isnan(np.array(np.nan).astype(dtype)))


def _add_as_integers(
    xp: ModuleType, zero_point: ArrayT, steps: ArrayT, dtype: DType, low: int, high: int
) -> ArrayT:
    """`clip(zero_point + steps, low, high)` in wrapping uint32, since float32 would round it."""
    start = zero_point.astype(dtype).astype(np.uint32)
    is_far = xp.abs(steps) >= 2.0**32
    distance = xp.where(is_far, 0, xp.abs(steps)).astype(np.uint32)
    distance = xp.where(is_far, np.uint32(2**32 - 1), distance)
    up = start + xp.minimum(distance, np.uint32(high % 2**32) - start)
    down = start - xp.minimum(distance, start - np.uint32(low % 2**32))
    total: ArrayT = xp.where(steps < 0, down, up).astype(dtype)
    return total


@jax.custom_batching.custom_vmap
def _divide_exactly(real: jax.Array, scale: jax.Array) -> jax.Array:
    """`real / scale`, rounded as NumPy rounds it.

    If a divisor is a broadcast, XLA multiplies by its reciprocal, and a near-tie may then round the
    other way. So this divisor is made to depend on each element's index, through a condition that
    is never true. A barrier around the divisor would work too, but would store it at full size.
    """
    real, scale = jnp.broadcast_arrays(real, scale)
    index = jnp.zeros_like(real, np.int32)
    for axis in range(real.ndim):
        index |= jax.lax.broadcasted_iota(np.int32, real.shape, axis)
    never = index < jax.lax.optimization_barrier(np.int32(0))
    return real / jnp.where(never, real, scale)


@_divide_exactly.def_vmap
def _divide_batches(
    batch_size: int, are_batched: list[bool], *operands: jax.Array
) -> tuple[jax.Array, bool]:
    """Under `vmap`, the divisor must depend on the index in the batch too."""
    batched = []
    for operand, is_batched in zip(operands, are_batched, strict=True):
        batched.append(operand if is_batched else operand[None])
    rank = max(operand.ndim for operand in batched)
    aligned = []
    for operand in batched:
        missing = rank - operand.ndim
        aligned.append(jnp.expand_dims(operand, range(1, 1 + missing)))
    return _divide_exactly(*aligned), True


def decode(stored: jax.Array, scale: jax.Array, zero_point: jax.Array, dtype: DType) -> jax.Array:
    """The real values for stored ones, in `dtype`."""
    working, row = working_dtype(dtype, scale.dtype), traits(as_dtype(stored))
    if row.bits < 32:
        steps = stored.astype(working) - zero_point.astype(working)
    else:
        # Subtracting in float32 would round both sides first, and in int32 could overflow.
        point = zero_point.astype(stored.dtype)
        distance = (jnp.maximum(stored, point) - jnp.minimum(stored, point)).astype(np.uint32)
        steps = jnp.where(stored < point, -distance.astype(working), distance.astype(working))
    real = steps * scale.astype(working)
    # A range that is rounded to whole steps may reach past the dtype that it was calibrated on.
    largest = float(ml_dtypes.finfo(dtype).max)
    saturated = jnp.clip(real, -largest, largest)
    if row.kind == "float":
        saturated = jnp.where(jnp.isinf(steps), real, saturated)  # a stored infinity stays one
    return saturated.astype(dtype)

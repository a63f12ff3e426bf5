"""The arithmetic between real and stored values, on logical shapes, in NumPy or in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from .._meta.dtypes import DType, as_dtype, canonical_dtype, traits
from .._meta.errors import MetaError
from .._meta.quant import scale_extremes, stored_range


def working_dtype(*dtypes: Any) -> DType:
    return as_dtype("float64" if any(dtype == np.float64 for dtype in dtypes) else "float32")


def require_usable_scale(quant: Any, *, on_host: bool = False) -> None:
    """Refuses a scale that the arithmetic would take for 0 or for infinity."""
    working = working_dtype(quant.scale.dtype)
    limits = np.finfo(working if on_host else canonical_dtype(working))
    least = 0 if on_host else float(limits.tiny)
    for scale in scale_extremes(quant) or ():
        if not least <= scale <= float(limits.max):
            raise MetaError(
                f"the scale {scale:.3g} is outside {limits.tiny:.3g} to {limits.max:.3g}, in which "
                f"XLA computes {limits.dtype}; rescale the tensor, or use float64 with x64 on"
            )


def encode(xp: Any, meta: Any, x: Any, scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """The stored values of `x`, and whether each was within the range."""
    quant, dtype = meta.quant, meta.dtype
    low, high = stored_range(dtype, quant.bits, quant.narrow)
    working = working_dtype(x.dtype, scale.dtype)
    divide = np.divide if xp is np else _divide_exactly
    ratio = divide(x.astype(working), scale.astype(working))
    offset = zero_point.astype(working)
    if traits(dtype).kind == "float":
        # XLA drops the addition of a constant 0, which would have turned -0.0 into 0.0.
        exact = xp.where(ratio + offset == 0, 0, ratio + offset)
        if not np.isnan(np.array(np.nan).astype(dtype)):
            exact = xp.where(xp.isnan(exact), offset, exact)
        # A calibrated maximum may come back a rounding error above the limit.
        is_inside = abs(ratio + offset) <= high * (1 + 4 * float(ml_dtypes.finfo(working).eps))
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
    # float32 cannot count to 2**32, so the zero point is added in wrapping integers.
    start = zero_point.astype(dtype).astype(np.uint32)
    is_far = abs(steps) >= 2.0**32
    distance = xp.where(
        is_far, np.uint32(2**32 - 1), xp.where(is_far, 0, abs(steps)).astype(np.uint32)
    )
    up = start + xp.minimum(distance, np.uint32(high % 2**32) - start)
    down = start - xp.minimum(distance, start - np.uint32(low % 2**32))
    return xp.where(steps < 0, down, up).astype(dtype), is_inside


@jax.custom_batching.custom_vmap
def _divide_exactly(x: Any, scale: Any) -> Any:
    """`x / scale`, rounded as NumPy rounds it.

    XLA multiplies by the reciprocal of a divisor that is a broadcast, which moves near-ties. This
    divisor depends on every index, so it is none, and unlike a barrier round it, stores nothing.
    """
    x, scale = jnp.broadcast_arrays(x, scale)
    index = jnp.zeros_like(x, np.int32)
    for axis in range(x.ndim):
        index |= jax.lax.broadcasted_iota(np.int32, x.shape, axis)
    never = index < jax.lax.optimization_barrier(np.int32(0))
    return x / jnp.where(never, x, scale)


@_divide_exactly.def_vmap
def _divide_batches(_: int, are_batched: list[bool], *operands: Any) -> tuple[Any, bool]:
    # The batch's index must enter the divisor too.
    rows = [
        x if is_batched else x[None] for x, is_batched in zip(operands, are_batched, strict=True)
    ]
    rank = max(x.ndim for x in rows)
    return _divide_exactly(*(jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) for x in rows)), True


def decode(stored: Any, scale: Any, zero_point: Any, dtype: DType) -> Any:
    working = working_dtype(dtype, scale.dtype)
    if traits(as_dtype(stored)).bits < 32:
        steps = stored.astype(working) - zero_point.astype(working)
    else:
        point = zero_point.astype(stored.dtype)
        distance = (jnp.maximum(stored, point) - jnp.minimum(stored, point)).astype(np.uint32)
        steps = jnp.where(stored < point, -distance.astype(working), distance.astype(working))
    real, limits = steps * scale.astype(working), ml_dtypes.finfo(dtype)
    # A range that is rounded to whole steps may reach past the dtype that it was calibrated on.
    finite = jnp.clip(real, -float(limits.max), float(limits.max))
    is_float = traits(as_dtype(stored)).kind == "float"
    return (jnp.where(jnp.isinf(steps), real, finite) if is_float else finite).astype(dtype)

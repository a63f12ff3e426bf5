"""`calibrate`: scales and zero points that cover a tensor's values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._meta.dtypes import DType, as_dtype, dtype_name, require_buildable, require_held, traits
from .._meta.errors import MetaError
from .._meta.placement import respec, splits_of
from .._meta.quant import QuantParams, as_axes, blocks_by_axis, stored_range
from .._meta.settings import explicit_transfers, is_tracing
from .._meta.tensor import TensorMeta, as_float_dtype, meta_of
from .arithmetic import working_dtype
from .quantization import as_reals


class _CalibrationOptions(NamedTuple):
    """The static argument of the compiled calibration."""

    dtype: DType
    low: float  # the least stored value
    high: float
    fixed_zero_point: float | None  # `None` if it is to be calibrated too
    block_sizes: tuple[tuple[int, int], ...]  # each axis that the scale varies along, and its block
    is_blocked: bool
    scale_dtype: DType | None
    largest_scale: float


def calibrate(
    x: object,
    dtype: object,
    *,
    axis: int | Sequence[int] | None = None,
    block_size: int | Sequence[int] | None = None,
    symmetric: bool = True,
    bits: int | None = None,
    scale_dtype: object = None,
) -> TensorMeta:
    """A quantized meta whose range covers 0 and the finite values of an array.

    Args:
        x: Real values.
        dtype: The stored type: an integer of 2 to 32 bits, or a signed float8 or float4.
        axis: The axis or axes that the scale varies along. `None` gives one scale.
        block_size: The elements along each of those axes that share a scale.
        symmetric: Whether the zero point is the middle of the range.
        bits: How many of an integer's bits are used.
        scale_dtype: The float dtype of the scales, which are rounded up to it. By default it is
            float32, or float64 for such values.

    Returns:
        The meta of `x` in `dtype`, with its `QuantParams`.

    Raises:
        MetaError: `dtype` cannot store quantized values, or the options do not fit it or `x`.

    >>> jm.calibrate(jnp.array([[127.0, -3.0], [1.0, 254.0]]), "int8", axis=0).quant.scale
    Array([1., 2.], dtype=float32)
    """
    reals, stored_dtype = as_reals(x), as_dtype(dtype)
    low, high = stored_range(stored_dtype, bits, False)
    require_held(stored_dtype)
    if traits(stored_dtype).kind == "float" and not symmetric:
        raise MetaError(f"{dtype_name(stored_dtype)} is symmetric about 0; leave symmetric=True")
    if symmetric and bits == 1:
        raise MetaError("one bit has no symmetric range; pass symmetric=False")
    kept_dtype = None if scale_dtype is None else _as_scale_dtype(scale_dtype)
    largest_scale = math.inf
    if kept_dtype is not None and is_tracing():
        # `QuantParams` refuses a scale that overflowed, but cannot see a traced one. It saturates.
        largest_scale = float(jnp.finfo(kept_dtype).max)
    _, blocks = as_axes(axis, block_size)
    middle = 0 if low else (high + 1) // 2
    options = _CalibrationOptions(
        stored_dtype,
        low,
        high,
        fixed_zero_point=middle if symmetric else None,
        block_sizes=tuple(blocks_by_axis(axis, block_size, reals.ndim).items()),
        is_blocked=bool(blocks),
        scale_dtype=kept_dtype,
        largest_scale=largest_scale,
    )
    with explicit_transfers():
        scale, zero_point = _calibrate(reals, options)
    if symmetric:
        zero_point = middle
    quant = QuantParams(scale, zero_point, bits=bits, axis=axis, block_size=block_size)
    return meta_of(reals).replace(dtype=stored_dtype, quant=quant, weak_type=False)


def _as_scale_dtype(scale_dtype: object) -> DType:
    dtype = as_float_dtype(scale_dtype)
    require_buildable(dtype)
    if traits(dtype).bits < 8:
        raise MetaError(f"a scale needs 8 bits or more, found {dtype_name(dtype)}")
    return dtype


@functools.partial(jax.jit, static_argnums=1)
def _calibrate(
    reals: jax.Array, options: _CalibrationOptions
) -> tuple[jax.Array, jax.Array | None]:
    """The scale, and the zero point unless that is fixed."""
    low, high = float(options.low), float(options.high)
    working = working_dtype(reals.dtype)
    reals = jax.lax.stop_gradient(reals).astype(working)
    reals = jnp.where(jnp.isfinite(reals), reals, 0)
    least = _extremes(jnp.min, reals, options)
    most = _extremes(jnp.max, reals, options)
    if options.fixed_zero_point is None:
        # `most - least` could overflow.
        scale = most / (high - low) - least / (high - low)
    else:
        scale = jnp.maximum(most, -least) / (high - options.fixed_zero_point)
    # XLA flushes subnormal numbers to 0, which cannot be a scale.
    limits = jnp.finfo(reals.dtype)
    scale = jnp.clip(scale, limits.tiny, min(options.largest_scale, float(limits.max)))
    scale = jnp.where(most > least, scale, 1)
    if options.scale_dtype is not None:
        scale = _rounded_up(scale, options.scale_dtype)
    if options.fixed_zero_point is not None:
        return scale, None
    zero_point = jnp.rint(low - least / scale.astype(reals.dtype))
    return scale, jnp.clip(zero_point, low, high).astype(options.dtype)


def _rounded_up(scale: jax.Array, dtype: DType) -> jax.Array:
    """`scale` in `dtype`. Rounded down, it would leave the largest values out of range, or be 0."""
    # On a GPU, XLA may skip a conversion to a narrow float that is converted straight back.
    nearest = jax.lax.optimization_barrier(scale.astype(dtype))
    bits = nearest.view(f"uint{traits(dtype).bits}")
    rounded: jax.Array = jnp.where(nearest.astype(scale.dtype) < scale, bits + 1, bits)
    return rounded.view(dtype)


def _extremes(
    reduce: Callable[..., jax.Array], reals: jax.Array, options: _CalibrationOptions
) -> jax.Array:
    """For each scale, the `jnp.min` or the `jnp.max` of 0 and the values that it serves."""
    if not options.is_blocked:
        scale_axes = [axis for axis, _ in options.block_sizes]
        other_axes = [axis for axis in range(reals.ndim) if axis not in scale_axes]
        # The scale's dims are in the order that the user gave their axes in.
        order = [sorted(scale_axes).index(axis) for axis in scale_axes]
        return reduce(reals, other_axes, initial=0).transpose(order)
    for axis, block in options.block_sizes:
        reals = reduce(_cut_into_blocks(reals, axis, block), axis + 1, initial=0)
    return reals


def _cut_into_blocks(array: jax.Array, axis: int, block: int) -> jax.Array:
    """`array` with `axis` as two: the blocks, and their elements. Zeros fill up the last block."""
    before, size, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    if isinstance(size, int):  # and not symbolic
        block = min(block, max(size, 1))
    array = _with_whole_blocks(array, axis, block)
    missing = -size % block
    if missing:
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, missing)
        array = jnp.pad(array, padding)
    return array.reshape(*before, (size + missing) // block, block, *after)


def _with_whole_blocks(array: jax.Array, axis: int, block: int) -> jax.Array:
    """`array`, with no Explicit split of `axis` that would cut through a block."""
    sharding = jax.typeof(array).sharding
    splits = list(splits_of(sharding.spec, array.ndim))
    if splits[axis] and sharding.shard_shape(array.shape)[axis] % block:
        splits[axis] = ()
        array = jax.sharding.reshard(array, respec(sharding, splits))
    return array

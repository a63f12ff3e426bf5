"""`calibrate`: scales and zero points that cover a tensor's values."""

import functools
import math
from collections.abc import Sequence
from typing import Any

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


def calibrate(
    x: Any,
    dtype: Any,
    *,
    axis: int | Sequence[int] | None = None,
    block_size: int | Sequence[int] | None = None,
    symmetric: bool = True,
    bits: int | None = None,
    scale_dtype: Any = None,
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
    x, dtype = as_reals(x), as_dtype(dtype)
    low, high = stored_range(dtype, bits, False)
    require_held(dtype)
    is_float = traits(dtype).kind == "float"
    if is_float and not symmetric:
        raise MetaError(f"{dtype_name(dtype)} is symmetric about 0; leave symmetric=True")
    if symmetric and bits == 1:
        raise MetaError("one bit has no symmetric range; pass symmetric=False")
    if scale_dtype is not None:
        scale_dtype = as_float_dtype(scale_dtype)
        require_buildable(scale_dtype)
        if traits(scale_dtype).bits < 8:
            raise MetaError(f"a scale needs 8 bits or more, found {dtype_name(scale_dtype)}")
    # A scale that overflows is refused where it can be seen, and saturates where it cannot.
    largest = (
        math.inf if scale_dtype is None or not is_tracing() else float(jnp.finfo(scale_dtype).max)
    )
    _, blocks = as_axes(axis, block_size)
    by_axis = tuple(blocks_by_axis(axis, block_size, x.ndim).items())
    middle = 0 if low else (high + 1) // 2
    with explicit_transfers():
        scale, zero_point = _calibrate(
            x,
            by_axis,
            bool(blocks),
            (low, high, middle if symmetric else None, largest),
            dtype,
            scale_dtype,
        )
    quant = QuantParams(
        scale, middle if symmetric else zero_point, bits=bits, axis=axis, block_size=block_size
    )
    return meta_of(x).replace(dtype=dtype, quant=quant, weak_type=False)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _calibrate(
    x: Any, by_axis: Any, is_blocked: bool, limits: Any, dtype: DType, scale_dtype: DType
) -> tuple[Any, Any]:
    low, high, middle, largest = limits
    x = jax.lax.stop_gradient(x).astype(working_dtype(x.dtype))
    x = jnp.where(jnp.isfinite(x), x, 0)
    least, most = (_reduce(extreme, x, dict(by_axis), is_blocked) for extreme in (jnp.min, jnp.max))
    if middle is None:
        # Dividing first keeps a range as wide as the dtype's own finite.
        scale = most / float(high - low) - least / float(high - low)
    else:
        scale = jnp.maximum(most, -least) / float(high - middle)
    # XLA flushes subnormal numbers to 0, which is no scale.
    limits = jnp.finfo(x.dtype)
    scale = jnp.where(
        most > least, jnp.clip(scale, limits.tiny, min(largest, float(limits.max))), 1
    )
    kept = scale if scale_dtype is None else _rounded_up(scale, scale_dtype)
    if middle is not None:
        return kept, None
    zero_point = jnp.rint(float(low) - least / kept.astype(x.dtype))
    return kept, jnp.clip(zero_point, float(low), float(high)).astype(dtype)


def _rounded_up(scale: Any, dtype: DType) -> Any:
    """A scale that is rounded down would leave the largest values outside the range, or be 0."""
    # On a GPU, XLA may skip a conversion to a narrow float that is converted straight back.
    nearest = jax.lax.optimization_barrier(scale.astype(dtype))
    bits = nearest.view(f"uint{traits(dtype).bits}")
    return jnp.where(nearest.astype(scale.dtype) < scale, bits + 1, bits).view(dtype)


def _reduce(extreme: Any, x: Any, by_axis: dict[int, int], is_blocked: bool) -> Any:
    if not is_blocked:
        others = [axis for axis in range(x.ndim) if axis not in by_axis]
        order = [sorted(by_axis).index(axis) for axis in by_axis]
        return extreme(x, others, initial=0).transpose(order)
    for axis, block in by_axis.items():
        size = x.shape[axis]
        block = min(block, max(size, 1)) if isinstance(size, int) else block
        x = _with_whole_blocks(x, axis, block)
        if missing := -size % block:
            x = jnp.pad(x, [(0, missing if a == axis else 0) for a in range(x.ndim)])
        blocks = x.reshape(*x.shape[:axis], (size + missing) // block, block, *x.shape[axis + 1 :])
        x = extreme(blocks, axis + 1, initial=0)
    return x


def _with_whole_blocks(x: Any, axis: int, block: int) -> Any:
    """`x`, with no Explicit split of `axis` that would cut through a block."""
    sharding = jax.typeof(x).sharding
    splits = list(splits_of(sharding.spec, x.ndim))
    if not splits[axis] or sharding.shard_shape(x.shape)[axis] % block == 0:
        return x
    splits[axis] = ()
    return jax.sharding.reshard(x, respec(sharding, splits))

"""`quantize`, `dequantize`, `fake_quant` and `calibrate`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._check.checks import check
from .._meta.arrays import is_torch
from .._meta.dtypes import DType, as_dtype, dtype_name, require_held, traits
from .._meta.errors import MetaError, locating
from .._meta.placement import respec, splits_of
from .._meta.quant import QuantParams, as_axes, blocks_by_axis, stored_range
from .._meta.tensor import TensorMeta, as_float_dtype, meta_of
from .codec import decode, encode, spread, working_dtype
from .storage import deliver, from_storage, require_meta, stored_pattern, to_storage
from .targets import require_dtype
from .values import to_numpy


def quantize(meta: TensorMeta, x: Any) -> Any:
    """The stored values for the real values `x`, placed as `meta` says.

    Values beyond the range saturate, infinite ones too. NaN becomes the zero point, unless the
    stored type has a NaN.

    >>> quantize(TensorMeta((3,), "int8", quant=QuantParams(0.5)), [1.25, -3.0, 1000.0])
    Array([  2,  -6, 127], dtype=int8)
    """
    x = _checked_reals(meta, x)
    with locating(meta.name):
        return deliver(_quantize(meta._derived(portable), x), meta)


def dequantize(meta: TensorMeta, q: Any, dtype: Any = jnp.float32) -> Any:
    """The real values, in the float `dtype`, for the stored values `q`."""
    _require_quantized(meta)
    check(meta._derived(stored_pattern), q)
    dtype = as_float_dtype(dtype)
    require_dtype(dtype, "data", "jax")
    with locating(meta.name):
        return _dequantize(meta._derived(portable), to_numpy(q) if is_torch(q) else q, dtype)


def fake_quant(meta: TensorMeta, x: Any) -> Any:
    """`x` quantized and dequantized. Its gradient passes inside the range, and stops outside."""
    x = _checked_reals(meta, x)
    with locating(meta.name):
        return _fake_quant(meta._derived(portable), x)


def _require_quantized(meta: TensorMeta) -> None:
    require_meta(meta)
    if meta.quant is None:
        raise MetaError(f"{meta} is not quantized; use calibrate, or .replace(quant=...)")


def portable(meta: TensorMeta) -> TensorMeta:
    """`meta` without the fields that would compile the same program again."""
    return meta._with(name=None, sharding=None, const=False)


def _checked_reals(meta: TensorMeta, x: Any) -> Any:
    _require_quantized(meta)
    x = _as_reals(x)
    if x.shape != meta._spec.shape:
        check(TensorMeta(meta.storage_shape, None, name=meta.name), x)
    return x


def _as_reals(x: Any) -> Any:
    x = x if isinstance(x, jax.Array) else to_numpy(x)
    kind = "object" if x.dtype == object else traits(as_dtype(x)).kind
    if kind not in ("float", "int"):
        raise TypeError(f"expected an array of real numbers, found {x.dtype}")
    return x if kind == "float" else x.astype(as_dtype(float))


def _parameters(meta: TensorMeta, x: Any) -> tuple[Any, Any]:
    """The scale and the zero point for `x`. Spread over all of it, they are split as it is."""
    sharding = jax.typeof(x).sharding
    scale, zero_point = [
        jax.sharding.reshard(values, sharding)
        if values.shape == x.shape and sharding.mesh.explicit_axes
        else values
        for values in (spread(jnp, meta, field, x.shape) for field in ("scale", "zero_point"))
    ]
    return scale, zero_point


@jax.jit
def _quantize(meta: TensorMeta, x: Any) -> Any:
    meta, x = jax.lax.stop_gradient((meta, from_storage(jnp, meta, x)))
    return to_storage(jnp, meta, encode(jnp, meta, x, *_parameters(meta, x))[0])


@functools.partial(jax.jit, static_argnums=2)
def _dequantize(meta: TensorMeta, q: Any, dtype: DType) -> Any:
    q = from_storage(jnp, meta, q)
    return to_storage(jnp, meta._with(quant=None), decode(q, *_parameters(meta, q), dtype))


@jax.jit
def _fake_quant(meta: TensorMeta, x: Any) -> Any:
    x = from_storage(jnp, meta, x)
    meta, fixed = jax.lax.stop_gradient((meta, x))
    parameters = _parameters(meta, x)
    stored, is_inside = encode(jnp, meta, fixed, *parameters)
    # On a GPU, XLA may skip a conversion to a narrow float that is converted straight back.
    real = decode(jax.lax.optimization_barrier(stored), *parameters, x.dtype)
    return to_storage(jnp, meta._with(quant=None), real + jnp.where(is_inside, x - fixed, 0))


def calibrate(
    x: Any,
    dtype: Any,
    *,
    axis: int | Sequence[int] | None = None,
    block_size: int | Sequence[int] | None = None,
    symmetric: bool = True,
    bits: int | None = None,
) -> TensorMeta:
    """A quantized meta whose range covers 0 and the finite values of `x`.

    `axis`, `block_size` and `bits` are those of `QuantParams`. A `symmetric` range has its zero
    point in the middle.

    >>> calibrate(jnp.array([[127.0, -3.0], [1.0, 254.0]]), "int8", axis=0).quant.scale
    Array([1., 2.], dtype=float32)
    """
    x, dtype = _as_reals(x), as_dtype(dtype)
    low, high = stored_range(dtype, bits, False)
    require_held(dtype)
    is_float = traits(dtype).kind == "float"
    if is_float and not symmetric:
        raise MetaError(f"{dtype_name(dtype)} is symmetric about 0; leave symmetric=True")
    if symmetric and bits == 1:
        raise MetaError("one bit has no symmetric range; pass symmetric=False")
    _, blocks = as_axes(axis, block_size)
    by_axis = tuple(blocks_by_axis(axis, block_size, x.ndim).items())
    middle = 0 if low else (high + 1) // 2
    scale, zero_point = _calibrate(
        x, by_axis, bool(blocks), (low, high, middle if symmetric else None), dtype
    )
    quant = QuantParams(
        scale, middle if symmetric else zero_point, bits=bits, axis=axis, block_size=block_size
    )
    return meta_of(x).replace(dtype=dtype, quant=quant, weak_type=False)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _calibrate(
    x: Any, by_axis: Any, is_blocked: bool, limits: Any, dtype: DType
) -> tuple[Any, Any]:
    low, high, middle = limits
    x = jax.lax.stop_gradient(x).astype(working_dtype(x.dtype))
    x = jnp.where(jnp.isfinite(x), x, 0)
    least, most = (_reduce(extreme, x, dict(by_axis), is_blocked) for extreme in (jnp.min, jnp.max))
    if middle is None:
        # Dividing first keeps a range as wide as the dtype's own finite.
        scale = most / float(high - low) - least / float(high - low)
    else:
        scale = jnp.maximum(most, -least) / float(high - middle)
    # XLA flushes subnormal numbers to 0, which is no scale.
    scale = jnp.where(most > least, jnp.maximum(scale, jnp.finfo(x.dtype).tiny), 1)
    if middle is not None:
        return scale, None
    return scale, jnp.clip(jnp.rint(float(low) - least / scale), float(low), float(high)).astype(
        dtype
    )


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

"""Whole tensors between their real and their stored values."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._check.checks import check
from .._meta.dtypes import DType, as_dtype, canonical_dtype, require_buildable, traits
from .._meta.encoding import from_storage, spread
from .._meta.errors import MetaError, located, locating
from .._meta.host import as_array
from .._meta.quant import scale_extremes, stored_range
from .._meta.settings import explicit_transfers
from .._meta.tensor import TensorMeta, array_spec, as_float_dtype
from .._meta.value import altered, per_value
from .arithmetic import decode, encode, require_usable_scale
from .layouts import require_meta, stored_pattern, to_storage


def quantized(meta: TensorMeta, x: Any) -> jax.Array:
    """The stored values for the real values `x`, wherever `x` is."""
    x = _checked_reals(meta, x)
    with locating(meta.name), explicit_transfers():
        stored: jax.Array = _quantize(_anonymous(meta), x)
    return stored


def dequantize(meta: TensorMeta, q: Any, dtype: Any = jnp.float32) -> jax.Array:
    """The real values for stored ones.

    Args:
        meta: A quantized meta whose scales have values.
        q: The stored values.
        dtype: The float dtype of the result.

    Returns:
        `(q - zero_point) * scale`, saturated at the ends of `dtype`.

    Raises:
        MismatchError: `q` does not match `meta`.
        MetaError: `meta` is not quantized, its scales are only described, or `dtype` is no float.

    >>> meta = jm.TensorMeta((2,), "int8", quant=jm.QuantParams(0.5))
    >>> jm.dequantize(meta, jnp.array([2, -6], "int8"))
    Array([ 1., -3.], dtype=float32)
    """
    require_quantized(meta)
    check(stored_pattern(meta), q)
    return real_values(meta, q, dtype)


def real_values(meta: TensorMeta, q: Any, dtype: Any) -> jax.Array:
    """`dequantize`, for stored values that are known to fit, without a look at the scales."""
    dtype = as_float_dtype(dtype)
    require_buildable(dtype)
    with locating(meta.name), explicit_transfers():
        real: jax.Array = _dequantize(_anonymous(meta), as_array(q), dtype)
    return real


def fake_quant(meta: TensorMeta, x: Any) -> jax.Array:
    """Real values, quantized and dequantized, for training with quantization in view.

    Args:
        meta: A quantized meta whose scales have values.
        x: Real values.

    Returns:
        An array of the dtype of `x`. Its gradient passes inside the range, and stops outside.

    Raises:
        MismatchError: `x` has another shape.
        MetaError: `meta` is not quantized, or its scales are only described.

    >>> jm.fake_quant(jm.TensorMeta((2,), "int8", quant=jm.QuantParams(0.5)), [0.6, 100.0])
    Array([ 0.5, 63.5], dtype=float32)
    """
    x = _checked_reals(meta, x)
    with locating(meta.name), explicit_transfers():
        real: jax.Array = _fake_quant(_anonymous(meta), x)
    return real


def require_quantized(meta: TensorMeta) -> None:
    require_meta(meta)
    if meta.quant is None:
        raise MetaError(f"{meta} is not quantized; use calibrate, or .replace(quant=...)")
    try:
        require_usable_scale(meta.quant)
    except MetaError as error:
        raise located(meta.name, error) from None


@per_value
def _anonymous(meta: TensorMeta) -> TensorMeta:
    """`meta` without the fields that would compile the same program again."""
    return altered(meta, name=None, sharding=None, const=False, bounds=None)


def _checked_reals(meta: TensorMeta, x: Any) -> Any:
    require_quantized(meta)
    if isinstance(x, jax.Array):
        x = as_reals(x)
    else:
        with locating(meta.name):
            x = as_reals(x, saturates_from=_reach(meta))
    if x.shape != array_spec(meta).shape:
        check(TensorMeta(meta.storage_shape, None, name=meta.name), x)
    return x


def _reach(meta: Any) -> float:
    """A magnitude beyond which every real value saturates."""
    low, high = stored_range(meta.dtype, meta.quant.bits, meta.quant.narrow)
    return (scale_extremes(meta.quant) or (0, math.inf))[1] * (high - low + 1)


def as_reals(x: Any, *, saturates_from: float = math.inf) -> Any:
    """Floats as JAX holds them. One that overflows on the way must be as good as infinite."""
    x = as_array(x)
    kind = "object" if x.dtype == object else traits(as_dtype(x)).kind
    if kind not in ("float", "int"):
        raise TypeError(f"expected an array of real numbers, found {x.dtype}")
    if kind == "int":
        return x.astype(as_dtype(float))
    if isinstance(x, jax.Array) or (held := canonical_dtype(as_dtype(x))) == x.dtype:
        return x
    with np.errstate(over="ignore"):
        narrow = x.astype(held)
    if np.isinf(narrow).any():
        lost = x[np.isinf(narrow) & (abs(x) < saturates_from)]
        if lost.size:
            raise MetaError(
                f"the value {lost[0]:g} is beyond {held}, to which JAX narrows it; "
                "turn on jax_enable_x64, or rescale the tensor"
            )
    return narrow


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
    return to_storage(jnp, altered(meta, quant=None), decode(q, *_parameters(meta, q), dtype))


@jax.jit
def _fake_quant(meta: TensorMeta, x: Any) -> Any:
    x = from_storage(jnp, meta, x)
    meta, fixed = jax.lax.stop_gradient((meta, x))
    parameters = _parameters(meta, x)
    stored, is_inside = encode(jnp, meta, fixed, *parameters)
    # On a GPU, XLA may skip a conversion to a narrow float that is converted straight back.
    real = decode(jax.lax.optimization_barrier(stored), *parameters, x.dtype)
    return to_storage(jnp, altered(meta, quant=None), real + jnp.where(is_inside, x - fixed, 0))

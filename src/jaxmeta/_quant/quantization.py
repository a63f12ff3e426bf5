"""Whole tensors between their real and their stored values."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from .._check.checks import check
from .._meta.dtypes import DType, as_dtype, canonical_dtype, require_buildable, traits
from .._meta.encoding import from_storage
from .._meta.errors import MetaError, located, locating
from .._meta.host import HostArray, as_array
from .._meta.quant import scale_extremes, stored_range
from .._meta.settings import explicit_transfers
from .._meta.tensor import TensorMeta, array_spec, as_float_dtype
from .._meta.value import altered, per_value
from .arithmetic import decode, encode, quant_of, require_usable_scale, scale_and_zero_point
from .layouts import require_meta, stored_pattern, to_storage


def quantized(meta: TensorMeta, x: object) -> jax.Array:
    """The stored values for the real values `x`, on the devices that `x` is on."""
    reals = _checked_reals(meta, x)
    with locating(meta.name), explicit_transfers():
        stored: jax.Array = _quantize(_anonymous(meta), reals)
    return stored


def dequantize(meta: TensorMeta, q: object, dtype: object = jnp.float32) -> jax.Array:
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


def real_values(meta: TensorMeta, q: object, dtype: object) -> jax.Array:
    """`dequantize`, for stored values that are known to fit, without a look at the scales."""
    dtype = as_float_dtype(dtype)
    require_buildable(dtype)
    with locating(meta.name), explicit_transfers():
        real: jax.Array = _dequantize(_anonymous(meta), as_array(q), dtype)
    return real


def fake_quant(meta: TensorMeta, x: object) -> jax.Array:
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
    reals = _checked_reals(meta, x)
    with locating(meta.name), explicit_transfers():
        real: jax.Array = _fake_quant(_anonymous(meta), reals)
    return real


def require_quantized(meta: TensorMeta) -> None:
    require_meta(meta)
    quant = quant_of(meta)
    try:
        require_usable_scale(quant)
    except MetaError as error:
        raise located(meta.name, error) from None


@per_value
def _anonymous(meta: TensorMeta) -> TensorMeta:
    """`meta` without the fields that would compile the same program again."""
    return altered(meta, name=None, sharding=None, const=False, bounds=None)


def _checked_reals(meta: TensorMeta, values: object) -> jax.Array | HostArray:
    require_quantized(meta)
    if isinstance(values, jax.Array):
        reals = as_reals(values)
    else:
        with locating(meta.name):
            reals = as_reals(values, saturates_from=_saturating_magnitude(meta))
    if reals.shape != array_spec(meta).shape:
        check(TensorMeta(meta.storage_shape, None, name=meta.name), reals)
    return reals


def _saturating_magnitude(meta: TensorMeta) -> float:
    """A magnitude beyond which every real value saturates."""
    quant = quant_of(meta)
    extremes = scale_extremes(quant)
    if extremes is None:
        return math.inf
    _, largest_scale = extremes
    low, high = stored_range(meta.dtype, quant.bits, quant.narrow)
    return largest_scale * (high - low + 1)


def as_reals(values: object, *, saturates_from: float = math.inf) -> jax.Array | HostArray:
    """`values` in a float dtype that JAX holds.

    Narrowing float64 may overflow. That is an error, unless the value would saturate anyway.
    """
    array = as_array(values)
    kind = "object" if array.dtype == object else traits(as_dtype(array)).kind
    if kind not in ("float", "int"):
        raise TypeError(f"expected an array of real numbers, found {array.dtype}")
    if kind == "int":
        return array.astype(as_dtype(float))
    if isinstance(array, jax.Array):
        return array
    narrow_dtype = canonical_dtype(as_dtype(array))
    if narrow_dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrowed: HostArray = array.astype(narrow_dtype)
    if np.isinf(narrowed).any():
        lost = array[np.isinf(narrowed) & (abs(array) < saturates_from)]
        if lost.size:
            raise MetaError(
                f"the value {lost[0]:g} is beyond {narrow_dtype}, to which JAX narrows it; "
                "turn on jax_enable_x64, or rescale the tensor"
            )
    return narrowed


def _parameters_for(meta: TensorMeta, array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scale and the zero point. One that has the shape of `array` gets its Explicit splits."""
    sharding = jax.typeof(array).sharding

    def split_alike(parameter: jax.Array) -> jax.Array:
        if parameter.shape == array.shape and sharding.mesh.explicit_axes:
            parameter = jax.sharding.reshard(parameter, sharding)
        return parameter

    scale, zero_point = scale_and_zero_point(jnp, meta, array.shape)
    return split_alike(scale), split_alike(zero_point)


@jax.jit
def _quantize(meta: TensorMeta, reals: jax.Array) -> jax.Array:
    meta, reals = jax.lax.stop_gradient((meta, from_storage(jnp, meta, reals)))
    scale, zero_point = _parameters_for(meta, reals)
    stored, _ = encode(jnp, meta, reals, scale, zero_point)
    return to_storage(jnp, meta, stored)


@functools.partial(jax.jit, static_argnums=2)
def _dequantize(meta: TensorMeta, stored: jax.Array, dtype: DType) -> jax.Array:
    stored = from_storage(jnp, meta, stored)
    scale, zero_point = _parameters_for(meta, stored)
    return to_storage(jnp, altered(meta, quant=None), decode(stored, scale, zero_point, dtype))


@jax.jit
def _fake_quant(meta: TensorMeta, reals: jax.Array) -> jax.Array:
    reals = from_storage(jnp, meta, reals)
    meta, constant = jax.lax.stop_gradient((meta, reals))
    scale, zero_point = _parameters_for(meta, reals)
    stored, is_inside = encode(jnp, meta, constant, scale, zero_point)
    # On a GPU, XLA may skip a conversion to a narrow float that is converted straight back.
    rounded = decode(jax.lax.optimization_barrier(stored), scale, zero_point, reals.dtype)
    # This term is 0, and its gradient is 1 inside the range.
    straight_through = jnp.where(is_inside, reals - constant, 0)
    return to_storage(jnp, altered(meta, quant=None), rounded + straight_through)

"""`quantize` and `relayout`: the conversions whose results are placed as a meta says."""

from typing import Any, overload

import jax
import numpy as np

from .._meta.errors import locating
from .._meta.placement import is_abstract
from .._meta.settings import is_tracing
from .._meta.tensor import TensorMeta
from .._quant.layouts import relaid_on_device, relaid_on_host, require_meta
from .._quant.quantization import quantized
from .placing import Target, place_jax


def quantize(meta: TensorMeta, x: object) -> jax.Array:
    """The stored values for real ones.

    Args:
        meta: A quantized meta whose scales have values.
        x: Real values. Those beyond the range saturate, infinite ones too. NaN becomes the zero
            point, unless the stored type has a NaN.

    Returns:
        An array of the meta's dtype, placed as it says.

    Raises:
        MismatchError: `x` has another shape.
        MetaError: `meta` is not quantized, or its scales are only described.

    >>> meta = jm.TensorMeta((3,), "int8", quant=jm.QuantParams(0.5))
    >>> jm.quantize(meta, [1.25, -3.0, 1000.0])
    Array([  2,  -6, 127], dtype=int8)
    """
    return _placed(quantized(meta, x), meta, meta.name)


@overload
def relayout(meta: TensorMeta, x: jax.Array, layout: str) -> jax.Array: ...
@overload
def relayout(meta: TensorMeta, x: object, layout: str) -> Any: ...
def relayout(meta: TensorMeta, x: object, layout: str) -> Any:
    """An array in another layout.

    Args:
        meta: The array's meta, with its present layout.
        x: The stored values or, for a quantized meta, the real ones.
        layout: The new layout, of the same letters.

    Returns:
        An array that matches `meta.with_layout(layout)`. Unplaced, a NumPy array stays one.

    Raises:
        MismatchError: `x` does not match `meta`.
        MetaError: `meta` has no layout, or one of other letters.

    >>> pixel = jm.TensorMeta((1, 3, 1, 1), "int32", layout="NCHW")
    >>> jm.relayout(pixel, jnp.array([1, 2, 3]).reshape(1, 3, 1, 1), "NHWC4")
    Array([[[[1, 2, 3, 0]]]], dtype=int32)
    """
    require_meta(meta)
    if isinstance(x, np.ndarray) and meta.sharding is None and not is_tracing():
        return relaid_on_host(meta, x, layout)
    array, new_meta = relaid_on_device(meta, x, layout)
    return _placed(array, new_meta, meta.name)


def _placed(array: jax.Array, meta: TensorMeta, name: str | None) -> jax.Array:
    if meta.sharding is None and not meta.weak_type:
        return array
    # An abstract mesh has no devices to place it on.
    sharding = None if is_abstract(meta.sharding) else meta.sharding
    with locating(name):
        return place_jax(array, Target(array.shape, array.dtype, "jax", sharding, meta.weak_type))

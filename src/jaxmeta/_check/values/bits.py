"""Floats by their bits, since XLA's arithmetic and comparisons take subnormal numbers for zero."""

import jax
import jax.numpy as jnp
import numpy as np


def bits_of(floats: jax.Array) -> jax.Array:
    """Signed integers of the same width and the same bits."""
    return jax.lax.bitcast_convert_type(floats, f"int{8 * floats.dtype.itemsize}")


def ranks_of(floats: jax.Array) -> jax.Array:
    """Integers in the order of the floats. Both zeros are 0, and a NaN is beyond an infinity."""
    bits = bits_of(floats)
    magnitude = bits & np.iinfo(bits.dtype).max
    return jnp.where(bits < 0, -magnitude, magnitude)

"""Floats by their bits, since XLA's arithmetic and comparisons take subnormal numbers for zero."""

import math

import jax
import jax.numpy as jnp
import numpy as np

MAGNIFICATION = 2.0**64


def bits_of(floats: jax.Array) -> jax.Array:
    """Signed integers of the same width and the same bits."""
    return jax.lax.bitcast_convert_type(floats, f"int{8 * floats.dtype.itemsize}")


def ranks_of(floats: jax.Array) -> jax.Array:
    """Integers in the order of the floats. Both zeros are 0, and a NaN is beyond an infinity."""
    bits = bits_of(floats)
    magnitude = bits & np.iinfo(bits.dtype).max
    return jnp.where(bits < 0, -magnitude, magnitude)


def is_tiny(numbers: jax.Array) -> jax.Array:
    """A mask of the floats or complex numbers that are, or whose differences may be, subnormal."""
    return jnp.maximum(abs(numbers.real), abs(numbers.imag)) < 1 / MAGNIFICATION


def magnified(numbers: jax.Array) -> jax.Array:
    """`numbers` times `MAGNIFICATION`, exactly, so that none is subnormal. Large ones overflow."""
    if numbers.dtype.kind == "c":
        return jax.lax.complex(magnified(numbers.real), magnified(numbers.imag))
    traits = np.finfo(numbers.dtype)
    # A subnormal number is its rank times the least of them.
    step = math.ldexp(MAGNIFICATION, traits.minexp - traits.nmant)
    ranks = ranks_of(numbers)
    is_subnormal = abs(ranks) < 2**traits.nmant
    return jnp.where(is_subnormal, ranks.astype(numbers.dtype) * step, numbers * MAGNIFICATION)


def widened(numbers: jax.Array, dtype: str) -> jax.Array:
    """`numbers.astype(dtype)`, which would lose the subnormal ones on the way to 64 bits."""
    if numbers.dtype.kind not in "fc" or np.finfo(numbers.dtype).bits == np.finfo(dtype).bits:
        return numbers.astype(dtype)
    exact = magnified(numbers).astype(dtype) * (1 / MAGNIFICATION)
    return jnp.where(is_tiny(numbers), exact, numbers.astype(dtype))

"""From a key and an element's index to its value, element by element.

JAX's own samplers cannot take many leaves' keys in one array, nor an integer range that reaches its
dtype's end, and what they draw depends on JAX's settings. So these start from the generator itself.
"""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._meta.dtypes import DType
from ..._meta.host import HostArray

Words: TypeAlias = tuple[jax.Array, jax.Array]  # 64 bits for each element, as two uint32
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


class Distribution(NamedTuple):
    """The part of a draw that is compiled into its program.

    The elements of a float tensor may differ in how many finite bounds they have. The program holds
    code only for the cases that occur.
    """

    working: DType  # the dtype that the values are drawn in
    has_normal: bool = False  # for no bound
    has_exponential: bool = False  # for one bound
    has_uniform: bool = False  # for two bounds


class IntegerLimits(NamedTuple):
    """The least and the greatest integer to draw."""

    least: jax.Array | HostArray
    most: jax.Array | HostArray


class FloatLimits(NamedTuple):
    """The bounds, infinite where open, and the dtype's least and greatest value within them."""

    low: jax.Array | HostArray
    high: jax.Array | HostArray
    least: jax.Array | HostArray
    most: jax.Array | HostArray


# The part of a draw that is an argument of its program. Complex numbers have no limits.
DrawLimits: TypeAlias = IntegerLimits | FloatLimits | None


def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32 with 20 rounds, by Salmon and others (2011), which JAX's default keys use."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a = counter[0] + key[0]
    b = counter[1] + key[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a = a + schedule[turn % 3]
        b = b + schedule[(turn + 1) % 3] + np.uint32(turn)
    return a, b


def leaf_key(key: jax.Array, path_hash: Words) -> Words:
    """The key of one leaf, from the user's key of one, two or four words."""
    data = jax.random.key_data(key)
    words = [data[index] for index in range(len(data))]
    words += [jnp.uint32(0)] * (4 - len(words))
    own_key = threefry((words[0], words[1]), (path_hash[0] ^ words[2], path_hash[1] ^ words[3]))
    # The barrier keeps XLA from working this out again for each element.
    first, second = lax.optimization_barrier(own_key)
    return first, second


def draw(distribution: Distribution, key: Words, index: Words, limits: DrawLimits) -> jax.Array:
    """The values at these indices, in the working dtype."""
    working = distribution.working
    is_wide = working.itemsize == (16 if working.kind == "c" else 8)
    first, second = _random_bits(key, index, is_wide=is_wide)
    if isinstance(limits, IntegerLimits):
        return _integers_between(first, second, limits).astype(working)
    if isinstance(limits, FloatLimits):
        return _floats_within(_unit(first), distribution, limits)
    return lax.complex(_normal(_unit(first)), _normal(_unit(second))) * math.sqrt(0.5)


def _random_bits(key: Words, index: Words, *, is_wide: bool) -> tuple[jax.Array, jax.Array]:
    """Two random words for each index: of 64 bits if `is_wide`, and otherwise of 32."""
    first, second = threefry(key, index)
    if not is_wide:
        return first, second
    # No index sets the top bit of its second word, so these counters are new ones.
    third, fourth = threefry(key, (index[0], index[1] | np.uint32(2**31)))
    return _joined(first, second), _joined(third, fourth)


def _joined(upper: jax.Array, lower: jax.Array) -> jax.Array:
    return upper.astype(np.uint64) << 32 | lower.astype(np.uint64)


def _floats_within(unit: jax.Array, distribution: Distribution, limits: FloatLimits) -> jax.Array:
    low, high = limits.low, limits.high
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    values = unit
    if distribution.has_normal:
        values = _normal(unit)
    if distribution.has_exponential:
        values = jnp.where(has_high, high + jnp.log(unit), values)
        values = jnp.where(has_low, low - jnp.log(unit), values)
    if distribution.has_uniform:
        # `high - low` may overflow.
        values = jnp.where(has_low & has_high, low * (1 - unit) + high * unit, values)
    return jnp.clip(values, limits.least, limits.most)


def _unit(bits: jax.Array) -> jax.Array:
    """Floats as wide as `bits` that are uniform, and strictly between 0 and 1."""
    dtype = np.dtype(f"f{bits.dtype.itemsize}")
    digits = int(np.finfo(dtype).nmant)
    top_bits = bits >> (8 * dtype.itemsize - digits)
    return (top_bits.astype(dtype) + 0.5) * 2.0**-digits


def _normal(unit: jax.Array) -> jax.Array:
    return math.sqrt(2) * lax.erf_inv(2 * unit - 1)


def _integers_between(upper: jax.Array, lower: jax.Array, limits: IntegerLimits) -> jax.Array:
    """`least + floor(fraction * count)`, where two random words are the bits of the fraction.

    The arithmetic is unsigned and wraps, so a count of all the dtype's values comes out as 0.
    """
    start = jnp.astype(limits.least, upper.dtype)
    count = jnp.astype(limits.most, upper.dtype) - start + 1
    product = upper * count
    carry = (product + _multiply_high(lower, count) < product).astype(upper.dtype)
    return start + jnp.where(count == 0, upper, _multiply_high(upper, count) + carry)


def _multiply_high(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper word of the double-width product of two unsigned words."""
    half = 4 * a.dtype.itemsize
    mask = a.dtype.type(2**half - 1)
    a_upper, a_lower = a >> half, a & mask
    b_upper, b_lower = b >> half, b & mask
    first_cross = a_upper * b_lower + (a_lower * b_lower >> half)
    second_cross = a_lower * b_upper + (first_cross & mask)
    high: jax.Array = a_upper * b_upper + (first_cross >> half) + (second_cross >> half)
    return high

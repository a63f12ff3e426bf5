"""From a key and an element's index to its value, element by element.

JAX's own samplers cannot take many leaves' keys in one array, nor an integer range that reaches its
dtype's end, and what they draw depends on JAX's settings. So these start from the generator itself.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._meta.dtypes import DType

Words = tuple[Any, Any]  # two uint32
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


class Law(NamedTuple):
    """How values are drawn: the working dtype, and which `forms` a float's elements have."""

    working: DType
    forms: frozenset[str] = frozenset()


def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32 with 20 rounds, by Salmon and others (2011), which JAX's default keys use."""
    schedule = *key, key[0] ^ key[1] ^ _PARITY
    a, b = counter[0] + key[0], counter[1] + key[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + schedule[turn % 3], b + schedule[(turn + 1) % 3] + np.uint32(turn)
    return a, b


def leaf_key(key: Any, path: Words) -> Words:
    """The key of the leaf whose path has this hash, from a key of one, two or four words."""
    data = jax.random.key_data(key)
    words = [data[at] if at < len(data) else np.uint32(0) for at in range(4)]
    # The barrier keeps XLA from working this out again for each element.
    found: Words = lax.optimization_barrier(
        threefry((words[0], words[1]), (path[0] ^ words[2], path[1] ^ words[3]))
    )
    return found


def draw(law: Law, key: Words, index: Words, limits: list[Any]) -> Any:
    """The values at these indices, in the working dtype. The last index leaves its top bit free."""
    working = law.working
    first, second = threefry(key, index)
    if working.itemsize == (16 if working.kind == "c" else 8):
        more = threefry(key, (index[0], index[1] | np.uint32(2**31)))
        first, second = (
            a.astype(np.uint64) << 32 | b.astype(np.uint64) for a, b in ((first, second), more)
        )
    if working.kind in "iu":
        return _between(first, second, *limits).astype(working)
    if working.kind == "c":
        return lax.complex(_normal(_unit(first)), _normal(_unit(second))) * math.sqrt(0.5)
    low, high, least, most = limits
    u, has_low, has_high = _unit(first), jnp.isfinite(low), jnp.isfinite(high)
    values = _normal(u) if "open" in law.forms else u
    if "half" in law.forms:
        values = jnp.where(
            has_low, low - jnp.log(u), jnp.where(has_high, high + jnp.log(u), values)
        )
    if "closed" in law.forms:
        # `high - low` may overflow.
        values = jnp.where(has_low & has_high, low * (1 - u) + high * u, values)
    return jnp.clip(values, least, most)


def _unit(bits: Any) -> Any:
    """Uniform, strictly between 0 and 1."""
    real = np.dtype(f"f{bits.dtype.itemsize}")
    digits = np.finfo(real).nmant
    return ((bits >> (8 * real.itemsize - digits)).astype(real) + 0.5) * 2.0**-digits


def _normal(u: Any) -> Any:
    return math.sqrt(2) * lax.erf_inv(2 * u - 1)


def _between(upper: Any, lower: Any, low: Any, high: Any) -> Any:
    """Two words, as a fraction of 1, times the count of values. All is in wrapping arithmetic."""
    start = low.astype(upper.dtype)
    count = high.astype(upper.dtype) - start + 1
    product = upper * count
    carry = (product + _upper_half(lower, count) < product).astype(upper.dtype)
    return start + jnp.where(count == 0, upper, _upper_half(upper, count) + carry)


def _upper_half(a: Any, b: Any) -> Any:
    """The word of a product that does not fit in its own."""
    half = 4 * a.dtype.itemsize
    mask = a.dtype.type(2**half - 1)
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    other = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (other >> half)

"""Counting and locating elements by reductions alone, so that a sharded array is never gathered."""

from collections.abc import Sequence
from types import ModuleType
from typing import TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from ..._meta.arrays import HostArray, has_values, is_concrete, is_number, is_tensor, require_alive
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.errors import MetaError
from ..._meta.host import as_array
from .bits import bits_of

# An array that can be computed on: by `jax.numpy` or by `numpy`, whichever `xp` is.
Numbers: TypeAlias = jax.Array | HostArray
# A count or a coordinate, which is an array until it has been fetched from its device.
Integer: TypeAlias = int | jax.Array
_NOWHERE = np.uint32(2**32 - 1)


def numbers_of(leaf: object) -> Numbers:
    """A leaf as JAX's or NumPy's array."""
    is_scalar = is_number(leaf) or type(leaf) in (bool, str)
    if not is_scalar and not (is_tensor(leaf) and has_values(leaf)):
        raise MetaError(
            "values=True needs arrays, and this only describes one; "
            "for two checkpoints, run: jaxmeta diff A B --values"
        )
    array = as_array(leaf)
    if is_concrete(array):
        require_alive(array)
        if not array.is_fully_addressable and array.is_fully_replicated:
            # With its own copy, a process need not run the same programs as the others.
            return array.addressable_data(0) if array.addressable_shards else array
    return array


def is_split_across_processes(leaf: object) -> TypeGuard[jax.Array]:
    return is_concrete(leaf) and not leaf.is_fully_addressable and not leaf.is_fully_replicated


def computable(dtype: DType) -> DType:
    """A dtype that holds every value of this one, and that both libraries compute in quickly."""
    kind, bits = traits(dtype).kind, traits(dtype).bits
    if kind == "int" and bits >= 8:
        return dtype
    if kind in ("bool", "int"):
        return as_dtype("int8")
    if kind == "complex":
        return as_dtype("complex128" if dtype.itemsize > 8 else "complex64")
    return as_dtype("float64" if dtype.itemsize > 4 else "float32")


def count_true(xp: ModuleType, mask: Numbers) -> Integer:
    if xp is np:
        return int(np.count_nonzero(mask))
    # Without x64, JAX has no wider integer, so a larger count is approximate.
    is_huge = isinstance(mask.size, int) and mask.size >= 2**32
    return jnp.sum(mask, dtype=np.float32 if is_huge else np.uint32)


def first_true(
    xp: ModuleType, mask: Numbers, *arrays: Numbers
) -> tuple[Sequence[Integer], Sequence[Numbers]]:
    """The index of the first true element, and the element of each array at that index."""
    if xp is np:
        index = tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))
        return index, [np.broadcast_to(array, mask.shape)[index] for array in arrays]

    # Axis by axis, the mask is narrowed to its least coordinate, until one element is left.
    coordinates = []
    for axis, size in enumerate(mask.shape):
        shape = [1] * mask.ndim
        shape[axis] = size
        positions = jax.lax.broadcasted_iota(np.uint32, shape, axis)
        least = jnp.where(mask, positions, _NOWHERE).min()
        coordinates.append(least)
        mask = (positions == least) & mask
    elements = []
    for array in arrays:
        full_rank = jnp.expand_dims(array, range(mask.ndim - jnp.ndim(array)))
        elements.append(_only_element(mask, full_rank))
    return coordinates, elements


def _only_element(mask: Numbers, array: jax.Array) -> jax.Array:
    if array.dtype.kind == "f":
        return jax.lax.bitcast_convert_type(_only_element(mask, bits_of(array)), array.dtype)
    return jnp.where(mask, array, jnp.zeros((), array.dtype)).sum(dtype=array.dtype)


def format_index(index: Sequence[Integer]) -> str:
    """` at [2, 1]`, or nothing for a scalar."""
    return f" at {list(map(int, index))}" if index else ""

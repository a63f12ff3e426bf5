"""Reading an array's type, from whichever library, without touching its data."""

import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from .dtypes import DType, as_dtype, integer_range
from .errors import MetaError
from .shapes import as_shape


class ArraySpec(NamedTuple):
    """All that tells one array's type from another's. It hashes and compares at C speed."""

    shape: Any
    dtype: DType
    sharding: Any
    weak_type: bool


def is_torch(x: Any) -> bool:
    # A tensor can only exist once its owner has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: Any) -> bool:
    if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return True
    return (isinstance(x, np.generic) and not isinstance(x, str)) or is_torch(x)


def is_concrete(x: Any) -> bool:
    """Whether `x` is a JAX array that exists on devices."""
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def is_number(x: Any) -> bool:
    """Whether JAX takes `x` for a weakly typed scalar."""
    return type(x) in (int, float, complex)


def spec_of_array(x: Any) -> ArraySpec:
    """The type of an array or a Python scalar."""
    if isinstance(x, jax.core.Tracer):
        return spec_of_aval(jax.typeof(x))
    if isinstance(x, jax.Array):
        sharding = x.sharding if x.committed else None
        return ArraySpec(x.shape, as_dtype(x.dtype), sharding, getattr(x, "weak_type", False))
    if isinstance(x, jax.ShapeDtypeStruct):
        return ArraySpec(as_shape(x.shape), as_dtype(x.dtype), _stated(x.sharding), x.weak_type)
    if type(x) is int:
        return ArraySpec((), _dtype_holding(x), None, True)
    if type(x) in (float, complex, bool):
        return ArraySpec((), as_dtype(type(x)), None, type(x) is not bool)
    return ArraySpec(as_shape(tuple(x.shape)), as_dtype(x.dtype), None, False)


def spec_of_aval(aval: Any) -> ArraySpec:
    """The type of a value inside a trace."""
    return ArraySpec(as_shape(aval.shape), as_dtype(aval.dtype), _traced(aval), aval.weak_type)


def _dtype_holding(number: int) -> DType:
    for dtype in map(as_dtype, (int, "int64", "uint64")):
        low, high = integer_range(dtype)
        if low <= number <= high:
            return dtype
    raise MetaError(f"an int of {number.bit_length()} bits fits no dtype")


def _stated(sharding: Sharding | None) -> Sharding | None:
    return None if isinstance(sharding, NamedSharding) and sharding.mesh.empty else sharding


def _traced(aval: Any) -> Sharding | None:
    """A tracer knows its sharding along Explicit mesh axes only."""
    sharding: NamedSharding = aval.sharding
    if not sharding.mesh.explicit_axes:
        return None
    on_host = aval.memory_space == jax.memory.Space.Host
    return sharding.with_memory_kind("pinned_host") if on_host else sharding

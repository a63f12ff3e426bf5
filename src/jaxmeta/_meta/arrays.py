"""Reading an array's type, from whichever library, without touching its data."""

import sys
import types
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeGuard

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from .dtypes import DType, as_dtype, holds
from .errors import MetaError
from .shapes import Shape, as_shape

if TYPE_CHECKING:
    import torch

HostArray: TypeAlias = np.ndarray[Any, Any]
LibraryArray: TypeAlias = "jax.Array | HostArray | np.generic | jax.ShapeDtypeStruct | torch.Tensor"
_WIDER_DTYPES = {int: ("int64", "uint64"), float: ("float64",), complex: ("complex128",)}


class Shaped(Protocol):
    """Anything with a shape and a dtype. Each library has its own types for the two."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


class ArraySpec(NamedTuple):
    """An array's type. It is a tuple so that hashing and comparing it run no Python code."""

    shape: Shape | None
    dtype: DType | None
    sharding: Sharding | None
    weak_type: bool
    varying: frozenset[str] = frozenset()  # the axes of a `shard_map` that its values differ along


def is_torch(x: object) -> TypeGuard["torch.Tensor"]:
    # A tensor can only exist once its owner has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: object) -> TypeGuard[LibraryArray]:
    if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return True
    return (isinstance(x, np.generic) and not isinstance(x, str)) or is_torch(x)


def is_tensor(x: object) -> TypeGuard[Shaped]:
    """Whether `x` is an array of any library, a `Ref`, or a description of one."""
    if is_array(x):
        return True
    # The `numpy` module and classes such as `np.float32` have both attributes too.
    is_instance = not isinstance(x, str | type | types.ModuleType)
    return is_instance and hasattr(x, "dtype") and hasattr(x, "shape")


def has_values(x: object) -> bool:
    """Whether a tensor has data, unlike a meta or a `ShapeDtypeStruct`."""
    return hasattr(type(x), "__array__") or isinstance(x, jax.Ref)


def is_concrete(x: object) -> TypeGuard[jax.Array]:
    """Whether `x` is a JAX array that exists on devices."""
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def require_alive(array: jax.Array) -> None:
    if array.is_deleted():
        raise MetaError("the array was deleted or donated; use what that call returned")


def is_number(x: object) -> TypeGuard[int | float | complex]:
    """Whether JAX takes `x` for a weakly typed scalar."""
    return type(x) in (int, float, complex)


def spec_of_array(x: Shaped | complex) -> ArraySpec:
    """The type of an array or a Python scalar."""
    if isinstance(x, jax.core.Tracer):
        return spec_of_aval(jax.typeof(x))
    if isinstance(x, jax.Array):
        sharding = x.sharding if x.committed else None
        return ArraySpec(x.shape, as_dtype(x.dtype), sharding, getattr(x, "weak_type", False))
    if isinstance(x, jax.ShapeDtypeStruct):
        sharding = _unless_meshless(x.sharding)
        return ArraySpec(as_shape(x.shape), as_dtype(x.dtype), sharding, x.weak_type)
    if is_number(x):
        return ArraySpec((), _dtype_holding(x), None, True)
    if type(x) is bool:
        return ArraySpec((), as_dtype(bool), None, False)
    if isinstance(x, jax.Ref):
        sharding = x.sharding if x.committed else None
        return spec_of_aval(jax.typeof(x))._replace(sharding=sharding)
    return _spec_of_foreign(x)


def _spec_of_foreign(x: Any) -> ArraySpec:
    """The type of another library's array, which is known only by its `shape` and its `dtype`."""
    try:
        # TensorFlow marks an unknown rank with `rank=None`.
        has_rank = getattr(x.shape, "rank", 0) is not None
        shape = as_shape(tuple(x.shape)) if has_rank else None
        return ArraySpec(shape, as_dtype(x.dtype), None, False)
    except TypeError:
        raise MetaError(
            f"{type(x).__name__} has the shape {x.shape!r:.80} and the dtype {x.dtype!r:.80}, "
            "which describe no tensor; put an array or a TensorMeta in its place"
        ) from None


def spec_of_aval(aval: Any) -> ArraySpec:
    """The type of a value inside a trace."""
    shape = as_shape(aval.shape)
    dtype = as_dtype(aval.dtype)
    sharding = _traced_sharding(aval.sharding, aval.memory_space)
    return ArraySpec(shape, dtype, sharding, aval.weak_type, varying_axes(aval))


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of a `shard_map` that a traced value, or the value in a `Ref`, differs along."""
    return frozenset(getattr(aval, "inner_aval", aval).manual_axis_type.varying)


def buffers_of(array: jax.Array) -> list[int]:
    """The addresses of an array's shards in this process, or none if its backend hides them."""
    try:
        if array.sharding.num_devices == 1:
            return [array.unsafe_buffer_pointer()]
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]
    except Exception:  # Each remote backend refuses in a way of its own.
        return []


def _dtype_holding(number: complex) -> DType:
    """JAX's default dtype for a Python number, or a wider one if the number does not fit that."""
    for candidate in (type(number), *_WIDER_DTYPES[type(number)]):
        dtype = as_dtype(candidate)
        if holds(dtype, number):
            return dtype
    raise MetaError(f"an int of {int(number.real).bit_length()} bits fits no dtype")


def _unless_meshless(sharding: Sharding | None) -> Sharding | None:
    """JAX gives a value that has no sharding one on an empty mesh."""
    if isinstance(sharding, NamedSharding) and sharding.mesh.empty:
        return None
    return sharding


def _traced_sharding(sharding: NamedSharding, memory_space: object) -> Sharding | None:
    """A tracer knows its sharding along Explicit mesh axes only."""
    if not sharding.mesh.explicit_axes:
        return None
    if memory_space == jax.memory.Space.Host:
        return sharding.with_memory_kind("pinned_host")
    return sharding

"""Finding an element, by reductions alone, so that a sharded array is never gathered."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._meta.arrays import has_values, is_number, is_tensor, require_alive
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.errors import MetaError
from ..._meta.host import as_array
from ..._meta.placement import for_computing, is_offloaded
from ..._meta.settings import is_tracing, own_settings


def require_untraced() -> None:
    if is_tracing():
        raise MetaError("values=True needs the numbers, and a trace has none; call it outside jit")


def numbers_of(value: Any) -> Any:
    """A leaf as JAX's or NumPy's array."""
    if not (
        is_number(value) or type(value) in (bool, str) or (is_tensor(value) and has_values(value))
    ):
        raise MetaError(
            "values=True needs arrays, and this only describes one; "
            "for two checkpoints, run: jaxmeta diff A B --values"
        )
    array = as_array(value)
    if isinstance(array, jax.Array):
        require_alive(array)
    return in_reach(array)


def computable(dtype: DType) -> DType:
    """A dtype that holds every value of this one, and that both libraries compute in quickly."""
    row = traits(dtype)
    if row.kind in ("bool", "int"):
        return dtype if row.kind == "int" and row.bits >= 8 else as_dtype("int8")
    wide = ("complex64", "complex128") if row.kind == "complex" else ("float32", "float64")
    return as_dtype(wide[dtype.itemsize > as_dtype(wide[0]).itemsize])


def in_reach(array: Any) -> Any:
    """Nothing is computed on an offloaded array, so it is copied to its devices' own memory."""
    if not isinstance(array, jax.Array) or not is_offloaded(array.sharding):
        return array
    with own_settings():
        return jax.device_put(array, for_computing(array.sharding))


def count_of(xp: Any, mask: Any) -> Any:
    if xp is np:
        return np.count_nonzero(mask)
    return mask.sum(dtype=np.uint32 if mask.size < 2**32 else np.float32)


def first_of(xp: Any, mask: Any, *arrays: Any) -> tuple[list[Any], list[Any]]:
    """The index of the first element that is true, and what each array has there."""
    if xp is np:
        at = np.unravel_index(np.argmax(mask), mask.shape)
        return list(at), [np.broadcast_to(array, mask.shape)[at] for array in arrays]
    index = []
    for axis, size in enumerate(mask.shape):
        shape = [size if other == axis else 1 for other in range(mask.ndim)]
        counting = jax.lax.broadcasted_iota(np.uint32, shape, axis)
        index.append(jnp.where(mask, counting, np.uint32(size)).min())
        mask &= counting == index[-1]
    ranked = (jnp.expand_dims(x, range(mask.ndim - jnp.ndim(x))) for x in arrays)
    return index, [jnp.where(mask, x, jnp.zeros((), x.dtype)).sum(dtype=x.dtype) for x in ranked]


def format_index(index: Any) -> str:
    return f" at {[int(at) for at in index]}" if len(index) else ""

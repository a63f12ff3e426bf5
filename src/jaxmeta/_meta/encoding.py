"""Lining a meta's scales and padding up with its array, in NumPy or in JAX."""

from types import ModuleType
from typing import Any, TypeVar

import jax
import numpy as np

from .arrays import HostArray
from .errors import MetaError
from .quant import blocks_by_axis, scale_shape
from .shapes import format_shape, static
from .tensor import TensorMeta, layout_of

ArrayT = TypeVar("ArrayT", bound=jax.Array | HostArray)


def spread(xp: ModuleType, meta: TensorMeta, field: str, shape: tuple[int, ...]) -> Any:
    """The `"scale"` or the `"zero_point"`, ready to broadcast against a tensor of `shape`."""
    quant, values = meta.quant, getattr(meta.quant, field)
    if isinstance(values, TensorMeta):
        raise MetaError(f"the {field} is described, and has no values; calibrate gives them")
    values = xp.asarray(values)
    if values.ndim == 0 and (field == "zero_point" or quant.axis is None):
        return values
    blocks = blocks_by_axis(quant.axis, quant.block_size, len(shape))
    wanted = scale_shape(quant.axis, quant.block_size, shape)
    shared = [] if quant.block_size is None else [a for a in range(len(shape)) if a not in blocks]
    if values.ndim != len(wanted) or any(
        size != wanted[axis] and not (size == 1 and axis in shared)
        for axis, size in enumerate(values.shape)
    ):
        raise MetaError(
            f"{format_shape(shape)} needs a {field} of shape {format_shape(wanted)}, "
            f"found {format_shape(values.shape)}"
        )
    if quant.block_size is None:
        in_order = values.transpose(np.argsort(list(blocks)).tolist())
        return xp.expand_dims(in_order, [a for a in range(len(shape)) if a not in blocks])
    for axis, block in blocks.items():
        # A block may be far larger than its dim.
        block = min(block, shape[axis]) if isinstance(shape[axis], int) else block
        values = _repeat(xp, values, axis, block)[(slice(None),) * axis + (slice(shape[axis]),)]
    return values


def _repeat(xp: Any, values: Any, axis: int, count: int) -> Any:
    # Unlike `jnp.repeat`, this keeps an Explicit sharding.
    before, size, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
    wide = xp.broadcast_to(xp.expand_dims(values, axis + 1), (*before, size, count, *after))
    return wide.reshape(*before, size * count, *after)


def from_storage(xp: ModuleType, meta: TensorMeta, array: ArrayT) -> ArrayT:
    """`array` in its logical shape, without the padding."""
    if meta.layout is None or (axis := layout_of(meta).padded_axis) is None:
        return array
    (size,) = static((meta.shape[axis],))
    if layout_of(meta).is_blocked:
        *outer, block = array.shape
        outer[axis] *= block
        array = xp.moveaxis(array, -1, axis + 1).reshape(outer)
    return array[(slice(None),) * axis + (slice(size),)]

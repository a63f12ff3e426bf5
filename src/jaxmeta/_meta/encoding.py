"""Lining a meta's scales and padding up with its array, in NumPy or in JAX."""

from types import ModuleType
from typing import Any, TypeVar

import jax
import numpy as np

from .arrays import HostArray
from .errors import MetaError
from .quant import blocks_by_axis, scale_shape
from .shapes import Shape, format_shape, ranked, static
from .tensor import TensorMeta, error_about, layout_of

ArrayT = TypeVar("ArrayT", bound=jax.Array | HostArray)


def spread(xp: ModuleType, meta: TensorMeta, field: str, shape: tuple[int, ...]) -> Any:
    """The `"scale"` or the `"zero_point"` as an array of `xp` that broadcasts against `shape`."""
    quant = meta.quant
    if quant is None:
        raise error_about(meta, f"is not quantized, so it has no {field}")
    values = getattr(quant, field)
    if isinstance(values, TensorMeta):
        raise MetaError(f"the {field} is described, and has no values; calibrate gives them")
    values = xp.asarray(values)
    if values.ndim == 0 and (field == "zero_point" or quant.axis is None):
        return values
    blocks = blocks_by_axis(quant.axis, quant.block_size, len(shape))
    other_axes = [axis for axis in range(len(shape)) if axis not in blocks]
    wanted = scale_shape(quant.axis, quant.block_size, shape)
    if quant.block_size is None:
        _require_shape(field, values.shape, wanted, shape, shared_axes=[])
        in_axis_order = values.transpose(np.argsort(list(blocks)).tolist())
        return xp.expand_dims(in_axis_order, other_axes)
    _require_shape(field, values.shape, wanted, shape, shared_axes=other_axes)
    for axis, block in blocks.items():
        if isinstance(shape[axis], int):
            # A block may be far larger than its dim.
            block = min(block, shape[axis])
        values = _first(_repeat(xp, values, axis, block), shape[axis], axis)
    return values


def _require_shape(
    field: str, found: Shape, wanted: Shape, tensor_shape: Shape, shared_axes: list[int]
) -> None:
    """Along `shared_axes`, one value may serve the whole dim."""
    fits = len(found) == len(wanted)
    for axis, (size, wanted_size) in enumerate(zip(found, wanted, strict=False)):
        if size != wanted_size and not (size == 1 and axis in shared_axes):
            fits = False
    if not fits:
        raise MetaError(
            f"{format_shape(tensor_shape)} needs a {field} of shape {format_shape(wanted)}, "
            f"found {format_shape(found)}"
        )


def _repeat(xp: ModuleType, values: ArrayT, axis: int, count: int) -> ArrayT:
    # Unlike `jnp.repeat`, this keeps an Explicit sharding.
    before = values.shape[:axis]
    size = values.shape[axis]
    after = values.shape[axis + 1 :]
    wide = xp.broadcast_to(xp.expand_dims(values, axis + 1), (*before, size, count, *after))
    repeated: ArrayT = wide.reshape(*before, size * count, *after)
    return repeated


def _first(array: ArrayT, count: int, axis: int) -> ArrayT:
    """The first `count` elements along `axis`."""
    sliceable: Any = array  # Neither library's stubs say that a slice has the array's own class.
    first: ArrayT = sliceable[(slice(None),) * axis + (slice(count),)]
    return first


def from_storage(xp: ModuleType, meta: TensorMeta, array: ArrayT) -> ArrayT:
    """`array` in its logical shape, without the padding."""
    if meta.layout is None:
        return array
    layout = layout_of(meta)
    axis = layout.padded_axis
    if axis is None:
        return array
    (size,) = static((ranked(meta.shape)[axis],))
    if layout.is_blocked:
        *outer, block = array.shape
        outer[axis] *= block
        array = xp.moveaxis(array, -1, axis + 1).reshape(outer)
    return _first(array, size, axis)

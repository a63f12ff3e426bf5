"""Between an array's logical shape and its padded or blocked one, and `relayout`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._check.checks import check
from .._meta.arrays import is_torch
from .._meta.dtypes import as_dtype, require_held, traits
from .._meta.errors import locating
from .._meta.placement import is_abstract
from .._meta.shapes import static
from .._meta.tensor import TensorMeta
from .codec import spread
from .host import seed_for
from .programs import move
from .targets import is_tracing
from .values import to_numpy


def from_storage(xp: Any, meta: Any, array: Any) -> Any:
    """`array` in its logical shape, without the padding."""
    if meta.layout is None or (axis := meta._layout.padded_axis) is None:
        return array
    (size,) = static((meta.shape[axis],))
    if meta._layout.is_blocked:
        *outer, block = array.shape
        outer[axis] *= block
        array = xp.moveaxis(array, -1, axis + 1).reshape(outer)
    return array[(slice(None),) * axis + (slice(size),)]


def to_storage(xp: Any, meta: Any, array: Any) -> Any:
    """A logical `array` as `meta` stores it, padded with the real value 0."""
    if meta.layout is None or (axis := meta._layout.padded_axis) is None:
        return array
    shape, multiple = array.shape, meta._layout.multiple
    if missing := -shape[axis] % multiple:
        zero = seed_for(0, as_dtype(array))
        if meta.quant is not None:
            zero = spread(xp, meta, "zero_point", shape).astype(array.dtype)
        if zero.ndim:
            # Padding has no zero point of its own, so it takes the last channel's.
            zero = zero[(slice(None),) * axis + (slice(-1, None),)]
        last = array[(slice(None),) * axis + (slice(-1, None),)]
        array = xp.concatenate([array, *[xp.where(True, zero, last)] * missing], axis)
    if not meta._layout.is_blocked:
        return array
    blocks = array.reshape(
        *shape[:axis], array.shape[axis] // multiple, multiple, *shape[axis + 1 :]
    )
    return xp.moveaxis(blocks, axis + 1, -1)


def require_meta(meta: Any) -> None:
    if not isinstance(meta, TensorMeta):
        raise TypeError(
            f"expected one TensorMeta as the first argument, found {type(meta).__name__}"
        )


def stored_pattern(meta: TensorMeta) -> TensorMeta:
    """What an array must match to hold `meta`'s stored values, wherever it lives."""
    return TensorMeta(meta.storage_shape, meta.dtype, name=meta.name)


def deliver(array: Any, meta: TensorMeta) -> Any:
    """A result, placed as `meta` says. A plan on an abstract mesh places nothing."""
    if meta.sharding is None and not meta.weak_type:
        return array
    return move(array, None if is_abstract(meta.sharding) else meta.sharding, meta.weak_type)


def relayout(meta: TensorMeta, x: Any, layout: str) -> Any:
    """`x` rearranged to match `meta.with_layout(layout)`. Unplaced, a NumPy array stays one.

    >>> pixel = TensorMeta((1, 3, 1, 1), "int32", layout="NCHW")
    >>> relayout(pixel, jnp.array([1, 2, 3]).reshape(1, 3, 1, 1), "NHWC4")
    Array([[[[1, 2, 3, 0]]]], dtype=int32)
    """
    require_meta(meta)
    is_on_host = isinstance(x, np.ndarray) and meta.sharding is None and not is_tracing()
    x = to_numpy(x) if is_torch(x) else x
    if (
        meta.quant is not None
        and as_dtype(x) is not meta.dtype
        and traits(as_dtype(x)).kind == "float"
    ):
        # These are the tensor's real values.
        meta = meta._with(dtype=as_dtype(x), quant=None)
    check(meta._derived(stored_pattern), x)
    with locating(meta.name):
        source = meta._with(name=None)
        target = source.with_layout(layout)
        if is_on_host:
            return _rearrange(np, source._with(quant=None), target, x).copy()
        require_held(as_dtype(x))
        padded = (
            without_scale(target)
            if target.storage_shape != target.shape
            else target._with(quant=None)
        )
        return deliver(_rearrange_compiled(jnp, source._with(quant=None), padded, x), target)


def without_scale(meta: TensorMeta) -> TensorMeta:
    """`meta` for work that needs only its zero point, and need not upload the scale."""
    if meta.quant is None:
        return meta
    return meta._with(
        quant=meta.quant.tree_unflatten(meta.quant._static, (None, meta.quant.zero_point))
    )


def _rearrange(xp: Any, source: TensorMeta, target: TensorMeta, x: Any) -> Any:
    order = source._layout.permutation_to(target._layout)
    return to_storage(xp, target, from_storage(xp, source, x).transpose(order))


_rearrange_compiled = jax.jit(_rearrange, static_argnums=0)

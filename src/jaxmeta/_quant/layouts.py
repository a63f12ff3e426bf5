"""Between an array's logical shape and its padded or blocked one, and between layouts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._check.checks import check
from .._meta.arrays import is_tensor
from .._meta.dtypes import as_dtype, require_held, traits
from .._meta.encoding import from_storage, spread
from .._meta.errors import MetaError, locating
from .._meta.host import as_array
from .._meta.settings import explicit_transfers, stated_dtypes
from .._meta.tensor import TensorMeta, layout_of
from .._meta.value import altered, per_value


def to_storage(xp: Any, meta: Any, array: Any) -> Any:
    """A logical `array` as `meta` stores it, padded with the real value 0."""
    if meta.layout is None or (axis := layout_of(meta).padded_axis) is None:
        return array
    shape, multiple = array.shape, layout_of(meta).multiple
    if missing := -shape[axis] % multiple:
        zero = _zero_of(as_dtype(array))
        if meta.quant is not None:
            zero = spread(xp, meta, "zero_point", shape).astype(array.dtype)
        if zero.ndim:
            # Padding has no zero point of its own, so it takes the last channel's.
            zero = zero[(slice(None),) * axis + (slice(-1, None),)]
        last = array[(slice(None),) * axis + (slice(-1, None),)]
        array = xp.concatenate([array, *[xp.where(True, zero, last)] * missing], axis)
    if not layout_of(meta).is_blocked:
        return array
    blocks = array.reshape(
        *shape[:axis], array.shape[axis] // multiple, multiple, *shape[axis + 1 :]
    )
    return xp.moveaxis(blocks, axis + 1, -1)


def _zero_of(dtype: Any) -> Any:
    kind = traits(dtype).kind
    zero = np.zeros((), np.uint32 if kind == "key" else dtype)
    if kind == "float" and float(zero) != 0:
        raise MetaError(f"the value 0 does not exist in {dtype}, so nothing can pad it")
    return zero


def require_meta(meta: Any) -> None:
    if not isinstance(meta, TensorMeta):
        raise TypeError(
            f"expected one TensorMeta as the first argument, found {type(meta).__name__}"
        )


@per_value
def stored_pattern(meta: TensorMeta) -> TensorMeta:
    """What an array must match to hold `meta`'s stored values, wherever it lives."""
    return TensorMeta(meta.storage_shape, meta.dtype, name=meta.name)


def rearranged(meta: TensorMeta, x: Any, layout: str, *, on_host: bool) -> tuple[Any, TensorMeta]:
    """`x` in another layout, and its meta."""
    with locating(meta.name):
        x = as_array(x) if is_tensor(x) else x
    if (
        meta.quant is not None
        and as_dtype(x) is not meta.dtype
        and traits(as_dtype(x)).kind == "float"
    ):
        # These are the tensor's real values.
        meta = altered(meta, dtype=as_dtype(x), quant=None)
    check(stored_pattern(meta), x)
    with locating(meta.name):
        source = altered(meta, name=None, quant=None)
        target = altered(meta, name=None).with_layout(layout)
        if on_host:
            return _rearrange(np, source, target, x).copy(), target
        require_held(as_dtype(x))
        is_padded = target.storage_shape != target.shape
        needed = without_scale(target) if is_padded else altered(target, quant=None)
        with explicit_transfers(), stated_dtypes():
            return _rearrange_compiled(jnp, source, needed, x), target


def without_scale(meta: TensorMeta) -> TensorMeta:
    """`meta` for work that needs only its zero point, and need not upload the scale."""
    if meta.quant is None:
        return meta
    return altered(meta, quant=altered(meta.quant, scale=None))


def _rearrange(xp: Any, source: TensorMeta, target: TensorMeta, x: Any) -> Any:
    order = layout_of(source).permutation_to(layout_of(target))
    return to_storage(xp, target, from_storage(xp, source, x).transpose(order))


_rearrange_compiled = jax.jit(_rearrange, static_argnums=0)

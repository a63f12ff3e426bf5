"""Between an array's logical shape and its padded or blocked one, and between layouts."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from .._check.checks import check
from .._meta.arrays import is_tensor
from .._meta.dtypes import DType, as_dtype, require_held, traits
from .._meta.encoding import ArrayT, from_storage, spread
from .._meta.errors import MetaError, locating
from .._meta.host import HostArray, as_array, to_numpy
from .._meta.settings import explicit_transfers, stated_dtypes
from .._meta.tensor import TensorMeta, layout_of
from .._meta.value import altered, per_value


def to_storage(xp: ModuleType, meta: TensorMeta, array: ArrayT) -> ArrayT:
    """A logical `array` as `meta` stores it, padded with the real value 0."""
    if meta.layout is None:
        return array
    layout = layout_of(meta)
    axis = layout.padded_axis
    if axis is None:
        return array
    missing = -array.shape[axis] % layout.multiple
    if missing:
        padding = _one_channel_of_padding(xp, meta, array, axis)
        array = xp.concatenate([array] + [padding] * missing, axis)
    if layout.is_blocked:
        before, size, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        blocks = array.reshape(*before, size // layout.multiple, layout.multiple, *after)
        array = xp.moveaxis(blocks, axis + 1, -1)
    return array


def _one_channel_of_padding(xp: ModuleType, meta: TensorMeta, array: ArrayT, axis: int) -> ArrayT:
    last_channel = (slice(None),) * axis + (slice(-1, None),)
    zero = _zero_of(as_dtype(array))
    if meta.quant is not None:
        zero = spread(xp, meta, "zero_point", array.shape).astype(array.dtype)
    if zero.ndim:
        # Padding has no zero point of its own, so it takes the last channel's.
        zero = zero[last_channel]
    # Unlike a broadcast, `where` also gives it the channel's sharding.
    padding: ArrayT = xp.where(True, zero, array[last_channel])
    return padding


def _zero_of(dtype: DType) -> HostArray:
    kind = traits(dtype).kind
    zero = np.zeros((), np.uint32 if kind == "key" else dtype)
    if kind == "float" and float(zero) != 0:
        raise MetaError(f"the value 0 does not exist in {dtype}, so nothing can pad it")
    return zero


def require_meta(meta: object) -> None:
    if not isinstance(meta, TensorMeta):
        raise TypeError(
            f"expected one TensorMeta as the first argument, found {type(meta).__name__}"
        )


@per_value
def stored_pattern(meta: TensorMeta) -> TensorMeta:
    """What an array must match to hold `meta`'s stored values, wherever it lives."""
    return TensorMeta(meta.storage_shape, meta.dtype, name=meta.name)


def without_scale(meta: TensorMeta) -> TensorMeta:
    """`meta` for work that needs only its zero point, and need not upload the scale."""
    if meta.quant is None:
        return meta
    return altered(meta, quant=altered(meta.quant, scale=None))


def relaid_on_host(meta: TensorMeta, array: HostArray, layout: str) -> HostArray:
    """A new NumPy array of `array`'s values in another layout."""
    with locating(meta.name):
        array = to_numpy(array)
    source, target = _metas_before_and_after(meta, array, layout)
    with locating(meta.name):
        return _rearrange(np, source, target, array).copy()


def relaid_on_device(meta: TensorMeta, array: object, layout: str) -> tuple[jax.Array, TensorMeta]:
    """A JAX array of `array`'s values in another layout, and its meta."""
    if is_tensor(array):
        with locating(meta.name):
            array = as_array(array)
    source, target = _metas_before_and_after(meta, array, layout)
    # The program needs the zero point to pad with, and no other part of the quantization.
    if target.storage_shape != target.shape:
        compiled_target = without_scale(target)
    else:
        compiled_target = altered(target, quant=None)
    with locating(meta.name):
        require_held(as_dtype(array))
        with explicit_transfers(), stated_dtypes():
            return _rearrange_compiled(jnp, source, compiled_target, array), target


def _metas_before_and_after(
    meta: TensorMeta, array: object, layout: str
) -> tuple[TensorMeta, TensorMeta]:
    """Checks `array`, and gives its nameless metas in the old layout and in the new."""
    if meta.quant is not None:
        dtype = as_dtype(array)
        if dtype is not meta.dtype and traits(dtype).kind == "float":
            # These are the tensor's real values.
            meta = altered(meta, dtype=dtype, quant=None)
    check(stored_pattern(meta), array)
    with locating(meta.name):
        return altered(meta, name=None, quant=None), altered(meta, name=None).with_layout(layout)


def _rearrange(xp: ModuleType, source: TensorMeta, target: TensorMeta, array: ArrayT) -> ArrayT:
    order = layout_of(source).permutation_to(layout_of(target))
    logical: ArrayT = xp.transpose(from_storage(xp, source, array), order)
    return to_storage(xp, target, logical)


_rearrange_compiled = jax.jit(_rearrange, static_argnums=0)

"""The dtype that a file holds a tensor in, and which dtypes can be cast to which."""

from ..._meta.dtypes import as_dtype, traits
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered, per_value

_BLANK = TensorMeta(None, None)


@per_value
def as_stored(meta: TensorMeta) -> TensorMeta:
    """The shape and dtype of a tensor as a file holds it: padded, and a key as its uint32 data."""
    shape = meta.storage_shape
    if meta.dtype is None or traits(meta.dtype).kind != "key":
        return altered(_BLANK, shape=shape, dtype=meta.dtype)
    leading = (...,) if shape is None else shape
    return altered(_BLANK, shape=(*leading, meta.dtype.itemsize // 4), dtype=as_dtype("uint32"))

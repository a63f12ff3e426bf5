"""`TensorMeta`, as it is seen by the modules that it is built from."""

from typing import TYPE_CHECKING, Any, Self

from jax.sharding import Sharding

from .dtypes import DType
from .shapes import Shape
from .value import Value


class Described(Value):
    """A `TensorMeta`. `QuantParams` both holds one and is held by one, and `shard` makes them."""

    shape: Shape | None
    dtype: DType | None
    sharding: Sharding | None
    quant: Any

    if TYPE_CHECKING:

        @property
        def storage_shape(self) -> Shape | None: ...
        @property
        def ndim(self) -> int: ...
        @property
        def is_static(self) -> bool: ...
        @property
        def nbytes(self) -> int: ...
        def replace(self, **fields: Any) -> Self: ...
        def batched(self, *dims: Any) -> Self: ...

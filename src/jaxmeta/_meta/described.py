"""The base classes of `TensorMeta` and `TreeMeta`, for the modules that those two import.

A `QuantParams` may hold a `TensorMeta`, and `shard` takes both kinds of meta. Their modules cannot
import the real classes without a cycle, so they use these.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from jax.sharding import Sharding

from .bounds import Bounds
from .dtypes import DType
from .shapes import Shape
from .value import Value


class Described(Value):
    """A `TensorMeta`."""

    shape: Shape | None
    dtype: DType | None
    sharding: Sharding | None
    layout: str | None
    quant: Any  # A `QuantParams` or `None`. That module imports this one.
    bounds: Bounds | None
    # Whether `shard` had `uneven="replicate"`, so that `bind` drops a split that turns out uneven.
    # It is not a field, so it is neither compared nor stored.
    _drops_uneven: ClassVar[bool] = False

    if TYPE_CHECKING:

        @property
        def storage_shape(self) -> Shape | None: ...
        @property
        def ndim(self) -> int: ...
        @property
        def is_static(self) -> bool: ...
        @property
        def nbytes(self) -> int: ...
        def replace(self, **fields: object) -> Self: ...
        def canonical(self) -> Self: ...
        def batched(self, *dims: object) -> Self: ...


class DescribedTree(Value):
    """A `TreeMeta`."""

    if TYPE_CHECKING:

        @property
        def _aliases(self) -> dict[str, str]: ...
        def items(self) -> tuple[tuple[str, Described], ...]: ...


MetaT = TypeVar("MetaT", bound=Described)

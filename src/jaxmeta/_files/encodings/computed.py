"""`Computed`: the values of a weight that a formula makes of stored tensors, a box at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._meta.dtypes import DType, as_dtype
from ..._meta.host import HostArray
from ..._meta.placement import Box, box_of, shape_of
from ..._meta.shapes import static
from ..._meta.tensor import TensorMeta
from ..errors import reading
from ..source import Access, ReadBox, StoredTensor

FLOAT32 = as_dtype("float32")


class OpenTensor(NamedTuple):
    """One of a formula's inputs, open for reading."""

    key: str
    shape: tuple[int, ...]
    dtype: DType
    read_into: ReadBox

    def read(self, box: Box) -> HostArray:
        values = np.empty(shape_of(box), self.dtype)
        if values.size:
            self.read_into(box, values)
        return values

    def read_small(self, box: Box) -> HostArray:
        """A box of a tensor with short rows, such as scales. Whole rows take fewer reads."""
        if not box:
            return self.read(box)
        return self.read((*box[:-1], (0, self.shape[-1])))[..., slice(*box[-1])]

    def read_all(self) -> HostArray:
        return self.read(box_of((), self.shape))


OpenInputs: TypeAlias = Mapping[str, OpenTensor]
# `formula(inputs, box, out)` fills the float32 array `out` with that box of the weight. Several
# threads may call it at once.
Formula: TypeAlias = Callable[[OpenInputs, Box, HostArray], None]


class Computed(NamedTuple):
    """`origin` is what an error in the formula is reported at."""

    inputs: Mapping[str, StoredTensor]
    formula: Formula
    origin: str

    @property
    def access(self) -> Access:
        accesses = [tensor.data.access for tensor in self.inputs.values() if tensor.data]
        return Access(
            is_sequential=any(access.is_sequential for access in accesses),
            is_remote=any(access.is_remote for access in accesses),
            downloads=frozenset().union(*[access.downloads for access in accesses]),
        )

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with contextlib.ExitStack() as stack:
            inputs = {}
            for name, tensor in self.inputs.items():
                read_into = stack.enter_context(tensor.open())
                shape = static(tensor.meta.shape)
                inputs[name] = OpenTensor(tensor.key, shape, tensor.read_dtype, read_into)

            def read(box: Box, out: HostArray) -> None:
                # A stored scale may be NaN. The weights then are too, and NumPy need not warn.
                with reading(self.origin), np.errstate(all="ignore"):
                    self.formula(inputs, box, out)

            yield read


def computed_tensor(
    key: str, shape: tuple[int, ...], dtype: DType | None, data: Computed
) -> StoredTensor:
    """A weight that is shown as `dtype`, and read as float32 so that it is rounded only once."""
    meta = TensorMeta(shape, dtype, name=key)
    if any(tensor.data is None for tensor in data.inputs.values()):
        return StoredTensor(key, meta)
    return StoredTensor(key, meta, data, computed_in=FLOAT32)

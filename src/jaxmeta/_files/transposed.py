"""Tensors whose elements lie with their dims reversed, as in Fortran's order or in GPTQ's."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._meta.host import HostArray
from .._meta.placement import Box
from .._meta.shapes import static
from .._meta.value import altered
from .source import Access, ReadBox, StoredTensor, TensorData


class Transposed(NamedTuple):
    """`reversed_data` has the tensor with its dims reversed, and is quicker to read than this."""

    reversed_data: TensorData

    @property
    def access(self) -> Access:
        return self.reversed_data.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.reversed_data.open() as read_reversed:

            def read(box: Box, out: HostArray) -> None:
                values = np.empty(out.shape[::-1], out.dtype)
                read_reversed(box[::-1], values)
                out[...] = values.T

            yield read


def transpose(tensor: StoredTensor) -> StoredTensor:
    """The tensor with its dims reversed. Doing it twice gives the first `data` back."""
    data = tensor.data
    if isinstance(data, Transposed):
        data = data.reversed_data
    elif data is not None:
        data = Transposed(data)
    meta = altered(tensor.meta, shape=static(tensor.meta.shape)[::-1], layout=None)
    return tensor._replace(meta=meta, data=data)

"""The original's values in a stored tensor that has grown, for what the model does not cover."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..._files.source import Access, ReadBox, TensorData
from ..._meta.host import HostArray
from ..._meta.placement import Box, shape_of
from ..rules.fitting import Fit
from ..rules.patterns import Axis, Concatenation, Product, size_of

_NEW = -1


class Growth:
    """How the axes of one use of a rule grow. `grown_axes` has the `_`s that each gains."""

    def __init__(self, fit: Fit, grown_axes: Mapping[Axis, list[Axis]]) -> None:
        self._fit = fit
        self.axis_sizes = dict(fit.axis_sizes)
        for axis, additions in grown_axes.items():
            self.axis_sizes[axis] += sum(fit.axis_sizes[addition] for addition in additions)
        self._rows_before: dict[Axis | Concatenation, int] = {}
        for tensor in fit.pattern.model:
            self._find_rows_before(tensor.dims)

    def rows_before(self, axis: Axis) -> int:
        """How many of an axis's new rows come before its old ones, as by `(_ + v)`."""
        return self._rows_before.get(axis, 0)

    def applied_to(self, data: TensorData, listed: int) -> TensorData:
        dims = self._fit.pattern.stored[listed].dims
        return _Regrown(data, tuple(map(self._origins, dims)))

    def _find_rows_before(self, products: Iterable[Product]) -> None:
        for product in products:
            for factor in product:
                if isinstance(factor, Concatenation):
                    self._note_leading_rows(factor)
                    self._find_rows_before(factor.terms)

    def _note_leading_rows(self, concatenation: Concatenation) -> None:
        rows = 0
        for first, *_ in concatenation.terms:
            if not (isinstance(first, Axis) and first.is_padding):
                self._rows_before.setdefault(first, rows)
                return
            rows += self._fit.axis_sizes[first]

    def _origins(self, product: Product) -> HostArray:
        """For each index along a grown dim, the one that it had before, or `_NEW`."""
        old_sizes = self._fit.axis_sizes
        origins = np.zeros(1, np.int64)
        for factor in product:
            if isinstance(factor, Axis):
                inner = np.arange(self.axis_sizes[factor]) - self.rows_before(factor)
                inner[(inner < 0) | (inner >= old_sizes[factor])] = _NEW
            else:
                inner = self._joined_origins(factor)
            outer = origins[:, None]
            combined = outer * size_of((factor,), old_sizes) + inner
            origins = np.where((outer == _NEW) | (inner == _NEW), _NEW, combined).ravel()
        return origins

    def _joined_origins(self, concatenation: Concatenation) -> HostArray:
        parts, offset = [], 0
        for term in concatenation.terms:
            origins = self._origins(term)
            parts.append(np.where(origins == _NEW, _NEW, origins + offset))
            offset += size_of(term, self._fit.axis_sizes)
        return np.concatenate(parts)


class _Regrown(NamedTuple):
    """The original's elements where growing has moved them, and zeros between them."""

    original: TensorData
    origins: tuple[HostArray, ...]

    @property
    def access(self) -> Access:
        return self.original.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.original.open() as read_original:

            def read(box: Box, out: HostArray) -> None:
                out.reshape(-1).view(np.uint8).fill(0)
                old_box, places = [], []
                for origins, (start, stop) in zip(self.origins, box, strict=True):
                    (kept,) = np.nonzero(origins[start:stop] != _NEW)
                    if not kept.size:
                        return
                    # Growing keeps the order and drops nothing, so these were side by side.
                    first = int(origins[start + kept[0]])
                    old_box.append((first, first + kept.size))
                    places.append(kept)
                values = np.empty(shape_of(tuple(old_box)), out.dtype)
                read_original(tuple(old_box), values)
                out[np.ix_(*places)] = values

            yield read

"""Writing the examples into padded arrays on the host, and making their masks."""

from collections.abc import Mapping

import numpy as np

from ...._meta.dtypes import STRING
from ...._meta.errors import MetaError, located, suggestions
from ...._meta.host import HostArray
from ...._meta.paths import matches
from ...._meta.tensor import known_dtype
from ...casting import SCALARS, scalar_caster, scalar_if_possible
from ...placing import Target
from ...shards import aligned
from .lengths import MeasuredExamples
from .plan import BatchPlan
from .rows import Column


def fill_values(fill: object, plan: BatchPlan) -> list[np.generic | str]:
    """Each field's padding, in its dtype. It is refused even if this batch has no padding."""
    paths = plan.fields.paths
    by_glob = fill if isinstance(fill, Mapping) else {"*": fill}
    for glob in by_glob:
        if not any(matches(glob, path) for path in paths):
            raise MetaError(f"fill: {glob!r} matches no tensor{suggestions(glob, paths)}")
    values: list[np.generic | str] = []
    for path, meta in zip(paths, plan.fields.metas, strict=True):
        value = next((by_glob[glob] for glob in by_glob if matches(glob, path)), 0)
        if not isinstance(value, SCALARS):
            value = scalar_if_possible(value)
        if not isinstance(value, SCALARS):
            raise TypeError(f"fill is a number, or a mapping of globs to numbers, found {value!r}")
        if meta.dtype is STRING and value == 0:
            value = ""
        try:
            values.append(scalar_caster(known_dtype(meta))(value))
        except (MetaError, TypeError) as error:
            if by_glob is not fill and len(paths) > 1:
                error.args = (f'{error}, or give each its own, as in fill={{"{path}": 0}}',)
            raise located("fill", located(path, error)) from None
    return values


def padded(
    column: Column, fill: np.generic | str, target: Target, rows: int, side: str
) -> HostArray:
    """The `rows` of the target that this process gives."""
    array = _filled((rows, *target.shape[1:]), fill, target)
    if isinstance(column, np.ndarray):
        if column.size:
            region = [slice(len(column)), *_region(column.shape[1:], array, side)]
            array[tuple(region)] = column
    elif array.ndim == 2 and side == "right":
        for row, values in enumerate(column):
            array[row, : len(values)] = values
    else:
        for row, values in enumerate(column):
            if values.size:
                array[row, ...][tuple(_region(values.shape, array, side))] = values
    return array


def _region(shape: tuple[int, ...], array: HostArray, side: str) -> list[slice]:
    """Where an example of this shape lies in its row."""
    if side == "right":
        return list(map(slice, shape))
    return [slice(size - length, size) for length, size in zip(shape, array.shape[1:], strict=True)]


def _filled(shape: tuple[int, ...], fill: np.generic | str, target: Target) -> HostArray:
    if isinstance(fill, str):
        return np.full(shape, fill, STRING)
    is_zero = not any(fill.tobytes())
    array = aligned(shape, target.dtype, zeroed=is_zero)
    if not is_zero:
        array.fill(fill)
    return array


def mask(examples: MeasuredExamples, name: str, target: Target, rows: int, side: str) -> HostArray:
    array = aligned((rows, *target.shape[1:]), target.dtype, zeroed=True)
    real_rows = array[: examples.number]
    if name not in examples.lengths:  # It is the batch's.
        real_rows.fill(True)
        return array
    size = target.shape[1]
    # Narrow integers are the quickest to compare.
    dtype = np.min_scalar_type(size)
    positions = np.arange(size, dtype=dtype)
    if side == "left":
        positions = positions[::-1].copy()
    np.less(positions, np.array(examples.lengths[name], dtype)[:, None], out=real_rows)
    return array

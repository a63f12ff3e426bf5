"""Solving for a pattern's sizes, from the shapes on both its sides."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TypeAlias

from .patterns import (
    ELLIPSIS,
    Axis,
    AxisPattern,
    Product,
    TensorPattern,
    axes_in,
    expand_ellipsis,
    size_of,
)

# A dim of unknown size is `None`, and so is a shape of unknown rank.
PartialShape: TypeAlias = tuple[int | None, ...] | None
# A shape for each of a side's listed names.
SideShapes: TypeAlias = tuple[PartialShape, ...]
# The items of a dict from an axis's name to its size, which can be hashed.
GivenSizes: TypeAlias = tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """All that some shapes tell about a pattern. Uses of a rule with equal shapes share one.

    Attributes:
        pattern: The pattern, with `...` expanded if a shape tells its number of dims.
        axis_sizes: The size of each axis that has one.
        sizes: The same for the axes that are names, by name.
        is_consistent: Whether no shape contradicts another, the pattern or a given size.
        open_axes: The text of each axis whose size is not told.
        stored_shapes: The shapes that the stored tensors must have.
        model_shapes: The shapes that the model's must have.
    """

    pattern: AxisPattern
    axis_sizes: Mapping[Axis, int]
    sizes: Mapping[str, int]
    is_consistent: bool
    open_axes: tuple[str, ...]
    stored_shapes: SideShapes
    model_shapes: SideShapes


@functools.lru_cache(maxsize=4096)
def fit_shapes(
    pattern: AxisPattern, stored: SideShapes, model: SideShapes, given: GivenSizes
) -> Fit:
    shapes = (*model, *stored)
    pattern = _with_ranks_of(pattern, shapes)
    axes = pattern.axes()
    given_sizes = dict(given)
    axis_sizes = {}
    for axis in axes:
        if axis.number is not None:
            axis_sizes[axis] = axis.number
        elif axis.text in given_sizes:
            axis_sizes[axis] = given_sizes[axis.text]

    ranks_agree = True
    equations = []
    for tensor, shape in zip((*pattern.model, *pattern.stored), shapes, strict=True):
        if shape is None:
            continue
        if len(shape) != len(tensor.dims):
            ranks_agree = False
            continue
        for dim, size in zip(tensor.dims, shape, strict=True):
            if size is not None:
                equations.append((dim, size))
    sizes_agree = _solve(equations, axis_sizes)

    sizes = {}
    open_axes = []
    for axis in axes:
        if axis not in axis_sizes:
            open_axes.append(axis.text)
        elif axis.serial is None:
            sizes[axis.text] = axis_sizes[axis]
    return Fit(
        pattern,
        axis_sizes,
        sizes,
        is_consistent=ranks_agree and sizes_agree,
        open_axes=tuple(dict.fromkeys(open_axes)),
        stored_shapes=tuple(_shape_of(tensor, axis_sizes) for tensor in pattern.stored),
        model_shapes=tuple(_shape_of(tensor, axis_sizes) for tensor in pattern.model),
    )


def _with_ranks_of(pattern: AxisPattern, shapes: SideShapes) -> AxisPattern:
    """Expands `...` by the first shape that tells how many dims it has. The model's come first."""
    for tensor, shape in zip((*pattern.model, *pattern.stored), shapes, strict=True):
        if shape is not None and tensor.ellipsis_dim is not None:
            other_dims = len(tensor.dims) - 1
            return expand_ellipsis(pattern, max(len(shape) - other_dims, 0))
    return pattern


def _solve(equations: list[tuple[Product, int]], sizes: dict[Axis, int]) -> bool:
    """Adds to `sizes` what each dim and its size tell, and says whether they can all hold."""
    while True:
        waiting = []
        for dim, size in equations:
            unknown = set(axes_in([dim])).difference(sizes)
            if len(unknown) > 1 or ELLIPSIS in unknown:
                waiting.append((dim, size))
                continue
            # No axis is a factor of itself, so the dim is `base + slope * unknown`.
            base = size_of(dim, sizes | dict.fromkeys(unknown, 0))
            slope = size_of(dim, sizes | dict.fromkeys(unknown, 1)) - base
            if slope == 0:
                if size != base:
                    return False
            elif size < base or (size - base) % slope:
                return False
            else:
                sizes[unknown.pop()] = (size - base) // slope
        if len(waiting) == len(equations):
            return True
        equations = waiting


def _shape_of(tensor: TensorPattern, sizes: Mapping[Axis, int]) -> PartialShape:
    if tensor.ellipsis_dim is not None:
        return None
    shape = []
    for dim in tensor.dims:
        is_known = sizes.keys() >= set(axes_in([dim]))
        shape.append(size_of(dim, sizes) if is_known else None)
    return tuple(shape)

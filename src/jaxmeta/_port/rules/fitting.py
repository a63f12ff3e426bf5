"""Solving a pattern's sizes from the shapes on both its sides."""

import functools
from typing import NamedTuple, TypeAlias

from .patterns import ELLIPSIS, MANY_DIMS, Pattern, Product, Tensor, axes_in, number_of, spelling_of
from .pieces import axes_of, size_of, with_ellipsis_of

# A shape whose rank, or some of whose dims, are not known.
Partial: TypeAlias = tuple[int | None, ...] | None
Sizes: TypeAlias = tuple[tuple[str, int], ...]


class Fit(NamedTuple):
    """As many sizes as the shapes tell. `pattern` has axes in place of `...`, if they are told."""

    pattern: Pattern
    sizes: dict[str, int]
    is_consistent: bool
    open_axes: list[str]
    stored_shapes: tuple[Partial, ...]
    model_shapes: tuple[Partial, ...]


@functools.lru_cache(maxsize=4096)
def fit(
    pattern: Pattern, stored: tuple[Partial, ...], model: tuple[Partial, ...], given: Sizes
) -> Fit:
    shapes = (*model, *stored)
    for tensor, shape in zip((*pattern.model, *pattern.stored), shapes, strict=True):
        if shape is not None and MANY_DIMS in tensor:
            pattern = with_ellipsis_of(pattern, max(len(shape) - len(tensor) + 1, 0))
            break
    axes, stated = axes_of(pattern), dict(given)
    known = {axis: number_of(axis) or stated.get(spelling_of(axis)) for axis in axes}
    sizes = {axis: size for axis, size in known.items() if size is not None}
    pairs = [
        (tensor, shape)
        for tensor, shape in zip((*pattern.model, *pattern.stored), shapes, strict=True)
        if shape is not None
    ]
    equations = [
        (dim, size)
        for tensor, shape in pairs
        if len(tensor) == len(shape)
        for dim, size in zip(tensor, shape, strict=True)
        if size is not None
    ]
    is_consistent = _solve(equations, sizes) and all(len(t) == len(shape) for t, shape in pairs)
    return Fit(
        pattern,
        sizes,
        is_consistent,
        list(dict.fromkeys(spelling_of(axis) for axis in axes if axis not in sizes)),
        tuple(_shape_of(tensor, sizes) for tensor in pattern.stored),
        tuple(_shape_of(tensor, sizes) for tensor in pattern.model),
    )


def _solve(equations: list[tuple[Product, int]], sizes: dict[str, int]) -> bool:
    """Adds to `sizes` what the equations tell, and says whether they can all hold."""
    while True:
        waiting = []
        for dim, size in equations:
            unknown = set(axes_in((dim,))).difference(sizes)
            if len(unknown) > 1 or ELLIPSIS in unknown:
                waiting.append((dim, size))
                continue
            # No axis is a factor of itself, so a dim is linear in each.
            least, next_up = (size_of(dim, sizes | dict.fromkeys(unknown, n)) for n in (0, 1))
            if next_up == least:
                if least != size:
                    return False
            elif size < least or (size - least) % (next_up - least):
                return False
            else:
                sizes[unknown.pop()] = (size - least) // (next_up - least)
        if len(waiting) == len(equations):
            return True
        equations = waiting


def _shape_of(tensor: Tensor, sizes: dict[str, int]) -> Partial:
    if MANY_DIMS in tensor:
        return None
    return tuple(
        size_of(dim, sizes) if all(axis in sizes for axis in axes_in((dim,))) else None
        for dim in tensor
    )

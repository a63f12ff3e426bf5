"""How long each example is along each named dim, on which its fields must agree."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...._check.comparison import Comparison
from ...._check.dims import DimSolver
from ...._meta.errors import MetaError, located
from ...._meta.shapes import Shape, ranked
from .plan import BatchPlan
from .rows import Column

_Sizes: TypeAlias = tuple[int, ...]


class MeasuredExamples(NamedTuple):
    columns: Sequence[Column]
    # For each name but the batch's, its size in each example.
    lengths: Mapping[str, Sequence[int]]

    @property
    def number(self) -> int:
        return len(self.columns[0])


def measure(plan: BatchPlan, columns: Sequence[Column]) -> MeasuredExamples:
    shapes = list(map(_shapes_in, columns))
    lengths = _plain_lengths(plan, shapes)
    if lengths is not None:
        return MeasuredExamples(columns, lengths)
    solved: dict[str, list[int]] = {name: [] for name in plan.names[1:]}
    for index, shapes_of_example in enumerate(zip(*shapes, strict=True)):
        try:
            for name, length in _solved_lengths(plan, shapes_of_example).items():
                solved[name].append(length)
        except MetaError as error:
            raise located(f"example {index}", error) from None
    return MeasuredExamples(columns, solved)


def _shapes_in(column: Column) -> list[_Sizes]:
    if isinstance(column, np.ndarray):
        return [column.shape[1:]] * len(column)
    return [array.shape for array in column]


def _plain_lengths(plan: BatchPlan, shapes: Sequence[Sequence[_Sizes]]) -> dict[str, _Sizes] | None:
    """The lengths, if all examples agree with metas whose dims are just sizes and names."""
    lengths: dict[str, _Sizes] = {}
    for meta, shapes_of_field in zip(plan.example_metas, shapes, strict=True):
        dims = ranked(meta.shape)
        if set(map(len, shapes_of_field)) != {len(dims)}:
            return None
        for dim, found in zip(dims, zip(*shapes_of_field, strict=True), strict=True):
            if isinstance(dim, str):
                if not dim.isidentifier() or lengths.setdefault(dim, found) != found:
                    return None
            elif set(found) != {dim}:
                return None
    return lengths


@functools.lru_cache(maxsize=4096)
def _solved_lengths(plan: BatchPlan, shapes: tuple[_Sizes, ...]) -> Mapping[str, int]:
    """One example's lengths, or the report on its shapes."""
    comparison = Comparison()
    comparison.total = len(shapes)
    solver = comparison.dims
    # `[]` has no inner dims to show, so it takes those that the other fields have.
    too_flat = []
    for path, meta, shape in zip(plan.fields.paths, plan.example_metas, shapes, strict=True):
        if 0 in shape[-1:] and len(shape) < meta.ndim:
            too_flat.append((path, meta, shape))
        else:
            solver.match_meta(path, meta, shape)
    comparison.require()
    for path, meta, shape in too_flat:
        solver.match_meta(
            path, meta, shape + _known_or_zero(ranked(meta.shape)[len(shape) :], solver)
        )
    comparison.require()

    lengths = {}
    for name in plan.names[1:]:
        length = solver.sizes.get(name)
        if not isinstance(length, int):
            raise MetaError(
                f"its shapes do not tell the size of {name}; in the metas, put a plain name in "
                "place of the expression"
            )
        lengths[name] = length
    return lengths


def _known_or_zero(dims: Shape, solver: DimSolver) -> _Sizes:
    sizes = []
    for dim in dims:
        size = solver.value_of(dim) if isinstance(dim, str) else dim
        sizes.append(size if isinstance(size, int) else 0)
    return tuple(sizes)

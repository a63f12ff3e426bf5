"""The FLOPs of matrix products and convolutions, from the shapes in a file's graph."""

from collections.abc import Iterable, Sequence

from ..._meta.flops import Flops, product
from ..._meta.shapes import Dim, Shape


def part(shape: Shape | None, start: int | None = None, stop: int | None = None) -> Shape:
    """Some of the dims. Of an unknown rank, that is an unknown dim."""
    return (None,) if shape is None else shape[start:stop]


def dim_at(shape: Shape | None, axis: int) -> Dim:
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


def best_known(dims: Iterable[Dim]) -> Dim:
    """Of dims that must be equal, a size, or else a name."""
    return min(dims, key=lambda dim: (dim is None, isinstance(dim, str)), default=None)


def matrix_product(result: Shape | None, *contracted: Dim) -> Flops:
    """`contracted` is the summed dim, as each operand gives it."""
    return product(2, *part(result), best_known(contracted))


def convolution(image: Shape | None, *per_element: Dim) -> Flops:
    """`image` is the result, or the input of a transposed convolution."""
    return product(2, *part(image), *per_element)


def einsum(equation: str, operands: Sequence[Shape | None]) -> Flops:
    if len(operands) != 2:
        # The cost of three or more depends on an order that the file does not give.
        return 0 if len(operands) < 2 else None
    given, arrow, result = equation.replace(" ", "").partition("->")
    if given.count(",") != 1:
        return None
    sides = []
    for term, shape in zip(given.split(","), operands, strict=True):
        before, dots, after = term.partition("...")
        spare = -1 if shape is None else len(shape) - len(before + after)
        if shape is None or spare < 0 or (spare and not dots):
            return None
        # The dims of "..." are numbered from the right, as they broadcast.
        sides.append(dict(zip([*before, *range(spare, 0, -1), *after], shape, strict=True)))
    factors = []
    for label in sides[0] | sides[1]:
        dims = [side[label] for side in sides if label in side]
        # A dim that only one operand has, and the result lacks, is summed before the product.
        if len(dims) == 2 or not arrow or not isinstance(label, str) or label in result:
            factors.append(best_known([dim for dim in dims if dim != 1] or [1]))
    return product(2, *factors)

"""The FLOPs of matrix products and convolutions, from the shapes in a file's graph."""

from collections.abc import Iterable, Sequence

from ..._meta.flops import Flops, product
from ..._meta.shapes import Dim, Shape


def slice_dims(shape: Shape | None, start: int | None = None, stop: int | None = None) -> Shape:
    """`shape[start:stop]`. An unknown rank gives one unknown dim, so that a product is unknown."""
    if shape is None:
        return (None,)
    return shape[start:stop]


def dim_at(shape: Shape | None, axis: int) -> Dim:
    """`shape[axis]`, or an unknown dim if the shape has no such axis."""
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    return shape[axis]


def best_known(dims: Iterable[Dim]) -> Dim:
    """The most definite of several dims that must be equal: a size, or else a name, or `None`."""
    best: Dim = None
    for dim in dims:
        if isinstance(dim, int):
            return dim
        if best is None:
            best = dim
    return best


def matrix_product(result: Shape | None, *contracted: Dim) -> Flops:
    """`contracted` is the dim that is summed over, once for each operand that has it."""
    return product(2, *slice_dims(result), best_known(contracted))


def convolution(image: Shape | None, *window: Dim) -> Flops:
    """Each element of `image` takes one multiply-add for each element of `window`.

    `image` is the result, or the input of a transposed convolution.
    """
    return product(2, *slice_dims(image), *window)


def einsum(equation: str, operands: Sequence[Shape | None]) -> Flops:
    if len(operands) < 2:
        return 0
    if len(operands) > 2:
        return None  # The cost depends on an order of contraction, which the file does not give.
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        return None
    left = _dims_by_label(terms[0], operands[0])
    right = _dims_by_label(terms[1], operands[1])
    if left is None or right is None:
        return None

    factors = []
    for label, dim in (left | right).items():
        if label in left and label in right:
            factors.append(_broadcast(left[label], right[label]))
            continue
        # In "ij,jk->k", i is summed away before the product, and so adds no multiplications.
        is_summed_first = bool(arrow) and isinstance(label, str) and label not in output
        if not is_summed_first:
            factors.append(dim)
    return product(2, *factors)


def _dims_by_label(term: str, shape: Shape | None) -> dict[str | int, Dim] | None:
    """An operand's dims by their letters in a term such as `"...ij"`, if the term fits its rank.

    The dims that `...` stands for are numbered from the right, as that is how they broadcast.
    """
    if shape is None:
        return None
    before, ellipsis, after = term.partition("...")
    unlettered = len(shape) - len(before) - len(after)
    if unlettered < 0 or (unlettered > 0 and not ellipsis):
        return None
    labels: list[str | int] = [*before, *range(unlettered, 0, -1), *after]
    return dict(zip(labels, shape, strict=True))


def _broadcast(left: Dim, right: Dim) -> Dim:
    if left == 1:
        return right
    if right == 1:
        return left
    return best_known([left, right])

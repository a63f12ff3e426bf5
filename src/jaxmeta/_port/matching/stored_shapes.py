"""Holding the shapes of one use's stored tensors against its pattern, and against each other."""

import functools
from typing import NamedTuple

from ..._meta.shapes import Shape
from ..rules.fitting import Fit, GivenSizes, PartialShape, SideShapes, fit_shapes
from ..rules.rule import NameIndex
from .assignment import PendingUse
from .hints import transposing_pattern


class ShapeMisfit(NamedTuple):
    """Stored tensors that have the same wrong shape, and a pattern that would fit, if one does."""

    keys: list[str]
    expected: PartialShape
    found: PartialShape
    better_pattern: str | None


class _LayerShapes(NamedTuple):
    """The shapes in a *layer*: the listed stored tensors for one value of the stacked variables.

    A shape is `None` if its tensor is missing, or if it is in `not_static`. Those are the listed
    tensors whose shape has a named or unknown dim, which fits no pattern.
    """

    shapes: SideShapes
    not_static: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def static_shape(shape: Shape | None) -> tuple[int, ...] | None:
    """`shape` if all its dims are sizes, and otherwise `None`."""
    if shape is None:
        return None
    sizes = tuple(dim for dim in shape if isinstance(dim, int))
    return sizes if len(sizes) == len(shape) else None


def fit_use(use: PendingUse, stored: SideShapes, model: SideShapes, given: GivenSizes) -> Fit:
    """An unstacked variable that the shapes leave open counts as far as the model's paths do."""
    rule = use.rule
    fit = fit_shapes(rule.pattern, stored, model, given)
    if not fit.is_consistent or not fit.open_axes:
        return fit
    for column, name in enumerate(rule.variables.unstacked):
        if name not in fit.sizes:
            last = max(index.numbers[column] for index in use.model)
            given += ((name, last + 1),)
    return fit_shapes(rule.pattern, stored, model, given)


def fit_stored(
    use: PendingUse, model_fit: Fit, model: SideShapes, given: GivenSizes
) -> tuple[Fit | None, list[ShapeMisfit]]:
    """The fit of both sides, or `None` if no layer fits, and the stored tensors that do not.

    `model_fit` is what the model's shapes tell alone.
    """
    if not use.stored:
        return model_fit, []
    layers = _layers_by_shapes(use)
    accepted = None
    misfits = []
    # The most common shapes that fit set the sizes, so that the odd layers get the blame.
    for layer in sorted(layers, key=lambda layer: -len(layers[layer])):
        fit = fit_use(use, layer.shapes, model, given)
        fits_alone = fit.is_consistent and not layer.not_static
        if fits_alone and accepted is None:
            accepted = fit
            continue
        expected = (accepted or model_fit).stored_shapes
        better_pattern = None
        if not fits_alone and not layer.not_static:
            better_pattern = transposing_pattern(use.rule, layer.shapes, model, given)
        for listed in _at_fault(layer, expected, fits_alone=fits_alone):
            keys = [use.stored[NameIndex(listed, numbers)].key for numbers in layers[layer]]
            found = layer.shapes[listed]
            misfits.append(ShapeMisfit(keys, expected[listed], found, better_pattern))
    return accepted, misfits


def _layers_by_shapes(use: PendingUse) -> dict[_LayerShapes, list[tuple[int, ...]]]:
    """For each set of shapes, the values of the stacked variables at which it is stored."""
    layers: dict[_LayerShapes, list[tuple[int, ...]]] = {}
    for numbers in dict.fromkeys([index.numbers for index in use.stored]):
        shapes: list[PartialShape] = []
        not_static: tuple[int, ...] = ()
        for listed in range(len(use.rule.stored)):
            tensor = use.stored.get(NameIndex(listed, numbers))
            shape = None
            if tensor is not None:
                shape = static_shape(tensor.meta.shape)
                if shape is None:
                    not_static += (listed,)
            shapes.append(shape)
        layers.setdefault(_LayerShapes(tuple(shapes), not_static), []).append(numbers)
    return layers


def _at_fault(layer: _LayerShapes, expected: SideShapes, *, fits_alone: bool) -> list[int]:
    """The listed tensors that contradict `expected`. If none does and the layer is wrong, all."""
    present = []
    contradicting = []
    for listed, shape in enumerate(layer.shapes):
        if shape is None and listed not in layer.not_static:
            continue
        present.append(listed)
        if _contradicts(shape, expected[listed]):
            contradicting.append(listed)
    if contradicting or fits_alone:
        return contradicting
    return present


def _contradicts(found: PartialShape, expected: PartialShape) -> bool:
    if expected is None:
        return False
    if found is None or len(found) != len(expected):
        return True
    for size, expected_size in zip(found, expected, strict=True):
        if expected_size is not None and size != expected_size:
            return True
    return False

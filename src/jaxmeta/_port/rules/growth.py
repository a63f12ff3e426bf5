"""What `grow=True` makes of a pattern: each `_` on the model's side lengthens the axis beside it.

Loading by `v d -> (v + _) d` adds rows to `v`. Saving keeps them, and so goes by `v d -> (v) d`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .patterns import ELLIPSIS, Axis, AxisPattern, Concatenation, Product, axes_in
from .templates import RuleVariables

_PADDING_AFTER = re.compile(r"\s*\+\s*_\b")
_PADDING_FIRST = re.compile(r"\b_\s*\+\s*")


class _GrownTerm(NamedTuple):
    term: Product
    additions: list[Axis]


def grown_axes(pattern: AxisPattern, variables: RuleVariables) -> dict[Axis, list[Axis]]:
    """Each axis that grows, with the `_`s that it gains. A file must have a place for them."""
    model_dims: list[Product] = []
    for tensor in pattern.model:
        model_dims += tensor.dims
    grown = list(_grown_terms(model_dims))
    if not grown:
        reason = "with grow=True, the model's side needs a _ for the new rows, as in (v + _)"
        raise pattern.error(reason, "->")
    stored_axes = set(map(Axis, variables.stacked))
    for tensor in pattern.stored:
        stored_axes.update(axes_in(tensor.dims))

    additions: dict[Axis, list[Axis]] = {}
    terms = [term for term, _ in grown]
    for (axis, *others), added in grown:
        if others or not isinstance(axis, Axis) or axis.number or axis == ELLIPSIS:
            reason = "new rows lengthen one named axis, so write (v + _), or ((h + _) k) for (h k)"
            raise pattern.error(reason, "_", on_model=True)
        if axis not in stored_axes or list(axes_in(model_dims)).count(axis) > terms.count((axis,)):
            reason = (
                f"save would have no place for the new rows: {axis.text} must be a stored axis, "
                "and grow wherever the model's side has it; without grow=True, _ is zeros"
            )
            raise pattern.error(reason, "_", on_model=True)
        additions.setdefault(axis, added)
    return additions


def with_new_rows_stored(text: str) -> str:
    """A pattern's text without the `_`s of the model's side."""
    stored, _, model = text.partition("->")
    return f"{stored}->{_PADDING_FIRST.sub('', _PADDING_AFTER.sub('', model))}"


def _grown_terms(products: Iterable[Product]) -> Iterator[_GrownTerm]:
    """A `_` goes with the term before it or, if there is none, with the one after it."""
    for product in products:
        for factor in product:
            if isinstance(factor, Concatenation):
                yield from filter(lambda grown: grown.additions, _with_additions(factor))
                yield from _grown_terms(factor.terms)


def _with_additions(concatenation: Concatenation) -> list[_GrownTerm]:
    terms: list[_GrownTerm] = []
    additions: list[Axis] = []
    for term in concatenation.terms:
        first = term[0]
        if isinstance(first, Axis) and first.is_padding:
            additions.append(first)
            continue
        if terms:
            additions = []
        terms.append(_GrownTerm(term, additions))
    return terms

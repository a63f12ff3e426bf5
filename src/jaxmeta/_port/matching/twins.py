"""A model's tensor that is stored under several names, as a tied embedding and head may be.

The first rule that matches a tensor takes it. A later one, or at last its own path, gives it a
*twin*: stored tensors that fit it too, and that would otherwise be left over.
"""

from collections.abc import Iterable, Sequence

from ..._files.source import StoredTensor
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..rules.fitting import PartialShape
from ..rules.rule import ParsedRule
from .assignment import Assignment, PendingUse, every_use
from .catalog import Catalog
from .dtypes import cast_faults
from .sizing import size_uses


def find_twins(
    assignment: Assignment,
    left_over: Iterable[StoredTensor],
    model: FlatTree,
    metas: Sequence[TensorMeta],
    rules: Sequence[ParsedRule],
    catalog: Catalog,
    *,
    is_subset: bool,
) -> list[PendingUse]:
    """Uses without faults, whose rules are noted as used. What does not fit stays left over.

    With `is_subset`, being left over is no fault, so only a rule that must match gets twins.
    """
    free = {tensor.key for tensor in left_over}
    if not free:
        return []
    orders = {rule: order for order, rule in enumerate(rules)}
    idle = {x for x in rules if not x.rule.optional and orders[x] not in assignment.used}
    if is_subset and not idle:
        return []
    shapes = _shapes_by_position(assignment.uses)
    twins = []
    for use in every_use(model, shapes, rules, catalog):
        if is_subset and use.rule not in idle:
            continue
        if not any(tensor.key in free for tensor in catalog.tensors_named(use.rule, use.carried)):
            continue
        size_uses([use], model, metas, catalog)
        keys = {tensor.key for tensor in use.stored.values()}
        if use.fit is None or not keys <= free:
            continue
        has_same_shapes = _shapes_by_position([use]).items() <= shapes.items()
        if has_same_shapes and not cast_faults(use, model, metas, is_saving=True, may_cast=True):
            twins.append(use)
            free -= keys
    assignment.used.update(orders[twin.rule] for twin in twins if twin.rule in orders)
    return twins


def _shapes_by_position(uses: Iterable[PendingUse]) -> dict[int, PartialShape]:
    shapes: dict[int, PartialShape] = {}
    for use in uses:
        for index, position in use.model.items():
            if use.fit is not None:
                shapes[position] = use.fit.model_shapes[index.listed]
    return shapes

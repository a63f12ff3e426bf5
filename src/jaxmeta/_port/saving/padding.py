"""The warning that a save drops padding which is not zero, such as rows that were trained."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

from ..._meta.errors import MetaError, printable
from ..._meta.folding import fold_names, without_numbers
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..._meta.processes import Team
from ..matching.match import RuleUse
from ..moving import cutting
from ..rules.growth import grown_axes
from ..rules.patterns import Axis, Product, size_of
from ..rules.rule import ParsedRule
from ..rules.views import StridedDim, StridedView, array_view, blocks_within, bounding_box
from .plan import SavePlan
from .shards import ShardedArray

# Indices along one dim: the first, and a count and a step for each axis, largest step first.
_Indices = tuple[int, Sequence[tuple[int, int]]]


def warn_of_dropped_padding(plan: SavePlan, team: Team) -> None:
    """To be called straight from `save`, so that the warning names the user's line."""
    padded = [use for use in plan.match.uses if use.rule.padded]
    if not padded:
        return

    def dropped_here() -> list[int]:
        positions = []
        for use in padded:
            for index, position in use.model.items():
                if _has_values_in_padding(plan.arrays[position], use, index.listed, team):
                    positions.append(position)
        return positions

    # Each process sees only its own shards.
    dropped: set[int] = set().union(*team.pool(dropped_here).values())

    folds: dict[tuple[ParsedRule, str], list[str]] = {}
    for use in padded:
        for position in filter(dropped.__contains__, use.model.values()):
            path = plan.match.model.paths[position]
            folds.setdefault((use.rule, without_numbers(path)), []).append(path)
    # A process may take warnings for errors, and the others must not then wait for it.
    with team.in_step():
        for (rule, _), paths in folds.items():
            message = (
                f"{fold_names(paths)} has values in the padding of {rule.pattern.text!r}, "
                f"and they are not saved; {_advice_for(rule)}"
            )
            warnings.warn(printable(message), stacklevel=3)


def _advice_for(rule: ParsedRule) -> str:
    try:
        grown_axes(rule.pattern, rule.variables)
    except MetaError:
        return "grow=True has no stored axis to lengthen here, so keep them by a rule without _"
    return "give the rule grow=True to keep them"


def _has_values_in_padding(array: ShardedArray, use: RuleUse, listed: int, team: Team) -> bool:
    most_elements = max(cutting.MAX_BOX_BYTES // array.dtype.itemsize, 1)
    for view, whole in _padding_views(use, listed):
        for shard, holders in array.holders.items():
            if holders is not None and holders[0] != team.own_process:
                continue
            for block in blocks_within(view, whole, shard):
                for part in cutting.split_box(bounding_box(view, block), most_elements):
                    for inner in blocks_within(view, block, part):
                        box = bounding_box(view, inner)
                        if _is_nonzero(array_view(array.fetch(shard, box), box, view, inner)):
                            return True
    return False


def _is_nonzero(values: HostArray) -> bool:
    if values.dtype.kind == "c":
        return bool(values.any())
    # The bits are quicker to test, and are all 0 in the padding of a dtype that has no zero.
    return bool(values.view(f"u{values.itemsize}").any() and (values != 0).any())


def _padding_views(use: RuleUse, listed: int) -> Iterator[tuple[StridedView, Box]]:
    """For each `_` of one of the model's tensors, a view of it and the block of all its axes."""
    sizes = use.fit.axis_sizes
    dims = use.fit.pattern.model[listed].dims
    whole_dims: list[_Indices] = [(0, [(size_of(dim, sizes), 1)]) for dim in dims]
    for padded_dim, product in enumerate(dims):
        for padding in _padding_in(product, sizes):
            indices = [*whole_dims[:padded_dim], padding, *whole_dims[padded_dim + 1 :]]
            view, block = _view_of(indices, listed)
            if all(stop for _, stop in block):
                yield view, block


def _view_of(indices: Sequence[_Indices], listed: int) -> tuple[StridedView, Box]:
    block: list[tuple[int, int]] = []
    dims = []
    for first, axes in indices:
        steps = []
        for count, step in axes:
            if count != 1:
                steps.append((len(block), step))
                block.append((0, count))
        dims.append(StridedDim(first, tuple(steps)))
    return StridedView(listed, tuple(dims)), tuple(block)


def _padding_in(product: Product, sizes: Mapping[Axis, int]) -> Iterator[_Indices]:
    for position, factor in enumerate(product):
        if isinstance(factor, Axis):
            if factor.is_padding:
                yield 0, [(size_of(product, sizes), 1)]
            continue
        outer = size_of(product[:position], sizes), size_of(product[position:], sizes)
        inner = size_of(product[position + 1 :], sizes)
        skipped = 0
        for term in factor.terms:
            for first, axes in _padding_in(term, sizes):
                scaled = [(count, step * inner) for count, step in axes]
                yield (skipped + first) * inner, [outer, *scaled, (inner, 1)]
            skipped += size_of(term, sizes)

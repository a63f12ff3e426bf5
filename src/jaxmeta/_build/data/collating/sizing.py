"""Choosing the size to which each named dim is padded."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from ...._meta.errors import MetaError, locating
from ...._meta.expressions import Polynomial
from ...._meta.shapes import as_int, require_name
from ..shares import WHOLE, ProcessShare
from .lengths import MeasuredExamples
from .plan import BatchPlan, bound_fields

SizesOption: TypeAlias = Mapping[str, int | Sequence[int]]
# For each name that `sizes` has, the sizes that it may take, in ascending order.
Buckets: TypeAlias = Mapping[str, tuple[int, ...]]
# How many sizes are tried for a name in a split dim such as `n//4`.
_MAX_TRIES = 2**16


def as_buckets(sizes: SizesOption | None, plan: BatchPlan) -> Buckets:
    if sizes is None:
        return {}
    if not isinstance(sizes, Mapping):
        raise TypeError(f'sizes is a mapping such as {{"seq": (128, 512)}}, found {sizes!r}')
    buckets = {}
    for name, given in sizes.items():
        is_many = isinstance(given, Iterable) and getattr(given, "shape", None) != ()
        many: Iterable[object] = given if is_many else [given]  # type: ignore[assignment]
        buckets[name] = tuple([as_int(size, "a size is an int") for size in many])
        _require_usable(plan, name, buckets[name])
    return buckets


@functools.lru_cache(maxsize=256)
def _require_usable(plan: BatchPlan, name: str, buckets: tuple[int, ...]) -> None:
    """Every bucket is tried now, as a rare one might otherwise fail hours into a run."""
    with locating("sizes"):
        require_name(name, set(plan.names))
        is_ascending = all(small < large for small, large in itertools.pairwise(buckets))
        if not buckets or buckets[0] < 0 or not is_ascending:
            raise MetaError(
                f"{name} takes a size of 0 or more, or several in ascending order, found {buckets}"
            )
    for size in buckets:
        with locating(f"sizes has {name}={size}"):
            bound_fields(plan, {name: size})


def own_sizes(
    plan: BatchPlan, buckets: Buckets, examples: MeasuredExamples, share: ProcessShare
) -> dict[str, int]:
    """The least sizes that hold the examples, when those go in a `share` of the batch's rows."""
    sizes = {plan.batch: _batch_size(plan, buckets, examples.number, share)}
    for name, lengths in examples.lengths.items():
        longest = max(lengths, default=0)
        if name not in buckets:
            sizes[name] = _rounded_up(plan, name, longest)
        elif longest <= buckets[name][-1]:
            sizes[name] = _smallest_holding(buckets[name], longest)
        else:
            raise MetaError(
                f"example {lengths.index(longest)} has {name}={longest}, and sizes allows at most "
                f"{buckets[name][-1]}; shorten or split the example, or allow a larger size"
            )
    return sizes


def _batch_size(plan: BatchPlan, buckets: Buckets, number: int, share: ProcessShare) -> int:
    name = plan.batch
    held, total = math.prod(share.held), math.prod(share.total)
    needed = -(-number // held) * total
    if name not in buckets:
        return _rounded_up(plan, name, needed)
    for size in buckets[name]:
        if size % total:
            raise MetaError(f"local=True cannot split {name}={size} into its {total} shards")
    largest = buckets[name][-1]
    if needed > largest:
        room = f"{name}={largest}"
        if share != WHOLE:
            room += f", of which this process holds {largest * held // total}"
        raise MetaError(
            f"there are {number} examples, and sizes allows at most {room}; "
            "pass fewer at a time, or allow a larger size"
        )
    return _smallest_holding(buckets[name], needed)


def _smallest_holding(buckets: tuple[int, ...], length: int) -> int:
    return buckets[bisect.bisect_left(buckets, length)]


@functools.lru_cache(maxsize=4096)
def _rounded_up(plan: BatchPlan, name: str, length: int) -> int:
    """The least size from `length` on at which the shardings divide the dims that have `name`."""
    splits = []
    for dim, ways in plan.split_dims.items():
        # `bind` refuses an uneven split of a dim that has several names.
        if dim.names == {name}:
            splits.append((dim, ways))
    step = plan.split_dims.get(Polynomial.of(name), 1)
    first = -(-length // step) * step
    for size in range(first, first + _MAX_TRIES, step):
        if all(dim.evaluate({name: size}) % ways == 0 for dim, ways in splits):
            return size
    dims = " and ".join(f"{dim} {ways} ways" for dim, ways in splits)
    raise MetaError(f"no size of {name} lets the mesh split {dims}; leave one of them unsplit")

"""The sizes of a batch, on which all the processes that hold parts of it agree."""

import functools
from collections.abc import Callable

from jax.sharding import NamedSharding, Sharding

from ...._meta.dtypes import STRING
from ...._meta.errors import MetaError
from ...._meta.placement import format_sharding, respec, splits_of
from ...._meta.processes import Team
from ...._meta.tensor import TensorMeta
from ..agreement import (
    Claim,
    can_skip_exchange,
    digest_of,
    require_same_data,
    sharding_for_local,
    shared_shardings,
)
from ..shares import WHOLE, ProcessShare, parts_by_process, twins_under
from .lengths import MeasuredExamples
from .plan import BatchPlan
from .sizing import Buckets, own_sizes


def agreed_sizes(
    plan: BatchPlan, buckets: Buckets, read: Callable[[], MeasuredExamples], *, local: bool
) -> tuple[MeasuredExamples, dict[str, int], int]:
    """The examples that `read` gives, the batch's sizes, and how many rows this process fills.

    If reading fails in one process, or its examples do not fit, all raise.
    """
    row_sharding = _sharding_of_rows(plan) if local else None
    share = WHOLE if row_sharding is None else ProcessShare.under(row_sharding)
    shardings = shared_shardings(plan.fields, plan.library, None)
    team = Team(shardings, waits=False)
    is_fixed = all(len(buckets.get(name, ())) == 1 for name in plan.names)
    if team.is_alone or (local and is_fixed and can_skip_exchange([row_sharding])):
        examples = read()
        sizes = own_sizes(plan, buckets, examples, share)
        return examples, sizes, share.local_count(sizes[plan.batch])

    read_once = functools.cache(read)
    twins = team.processes if row_sharding is None else twins_under(row_sharding)

    def report() -> tuple[str, dict[str, int], dict[str, Claim]]:
        claims = {}
        columns = read_once().columns
        for path, column, sharding in zip(plan.fields.paths, columns, shardings, strict=True):
            if sharding is not None and len(twins) > 1:
                claims[path] = Claim(twins[0], digest_of(column))
        asked = {name: buckets.get(name) for name in plan.names}
        return str(asked), own_sizes(plan, buckets, read_once(), share), claims

    reports = team.pool(report)
    asked = {text: process for process, (text, _, _) in reports.items()}
    if len(asked) > 1:
        found = " and ".join(f"{text} in process {process}" for text, process in asked.items())
        raise MetaError(f"every process must pass the same metas and sizes, found {found}")
    claims = {process: its_claims for process, (_, _, its_claims) in reports.items()}
    require_same_data(claims, local=local)
    sizes = {name: max(own[name] for _, own, _ in reports.values()) for name in plan.names}
    return read_once(), sizes, share.local_count(sizes[plan.batch])


@functools.lru_cache(maxsize=64)
def _sharding_of_rows(plan: BatchPlan) -> Sharding:
    """How the batch's dim is dealt among the processes, which must be the same in each field."""

    def of_rows(_: str, meta: TensorMeta) -> Sharding:
        if meta.dtype is STRING:
            raise MetaError("strings stay in their process, so local=True cannot batch them")
        sharding = sharding_for_local(meta.sharding)
        if isinstance(sharding, NamedSharding):
            return respec(sharding, splits_of(sharding.spec, 1)[:1])
        return sharding

    first, *others = plan.fields.each(of_rows)
    for path, other in zip(plan.fields.paths[1:], others, strict=True):
        if parts_by_process(other) != parts_by_process(first):
            raise MetaError(
                f"with local=True a process must hold the same rows of every tensor, but "
                f"{plan.fields.paths[0]!r} has them as {format_sharding(first)}, and {path!r} as "
                f"{format_sharding(other)}; split {plan.batch} alike in all"
            )
    parts = set(parts_by_process(first).values())
    if sum(map(len, parts)) > len(frozenset().union(*parts)):
        raise MetaError(
            f"under {format_sharding(first)}, processes have only some of their rows in common, so "
            "no examples are their own; order the mesh by process, or leave out local=True"
        )
    return first

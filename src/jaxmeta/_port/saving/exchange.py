"""Bringing the parts of shards that a round needs to their writers, through JAX."""

import collections
from collections.abc import Mapping

import numpy as np

from ..._meta.errors import locating
from ..._meta.host import HostArray
from ..._meta.placement import shape_of
from ..._meta.processes import Team
from ..moving.threads import Threads
from .plan import SavePlan
from .schedule import Round, ShardKey, ShardPart


def collect_parts(
    round: Round, plan: SavePlan, team: Team, threads: Threads
) -> dict[ShardKey, HostArray]:
    """The values of each part that this process's own jobs need. All processes call it together."""

    def fetch(need: tuple[ShardKey, ShardPart]) -> HostArray:
        (position, shard), part = need
        with locating(plan.match.model.paths[position]):
            return plan.arrays[position].fetch(shard, part.box)

    own = team.own_process
    values: dict[ShardKey, HostArray] = {}
    outgoing: dict[int, HostArray] = {}
    lengths: collections.Counter[tuple[int, int]] = collections.Counter()
    for writer, needs in round.needs.items():
        for part in needs.values():
            if part.sender != writer:
                lengths[part.sender, writer] += part.nbytes
        from_here = {key: part for key, part in needs.items() if part.sender == own}
        if all(plan.arrays[position].is_on_cpu for position, _ in from_here):
            # These are only viewed, and threads would wait for each other to run Python.
            fetched = list(map(fetch, from_here.items()))
        else:
            fetched = threads.map(fetch, from_here.items())
        if writer == own:
            values.update(zip(from_here, fetched, strict=True))
        elif fetched:
            outgoing[writer] = np.concatenate([x.ravel().view(np.uint8) for x in fetched])
    if lengths:
        incoming = team.send_to_each(outgoing, lengths)
        values.update(_unpacked(incoming, round.needs.get(own, {}), plan))
    return values


def _unpacked(
    incoming: Mapping[int, HostArray], needs: Mapping[ShardKey, ShardPart], plan: SavePlan
) -> dict[ShardKey, HostArray]:
    """Each sender's bytes have its parts one after another, in the order of `needs`."""
    values = {}
    offsets = dict.fromkeys(incoming, 0)
    for key, part in needs.items():
        if part.sender in incoming:
            dtype = plan.arrays[key[0]].dtype
            memory, offset = incoming[part.sender], offsets[part.sender]
            values[key] = np.ndarray(shape_of(part.box), dtype, memory, offset)
            offsets[part.sender] += part.nbytes
    return values

"""Seeing that a tensor which is stored under several names has the same values under each."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from .._meta.errors import MismatchError
from .._meta.host import HostArray
from .._meta.placement import Box, shape_of
from .matching.hints import glob_for
from .matching.leftovers import extra_tensor_fault
from .matching.match import Match, RuleUse
from .moving import cutting
from .moving.converting import transfer
from .moving.jobs import jobs_in
from .moving.schedule import schedule


def require_equal_twins(match: Match, boxes: Mapping[int, Iterable[Box]]) -> None:
    """`boxes` are those that this process loads of each of the model's tensors."""
    for twin in match.twins:
        for position in twin.model.values():
            (first,) = [use for use in match.uses if position in use.model.values()]
            for shard in boxes[position]:
                for box in cutting.split_box(shard, cutting.MAX_BOX_BYTES):
                    ours, theirs = (_read(match, use, position, box) for use in (first, twin))
                    if ours.tobytes() != theirs.tobytes():
                        raise _difference(match, twin, position)


def _read(match: Match, use: RuleUse, position: int, box: Box) -> HostArray:
    alone = dataclasses.replace(match, uses=(use,), named=())
    (wave,) = schedule(alone, {position: [box]}).waves
    values = np.zeros(shape_of(box), wave[0].dtype)
    for job in jobs_in(wave):
        with job.tensor.open() as read:
            for stored_box, copies in job.boxes:
                stored = np.empty(shape_of(stored_box), job.tensor.read_dtype)
                read(stored_box, stored)
                for copy in copies:
                    source = copy.in_stored(stored, stored_box)
                    transfer(source, copy.in_model(values), copy.rule, is_saving=False)
    return values


def _difference(match: Match, twin: RuleUse, position: int) -> MismatchError:
    tensor = next(iter(twin.stored.values()))
    advice = (
        f"it differs from what {match.model.paths[position]} takes, so the two are not tied; "
        f"give it a tensor of its own, or Rule({glob_for(tensor.key)!r}, None) leaves it out"
    )
    diff = match.diff([extra_tensor_fault(tensor, advice)])
    return MismatchError(str(diff), diff)

"""The schedule of a save: each file's boxes in order, in waves that bound the host's memory.

Each file has one writer. In a round, every writer has one wave, and first gets the parts of the
model that the wave needs. All processes work out all waves, so each knows what to send to whom.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..._files.source import StoredTensor
from ..._meta.placement import Box, box_of, volume
from ..._meta.processes import Team
from ..._meta.shapes import static
from ..._meta.tensor import known_dtype
from ..matching.match import NameIndex, RuleUse
from ..moving import cutting
from ..moving.cutting import BoxCopy, StoredBox
from ..moving.schedule import ModelBox, Schedule
from ..rules.views import blocks_within, bounding_box, pin_axes, view_pairs
from .in_floats import transposed_pair
from .layout import FileLayout
from .plan import SavePlan

# A writer holds this much of the model at once, and a process as much for all other writers.
MAX_WAVE_BYTES = 2**26

# A shard: its tensor's position in the model, and its box.
ShardKey: TypeAlias = tuple[int, Box]


class WriteJob(NamedTuple):
    """The next bytes of a file, which are a box of one tensor."""

    file: FileLayout
    tensor: StoredTensor
    stored_box: StoredBox


class ShardPart(NamedTuple):
    """The part of a shard that a wave needs, and the process that gives it."""

    box: Box
    nbytes: int
    sender: int


class Round(NamedTuple):
    """This process's `jobs`, and for each writer the parts of shards that its own jobs need."""

    jobs: Sequence[WriteJob]
    needs: Mapping[int, Mapping[ShardKey, ShardPart]]


def files_of(process: int, files: Sequence[FileLayout], team: Team) -> Sequence[FileLayout]:
    """The files are dealt out in turn, from the leader on."""
    return files[team.processes.index(process) :: len(team.processes)]


def schedule_saving(plan: SavePlan, team: Team) -> Schedule[Round]:
    uses_by_key: dict[str, list[tuple[RuleUse, NameIndex]]] = collections.defaultdict(list)
    for use in plan.match.uses:
        for index, tensor in use.stored.items():
            uses_by_key[tensor.key].append((use, index))

    writers = team.processes[: len(plan.files)]
    waves: dict[int, list[_GrowingWave]] = {}
    for writer in writers:
        waves[writer] = [_GrowingWave(plan, writer, len(writers))]
        for file in files_of(writer, plan.files, team):
            for tensor in file.tensors:
                copies = list(_copies_into(uses_by_key[tensor.key], plan))
                for stored_box in _in_file_order(tensor, copies):
                    job = WriteJob(file, tensor, stored_box)
                    if not waves[writer][-1].try_to_add(job):
                        waves[writer].append(_GrowingWave(plan, writer, len(writers)))
                        waves[writer][-1].try_to_add(job)

    rounds = []
    for together in itertools.zip_longest(*waves.values()):
        active = {wave.writer: wave for wave in together if wave is not None}
        jobs = active[team.own_process].jobs if team.own_process in active else []
        rounds.append(Round(jobs, {writer: wave.needs for writer, wave in active.items()}))
    own_files = files_of(team.own_process, plan.files, team)
    tensors = [tensor for file in own_files for tensor in file.tensors]
    return Schedule(tensors, tuple(rounds), sum(tensor.meta.nbytes for tensor in tensors))


def _copies_into(uses: Sequence[tuple[RuleUse, NameIndex]], plan: SavePlan) -> Iterator[BoxCopy]:
    """The copies that make up one stored tensor, each from one of the model's shards."""
    for use, stored_index in uses:
        pairs = view_pairs(use.fit, use.rule)
        if use.stored[stored_index].key in plan.transposed_keys:
            pairs = list(map(transposed_pair, pairs))
        for pair, (model_index, position) in itertools.product(pairs, use.model.items()):
            if (pair.stored.listed, pair.model.listed) != (stored_index.listed, model_index.listed):
                continue
            in_tensor = pin_axes(pair.axes, pair.stacked, stored_index.numbers)
            in_tensor = pin_axes(in_tensor, pair.unstacked, model_index.numbers)
            dtype = plan.arrays[position].dtype
            for shard in plan.arrays[position].holders:
                for block in blocks_within(pair.model, in_tensor, shard):
                    model_box = ModelBox(position, shard, dtype, use, model_index, pairs)
                    yield BoxCopy(pair, block, model_box)


def _in_file_order(tensor: StoredTensor, copies: Sequence[BoxCopy]) -> Iterator[StoredBox]:
    """Boxes that follow each other in the file and cover the tensor, with or without copies."""
    whole = box_of((), static(tensor.meta.shape))
    max_elements = cutting.MAX_BOX_BYTES // known_dtype(tensor.meta).itemsize
    if volume(whole) <= max_elements:
        yield StoredBox(whole, copies)
        return
    bounds = [bounding_box(copy.pair.stored, copy.block) for copy in copies]
    for box in cutting.split_box(whole, max_elements):
        yield StoredBox(box, cutting.copies_within(box, copies, bounds))


class _GrowingWave:
    def __init__(self, plan: SavePlan, writer: int, writer_count: int) -> None:
        self.writer = writer
        self.jobs: list[WriteJob] = []
        self.needs: dict[ShardKey, ShardPart] = {}
        self._plan = plan
        self._max_bytes_sent = MAX_WAVE_BYTES // writer_count
        self._bytes_by_sender: collections.Counter[int] = collections.Counter()

    def try_to_add(self, job: WriteJob) -> bool:
        """Adds a job unless the wave would grow too large. An empty wave takes any."""
        grown: dict[ShardKey, ShardPart] = {}
        bytes_by_sender = self._bytes_by_sender.copy()
        for copy in job.stored_box.copies:
            key = copy.model_box.position, copy.model_box.box
            box = bounding_box(copy.pair.model, copy.block)
            before = grown.get(key) or self.needs.get(key)
            if before is None:
                before = ShardPart(box, 0, self._sender_of(key))
            else:
                box = cutting.hull_of([before.box, box])
            grown[key] = ShardPart(box, volume(box) * copy.model_box.dtype.itemsize, before.sender)
            bytes_by_sender[before.sender] += grown[key].nbytes - before.nbytes
        if self.jobs and self._is_too_much(bytes_by_sender):
            return False
        self.jobs.append(job)
        self.needs.update(grown)
        self._bytes_by_sender = bytes_by_sender
        return True

    def _is_too_much(self, bytes_by_sender: collections.Counter[int]) -> bool:
        for sender, nbytes in bytes_by_sender.items():
            if sender != self.writer and nbytes > self._max_bytes_sent:
                return True
        return bytes_by_sender.total() > MAX_WAVE_BYTES

    def _sender_of(self, key: ShardKey) -> int:
        position, shard = key
        holders = self._plan.arrays[position].holders[shard]
        if holders is None or self.writer in holders:
            return self.writer
        # Replicas take turns with the writers.
        return holders[self.writer % len(holders)]

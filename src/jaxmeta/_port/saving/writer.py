"""Moving in the direction of saving: shards come to the host, and stored boxes go into files."""

import abc
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..._files.file import LocalFile
from ..._files.raw import RawTensor, runs_in
from ..._meta.dtypes import traits
from ..._meta.errors import MetaError, located, locating
from ..._meta.host import HostArray, pack_bits
from ..._meta.placement import volume
from ..._meta.shapes import static
from ..._meta.tensor import known_dtype
from ..moving.converting import converted, first_of_repeats, is_verbatim, transfer
from ..moving.cutting import BoxCopy, StoredBox
from ..moving.execute import Scratch, WaveValues
from ..moving.jobs import Job
from ..moving.schedule import ModelBox, Wave
from ..moving.threads import Threads
from .plan import SavePlan

_PATHS_SHOWN = 4


class _FromShards(abc.ABC):
    """A `Mover` whose waves hold the values of the arrays to save. `folder` has the new files."""

    def __init__(self, plan: SavePlan, folder: Path) -> None:
        self._plan = plan
        self._places: dict[str, tuple[Path, int]] = {}
        for file in plan.files:
            path = folder / file.name
            for key, offset in file.offsets.items():
                self._places[key] = path, offset

    def begin_wave(self, wave: Wave, threads: Threads) -> WaveValues:
        return dict(zip(wave, threads.map(self._fetch, wave), strict=True))

    @abc.abstractmethod
    def move(self, job: Job, values: WaveValues, scratch: Scratch) -> None: ...

    def end_wave(self, values: WaveValues) -> None:
        return

    def result(self) -> None:
        return

    def _fetch(self, model_box: ModelBox) -> HostArray:
        with locating(self._plan.match.model.paths[model_box.position]):
            return self._plan.shards[model_box.position][model_box.box]()


class Writer(_FromShards):
    label = "saving"

    def move(self, job: Job, values: WaveValues, scratch: Scratch) -> None:
        tensor = job.tensor
        path, offset = self._places[tensor.key]
        is_shared = tensor.key in self._plan.shared_keys
        with io.FileIO(path, "r+") as stream:
            for stored_box in job.boxes:
                stored = scratch.array(stored_box.box, known_dtype(tensor.meta))
                try:
                    for copy in stored_box.copies:
                        stored = _gather(copy, values[copy.model_box], stored_box, stored)
                    runs = _runs_to_write(static(tensor.meta.shape), stored_box, stored, is_shared)
                    for first_byte, run in runs:
                        write_exactly(stream, offset + first_byte, run)
                except MetaError as error:
                    names = self._plan.match.both_names(copy.model_box.position, tensor.key)
                    raise located(names, error) from None


class Verifier(_FromShards):
    """Tied and repeated copies were all written to one place, so each must equal what is there."""

    label = "checking"

    def move(self, job: Job, values: WaveValues, scratch: Scratch) -> None:
        tensor = job.tensor
        path, offset = self._places[tensor.key]
        dtype = known_dtype(tensor.meta)
        in_file = RawTensor(LocalFile(path), offset, static(tensor.meta.shape), dtype)
        bits = f"u{dtype.itemsize}"
        with io.FileIO(path) as stream:
            for stored_box in job.boxes:
                written = scratch.array(stored_box.box, dtype)
                in_file.read_from(stream, stored_box.box, written)
                for copy in stored_box.copies:
                    ours = copy.in_model(values[copy.model_box])
                    ours = converted(ours, dtype, copy.rule, is_saving=True)
                    theirs = copy.in_stored(written, stored_box.box)
                    if not np.array_equal(ours.view(bits), theirs.view(bits)):
                        raise located(tensor.key, self._divergence(tensor.key, copy.model_box))

    def _divergence(self, key: str, model_box: ModelBox) -> MetaError:
        match = self._plan.match
        if key not in self._plan.shared_keys:
            path = match.model.paths[model_box.position]
            return MetaError(f"the processes hold different values for {path}")
        paths = []
        for use in match.uses:
            if any(tensor.key == key for tensor in use.stored.values()):
                paths += [match.model.paths[position] for position in use.model.values()]
        return MetaError(
            f"its tied or repeated copies in {' and '.join(paths[:_PATHS_SHOWN])} have diverged; "
            "make them equal, or save them apart by other rules"
        )


def write_exactly(stream: io.FileIO, offset: int, data: HostArray) -> None:
    stream.seek(offset)
    rest = memoryview(np.ascontiguousarray(data).data)
    while rest:
        rest = rest[stream.write(rest) :]


def _gather(
    copy: BoxCopy, values: HostArray, stored_box: StoredBox, stored: HostArray
) -> HostArray:
    """Gives `stored` with a copy's elements in it, or the model's memory if that is the box."""
    source = copy.in_model(values)
    target = copy.in_stored(stored, stored_box.box)
    if len(stored_box.copies) == 1 and is_verbatim(target, source, stored.size, copy.rule):
        return source.reshape(stored.shape)
    # Of the elements that repeat, any one will do. The `Verifier` sees whether they all agree.
    distinct = first_of_repeats(target)
    transfer(source[distinct], target[distinct], copy.rule, is_saving=True)
    return stored


def _runs_to_write(
    shape: tuple[int, ...], stored_box: StoredBox, stored: HostArray, is_shared: bool
) -> Iterator[tuple[int, HostArray]]:
    """The bytes that a box's copies have, each run with its offset from the tensor's start.

    The rest of the box may be another process's to write.
    """
    bits = traits(stored.dtype).bits
    starts, length = runs_in(shape, stored_box.box)
    rows = stored.reshape(-1, length).view(np.uint8)
    covered = _covered_elements(stored_box, stored, is_shared)
    for number, (start, row) in enumerate(zip(starts, rows, strict=True)):
        edges = [0, length]
        if covered is not None:
            changes = np.diff(covered.reshape(-1, length)[number], prepend=False, append=False)
            edges = np.flatnonzero(changes).tolist()
        # The edges are where a covered stretch starts, where it stops, and so on in turn.
        for low, high in itertools.islice(itertools.pairwise(edges), 0, None, 2):
            run = row[low * stored.itemsize : high * stored.itemsize]
            if bits < 8:
                run = _packed(run, bits, start + low)
            yield (start + low) * bits // 8, run


def _covered_elements(
    stored_box: StoredBox, stored: HostArray, is_shared: bool
) -> HostArray | None:
    """Which elements of a box its copies have, or `None` if they have all."""
    # Copies of a shared tensor overlap, so their count of elements proves nothing.
    if not is_shared and sum([volume(copy.block) for copy in stored_box.copies]) >= stored.size:
        return None
    covered = np.zeros(stored.shape, bool)
    for copy in stored_box.copies:
        copy.in_stored(covered, stored_box.box)[...] = True
    return None if covered.all() else covered


def _packed(elements: HostArray, bits: int, start: int) -> HostArray:
    if start * bits % 8 or len(elements) * bits % 8:
        raise MetaError(
            "two of its shards share a byte of the file, and are not on this host together; "
            "shard it along another dim"
        )
    return pack_bits(elements, bits)

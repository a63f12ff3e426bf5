"""Moving in the direction of loading: stored boxes are read, and shards go to their devices."""

import collections
from collections.abc import Iterator, Mapping

import jax

from ..._build.casting import cast_checked
from ..._build.data.from_data import require_stored_range
from ..._build.placing import Target
from ..._build.shards import Assembly, aligned
from ..._files.source import ReadBox
from ..._meta.arrays import LibraryArray
from ..._meta.errors import MetaError, ReadError, located, locating
from ..._meta.host import HostArray
from ..._meta.placement import Box, shape_of
from ..in_memory import ArrayData
from ..matching.match import Match
from .converting import is_verbatim, transfer
from .cutting import StoredBox
from .execute import Scratch
from .jobs import Job, jobs_in
from .schedule import ModelBox, Wave
from .threads import Threads


class Loader:
    """A `Mover` whose result is an array for each of `targets`, by position in the model.

    `fresh` has what `init` gave: the tensors that are left out, and those that have new rows.
    """

    label = "loading"

    def __init__(
        self, match: Match, targets: Mapping[int, Target], fresh: Mapping[int, LibraryArray]
    ) -> None:
        self._match = match
        self._fresh = fresh
        self._assemblies: dict[int, Assembly] = {}
        for position, target in targets.items():
            if match.metas[position] is not None:
                self._assemblies[position] = Assembly(target)
        self._values: dict[ModelBox, HostArray] = {}
        self._in_transit: list[jax.Array] = []

    def begin_wave(self, wave: Wave, threads: Threads) -> Iterator[Job]:
        self._values = {model_box: self._allocate(model_box) for model_box in wave}
        return jobs_in(wave)

    def move(self, job: Job, scratch: Scratch) -> int:
        tensor, values = job.tensor, self._values
        # The box that an error is about.
        model_box = job.boxes[0].copies[0].model_box
        try:
            with tensor.open() as read:
                for stored_box in job.boxes:
                    stored = scratch.array(stored_box.box, tensor.read_dtype)
                    if _try_reading_in_place(read, stored_box, stored, values):
                        continue
                    read(stored_box.box, stored)
                    for copy in stored_box.copies:
                        model_box = copy.model_box
                        source = copy.in_stored(stored, stored_box.box)
                        target = copy.in_model(values[model_box])
                        transfer(source, target, copy.rule, is_saving=False)
        except ReadError:
            raise
        except MetaError as error:
            raise located(self._match.both_names(model_box.position, tensor.key), error) from None
        return job.nbytes

    def end_wave(self) -> None:
        values, self._values = self._values, {}
        # This wave was read while the one before went to its devices. Until that one has arrived
        # the host holds it too, so no third may be started.
        jax.block_until_ready(self._in_transit)
        self._in_transit = []
        by_position: dict[int, dict[Box, HostArray]] = collections.defaultdict(dict)
        for model_box, array in values.items():
            self._require_in_range(model_box, array)
            by_position[model_box.position][model_box.box] = array
        for position, boxes in by_position.items():
            self._in_transit += self._assemblies[position].add(boxes)

    def result(self) -> dict[int, LibraryArray]:
        jax.block_until_ready(self._in_transit)
        loaded = {position: assembly.array() for position, assembly in self._assemblies.items()}
        return {**self._fresh, **loaded}

    def _allocate(self, model_box: ModelBox) -> HostArray:
        if model_box.position in self._fresh:
            # The stored rows are written over the fresh ones, which leaves those that are new.
            values = aligned(shape_of(model_box.box), model_box.dtype)
            with ArrayData(self._fresh[model_box.position]).open() as read:
                read(model_box.box, values)
            return values
        # No copy writes to padding, so it must be zeros from the start.
        is_padded = model_box.index_in_use.listed in model_box.use.rule.padded
        if is_padded:
            with locating(self._match.model.paths[model_box.position]):
                cast_checked(0, model_box.dtype)  # float8_e8m0fnu has no zero.
        return aligned(shape_of(model_box.box), model_box.dtype, zeroed=is_padded)

    def _require_in_range(self, model_box: ModelBox, array: HostArray) -> None:
        """A quantized meta may allow fewer values than its dtype has."""
        model = self._match.model
        meta = model.metas[model_box.position]
        if meta.quant is not None:
            with locating(model.paths[model_box.position]):
                require_stored_range(meta, array)


def _try_reading_in_place(
    read: ReadBox, stored_box: StoredBox, stored: HostArray, values: Mapping[ModelBox, HostArray]
) -> bool:
    """Reads a box straight into the model's memory, if it goes there as it is."""
    if len(stored_box.copies) > 1:
        return False
    (copy,) = stored_box.copies
    target = copy.in_model(values[copy.model_box])
    if not is_verbatim(copy.in_stored(stored, stored_box.box), target, stored.size, copy.rule):
        return False
    read(stored_box.box, target.reshape(stored.shape))
    return True

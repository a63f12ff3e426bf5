"""Moving in the direction of loading: stored boxes are read, and shards go to their devices."""

import collections
from collections.abc import Iterable, Iterator, Mapping

import jax

from ..._build.casting import cast_checked
from ..._build.data.from_data import require_stored_range
from ..._build.placing import Target
from ..._build.shards import Assembly
from ..._meta.arrays import LibraryArray
from ..._meta.errors import MetaError, ReadError, located, locating
from ..._meta.host import HostArray
from ..._meta.placement import Box, shape_of
from ..in_memory import ArrayData
from ..matching.match import Match
from .columns import views_by_column
from .converting import is_verbatim, transfer
from .cutting import BoxCopy
from .execute import Scratch
from .jobs import Job, jobs_in
from .pages import in_own_pages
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
        tensor = job.tensor
        # The copy that an error is about.
        copy = job.boxes[0].copies[0]
        try:
            with tensor.open() as read:
                for box, copies in job.boxes:
                    stored = scratch.array(box, tensor.read_dtype)
                    views = self._views_of(copies, stored, box)
                    copy, source, target = views[0]
                    if len(views) == 1 and is_verbatim(source, target, stored.size, copy.rule):
                        # It goes to the model as it is, and so is read straight into place.
                        read(box, target.reshape(stored.shape))
                        continue
                    read(box, stored)
                    for copy, source, target in views:
                        transfer(source, target, copy.rule, is_saving=False)
        except ReadError:
            raise
        except MetaError as error:
            names = self._match.both_names(copy.model_box.position, tensor.key)
            raise located(names, error) from None
        return job.nbytes

    def end_wave(self) -> None:
        values, self._values = self._values, {}
        # This wave was read while the one before went to its devices. Until that one has arrived
        # the host holds it too, so no third may be started.
        jax.block_until_ready(self._in_transit)
        self._in_transit = []
        by_position: dict[int, dict[Box, HostArray]] = collections.defaultdict(dict)
        for model_box, array in values.items():
            for box, part in _parts_of(model_box, array).items():
                self._require_in_range(model_box, part)
                by_position[model_box.position][box] = part
        for position, boxes in by_position.items():
            self._in_transit += self._assemblies[position].add(boxes)

    def result(self) -> dict[int, LibraryArray]:
        jax.block_until_ready(self._in_transit)
        loaded = {position: assembly.array() for position, assembly in self._assemblies.items()}
        return {**self._fresh, **loaded}

    def _allocate(self, model_box: ModelBox) -> HostArray:
        shape = shape_of(model_box.box)
        if columns := model_box.columns:
            shape = (len(columns.boxes), *shape_of(columns.boxes[0]))
        if model_box.position in self._fresh:
            # The stored rows are written over the fresh ones, which leaves those that are new.
            values = in_own_pages(shape, model_box.dtype)
            with ArrayData(self._fresh[model_box.position]).open() as read:
                for box, part in _parts_of(model_box, values).items():
                    read(box, part)
            return values
        # No copy writes to padding, so it must be zeros from the start.
        is_padded = model_box.index_in_use.listed in model_box.use.rule.padded
        if is_padded:
            with locating(self._match.model.paths[model_box.position]):
                cast_checked(0, model_box.dtype)  # float8_e8m0fnu has no zero.
        return in_own_pages(shape, model_box.dtype, zeroed=is_padded)

    def _views_of(
        self, copies: Iterable[BoxCopy], stored: HostArray, box: Box
    ) -> list[tuple[BoxCopy, HostArray, HostArray]]:
        """The copies' elements, as views of `stored`, which holds `box`, and of the model's."""
        views = []
        for copy in copies:
            values, columns = self._values[copy.model_box], copy.model_box.columns
            if columns is None:
                views.append((copy, copy.in_stored(stored, box), copy.in_model(values)))
                continue
            for source, target in views_by_column(
                columns, copy.pair, copy.block, stored, box, values
            ):
                views.append((copy, source, target))
        return views

    def _require_in_range(self, model_box: ModelBox, array: HostArray) -> None:
        """A quantized meta may allow fewer values than its dtype has."""
        model = self._match.model
        meta = model.metas[model_box.position]
        if meta.quant is not None:
            with locating(model.paths[model_box.position]):
                require_stored_range(meta, array)


def _parts_of(model_box: ModelBox, values: HostArray) -> dict[Box, HostArray]:
    """The boxes that an `Assembly` takes, with their values."""
    if model_box.columns is None:
        return {model_box.box: values}
    return dict(zip(model_box.columns.boxes, values, strict=True))

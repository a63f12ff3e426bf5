"""A wave's work, as jobs that threads can do side by side."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..._files.source import RANDOM, StoredTensor
from ..._files.transposed import Transposed, transpose
from ..._meta.placement import volume
from ..matching.match import NameIndex
from ..rules.views import blocks_within, pin_axes
from . import cutting
from .cutting import BoxCopy, StoredBox
from .schedule import ModelBox, Wave


class Job(NamedTuple):
    """Boxes of one stored tensor, which one thread reads after opening it once."""

    tensor: StoredTensor
    boxes: list[StoredBox]

    @property
    def nbytes(self) -> int:
        """The bytes of the model that it moves."""
        nbytes = 0
        for stored_box in self.boxes:
            for copy in stored_box.copies:
                nbytes += volume(copy.block) * copy.model_box.dtype.itemsize
        return nbytes


def jobs_in(wave: Wave) -> Iterator[Job]:
    """Each job is worked out as it is asked for, so that the first ones can start meanwhile."""
    tensors: dict[str, StoredTensor] = {}
    copies: dict[str, list[BoxCopy]] = collections.defaultdict(list)
    for model_box in wave:
        for tensor, copy in _copies_for(model_box):
            tensors[tensor.key] = tensor
            copies[tensor.key].append(copy)
    for key, tensor in tensors.items():
        yield from _jobs_for(tensor, copies[key])


def _copies_for(model_box: ModelBox) -> Iterator[tuple[StoredTensor, BoxCopy]]:
    """The copies that make up a box of the model, each with its stored tensor."""
    if volume(model_box.box) == 0:
        return
    for pair in model_box.view_pairs:
        if pair.model.listed != model_box.index_in_use.listed:
            continue
        in_this_tensor = pin_axes(pair.axes, pair.unstacked, model_box.index_in_use.numbers)
        for block in blocks_within(pair.model, in_this_tensor, model_box.box):
            # Each index along the stacked axes, such as each layer, is a stored tensor of its own.
            stacked = [range(*block[axis]) for axis in pair.stacked]
            for numbers in itertools.product(*stacked):
                tensor = model_box.use.stored[NameIndex(pair.stored.listed, numbers)]
                yield tensor, BoxCopy(pair, pin_axes(block, pair.stacked, numbers), model_box)


def _of_transpose(copy: BoxCopy) -> BoxCopy:
    view = copy.pair.stored
    return copy._replace(pair=copy.pair._replace(stored=view._replace(dims=view.dims[::-1])))


def _jobs_for(tensor: StoredTensor, copies: list[BoxCopy]) -> Iterator[Job]:
    access = RANDOM if tensor.data is None else tensor.data.access
    if isinstance(tensor.data, Transposed):
        # Boxes then follow the stored order, and a rule that transposes has nothing left to do.
        tensor = transpose(tensor)
        copies = list(map(_of_transpose, copies))
    stored_boxes = cutting.cut(tensor, copies, is_remote=access.is_remote)
    if access.is_sequential:
        yield Job(tensor, list(stored_boxes))
        return
    # Small boxes go together, to share the cost of opening their file.
    itemsize = tensor.read_dtype.itemsize
    batch: list[StoredBox] = []
    nbytes = 0
    for stored_box in stored_boxes:
        batch.append(stored_box)
        nbytes += volume(stored_box.box) * itemsize
        if nbytes > cutting.MAX_BOX_BYTES // 2:
            yield Job(tensor, batch)
            batch, nbytes = [], 0
    if batch:
        yield Job(tensor, batch)

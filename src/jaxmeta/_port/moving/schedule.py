"""The schedule stage: which boxes of the model are on the host together, and in what order."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

from ..._files.source import StoredTensor
from ..._meta.dtypes import DType
from ..._meta.placement import Box, volume
from ..._meta.tensor import known_dtype
from ..matching.match import Match, NameIndex, RuleUse
from ..rules.views import ViewPair, view_pairs
from .columns import Columns, joined

W = TypeVar("W")

# This bounds the host's memory. A box that is larger makes a wave by itself.
MAX_WAVE_BYTES = 2**30
# Cutting up a stored tensor takes time in the square of the boxes that it goes to.
MAX_WAVE_BOXES = 1024


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class ModelBox:
    """A box of one of the model's tensors: a shard, or a few shards that lie side by side.

    Attributes:
        position: The tensor's place among the model's.
        box: The part of the tensor.
        dtype: The tensor's dtype as the host holds it.
        use: The use of a rule that ties it to stored tensors.
        index_in_use: Which of the model's tensors in that use it is.
        view_pairs: Where that use puts each stored element.
        columns: Its shards, if they do not follow each other by rows.
    """

    position: int
    box: Box
    dtype: DType
    use: RuleUse
    index_in_use: NameIndex
    view_pairs: Sequence[ViewPair]
    columns: Columns | None = None

    @property
    def nbytes(self) -> int:
        return volume(self.box) * self.dtype.itemsize


# The model's boxes that are on the host at the same time.
Wave: TypeAlias = tuple[ModelBox, ...]


@dataclasses.dataclass(frozen=True)
class Schedule(Generic[W]):
    """All that this process has to move: of which stored tensors, in which waves, and how much."""

    tensors: Sequence[StoredTensor]
    waves: tuple[W, ...]
    nbytes: int


def schedule(match: Match, boxes: Mapping[int, Iterable[Box]]) -> Schedule[Wave]:
    """`boxes` gives the boxes to move for each of the model's tensors, by its position."""
    waves = []
    wave: list[ModelBox] = []
    wave_bytes = total_bytes = 0
    for companions, nbytes in _kept_together(_by_shared_tensors(match, boxes)):
        is_full = (
            len(wave) + len(companions) > MAX_WAVE_BOXES or wave_bytes + nbytes > MAX_WAVE_BYTES
        )
        if wave and is_full:
            waves.append(tuple(wave))
            wave, wave_bytes = [], 0
        wave += companions
        wave_bytes += nbytes
        total_bytes += nbytes
    if wave:
        waves.append(tuple(wave))
    return Schedule(match.tensors(), tuple(waves), total_bytes)


def _by_shared_tensors(match: Match, boxes: Mapping[int, Iterable[Box]]) -> list[list[ModelBox]]:
    """The model's boxes, in lists that draw on the same stored tensors."""
    lists: list[list[ModelBox]] = []
    list_by_key: dict[str, list[ModelBox]] = {}
    # The layers of a model use one rule at one size, and so share their view pairs.
    known_pairs: dict[tuple[int, int], list[ViewPair]] = {}
    for use in match.uses:
        if boxes.keys().isdisjoint(use.model.values()):
            continue
        identity = id(use.fit), id(use.rule)
        if identity not in known_pairs:
            known_pairs[identity] = view_pairs(use.fit, use.rule)
        keys = [tensor.key for tensor in use.stored.values()]
        shared_key = next(filter(list_by_key.__contains__, keys), None)
        if shared_key is None:
            companions: list[ModelBox] = []
            lists.append(companions)
        else:
            companions = list_by_key[shared_key]
        list_by_key.update(dict.fromkeys(keys, companions))
        for name, position in use.model.items():
            meta = match.metas[position]
            if meta is None:
                continue
            dtype, pairs = known_dtype(meta), known_pairs[identity]
            own_boxes = tuple(boxes.get(position, ()))
            for box, columns in joined(own_boxes, dtype.itemsize, MAX_WAVE_BYTES):
                companions.append(ModelBox(position, box, dtype, use, name, pairs, columns))
    return lists


def _kept_together(lists: list[list[ModelBox]]) -> Iterator[tuple[list[ModelBox], int]]:
    """Each list with its bytes, or its boxes one by one if it is too much for a wave.

    A stored tensor is read once for each wave that needs it, so a list is best kept whole.
    """
    for companions in lists:
        nbytes = sum([model_box.nbytes for model_box in companions])
        if len(companions) <= MAX_WAVE_BOXES and nbytes <= MAX_WAVE_BYTES:
            yield companions, nbytes
        else:
            for model_box in companions:
                yield [model_box], model_box.nbytes

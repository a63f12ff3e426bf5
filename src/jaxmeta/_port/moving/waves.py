"""Which parts of the model are on the host at once, and the copies that fill or empty them."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._files.source import StoredTensor
from ..._meta.placement import Box, volume
from ..matching.match import NameIndex, RuleUse
from ..rules.rule import Rule
from ..rules.views import ViewPair, blocks_within, pin_axes, view_pairs

# A part that is larger makes a wave by itself.
MAX_WAVE_BYTES = 2**30
# A tensor's chunks are each compared with all its copies in a wave, so those must be few.
MAX_WAVE_PARTS = 1024


@dataclasses.dataclass(eq=False, slots=True)
class Part:
    """A box of the model's tensor at `position`. It has `values` on the host during its wave."""

    position: int
    box: Box
    nbytes: int
    group: RuleUse
    member: NameIndex
    links: Sequence[ViewPair]
    values: Any = None


class Copy(NamedTuple):
    """A block that lies within one stored tensor and one part."""

    link: ViewPair
    block: Box
    part: Part

    @property
    def rule(self) -> Rule:
        return self.part.group.rule.rule


def parts_of(
    groups: Iterable[RuleUse],
    boxes_at: Callable[[int], Iterable[Box]],
    itemsize_at: Callable[[int], int],
) -> list[list[Part]]:
    """The parts, in sets that share stored tensors, which are read once if a set stays together."""
    links: dict[tuple[int, int], list[ViewPair]] = {}
    sets: list[list[Part]] = []
    set_of: dict[str, list[Part]] = {}
    for group in groups:
        rule = group.rule
        key = id(group.fit), id(rule)
        if key not in links:
            links[key] = view_pairs(group.fit, rule)
        keys = [entry.key for entry in group.stored.values()]
        parts = next((set_of[key] for key in keys if key in set_of), None)
        if parts is None:
            sets.append(parts := [])
        set_of.update(dict.fromkeys(keys, parts))
        for member, at in group.model.items():
            size = itemsize_at(at)
            parts += [
                Part(at, box, volume(box) * size, group, member, links[key]) for box in boxes_at(at)
            ]
    return sets


def in_waves(sets: Iterable[list[Part]]) -> Iterator[list[Part]]:
    wave: list[Part] = []
    nbytes = 0
    for parts in sets:
        is_small = len(parts) <= MAX_WAVE_PARTS and _nbytes(parts) <= MAX_WAVE_BYTES
        for more in [parts] if is_small else ([part] for part in parts):
            is_full = len(wave) + len(more) > MAX_WAVE_PARTS
            if wave and (is_full or nbytes + _nbytes(more) > MAX_WAVE_BYTES):
                yield wave
                wave, nbytes = [], 0
            wave += more
            nbytes += _nbytes(more)
    if wave:
        yield wave


def _nbytes(parts: list[Part]) -> int:
    return sum(part.nbytes for part in parts)


def copies_in(wave: Iterable[Part]) -> Iterable[tuple[StoredTensor, list[Copy]]]:
    """Each stored tensor that these parts touch, with its copies."""
    entries: dict[str, StoredTensor] = {}
    copies: dict[str, list[Copy]] = collections.defaultdict(list)
    for part in wave:
        slot, index = part.member
        for link in part.links:
            if link.model.listed != slot or not part.nbytes:
                continue
            for block in blocks_within(
                link.model, pin_axes(link.axes, link.unstacked, index), part.box
            ):
                for at in itertools.product(*(range(*block[axis]) for axis in link.stacked)):
                    entry = part.group.stored[NameIndex(link.stored.listed, at)]
                    entries[entry.key] = entry
                    copies[entry.key].append(Copy(link, pin_axes(block, link.stacked, at), part))
    return zip(entries.values(), copies.values(), strict=True)

"""The patterns that would turn a stored shape into a model's."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .series import Dims, element_count

_MAX_RANK = 6
# `l` and `e` are kept for stacked layers and experts.
_AXES = "abcdfg"
_PARTS_OF_AXES = "hkmnpqrstuvw"


class Arrangement(NamedTuple):
    """A pattern, as the text of each dim of each tensor.

    Attributes:
        order: `"same"`, `"swapped"` if inputs and outputs change places, or `"odd"`.
        split: The dim of a matrix that is heads on the other side, as 0 or 1.
        cost: How unlikely it is, beside keeping the shape.
    """

    stored: tuple[tuple[str, ...], ...]
    model: tuple[tuple[str, ...], ...]
    order: str = "same"
    split: int | None = None
    cost: float = 0

    def text(self) -> str | None:
        if self.stored == self.model:
            return None
        sides = []
        for side in (self.stored, self.model):
            tensors = side[:1] if len(set(side)) == 1 else side
            sides.append(", ".join(map(" ".join, tensors)))
        return " -> ".join(sides).strip()

    def as_read_from(self, has_outputs_first: bool | None) -> "Arrangement":
        """A convolution's order is odd if it reads the stored axes against their convention."""
        against = {True: ("...", "i", "o"), False: ("o", "i", "..."), None: None}[has_outputs_first]
        return self._replace(order="odd", cost=0.35) if self.stored[0][-3:] == against else self

    def reversed(self) -> "Arrangement":
        return self._replace(stored=self.model, model=self.stored)


def _written(stored: str, model: str, order: str = "same", cost: float = 0) -> Arrangement:
    return Arrangement((tuple(stored.split()),), (tuple(model.split()),), order, cost=cost)


@functools.lru_cache(maxsize=4096)
def arrangements(
    stored: tuple[Dims | None, ...], model: tuple[Dims | None, ...]
) -> tuple[Arrangement, ...]:
    """Each side has one shape, or those of the parts that the other side has fused."""
    if len(stored) > 1:
        return tuple(x.reversed() for x in _fused(model[0], stored, parts_are_stored=True))
    if len(model) > 1:
        return tuple(_fused(stored[0], model, parts_are_stored=False))
    if stored[0] is None or model[0] is None:
        return (_written("...", "..."),)
    return tuple(_permuted(stored[0], model[0])) or tuple(_regrouped(stored[0], model[0]))


def agree(shape: Sequence[int | None], other: Dims) -> bool:
    return all(a == b or None in (a, b) for a, b in zip(shape, other, strict=True))


def _permuted(stored: Dims, model: Dims) -> Iterator[Arrangement]:
    rank = len(stored)
    if rank != len(model):
        return
    if agree(stored, model):
        axes = "o i" if rank == 2 else "d" if rank == 1 else "..."
        yield _written(axes, axes)
    if rank == 2 and agree(stored[::-1], model):
        yield _written("o i", "i o", "swapped")
    if rank < 3:
        return
    others = [
        (_written("o i ...", "... i o", "swapped"), (*stored[2:], stored[1], stored[0])),
        (_written("... i o", "o i ...", "swapped", 0.01), (stored[-1], stored[-2], *stored[:-2])),
        (_written("... o i", "... i o", "swapped", 0.02), (*stored[:-2], stored[-1], stored[-2])),
        (_written("i o ...", "... i o", "odd", 0.2), (*stored[2:], *stored[:2])),
        (_written("o ...", "... o", "odd", 0.3), (*stored[1:], stored[0])),
        (_written("o i ...", "i o ...", "odd", 0.3), (stored[1], stored[0], *stored[2:])),
    ]
    for arrangement, shape in others:
        if agree(shape, model):
            yield arrangement


def _regrouped(stored: Dims, model: Dims) -> Iterator[Arrangement]:
    """Dims of 1 come and go, and one dim may be cut into several, as heads are."""
    if max(len(stored), len(model)) > _MAX_RANK:
        return
    counts = element_count([stored]), element_count([model])
    if None not in counts and counts[0] != counts[1]:
        return
    if _real_rank(stored) <= _real_rank(model):
        yield from _cut(stored, model)
    else:
        for arrangement in _cut(model, stored):
            yield arrangement.reversed()


def _real_rank(shape: Dims) -> int:
    return len(shape) - shape.count(1)


def _cut(coarse: Dims, fine: Dims) -> Iterator[Arrangement]:
    wholes = [at for at, size in enumerate(coarse) if size != 1]
    pieces = [at for at, size in enumerate(fine) if size != 1]
    if len(wholes) > 3 or (pieces and not wholes):
        return
    if len(wholes) == len(pieces):
        for order in dict.fromkeys([tuple(pieces), tuple(pieces[::-1])]):
            name = "same" if order == tuple(pieces) else "swapped"
            yield from _grouped(coarse, fine, [(at,) for at in order], name, cost=0.05)
        return
    if len(wholes) == 2 and len(pieces) == 4:
        # A patch's convolution as a dense layer: its pixels come before its channels.
        o, i, h, w = pieces
        yield from _grouped(coarse, fine, [(h, w, i), (o,)], "odd", cost=0.15)
    if len(wholes) == 2 and len(pieces) == 3:
        # Heads first, as in [heads, width, head size].
        h, d, k = pieces
        yield from _grouped(coarse, fine, [(h, k), (d,)], "same", cost=0.2)
        yield from _grouped(coarse, fine, [(d,), (h, k)], "swapped", cost=0.2)
    for at in range(len(wholes)):
        end = at + len(pieces) - len(wholes) + 1
        groups = [(x,) for x in pieces[:at]] + [tuple(pieces[at:end])]
        groups += [(x,) for x in pieces[end:]]
        cost = 0.1 * (end - at - 1)
        yield from _grouped(coarse, fine, groups, "same", cost)
        if len(wholes) == 2:
            yield from _grouped(coarse, fine, groups[::-1], "swapped", cost)


def _grouped(
    coarse: Dims, fine: Dims, groups: Sequence[tuple[int, ...]], order: str, cost: float
) -> Iterator[Arrangement]:
    """The arrangement in which each real dim of `coarse` is a group of `fine`'s, if sizes allow."""
    coarse_dims, fine_dims = ["1"] * len(coarse), ["1"] * len(fine)
    wholes = [at for at, size in enumerate(coarse) if size != 1]
    split = None
    for index, (at, group) in enumerate(zip(wholes, groups, strict=True)):
        sizes = [fine[piece] for piece in group]
        is_open = coarse[at] is None or None in sizes
        if not is_open and coarse[at] != math.prod(filter(None, sizes)):
            return
        if len(group) == 1:
            is_beside_heads = len(wholes) == 2 and max(map(len, groups)) > 1
            coarse_dims[at] = fine_dims[group[0]] = "d" if is_beside_heads else _AXES[index]
            continue
        for piece, name in zip(group, _PARTS_OF_AXES, strict=False):
            fine_dims[piece] = name
        coarse_dims[at] = f"({' '.join(_PARTS_OF_AXES[: len(group)])})"
        split = index if len(wholes) == 2 and len(group) == 2 else None
    yield Arrangement((tuple(coarse_dims),), (tuple(fine_dims),), order, split, cost)


def _fused(
    whole: Dims | None, parts: Sequence[Dims | None], *, parts_are_stored: bool
) -> Iterator[Arrangement]:
    """Arrangements with `whole` on their stored side, and the `parts` that it joins opposite."""
    total = element_count(parts)
    if whole is None or not total or total != element_count([whole]):
        return
    for at, length in enumerate(whole):
        shares = [(length or 0) * (element_count([part]) or 0) / total for part in parts]
        if not all(share and share.is_integer() for share in shares):
            continue
        options = []
        for share, part in zip(shares, parts, strict=True):
            piece = (*whole[:at], int(share), *whole[at + 1 :])
            if parts_are_stored:
                options.append([x.reversed() for x in arrangements((part,), (piece,))])
            else:
                options.append(list(arrangements((piece,), (part,))))
        for option in options[0]:
            if "..." not in option.stored[0] and all(option in other for other in options):
                yield _joined(option, at, shares)
            elif option.stored == option.model and all(option in other for other in options):
                axes = " ".join(_AXES[: len(whole)])
                yield _joined(_written(axes, axes), at, shares)


def _joined(part: Arrangement, at: int, shares: Sequence[float]) -> Arrangement:
    """Parts of another size than the first get an axis of their own, as fewer KV heads need."""
    term = part.stored[0][at].strip("()")
    axis = term.split()[0]
    names = dict(zip(dict.fromkeys(shares), itertools.chain([axis], "xy"), strict=False))
    terms, tensors = [], []
    for share in shares:
        terms.append(term.replace(axis, names[share]))
        tensors.append(tuple(dim.replace(axis, names[share]) for dim in part.model[0]))
    whole = (*part.stored[0][:at], f"({' + '.join(terms)})", *part.stored[0][at + 1 :])
    return part._replace(stored=(whole,), model=tuple(tensors), cost=part.cost + 0.1)


def padded(stored: Dims | None, model: Dims | None) -> tuple[Arrangement, ...]:
    """A vocabulary that the model has rounded up."""
    if not stored or not model or len(stored) != len(model) or len(stored) > 2:
        return ()
    if None in stored or None in model:
        return ()
    rows, *width = sorted(filter(None, stored), reverse=True) or [0]
    more_rows, *same_width = sorted(filter(None, model), reverse=True) or [0]
    if width != same_width or not rows < more_rows < 2 * rows:
        return ()
    stored_dims = tuple("v" if size == rows else "d" for size in stored)
    model_dims = tuple("(v + _)" if size == more_rows else "d" for size in model)
    if stored_dims.count("v") > 1:
        return ()
    order = "same" if stored.index(rows) == model.index(more_rows) else "swapped"
    return (Arrangement((stored_dims,), (model_dims,), order, cost=0.4),)

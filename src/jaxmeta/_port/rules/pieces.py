"""A pattern's pieces: the parts that `+` cuts its tensors into, and which of them pair up."""

import collections
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from .patterns import (
    ELLIPSIS,
    MANY_DIMS,
    Pattern,
    Product,
    Sum,
    Tensor,
    axes_in,
    is_padding,
    number_of,
    spelling_of,
)


class Span(NamedTuple):
    """Indices along one dim: `offset`, plus each axis's index times its step. Steps descend."""

    offset: int
    steps: tuple[tuple[str, int], ...]


class Piece(NamedTuple):
    """A part of the tensor at one `slot` of a side's list."""

    slot: int
    dims: tuple[Span, ...]

    @property
    def axes(self) -> list[str]:
        return [axis for span in self.dims for axis, _ in span.steps]


class _SeveralSumsError(Exception):
    pass


def size_of(product: Product, sizes: Mapping[str, int]) -> int:
    size = 1
    for factor in product:
        size *= sizes[factor] if isinstance(factor, str) else _total(factor, sizes)
    return size


def _total(parts: Sum, sizes: Mapping[str, int]) -> int:
    return sum(size_of(part, sizes) for part in parts)


def _spans_of(product: Product, sizes: Mapping[str, int]) -> list[Span]:
    """Where each part of a dim lies, but for its padding."""
    spans = [Span(0, ())]
    for factor in product:
        if isinstance(factor, str):
            inner = [] if is_padding(factor) else [Span(0, ((factor, 1),))]
        else:
            starts = itertools.accumulate((size_of(part, sizes) for part in factor), initial=0)
            inner = [
                Span(start + offset, steps)
                for part, start in zip(factor, starts, strict=False)
                for offset, steps in _spans_of(part, sizes)
            ]
        if len(spans) > 1 < len(inner):
            raise _SeveralSumsError
        size = size_of((factor,), sizes)
        spans = [
            Span(offset * size + span.offset, (*((a, n * size) for a, n in steps), *span.steps))
            for offset, steps in spans
            for span in inner
        ]
    return spans


def _pieces_of(tensors: tuple[Tensor, ...], sizes: Mapping[str, int]) -> list[Piece]:
    pieces = []
    for slot, tensor in enumerate(tensors):
        spans = [_spans_of(dim, sizes) for dim in tensor]
        if sum(len(choices) > 1 for choices in spans) > 1:
            raise _SeveralSumsError
        pieces += [Piece(slot, dims) for dims in itertools.product(*spans)]
    return pieces


def paired_pieces(pattern: Pattern, sizes: Mapping[str, int]) -> list[tuple[Piece, Piece]]:
    """Each stored piece with the model's. Numbers that are one axis have the stored one's name."""
    sides = []
    for tensors in (pattern.stored, pattern.model):
        try:
            sides.append(_pieces_of(tensors, sizes))
        except _SeveralSumsError:
            reason = "a tensor can be cut into several parts along only one axis"
            raise pattern.error(reason, "+", on_model=bool(sides)) from None
    stored, model = sides
    if len(stored) != len(model):
        reason = (
            f"the stored side has {len(stored)} part(s) and the model's {len(model)}; "
            "each part of a + pairs with one tensor of the other side's list"
        )
        raise pattern.error(reason, "+", on_model=len(model) > len(stored))
    if len(pattern.stored) == len(pattern.model) == 1:
        # Parts that each have names of their own may change places, as in (a + b) -> (b + a).
        by_names = {frozenset(map(spelling_of, piece.axes)): piece for piece in model}
        names = [frozenset(map(spelling_of, piece.axes)) for piece in stored]
        if len(by_names) == len(model) and by_names.keys() == set(names):
            model = [by_names[key] for key in names]
    return [(a, _with_numbers_of(a, b)) for a, b in zip(stored, model, strict=True)]


def _with_numbers_of(stored: Piece, model: Piece) -> Piece:
    def lone_numbers(piece: Piece) -> dict[int | None, str]:
        counts = collections.Counter(map(number_of, piece.axes))
        return {number_of(a): a for a in piece.axes if number_of(a) and counts[number_of(a)] == 1}

    theirs = lone_numbers(stored)
    renamed = {axis: theirs.get(number, axis) for number, axis in lone_numbers(model).items()}
    dims = (Span(at, tuple((renamed.get(a, a), n) for a, n in steps)) for at, steps in model.dims)
    return Piece(model.slot, tuple(dims))


def for_lists(pattern: Pattern, stored_count: int, model_count: int) -> Pattern:
    """`pattern` with a tensor for each listed name. One without commas serves them all."""
    sides: list[tuple[Tensor, ...]] = []
    for tensors, count in ((pattern.stored, stored_count), (pattern.model, model_count)):
        if len(tensors) not in (1, count):
            reason = f"it has {len(tensors)} tensors on a side that lists {count} name(s)"
            raise pattern.error(reason, ",", on_model=bool(sides))
        sides.append(tensors * count if len(tensors) == 1 else tensors)
    return pattern._replace(stored=sides[0], model=sides[1])


@functools.lru_cache(maxsize=1024)
def with_ellipsis_of(pattern: Pattern, count: int) -> Pattern:
    """`pattern` with that many axes in place of `...`."""
    axes = tuple(f"{ELLIPSIS}{index}" for index in range(count))

    def expand(product: Product) -> Product:
        return tuple(
            new
            for f in product
            for new in (axes if f == ELLIPSIS else [f if isinstance(f, str) else in_parts(f)])
        )

    def in_parts(parts: Sum) -> Sum:
        return tuple(map(expand, parts))

    def in_dims(tensor: Tensor) -> Tensor:
        many = [(axis,) for axis in axes]
        return tuple(new for dim in tensor for new in (many if dim == MANY_DIMS else [expand(dim)]))

    return pattern._replace(
        stored=tuple(map(in_dims, pattern.stored)), model=tuple(map(in_dims, pattern.model))
    )


def axes_of(pattern: Pattern) -> list[str]:
    return list(dict.fromkeys(a for t in (*pattern.stored, *pattern.model) for a in axes_in(t)))


@functools.lru_cache(maxsize=1024)
def require_sound(
    pattern: Pattern, stacked: tuple[str, ...], unstacked: tuple[str, ...], carried: tuple[str, ...]
) -> None:
    """Refuses a pattern by which an element would be lost, or would have two sources."""
    dims = [dim for tensor in (*pattern.stored, *pattern.model) for dim in tensor]
    if ELLIPSIS in axes_of(pattern) and MANY_DIMS not in dims:
        raise pattern.error("... must stand outside parentheses on one side", ELLIPSIS)
    pattern = with_ellipsis_of(pattern, 1)
    for stored, model in paired_pieces(pattern, dict.fromkeys(axes_of(pattern), 1)):
        for piece, own, other in ((stored, stacked, unstacked), (model, unstacked, stacked)):
            on_model = piece is model
            side, far = ("the model's", "the stored") if on_model else ("the stored", "the model's")
            for axis in piece.axes:
                name = axis if "#" in axis else spelling_of(axis)
                if piece.axes.count(axis) > 1:
                    raise pattern.error(f"{name} stands twice in a tensor", name, on_model=on_model)
                if axis in own or axis in carried:
                    reason = f"{axis} is a variable of {side} name, so it is no axis on that side"
                    raise pattern.error(reason, axis, on_model=on_model)
            for variable in set(other).difference(piece.axes):
                reason = (
                    f"{{{variable}}} is only in {far} name, so {side} side needs an axis {variable}"
                )
                raise pattern.error(reason, "->")
        for axis in stored.axes:
            if axis not in model.axes and axis not in unstacked and number_of(axis) != 1:
                reason = f"{spelling_of(axis)} is only on the stored side, so data would be lost"
                if number_of(axis):
                    reason += "; a number pairs when it stands once on each side, so name it"
                raise pattern.error(reason, axis if "#" in axis else spelling_of(axis))

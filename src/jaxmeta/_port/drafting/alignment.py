"""Lining up the rows of two series: one to one, or many of one side stacked in one of the other."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .arrangements import Arrangement, arrangements, padded
from .series import Dims, Series

STACK_AXES = "le"


class Alignment(NamedTuple):
    """Which rows go together, and the patterns that fit all of them.

    Attributes:
        model_rows: The model's rows that have a partner.
        stored_rows: Their partners, in order. If a side is stacked, the other has more rows.
        stacked_columns: The numbers of the side with more rows that are axes of the other.
        cost: How unlikely it is, beside one to one.
    """

    model_rows: Sequence[int]
    stored_rows: Sequence[int]
    options: tuple[Arrangement, ...]
    stacked_columns: tuple[int, ...] = ()
    cost: float = 0


def alignments(model: Series, stored: Series, *, may_pad: bool) -> Iterator[Alignment]:
    if len(model.parts) > 1 and len(stored.parts) > 1:
        return
    if len(model.rows) == len(stored.rows):
        rows = range(len(model.rows))
        options = _common_options(zip(stored.shapes, model.shapes, strict=True))
        if not options and may_pad and len(rows) == len(model.parts) == len(stored.parts) == 1:
            options = padded(stored.first.shape, model.first.shape)
        if options:
            yield Alignment(rows, rows, options)
            return
    yield from _stacked(model, stored, is_model_stacked=True)
    yield from _stacked(stored, model, is_model_stacked=False)
    if not model.role and not stored.role:
        yield from _by_number(model, stored)


def _common_options(
    shapes: Iterable[tuple[tuple[Dims | None, ...], tuple[Dims | None, ...]]],
) -> tuple[Arrangement, ...]:
    common: tuple[Arrangement, ...] | None = None
    for stored, model in dict.fromkeys(shapes):
        options = arrangements(stored, model)
        common = options if common is None else tuple(x for x in common if x in options)
        if not common:
            break
    return common or ()


def _by_number(model: Series, stored: Series) -> Iterator[Alignment]:
    """For a model with fewer or more layers than the file."""
    if len(model.rows) == len(stored.rows):
        return
    if not arrangements(stored.shapes[0], model.shapes[0]):
        return
    count = max(len(model.columns), len(stored.columns))
    model_rows, stored_rows = _rows_by_number(model, count), _rows_by_number(stored, count)
    shared = [numbers for numbers in model_rows if numbers in stored_rows]
    ours, theirs = [model_rows[x] for x in shared], [stored_rows[x] for x in shared]
    shapes = [(stored.shapes[b], model.shapes[a]) for a, b in zip(ours, theirs, strict=True)]
    options = _common_options(shapes)
    if options:
        yield Alignment(ours, theirs, options, cost=0.6)


def _rows_by_number(series: Series, count: int) -> dict[tuple[int, ...], int]:
    columns: Sequence[int] = series.columns
    if len(columns) < count:
        columns = range(len(series.first.numbers))
    if len(columns) != count:
        return {}
    rows = {}
    for row, entry in enumerate(series.rows):
        rows[tuple(entry.numbers[column] for column in columns)] = row
    return rows


def _stacked(few: Series, many: Series, *, is_model_stacked: bool) -> Iterator[Alignment]:
    if len(few.distinct_shapes) > 1 or len(many.distinct_shapes) > 1:
        return
    for depth in range(1, min(len(many.columns), len(STACK_AXES)) + 1):
        columns = tuple(many.columns[-depth:])
        last = many.rows[-1].numbers
        lengths = [last[column] - many.first.numbers[column] + 1 for column in columns]
        if len(few.rows) * math.prod(lengths) != len(many.rows):
            continue
        # Only a stored name can hold an expression such as `{l + 1}`.
        if not is_model_stacked and any(many.first.numbers[column] for column in columns):
            continue
        # `scan` puts its axis first, or second where a model asks for that.
        for at in (0, 1):
            inner = _without_axes(few.shapes[0], at, lengths)
            if inner is None:
                continue
            axes = tuple(STACK_AXES[:depth])
            if is_model_stacked:
                found = [_with_axes(x, at, axes) for x in arrangements(many.shapes[0], inner)]
            else:
                options = arrangements(inner, many.shapes[0])
                found = [_with_axes(x.reversed(), at, axes).reversed() for x in options]
            if found and _is_grid(many, columns, lengths):
                rows = [range(len(few.rows)), range(len(many.rows))]
                if not is_model_stacked:
                    rows.reverse()
                yield Alignment(rows[0], rows[1], tuple(found), columns, cost=0.05 + 0.1 * at)
                break


def _without_axes(
    shapes: Sequence[Dims | None], at: int, lengths: Sequence[int]
) -> tuple[Dims, ...] | None:
    inner = []
    end = at + len(lengths)
    for shape in shapes:
        if shape is None or len(shape) < end:
            return None
        if any(dim not in (None, size) for dim, size in zip(shape[at:end], lengths, strict=True)):
            return None
        inner.append(shape[:at] + shape[end:])
    return tuple(inner)


def _with_axes(option: Arrangement, at: int, axes: tuple[str, ...]) -> Arrangement:
    """The arrangement with these axes on the model's side."""
    stored, model = option.stored, option.model
    if at and model[0][0] == "...":
        stored = tuple(tuple(x.replace("...", "z ...") for x in dims) for dims in stored)
        model = tuple(("z", *dims) for dims in model)
    model = tuple((*dims[:at], *axes, *dims[at:]) for dims in model)
    return option._replace(stored=stored, model=model)


def _is_grid(series: Series, columns: Sequence[int], lengths: Sequence[int]) -> bool:
    """Whether one name with a variable in each of these columns reaches every row, in order."""
    start = series.first.numbers
    others = [column for column in series.columns if column not in columns]
    height = math.prod(lengths)
    for row, entry in enumerate(series.rows):
        bottom = series.rows[row - row % height]
        if any(entry.numbers[column] != bottom.numbers[column] for column in others):
            return False
        if entry.name.replace(".", "/") != entry.path.removesuffix("/"):
            return False
        for column, length in zip(reversed(columns), reversed(lengths), strict=True):
            row, index = divmod(row, length)
            if entry.numbers[column] != start[column] + index:
                return False
    return True

"""`AxisPattern`: a pattern such as `(h k) d -> d h (k + _)`, as products and sums of axes."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from ..._meta.errors import MetaError, printable

TOKEN = re.compile(r"->|\.\.\.|\w+|\S")


class Axis(NamedTuple):
    """A name, a number, `_` for padding, or `...`.

    A name is the same axis wherever it appears. Other axes can have the same text and still differ,
    so they have a `serial`: for a number or a `_`, its place in the pattern's text, and for one of
    the axes that `...` has been expanded to, its index among them.
    """

    text: str
    serial: int | None = None

    @property
    def is_padding(self) -> bool:
        return self.text == "_"

    @property
    def number(self) -> int | None:
        """The size, if the axis is written as one."""
        return int(self.text) if self.text[0].isdigit() else None


# `...` before it is expanded.
ELLIPSIS = Axis("...")


class Concatenation(NamedTuple):
    """`(a + b c)`, whose terms lie one after the other along a dim."""

    terms: tuple["Product", ...]


# `(h k)`: the factors of a dim or of a term, with the slowest first.
Product: TypeAlias = tuple[Axis | Concatenation, ...]


class TensorPattern(NamedTuple):
    """The dims of one tensor.

    `ellipsis_dim` is the index of a `...` outside parentheses, which stands for any number of dims.
    Inside parentheses, `...` stands for factors of one dim.
    """

    dims: tuple[Product, ...]
    ellipsis_dim: int | None = None


@dataclasses.dataclass(frozen=True)
class AxisPattern:
    """Each side's tensors. `dim_texts` has the text of each dim of the first stored one."""

    text: str
    stored: tuple[TensorPattern, ...]
    model: tuple[TensorPattern, ...]
    dim_texts: tuple[str, ...]

    def __hash__(self) -> int:
        # Patterns are keys of caches, and a str keeps its hash.
        return hash(self.text)

    def axes(self) -> list[Axis]:
        """Each axis once, in the order of the text."""
        axes: list[Axis] = []
        for tensor in (*self.stored, *self.model):
            axes += axes_in(tensor.dims)
        return list(dict.fromkeys(axes))

    def error(self, reason: str, token: str, *, on_model: bool = False) -> MetaError:
        """An error that marks the last `token` on one side, or else the arrow."""
        arrow = self.text.index("->")
        place = arrow
        for match in TOKEN.finditer(self.text):
            is_on_model = match.start() > arrow
            if match[0] == token and is_on_model == on_model:
                place = match.start()
        return marked_error("pattern", self.text, place, reason)


def marked_error(kind: str, text: str, place: int, reason: str) -> MetaError:
    """An error that shows `text` with a caret under `place`."""
    indent = len(printable(text[:place]))
    return MetaError(f"bad {kind}: {reason}\n  {printable(text)}\n  {' ' * indent}^")


def axes_in(products: Iterable[Product]) -> Iterator[Axis]:
    for product in products:
        for factor in product:
            if isinstance(factor, Axis):
                yield factor
            else:
                yield from axes_in(factor.terms)


def size_of(product: Product, sizes: Mapping[Axis, int]) -> int:
    size = 1
    for factor in product:
        if isinstance(factor, Axis):
            size *= sizes[factor]
        else:
            size *= sum(size_of(term, sizes) for term in factor.terms)
    return size


def for_lists(pattern: AxisPattern, stored_count: int, model_count: int) -> AxisPattern:
    """`pattern` with a tensor for each listed name. A side without commas serves all its names."""

    def repeated(
        tensors: tuple[TensorPattern, ...], count: int, *, on_model: bool
    ) -> tuple[TensorPattern, ...]:
        if len(tensors) == 1:
            return tensors * count
        if len(tensors) != count:
            reason = f"it has {len(tensors)} tensors on a side that lists {count} name(s)"
            raise pattern.error(reason, ",", on_model=on_model)
        return tensors

    stored = repeated(pattern.stored, stored_count, on_model=False)
    model = repeated(pattern.model, model_count, on_model=True)
    return AxisPattern(pattern.text, stored, model, pattern.dim_texts)


@functools.lru_cache(maxsize=1024)
def expand_ellipsis(pattern: AxisPattern, count: int) -> AxisPattern:
    """`pattern` with `count` axes in place of each `...`."""
    axes = [Axis(ELLIPSIS.text, index) for index in range(count)]

    def expand_product(product: Product) -> Product:
        factors: list[Axis | Concatenation] = []
        for factor in product:
            if isinstance(factor, Concatenation):
                factors.append(Concatenation(tuple(map(expand_product, factor.terms))))
            elif factor == ELLIPSIS:
                factors += axes
            else:
                factors.append(factor)
        return tuple(factors)

    def expand_tensor(tensor: TensorPattern) -> TensorPattern:
        dims: list[Product] = []
        for index, dim in enumerate(tensor.dims):
            if index == tensor.ellipsis_dim:
                dims += [(axis,) for axis in axes]
            else:
                dims.append(expand_product(dim))
        return TensorPattern(tuple(dims))

    stored = tuple(map(expand_tensor, pattern.stored))
    model = tuple(map(expand_tensor, pattern.model))
    return AxisPattern(pattern.text, stored, model, pattern.dim_texts)

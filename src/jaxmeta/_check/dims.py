"""Matching shapes against patterns, while names take their sizes."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .._meta.errors import MetaError
from .._meta.expressions import Polynomial, parse
from .._meta.quant import scale_counts
from .._meta.shapes import (
    Shape,
    as_dim,
    as_shape,
    count_blocks,
    dim_names,
    format_shape,
    is_variadic,
    ranked,
    variadic_axis,
)
from .._meta.tensor import TensorMeta, layout_of
from .report import Mismatch
from .solvable import Equation, may_hold

_LARGEST_SIZE = 2**64


class Pending(NamedTuple):
    """A dim that cannot be judged until more names have sizes."""

    dim: str
    size: Any
    axis: int
    pair: tuple[str, Any, Any]  # the path and both shapes


class DimSolver:
    """The sizes that names have taken in one comparison, and the shapes that broke them.

    A size is an int or, where the found side is symbolic too, its own name, expression or JAX dim.
    That of a `*name` is a tuple of those.
    """

    __slots__ = ("faults", "notes", "origins", "pending", "sizes", "unsolved")

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self.sizes: dict[str, Any] = dict(given) if given else {}
        self.origins: dict[str, tuple[str, int]] = {}
        self.pending: list[Pending] = []
        self.unsolved: dict[str, Any] = {}
        self.faults: dict[tuple[str, Any, Any], set[str]] = {}
        self.notes: dict[tuple[str, Any, Any], str] = {}

    def fork(self) -> "DimSolver":
        forked = DimSolver()
        for name in self.__slots__:
            setattr(forked, name, getattr(self, name).copy())
        return forked

    def match(self, path: str, expected: Shape | None, found: Any) -> None:
        if expected is None:
            return
        pair = path, expected, found
        at = variadic_axis(expected)
        shape = folded((...,) if found is None else found, at, len(expected))
        if shape is None:
            self._fail(pair)
            return
        sizes = self.sizes
        for index, (dim, size) in enumerate(zip(expected, shape, strict=True)):
            axis = index if at is None or index <= at else index + len(shape[at]) - 1
            if type(size) is not int and is_variadic(size):
                self._fail(pair)
            elif type(dim) is int:
                if dim != size:
                    self._fail(pair)
            elif type(dim) is not str:
                continue
            elif (name := dim.removeprefix("*")) in sizes:
                if sizes[name] != size and _normal(sizes[name]) != _normal(size):
                    self._fail(pair, name)
            elif name.isidentifier() and size is not None:
                sizes[name], self.origins[name] = size, (path, axis)
            else:
                self.pending.append(Pending(dim, size, axis, pair))

    def match_meta(
        self, path: str, meta: TensorMeta, found: Any, *, is_logical: bool = False
    ) -> None:
        """Matches a stored or a logical shape, which must also suit the number of scales."""
        expected: Any = meta.shape if is_logical else meta.storage_shape
        self.match(path, expected, found)
        pair = path, expected, found
        for axis, block, count in scale_counts(meta):
            self.notes[pair] = f"axis {axis} has {count} scale(s)" + f" of {block}" * (block > 1)
            dim = ranked(meta.shape)[axis]
            if dim is not None:
                self.pending.append(Pending(str(count_blocks(dim, block)), count, axis, pair))
            elif found and len(found) == len(expected) and type(found[axis]) is int:
                ends = max((count - 1) * block + 1, 0), count * block
                if meta.layout and not is_logical:
                    stored = layout_of(meta).storage_shape
                    ends = [stored((end,) * meta.ndim)[axis] for end in ends]  # type: ignore[assignment]
                if not ends[0] <= found[axis] <= ends[1]:
                    self._fail(pair)

    def settle(self) -> None:
        """Judges the expressions. One with a single open name gives that name its size."""
        while self.pending:
            waiting = [item for item in self.pending if not self._judge(item)]
            solved = next(filter(self._solve, waiting), None)
            self.pending = [item for item in waiting if item is not solved]
            if solved is None:
                break
        held: dict[Equation, None] = {}
        for dim, size, axis, pair in self.pending:
            # Whatever its names turn out to be, an expression has one value.
            self.origins.setdefault(dim, (pair[0], axis))
            if size is not None and as_dim(self.unsolved.setdefault(dim, size)) != as_dim(size):
                self._fail(pair, dim)
            elif (equation := self._equation(dim, size)) and equation not in held:
                if may_hold(_linked(equation, held)):
                    held[equation] = None
                else:
                    self._fail(pair, dim)
                    self.notes[pair] = f"no sizes give {dim} = {size}" + " as well" * bool(held)

    def spread(self, shape: Shape | None) -> Shape | None:
        """`shape` with the dims of its `*name` in place, if those are known."""
        at = variadic_axis(shape or ())
        sizes = None if shape is None or at is None else self.sizes.get(str(shape[at])[1:])
        if shape is None or at is None or not isinstance(sizes, tuple):
            return shape
        return as_shape((*shape[:at], *sizes, *shape[at + 1 :]))

    def value_of(self, dim: str) -> Any:
        """`dim` with the names that have sizes filled in: an int, a polynomial or `None`."""
        polynomial = parse(dim)
        sizes = {name: _normal(self.sizes[name]) for name in polynomial.names & self.sizes.keys()}
        if not all(isinstance(size, int | str) for size in sizes.values()):
            return None
        try:
            value = polynomial.evaluate(
                {n: parse(s) if isinstance(s, str) else s for n, s in sizes.items()}
            )
        except MetaError:  # a division by zero
            return None
        return value.constant if isinstance(value, Polynomial) and not value.names else value

    def mismatches(self) -> Iterator[tuple[Mismatch, str]]:
        """Each broken shape, with words that say where its names got their sizes."""
        for pair, dims in self.faults.items():
            path, expected, found = *pair[:2], as_shape(pair[2])
            shown = [self._annotated(dim, path, axis) for axis, dim in enumerate(expected)]
            text = f"expected {format_shape(shown)}, found {format_shape(found)}"
            sources = sorted((dim_names(dims) | dims) & (self.sizes.keys() | self.unsolved.keys()))
            notes = [self._origin(name, path) for name in sources]
            if note := self.notes.get(pair):
                notes = [note] if note.startswith("no sizes") else [*notes, note]
            if dims and not notes:
                notes = [f"no size of {', '.join(sorted(dim_names(dims)))} gives that"]
            text += f"   ({'; '.join(notes)})" if notes else ""
            yield Mismatch(path, "shape", expected, found), text

    def _fail(self, pair: tuple[str, Any, Any], *dims: str) -> None:
        self.faults.setdefault(pair, set()).update(dims)

    def _equation(self, dim: str, size: Any) -> Equation | None:
        """What is asked of an expression's open names, if all else in it is a number."""
        known = (self.sizes.get(name, 0) for name in parse(dim).names)
        rest = self.value_of(dim) if all(type(x) is int for x in (size, *known)) else None
        return None if rest is None else (Polynomial.of(rest), size)

    def _judge(self, item: Pending) -> bool:
        if not parse(item.dim).names <= self.sizes.keys():
            return False
        value = self.value_of(item.dim)
        is_unknown = any(_normal(self.sizes[name]) is None for name in parse(item.dim).names)
        if not is_unknown and (value is None or str(value) != str(as_dim(item.size))):
            self._fail(item.pair, item.dim)
        return True

    def _solve(self, item: Pending) -> bool:
        names = parse(item.dim).names
        known = [self.sizes[name] for name in names if name in self.sizes]
        if len(names) - len(known) != 1 or any(
            type(size) is not int for size in (item.size, *known)
        ):
            return False
        rest = self.value_of(item.dim)
        roots = [] if rest is None else solve(Polynomial.of(rest), item.size)
        if roots is None or len(roots) > 1:
            return False
        if roots:
            (name,) = names - self.sizes.keys()
            self.sizes[name], self.origins[name] = roots[0], (item.pair[0], item.axis)
        else:
            self._fail(item.pair, item.dim)
        return True

    def _annotated(self, dim: Any, path: str, axis: int) -> Any:
        if not isinstance(dim, str) or self.origins.get(dim) == (path, axis):
            return dim
        if is_variadic(dim):
            sizes = self.sizes.get(dim[1:])
            is_own = sizes is None or self.origins.get(dim[1:]) == (path, axis)
            return dim if is_own else f"{dim}={_normal(sizes)}"
        if parse(dim).names <= self.sizes.keys():
            return f"{dim}={self.value_of(dim)}"
        return f"{dim}={self.unsolved[dim]}" if dim in self.unsolved else dim

    def _origin(self, name: str, path: str) -> str:
        if name not in self.origins:
            return f"{name} was given in dims="
        source, axis = self.origins[name]
        return f"{name} was set by {'' if source == path else f'{source}, '}axis {axis}"


def folded(shape: Any, at: int | None, rank: int) -> Any:
    """`shape` with `rank` entries, the one `at` a variadic dim being a tuple, if it can be."""
    if at is None:
        return shape if len(shape) == rank else None
    end = len(shape) - (rank - at - 1)
    return None if end < at else (*shape[:at], tuple(shape[at:end]), *shape[end:])


def _normal(size: Any) -> Any:
    return as_shape(size) if isinstance(size, tuple) else as_dim(size)


def _linked(equation: Equation, others: Iterable[Equation]) -> tuple[Equation, ...]:
    """An equation, and those that share a name with it or with one of those."""
    linked, names = {equation: None}, equation[0].names
    while more := [x for x in others if x not in linked and not names.isdisjoint(x[0].names)]:
        linked.update(dict.fromkeys(more))
        names = names.union(*(polynomial.names for polynomial, _ in more))
    return tuple(linked)


@functools.lru_cache(maxsize=1024)
def solve(polynomial: Polynomial, target: int) -> list[int] | None:
    """Up to two sizes of the one name that give `target`, or `None` if that cannot be told."""
    if len(polynomial.names) > 1 or not polynomial.never_falls:
        return None

    def at(size: int) -> Any:
        return polynomial.evaluate(dict.fromkeys(polynomial.names, size))

    low, high = 0, _LARGEST_SIZE
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if at(middle) < target else (low, middle)
    return [size for size in (low, low + 1) if at(size) == target]

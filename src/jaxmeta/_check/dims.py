"""Matching shapes against patterns, while names take their sizes."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._meta.errors import MetaError
from .._meta.expressions import Polynomial, parse
from .._meta.shapes import Shape, as_dim, as_shape, dim_names, format_shape
from .report import Mismatch

_LARGEST_SIZE = 2**64


class Pending(NamedTuple):
    """A dim that cannot be judged until more names have sizes."""

    dim: str
    size: Any
    axis: int
    pair: tuple[str, Any, Any]  # the path and both shapes


class Dims:
    """The sizes that names have taken in one comparison, and the shapes that broke them.

    A size is an int or, where the found side is symbolic too, its own name, expression or JAX dim.
    """

    __slots__ = ("faults", "origins", "pending", "sizes", "unsolved")

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self.sizes: dict[str, Any] = dict(given) if given else {}
        self.origins: dict[str, tuple[str, int]] = {}
        self.pending: list[Pending] = []
        self.unsolved: dict[str, Any] = {}
        self.faults: dict[tuple[str, Any, Any], set[str]] = {}

    def fork(self) -> "Dims":
        forked = Dims()
        for name in self.__slots__:
            setattr(forked, name, getattr(self, name).copy())
        return forked

    def match(self, path: str, expected: Shape | None, found: Any) -> None:
        if expected is None:
            return
        pattern: Any = expected
        shape = (...,) if found is None else found
        if ... in pattern:
            at = pattern.index(...)
            spanned = [...] * max(len(shape) - len(pattern) + 1, 0)
            pattern = (*pattern[:at], *spanned, *pattern[at + 1 :])
        if len(pattern) != len(shape):
            self._fail((path, expected, found))
            return
        sizes = self.sizes
        for axis, dim in enumerate(pattern):
            size = shape[axis]
            if size is ... and dim is not ...:
                self._fail((path, expected, found))
            elif type(dim) is int:
                if dim != size:
                    self._fail((path, expected, found))
            elif type(dim) is not str:
                continue
            elif dim in sizes:
                if sizes[dim] != size and as_dim(sizes[dim]) != as_dim(size):
                    self._fail((path, expected, found), dim)
            elif dim.isidentifier() and size is not None:
                sizes[dim], self.origins[dim] = size, (path, axis)
            else:
                self.pending.append(Pending(dim, size, axis, (path, expected, found)))

    def settle(self) -> None:
        """Judges the expressions. One with a single open name gives that name its size."""
        while self.pending:
            waiting = [item for item in self.pending if not self._judge(item)]
            solved = next(filter(self._solve, waiting), None)
            self.pending = [item for item in waiting if item is not solved]
            if solved is None:
                break
        for dim, size, axis, pair in self.pending:
            # Whatever its names turn out to be, an expression has one value.
            self.origins.setdefault(dim, (pair[0], axis))
            if size is not None and as_dim(self.unsolved.setdefault(dim, size)) != as_dim(size):
                self._fail(pair, dim)

    def value_of(self, dim: str) -> Any:
        """`dim` with the names that have sizes filled in: an int, a polynomial or `None`."""
        polynomial = parse(dim)
        sizes = {name: as_dim(self.sizes[name]) for name in polynomial.names & self.sizes.keys()}
        if None in sizes.values():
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
        for (path, expected, found), dims in self.faults.items():
            found = as_shape(found)
            shown = [self._annotated(dim, path, axis) for axis, dim in enumerate(expected)]
            text = f"expected {format_shape(shown)}, found {format_shape(found)}"
            sources = sorted((dim_names(dims) | dims) & (self.sizes.keys() | self.unsolved.keys()))
            notes = [self._origin(name, path) for name in sources]
            if dims and not notes:
                notes = [f"no size of {', '.join(sorted(dim_names(dims)))} gives that"]
            text += f"   ({'; '.join(notes)})" if notes else ""
            yield Mismatch(path, "shape", expected, found), text

    def _fail(self, pair: tuple[str, Any, Any], *dims: str) -> None:
        self.faults.setdefault(pair, set()).update(dims)

    def _judge(self, item: Pending) -> bool:
        if not parse(item.dim).names <= self.sizes.keys():
            return False
        value = self.value_of(item.dim)
        is_unknown = any(as_dim(self.sizes[name]) is None for name in parse(item.dim).names)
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
        if parse(dim).names <= self.sizes.keys():
            return f"{dim}={self.value_of(dim)}"
        return f"{dim}={self.unsolved[dim]}" if dim in self.unsolved else dim

    def _origin(self, name: str, path: str) -> str:
        if name not in self.origins:
            return f"{name} was given in dims="
        source, axis = self.origins[name]
        return f"{name} was set by {'' if source == path else f'{source}, '}axis {axis}"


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

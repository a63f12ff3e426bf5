"""Matching found shapes against expected ones, and solving for the sizes of named dims."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from .._meta.errors import MetaError
from .._meta.expressions import Polynomial, parse
from .._meta.quant import scale_counts
from .._meta.shapes import (
    Dim,
    Shape,
    as_dim,
    as_shape,
    count_blocks,
    dim_names,
    format_shape,
    is_variadic,
    ranked,
    static,
    variadic_axis,
)
from .._meta.tensor import TensorMeta, layout_of
from .report import ExplainedMismatch, Mismatch
from .solvable import SizeEquation, may_hold

_LARGEST_SIZE = 2**64

# The found side's dims. Besides what a meta's shape may have, they may be JAX's symbolic dims.
FoundShape: TypeAlias = tuple[object, ...]


class ShapePair(NamedTuple):
    """One tensor's expected and found shape."""

    path: str
    expected: Shape
    found: FoundShape | None


class _PendingDim(NamedTuple):
    """An expected dim such as `2*n`, which can be checked only once its names have sizes."""

    dim: str
    size: object
    axis: int
    shapes: ShapePair


class DimSolver:
    """The sizes that names have taken in one comparison, and the shapes that contradict them.

    Call `match_meta` for each tensor, and then `settle`. A name takes its size from the first shape
    that has it. That size is an int or, if the found side is symbolic too, a name, an expression or
    one of JAX's symbolic dims. The size of a `*name` is a tuple of those.
    """

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        self.sizes: dict[str, object] = dict(given or {})
        self.pending: list[_PendingDim] = []
        # The shapes that do not match, each with the names or expressions that are to blame.
        self.faults: dict[ShapePair, set[str]] = {}
        # The path and the axis at which each name, or unsolved expression, got its size.
        self._origins: dict[str, tuple[str, int]] = {}
        # The size found for each expression whose names have none, such as 12 for `a*b`.
        self._unsolved: dict[str, object] = {}
        # Remarks for the report, in case the tensor at this path or these shapes do not match.
        self.path_notes: dict[str, str] = {}
        self._scale_notes: dict[ShapePair, str] = {}
        self._no_solution_notes: dict[ShapePair, str] = {}

    def match_meta(
        self, path: str, meta: TensorMeta, found: FoundShape | None, *, is_logical: bool = False
    ) -> None:
        """Matches `found` against the meta's stored shape or, if `is_logical`, its unpadded one."""
        expected = meta.shape if is_logical else meta.storage_shape
        if expected is None or (expected == found and meta.is_static):
            return
        shapes = ShapePair(path, expected, found)
        self._match_dims(shapes)
        if meta.quant is not None:
            self._match_scale_counts(shapes, meta, is_logical=is_logical)

    def settle(self) -> None:
        """Checks the expressions. One with a single unknown name gives that name its size."""
        self._solve_single_names()
        consistent: list[SizeEquation] = []
        for dim, size, axis, shapes in self.pending:
            self._origins.setdefault(dim, (shapes.path, axis))
            # Whatever sizes its names have, an expression has the same value in every shape.
            if size is not None and as_dim(self._unsolved.setdefault(dim, size)) != as_dim(size):
                self._fail(shapes, dim)
                continue
            equation = self._equation(dim, size)
            if equation is None or equation in consistent:
                continue
            if may_hold(_linked(equation, consistent)):
                consistent.append(equation)
                continue
            self._fail(shapes, dim)
            note = f"no sizes give {dim} = {size}"
            if consistent:
                note += " and also fit the other dims"
            self._no_solution_notes[shapes] = note

    def spread(self, shape: Shape | None) -> Shape | None:
        """`shape` with the dims of its `*name` in place, if those are known."""
        if shape is None:
            return None
        axis = variadic_axis(shape)
        if axis is None or shape[axis] is ...:
            return shape
        sizes = self.sizes.get(str(shape[axis]).removeprefix("*"))
        if not isinstance(sizes, tuple):
            return shape
        return as_shape((*shape[:axis], *sizes, *shape[axis + 1 :]))

    def value_of(self, dim: str) -> int | Polynomial | None:
        """`dim` with the sizes of its names filled in, or `None` if it has no value for those."""
        expression = parse(dim)
        known: dict[str, int | Polynomial] = {}
        for name in expression.names & self.sizes.keys():
            size = _normal_form(self.sizes[name])
            if isinstance(size, int):
                known[name] = size
            elif isinstance(size, str):
                known[name] = parse(size)
            else:
                return None
        try:
            value: int | Polynomial = expression.evaluate(known)
        except MetaError:  # a division by zero
            return None
        if isinstance(value, Polynomial) and not value.names:
            return value.constant
        return value

    def mismatches(self) -> Iterator[ExplainedMismatch]:
        """Each shape that does not match, with a text that says where its names got their sizes."""
        for shapes, blamed in self.faults.items():
            found = as_shape(shapes.found)
            shown = []
            for axis, dim in enumerate(shapes.expected):
                shown.append(self._with_size(dim, shapes.path, axis))
            text = f"expected {format_shape(shown)}, found {format_shape(found)}"
            notes = self._notes(shapes, blamed)
            if shapes.path in self.path_notes:
                notes.append(self.path_notes[shapes.path])
            if notes:
                text += f"   ({'; '.join(notes)})"
            yield ExplainedMismatch(Mismatch(shapes.path, "shape", shapes.expected, found), text)

    def _fail(self, shapes: ShapePair, *blamed: str) -> None:
        self.faults.setdefault(shapes, set()).update(blamed)

    def _match_dims(self, shapes: ShapePair) -> None:
        path, expected, found = shapes
        if found is None:
            found = (...,)
        variadic = variadic_axis(expected)
        folded = fold_variadic(found, variadic, len(expected))
        if folded is None:
            self._fail(shapes)
            return
        for index, (dim, size) in enumerate(zip(expected, folded, strict=True)):
            if type(size) is not int and is_variadic(size):
                self._fail(shapes)
            elif type(dim) is int:
                if dim != size:
                    self._fail(shapes)
            elif type(dim) is str:
                # The report counts axes in the found shape, where a variadic dim may be several.
                axis = index
                if variadic is not None and index > variadic:
                    axis += len(found) - len(expected)
                name = dim.removeprefix("*")
                if name in self.sizes:
                    known = self.sizes[name]
                    if known != size and _normal_form(known) != _normal_form(size):
                        self._fail(shapes, name)
                elif name.isidentifier() and size is not None:
                    self.sizes[name] = size
                    self._origins[name] = path, axis
                else:
                    self.pending.append(_PendingDim(dim, size, axis, shapes))

    def _match_scale_counts(self, shapes: ShapePair, meta: TensorMeta, *, is_logical: bool) -> None:
        """A quantized meta may leave a dim open, which its number of scales still constrains."""
        _, expected, found = shapes
        for axis, block, count in scale_counts(meta):
            note = f"axis {axis} has {count} scale(s)"
            if block > 1:
                note += f", one for each block of {block}"
            self._scale_notes[shapes] = note

            dim = ranked(meta.shape)[axis]
            if dim is not None:
                self.pending.append(_PendingDim(str(count_blocks(dim, block)), count, axis, shapes))
                continue
            if not found or len(found) != len(expected):
                continue
            # The last block may be partly filled.
            least = max((count - 1) * block + 1, 0)
            most = count * block
            if meta.layout and not is_logical:
                least, most = _stored_size(meta, axis, least), _stored_size(meta, axis, most)
            size = found[axis]
            if type(size) is int and not least <= size <= most:
                self._fail(shapes)

    def _solve_single_names(self) -> None:
        """Works off the pending dims. Each name that is solved may decide more of them."""
        while self.pending:
            waiting = []
            for item in self.pending:
                if parse(item.dim).names <= self.sizes.keys():
                    self._verify(item)
                else:
                    waiting.append(item)
            self.pending = waiting
            for index, item in enumerate(waiting):
                if self._try_solving(item):
                    del waiting[index]
                    break
            else:
                return

    def _verify(self, item: _PendingDim) -> None:
        """Checks an expression whose names all have sizes."""
        value = self.value_of(item.dim)
        for name in parse(item.dim).names:
            if _normal_form(self.sizes[name]) is None:
                return
        if value is None or str(value) != str(as_dim(item.size)):
            self._fail(item.shapes, item.dim)

    def _try_solving(self, item: _PendingDim) -> bool:
        """Whether `item` is decided: its one unknown name has exactly one solution, or none."""
        unknown = parse(item.dim).names - self.sizes.keys()
        if len(unknown) != 1 or type(item.size) is not int or not self._has_int_sizes(item.dim):
            return False
        remainder = self.value_of(item.dim)
        solutions = [] if remainder is None else solve(Polynomial.of(remainder), item.size)
        if solutions is None or len(solutions) > 1:
            return False
        if solutions:
            (name,) = unknown
            self.sizes[name] = solutions[0]
            self._origins[name] = item.shapes.path, item.axis
        else:
            self._fail(item.shapes, item.dim)
        return True

    def _equation(self, dim: str, size: object) -> SizeEquation | None:
        """What `dim == size` asks of the unknown names, if everything else in it is an int."""
        if type(size) is not int or not self._has_int_sizes(dim):
            return None
        remainder = self.value_of(dim)
        if remainder is None:
            return None
        return SizeEquation(Polynomial.of(remainder), size)

    def _has_int_sizes(self, dim: str) -> bool:
        """Whether those names in `dim` that have a size have an int."""
        return all(type(self.sizes[name]) is int for name in parse(dim).names & self.sizes.keys())

    def _with_size(self, dim: Dim, path: str, axis: int) -> Dim:
        """`dim` as the report shows it: `batch=32` if it got its size somewhere else."""
        if not isinstance(dim, str) or self._origins.get(dim) == (path, axis):
            return dim
        if is_variadic(dim):
            name = dim.removeprefix("*")
            if self.sizes.get(name) is None or self._origins.get(name) == (path, axis):
                return dim
            return f"{dim}={_normal_form(self.sizes[name])}"
        if parse(dim).names <= self.sizes.keys():
            return f"{dim}={self.value_of(dim)}"
        if dim in self._unsolved:
            return f"{dim}={self._unsolved[dim]}"
        return dim

    def _notes(self, shapes: ShapePair, blamed: set[str]) -> list[str]:
        if shapes in self._no_solution_notes:
            return [self._no_solution_notes[shapes]]
        names = dim_names(blamed)
        notes = []
        for name in sorted(names | blamed):
            if name in self.sizes or name in self._unsolved:
                notes.append(self._origin_note(name, shapes.path))
        if shapes in self._scale_notes:
            notes.append(self._scale_notes[shapes])
        if blamed and not notes:
            notes.append(f"no size of {', '.join(sorted(names))} gives the shape found")
        return notes

    def _origin_note(self, name: str, path: str) -> str:
        if name not in self._origins:
            return f"{name} was given in dims="
        origin_path, axis = self._origins[name]
        if origin_path == path:
            return f"{name} was set by axis {axis}"
        return f"{name} was set by {origin_path}, axis {axis}"


def fold_variadic(shape: FoundShape, variadic: int | None, rank: int) -> FoundShape | None:
    """`shape` as `rank` entries, of which the one at `variadic` is a tuple of dims.

    Against `[*batch, d]`, the shape `(2, 5, 3)` becomes `((2, 5), 3)`. The result is `None` if
    `shape` has the wrong rank.
    """
    if variadic is None:
        return shape if len(shape) == rank else None
    end = len(shape) - (rank - variadic - 1)
    if end < variadic:
        return None
    return (*shape[:variadic], tuple(shape[variadic:end]), *shape[end:])


def _stored_size(meta: TensorMeta, axis: int, size: int) -> int:
    """The size that `axis` has in the meta's layout, if its logical size is `size`."""
    return static(layout_of(meta).storage_shape((size,) * meta.ndim))[axis]


def _normal_form(size: object) -> Dim | Shape:
    return as_shape(size) if isinstance(size, tuple) else as_dim(size)


def _linked(equation: SizeEquation, others: Iterable[SizeEquation]) -> tuple[SizeEquation, ...]:
    """`equation`, and the others that share a name with it, directly or through one another."""
    linked = [equation]
    names = equation.expression.names
    unlinked = list(others)
    while True:
        neighbours = [other for other in unlinked if names & other.expression.names]
        if not neighbours:
            return tuple(linked)
        for neighbour in neighbours:
            linked.append(neighbour)
            unlinked.remove(neighbour)
            names |= neighbour.expression.names


@functools.lru_cache(maxsize=1024)
def solve(polynomial: Polynomial, target: int) -> list[int] | None:
    """Up to two sizes of the one name for which `polynomial` equals `target`.

    This bisects, so it gives `None` for several names, or if the value may fall as the size grows.
    """
    if len(polynomial.names) > 1 or not polynomial.never_falls:
        return None

    def value_at(size: int) -> int:
        value: int = polynomial.evaluate(dict.fromkeys(polynomial.names, size))
        return value

    low, high = 0, _LARGEST_SIZE
    while low < high:
        middle = (low + high) // 2
        if value_at(middle) < target:
            low = middle + 1
        else:
            high = middle
    return [size for size in (low, low + 1) if value_at(size) == target]

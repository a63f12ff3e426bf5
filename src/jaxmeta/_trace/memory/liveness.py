"""Which values of a traced program are alive when most bytes are.

This reads the program as JAX traced it. The compiler then fuses, reorders and copies, so the values
show where memory goes, and their sum is not its figure.
"""

import collections
import dataclasses
import linecache
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from ..._meta.dtypes import as_dtype, packed_bytes
from ..._meta.errors import MetaError
from ..._meta.placement import count_ways, splits_of
from ..._meta.shapes import format_shape
from ..calls import bodies_of, callee_of
from ..proving.origins import Origin

# The compiler gives the results of these no memory: it reads their operands in their place.
_VIEWS = {
    "broadcast_in_dim",
    "copy",
    "expand_dims",
    "iota",
    "name",
    "optimization_barrier",
    "pvary",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
    "stop_gradient",
    "transpose",
}
# XLA counts bytes in 64 bits, and may abort the process where that overflows.
_MOST_ELEMENTS = 2**56


class LiveValues(NamedTuple):
    """The values of one type that one line computed, as each of a model's layers does."""

    type: str
    operation: str
    source: str
    repeats: int
    nbytes: int


@dataclasses.dataclass(eq=False)
class _Buffer:
    aval: Any
    origin: Origin
    nbytes: int


class _Operation(NamedTuple):
    """`inner` is what is alive at the peak inside a loop or a branch."""

    reads: list[_Buffer]
    writes: list[_Buffer]
    inner: list[_Buffer]
    has_effects: bool


class _Schedule:
    """A jaxpr's operations in order, with those of the functions that it calls in their place."""

    def __init__(self, jaxpr: Jaxpr, within: Origin | None = None) -> None:
        self._operations: list[_Operation] = []
        self.results = self._add(jaxpr, [None] * len(jaxpr.invars), within)

    def _add(
        self, jaxpr: Jaxpr, inputs: Sequence[_Buffer | None], within: Origin | None
    ) -> list[_Buffer | None]:
        """Gives the buffer of each result. An argument or a constant has none."""
        buffers = dict(zip(jaxpr.invars, inputs, strict=True))

        def buffers_of(atoms: Iterable[object]) -> list[_Buffer | None]:
            return [buffers.get(atom) if isinstance(atom, Var) else None for atom in atoms]

        for equation in jaxpr.eqns:
            origin = Origin(equation.primitive.name, equation, within)
            operands = buffers_of(equation.invars)
            callee = callee_of(equation)
            if callee is not None:
                results = self._add(callee.jaxpr, operands, origin)
            elif equation.primitive.name in _VIEWS:
                results = [*operands, None][: len(equation.outvars)]
            else:
                results = [*self._add_operation(equation, operands, origin)]
            buffers.update(zip(equation.outvars, results, strict=True))
        return buffers_of(jaxpr.outvars)

    def _add_operation(
        self, equation: JaxprEqn, operands: list[_Buffer | None], origin: Origin
    ) -> list[_Buffer]:
        writes = [_Buffer(var.aval, origin, _bytes_of(var.aval)) for var in equation.outvars]
        peaks: list[list[_Buffer]] = [[]]
        for label, body in bodies_of(equation):
            schedule = _Schedule(body.jaxpr, origin)
            peaks.append(schedule.peak(uncounted=schedule.results))
            if label != "cond" and len(schedule.results) == len(writes):
                # What a loop stacks comes from a line in its body, which tells more than its own.
                for write, result in zip(writes, schedule.results, strict=True):
                    if result is not None:
                        write.origin = result.origin
        reads = list(filter(None, operands))
        inner = max(peaks, key=_total)
        self._operations.append(_Operation(reads, writes, inner, bool(equation.effects)))
        return writes

    def peak(self, uncounted: Iterable[_Buffer | None]) -> list[_Buffer]:
        """The buffers alive at the peak, except those that have their memory from elsewhere."""
        left_out = set(uncounted)
        # Going backwards, a buffer comes alive at its last use, and unused work is seen as such.
        alive = dict.fromkeys(filter(None, self.results))
        total = _total(alive.keys() - left_out)
        most, peak = 0, []
        for operation in reversed(self._operations):
            written = [buffer for buffer in operation.writes if buffer in alive]
            if not written and not operation.has_effects:
                continue
            for buffer in operation.reads:
                if buffer not in alive and buffer not in left_out:
                    total += buffer.nbytes
                alive[buffer] = None
            if total + _total(operation.inner) > most:
                most = total + _total(operation.inner)
                peak = [*alive, *operation.inner]
            for buffer in written:
                del alive[buffer]
                if buffer not in left_out:
                    total -= buffer.nbytes
        return [buffer for buffer in reversed(peak) if buffer not in left_out]


def _total(buffers: Iterable[_Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def _bytes_of(aval: Any) -> int:
    """A device's part, as far as the type tells it: the compiler chooses along Auto axes."""
    if not hasattr(aval, "dtype") or not hasattr(aval, "sharding"):
        return 0  # A token, say.
    try:
        dtype = as_dtype(aval.dtype)
    except MetaError:
        return 0  # The gradient of an integer has a dtype without bytes.
    ways = 1
    for axes in splits_of(aval.sharding.spec):
        ways *= count_ways(aval.sharding.mesh, axes)
    return packed_bytes(math.prod(aval.shape) // ways, dtype)


def alive_at_peak(jaxpr: Jaxpr, donated: Sequence[bool]) -> list[LiveValues]:
    """What the program has computed and still needs at its peak, the largest first.

    `donated` has an entry for each input. A result that takes such an input's place is left out.
    """
    schedule = _Schedule(jaxpr)
    places: collections.Counter[object] = collections.Counter()
    for variable, is_donated in zip(jaxpr.invars, donated, strict=True):
        if is_donated:
            places[_type_of(variable.aval)] += 1
    in_place = []
    for result, output in zip(schedule.results, jaxpr.outvars, strict=True):
        if places[_type_of(output.aval)] > 0:
            places[_type_of(output.aval)] -= 1
            in_place.append(result)

    groups = collections.defaultdict(list)
    for buffer in schedule.peak(uncounted=in_place):
        if buffer.nbytes:
            origin = buffer.origin
            groups[_type_of(buffer.aval), _operation_of(origin), _source_of(origin)].append(buffer)
    values = [LiveValues(*key, len(group), _total(group)) for key, group in groups.items()]
    return sorted(values, key=lambda value: -value.nbytes)


def _type_of(aval: Any) -> str:
    if not hasattr(aval, "dtype"):
        return str(aval)
    return f"{aval.dtype.name}{format_shape(aval.shape)}"


def _operation_of(origin: Origin) -> str:
    for level in origin.nesting():
        scopes = str(level.equation.source_info.name_stack) if level.equation else ""
        if "transpose(" in scopes:
            return f"{origin.operation} (backward)"
    return origin.operation


def _source_of(origin: Origin) -> str:
    lines = origin.lines()
    if not lines:
        return ""
    line = lines[-1]
    return f"{line.place()}  {linecache.getline(line.file, line.number).strip()}".rstrip()


def require_addressable(jaxpr: Jaxpr) -> None:
    """Refuses a program with a value that is too large for the compiler even to describe."""
    variables = list(jaxpr.invars)
    for equation in jaxpr.eqns:
        variables += equation.outvars
        for _, body in bodies_of(equation):
            require_addressable(body.jaxpr)
    for variable in variables:
        if math.prod(getattr(variable.aval, "shape", ())) > _MOST_ELEMENTS:
            raise MetaError(f"{_type_of(variable.aval)} is too large to compile")

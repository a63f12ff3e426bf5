"""The sizes that a step's one unbound dim can take."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax

from ..._meta.errors import MetaError
from ..._meta.flat import FlatTree
from ..._meta.placement import identity_of
from ..._meta.shapes import as_bindings, format_shape, ranked, static
from ..._meta.tensor import TensorMeta, known_dtype
from ..._meta.transforms import bound, names_in

# No two sizes that a sharding divides are further apart than this.
_WIDEST_GAP = 2**14


@dataclasses.dataclass(frozen=True)
class OpenDim:
    """A name, and the arguments that have it. Its sizes are multiples of `unit`."""

    name: str
    arguments: FlatTree
    unit: int = 1

    def bind(self, size: int) -> FlatTree:
        bindings = as_bindings({self.name: size}, {self.name})
        return self.arguments.transform(lambda meta: bound(meta, bindings))

    def above(self, size: int) -> int:
        """The smallest allowed size that is larger than `size`."""
        start = (size // self.unit + 1) * self.unit
        found = self._first_allowed(range(start, start + _WIDEST_GAP * self.unit, self.unit))
        if found is None:
            metas = ", ".join(sorted(map(str, self._metas)))
            raise MetaError(
                f"no size of {self.name} from {size + 1:,} to {size + _WIDEST_GAP:,} suits the "
                f"shapes and shardings of all of {metas}; change a dim or a sharding"
            )
        return found

    def at_most(self, size: int) -> int:
        """The largest allowed size up to `size`, or 0."""
        start = size // self.unit * self.unit
        stop = max(0, start - _WIDEST_GAP * self.unit)
        return self._first_allowed(range(start, stop, -self.unit)) or 0

    def _first_allowed(self, sizes: Iterable[int]) -> int | None:
        return next(filter(self.allows, sizes), None)

    def allows(self, size: int) -> bool:
        """Whether each tensor keeps its sharding at this size, and the dim empties none."""
        bindings = as_bindings({self.name: size}, {self.name})
        for meta in self._metas:
            try:
                sized = bound(meta, bindings)
            except MetaError:
                return False
            if static(sized.shape).count(0) > (meta.shape or ()).count(0):
                return False
            # With `uneven="replicate"`, binding drops a split that does not divide.
            was, now = meta.sharding, sized.sharding
            if was is not None and now is not None and identity_of(was) != identity_of(now):
                return False
        return True

    @functools.cached_property
    def _metas(self) -> list[TensorMeta]:
        return [meta for meta in set(self.arguments.metas) if names_in(meta)]


def open_dim_of(arguments: FlatTree) -> OpenDim | None:
    """The arguments' one named dim, if they have one. Any other open dim is refused."""
    names = sorted(arguments.dim_names())
    if len(names) > 1:
        raise MetaError(
            f"one dim may be left unbound, found {', '.join(names)}; "
            f"bind the others, as in .bind({names[-1]}=...)"
        )

    arguments.each(lambda _, meta: _require_named_or_sized(meta))
    return OpenDim(names[0], arguments) if names else None


def _require_named_or_sized(meta: TensorMeta) -> None:
    known_dtype(meta)
    shape = ranked(meta.shape)
    if None in shape:
        raise MetaError(
            f"axis {shape.index(None)} of {format_shape(shape)} is unknown; "
            "state it with .replace(shape=...)"
        )


def as_the_step_takes(dim: OpenDim, lower: Callable[[int], object]) -> tuple[OpenDim, int]:
    """`dim` in the multiples for which `lower` succeeds, and the smallest size that was found.

    The metas do not tell of a jitted step's own shardings, of a `shard_map` or of microbatches, and
    JAX has no call that does. So where the smallest size fails, likely multiples of it are tried.
    """
    smallest = dim.above(0)
    errors: dict[int, Exception] = {}

    def works(size: int) -> bool:
        if not dim.allows(size):
            return False
        try:
            lower(size)
        except Exception as error:
            errors[size] = error
        return size not in errors

    if works(smallest):
        return dim, smallest
    for size in _likely_sizes(smallest):
        if works(size):
            # It may only have been the first that is large enough, and no unit.
            divisors = (unit for unit in range(1, size) if size % unit == 0)
            unit = next((unit for unit in divisors if works(size + unit)), size)
            dim = dataclasses.replace(dim, unit=unit)
            while size > unit and works(size - unit):
                size -= unit
            return dim, size
    # The error at a size that the devices divide is the least likely to be about the size.
    telling = smallest * jax.device_count()
    if telling not in errors:
        telling = smallest
    errors[telling].add_note(
        f"step_memory traced the step with {dim.name}={telling}, and with other likely sizes. If "
        f'it takes only some multiples, such as those of 100, write the dim as "100*{dim.name}".'
    )
    raise errors[telling]


def _likely_sizes(smallest: int) -> list[int]:
    factors = {*range(2, 9), *(2**power for power in range(4, 11))}
    factors.update(jax.device_count() * factor for factor in range(1, 9))
    return [smallest * factor for factor in sorted(factors - {1})]

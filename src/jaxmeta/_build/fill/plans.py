"""Plans: all that can be worked out for a list of targets before the fill value is known."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import NamedSharding, PartitionSpec

from ..._meta.dtypes import traits
from ..._meta.errors import MetaError, located
from ..._meta.placement import is_offloaded, platform_of
from ..._meta.settings import default_device, is_tracing, needs_own_settings, own_settings
from ..._meta.tensor import TensorMeta
from ..casting import scalar_caster
from ..placing import Target, place
from .programs import batches, host_views, over_tracers, program
from .seeds import ScalarSeed, plain_seed, real_seed, seed_dtype

# On the CPU, each shape that XLA broadcasts to costs 10 ms or more of code generation, and a copy
# costs none. So small arrays are copied from a template made on the host.
MAX_TEMPLATE_BYTES = 2**18
MAX_TEMPLATE_BYTES_PER_PLAN = 2**23
_BYTES_PER_LEAF = 256  # what a plan and its key hold for each leaf, rounded up

PathOf = Callable[[int], str]


class Step(NamedTuple):
    """One call that makes the arrays at `positions`. Seeds go by their first tensor's position."""

    make: Callable[..., Sequence[Any]]
    seeds: Sequence[int]
    positions: Sequence[int]
    takes_old: bool


class Plan:
    """Fills an array for each target with one value. A `None` target gives `None`.

    `encoded` has the metas of the tensors whose stored values are not the value itself, and
    `reused` the positions at which `run` is given an old array to write over. A plan `for_scalars`
    is run many times, outside any trace; if it `is_constant`, with the same value each time.
    """

    def __init__(
        self,
        targets: Sequence[Target | None],
        *,
        in_tree: bool,
        encoded: Mapping[int, TensorMeta],
        reused: Collection[int] = (),
        for_scalars: bool,
        is_constant: bool,
    ) -> None:
        self.nbytes = _BYTES_PER_LEAF * len(targets)
        self._in_tree, self._for_scalars = in_tree, for_scalars
        self._is_constant, self._is_traced = is_constant and for_scalars, is_tracing()
        self._template_bytes = 0
        self._casts: dict[int, Callable[[Any], Any]] = {}
        self._steps: list[Step] = []
        self._unplaced: list[tuple[int, Target]] = []
        self._kept: dict[int, Any] = {}
        self._witness: Any = None
        self._needs_own_settings = needs_own_settings()

        # An encoded tensor has a seed of its own, and a program that others of its type share.
        groups: dict[Any, dict[Target, list[int]]] = collections.defaultdict(dict)
        for position, target in enumerate(targets):
            if target is not None:
                group = groups[position in reused, position if position in encoded else None]
                group.setdefault(target, []).append(position)
        for (is_reused, position), positions_of in groups.items():
            self._add(positions_of, encoded.get(position), is_reused=is_reused)
        # So that an error names the first tensor that refuses the value.
        self._casts = dict(sorted(self._casts.items()))

        made = [position for step in self._steps for position in step.positions]
        places = {position: place for place, position in enumerate(made)}
        # The last output is a `None`, which also keeps `itemgetter` giving a tuple.
        self._arrange = operator.itemgetter(
            *(places.get(i, -1) for i in range(len(targets))), -1, -1
        )
        # The commonest plan is one program whose outputs are in order and in place already.
        is_direct = len(self._steps) == 1 and made == list(range(len(targets)))
        self._only = self._steps[0].make if is_direct and not (reused or self._unplaced) else None

    def run(self, value: Any, path_of: PathOf, old: Sequence[Any] = ()) -> Sequence[Any]:
        """The arrays. A bad value is refused before any of `old` is donated."""
        if self._needs_own_settings:
            with own_settings():
                return self._make(self._cast(value, path_of), old)
        if self._only is not None:
            return self._only(*self._cast(value, path_of).values())
        return self._make(self._cast(value, path_of), old)

    def _cast(self, value: Any, path_of: PathOf) -> dict[int, Any]:
        # People free memory by deleting all of `jax.live_arrays()`.
        if self._kept and not self._witness.is_deleted():
            return self._kept
        seeds = {}
        for position, cast in self._casts.items():
            try:
                seeds[position] = cast(value)
            except MetaError as error:
                raise located(path_of(position), error) from None
        if self._is_constant:
            for witness in (seed for seed in seeds.values() if hasattr(seed, "is_deleted")):
                self._witness, self._kept = witness, seeds
        return seeds

    def _make(self, seeds: dict[int, Any], old: Sequence[Any]) -> Sequence[Any]:
        made: list[Any] = []
        for make, numbers, positions, takes_old in self._steps:
            arguments = [seeds[number] for number in numbers]
            made += (
                make(*arguments, *[old[i] for i in positions]) if takes_old else make(*arguments)
            )
        arrays = list(self._arrange((*made, None))[:-2])
        for position, target in self._unplaced:
            arrays[position] = place(arrays[position], target, copy=True)
        return arrays

    def _add(
        self, positions_of: dict[Target, list[int]], meta: TensorMeta | None, *, is_reused: bool
    ) -> None:
        compiled, seed_shardings = {}, {}
        for target, positions in positions_of.items():
            first = positions[0]
            cast = plain_seed if meta is None else functools.partial(real_seed, meta)
            self._casts[first] = functools.partial(cast, target, in_tree=self._in_tree)
            if is_reused and self._is_traced:
                make = functools.partial(over_tracers, target)
                self._steps.append(Step(make, [first], positions, takes_old=True))
                continue
            # A program's outputs are born in place, unless that is in the host's memory.
            is_born_in_place = target.library == "jax" and not is_offloaded(target.sharding)
            if not is_born_in_place or target.varying:
                self._unplaced += [(position, target) for position in positions]
            if is_born_in_place or (target.library == "jax" and self._is_traced):
                compiled[target] = positions
                if self._for_scalars:
                    seed = self._scalar_seed(target)
                    self._casts[first] = seed.caster(is_kept=self._is_constant)
                    seed_shardings[target] = seed.sharding
            else:
                make = functools.partial(host_views, target, len(positions))
                self._steps.append(Step(make, [first], positions, takes_old=False))
        for counts, places in batches(compiled):
            stated = tuple(seed_shardings[t] for t, _ in counts) if self._for_scalars else None
            seeds = [compiled[target][0] for target, _ in counts]
            self._steps.append(Step(program(counts, stated, is_reused), seeds, places, is_reused))

    def _scalar_seed(self, target: Target) -> ScalarSeed:
        sharding, dtype = target.sharding, seed_dtype(target.dtype)
        nbytes = math.prod(target.shape) * dtype.itemsize
        held = nbytes * (len(sharding.addressable_devices) if sharding else 1)
        is_template = (
            (platform_of(sharding) or default_device().platform) == "cpu"
            # Keys are always zero, and their program ignores the seed.
            and traits(target.dtype).kind != "key"
            and 0 < nbytes <= MAX_TEMPLATE_BYTES
            and self._template_bytes + held <= MAX_TEMPLATE_BYTES_PER_PLAN
        )
        self._template_bytes += held * is_template
        self.nbytes += held * is_template
        if isinstance(sharding, NamedSharding) and not is_template:
            sharding = NamedSharding(sharding.mesh, PartitionSpec())
        return ScalarSeed(
            scalar_caster(dtype), dtype, target.shape if is_template else (), sharding
        )

"""Plans: all that can be worked out for a list of targets before the fill value is known."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from ..._meta.dtypes import traits
from ..._meta.errors import MetaError, located
from ..._meta.placement import is_offloaded, platform_of
from ..._meta.settings import default_device, is_tracing, needs_own_settings, own_settings
from ..._meta.tensor import TensorMeta
from ..casting import scalar_caster
from ..placing import BuiltArray, Target, place
from .programs import batches, fill_on_host, fill_tracers, program
from .seeds import ScalarSeeder, Seed, plain_seed, real_seed, seed_dtype

# On the CPU, each shape that XLA broadcasts to costs 10 ms or more of code generation, and a copy
# costs none. So a small array is copied from a template: a seed of its full shape.
MAX_TEMPLATE_BYTES = 2**18
MAX_TEMPLATE_BYTES_PER_PLAN = 2**23
_BYTES_PER_LEAF = 256  # what a plan and its key hold for each leaf, rounded up

# A tensor's position is its index among the plan's targets. This gives its path, for an error.
PathOf: TypeAlias = Callable[[int], str]
# Tensors with equal targets share a seed, which is filed under the position of the first.
Seeds: TypeAlias = dict[int, Seed]


class FillStep(NamedTuple):
    """One call, `make(*seeds, *old_arrays)`, which gives the arrays for `positions`."""

    make: Callable[..., Sequence[BuiltArray]]
    seed_positions: Sequence[int]
    positions: Sequence[int]
    takes_old_arrays: bool


class FillPlan:
    """Makes an array for each target, all filled with one value. A `None` target gives `None`.

    Args:
        targets: The arrays to make.
        in_tree: Whether they are a tree's, whose fill value must be a scalar.
        encoded: By position, the metas whose stored values differ from the fill value.
        reused: The positions at which `run` is given an old array to write over.
        is_cached: Whether the plan is run many times, with scalars and outside any trace.
        is_constant: Whether the value is the same each time, so that the seeds can be kept too.
    """

    def __init__(
        self,
        targets: Sequence[Target | None],
        *,
        in_tree: bool,
        encoded: Mapping[int, TensorMeta],
        reused: Collection[int] = (),
        is_cached: bool,
        is_constant: bool,
    ) -> None:
        self._in_tree = in_tree
        self._is_cached = is_cached
        self._keeps_seeds = is_cached and is_constant
        self._is_traced = is_tracing()
        self._needs_own_settings = needs_own_settings()

        self._seeders: dict[int, Callable[[object], Seed]] = {}
        self._steps: list[FillStep] = []
        self._left_to_place: dict[int, Target] = {}
        self._template_bytes = 0
        for (is_reused, encoded_position), group in _groups(targets, encoded, reused).items():
            meta = None if encoded_position is None else encoded[encoded_position]
            self._add_steps(group, meta, is_reused=is_reused)
        # In order, so that an error names the first tensor that refuses the value.
        self._seeders = dict(sorted(self._seeders.items()))
        self.nbytes = _BYTES_PER_LEAF * len(targets) + self._template_bytes

        self._kept_seeds: Seeds = {}
        self._kept_on_device: jax.Array | None = None  # one of those, to see if they are deleted
        self._output_indices = _output_indices(self._steps, len(targets))
        # The commonest plan is one program whose outputs are in order and in place already.
        self._only_program = None
        is_in_order = self._output_indices == list(range(len(targets)))
        if len(self._steps) == 1 and is_in_order and not reused and not self._left_to_place:
            self._only_program = self._steps[0].make

    def run(
        self, value: object, path_of: PathOf, old: Sequence[object] = ()
    ) -> Sequence[BuiltArray | None]:
        """The arrays. A bad value is refused before any of `old` is donated."""
        if self._needs_own_settings:
            with own_settings():
                return self._make(self._seeds(value, path_of), old)
        if self._only_program is not None:
            return self._only_program(*self._seeds(value, path_of).values())
        return self._make(self._seeds(value, path_of), old)

    def _seeds(self, value: object, path_of: PathOf) -> Seeds:
        # People free memory by deleting all of `jax.live_arrays()`, which includes kept seeds.
        if self._kept_on_device is not None and not self._kept_on_device.is_deleted():
            return self._kept_seeds
        seeds = {}
        for position, seeder in self._seeders.items():
            try:
                seeds[position] = seeder(value)
            except MetaError as error:
                raise located(path_of(position), error) from None
        if self._keeps_seeds:
            self._kept_seeds = seeds
            for seed in seeds.values():
                if isinstance(seed, jax.Array):
                    self._kept_on_device = seed
        return seeds

    def _make(self, seeds: Seeds, old: Sequence[object]) -> Sequence[BuiltArray | None]:
        outputs: list[BuiltArray | None] = []
        for step in self._steps:
            arguments: list[object] = [seeds[position] for position in step.seed_positions]
            if step.takes_old_arrays:
                arguments += [old[position] for position in step.positions]
            outputs += step.make(*arguments)
        outputs.append(None)  # for the tensors that are skipped
        arrays = [outputs[index] for index in self._output_indices]
        for position, target in self._left_to_place.items():
            arrays[position] = place(arrays[position], target, copy=True)
        return arrays

    def _add_steps(
        self, group: dict[Target, list[int]], encoded_meta: TensorMeta | None, *, is_reused: bool
    ) -> None:
        to_compile = {}
        for target, positions in group.items():
            first = positions[0]
            if encoded_meta is None:
                seeder = functools.partial(plain_seed, target, in_tree=self._in_tree)
            else:
                seeder = functools.partial(real_seed, encoded_meta, target, in_tree=self._in_tree)
            self._seeders[first] = seeder

            if is_reused and self._is_traced:
                over_old = functools.partial(fill_tracers, target)
                self._steps.append(FillStep(over_old, [first], positions, takes_old_arrays=True))
                continue
            # A program makes its outputs in their shards, but not in the host's memory.
            is_made_in_place = target.library == "jax" and not is_offloaded(target.sharding)
            if not is_made_in_place or target.varying:
                self._left_to_place.update(dict.fromkeys(positions, target))
            if is_made_in_place or (target.library == "jax" and self._is_traced):
                to_compile[target] = positions
            else:
                on_host = functools.partial(fill_on_host, target, len(positions))
                self._steps.append(FillStep(on_host, [first], positions, takes_old_arrays=False))
        self._add_programs(to_compile, is_reused=is_reused)

    def _add_programs(self, group: dict[Target, list[int]], *, is_reused: bool) -> None:
        seed_shardings: dict[Target, Sharding | None] = {}
        if self._is_cached:
            for target, positions in group.items():
                seeder = self._scalar_seeder(target)
                self._seeders[positions[0]] = seeder.quickest(is_kept=self._keeps_seeds)
                seed_shardings[target] = seeder.sharding
        for batch in batches(group):
            targets = [target for target, _ in batch.counts]
            shardings = None
            if self._is_cached:
                shardings = tuple(seed_shardings[target] for target in targets)
            make = program(batch.counts, shardings, is_reused)
            seed_positions = [group[target][0] for target in targets]
            self._steps.append(FillStep(make, seed_positions, batch.positions, is_reused))

    def _scalar_seeder(self, target: Target) -> ScalarSeeder:
        sharding, dtype = target.sharding, seed_dtype(target.dtype)
        nbytes = math.prod(target.shape) * dtype.itemsize
        device_count = 1 if sharding is None else len(sharding.addressable_devices)
        uses_template = (
            (platform_of(sharding) or default_device().platform) == "cpu"
            # Keys are always zero, and their program ignores the seed.
            and traits(target.dtype).kind != "key"
            and 0 < nbytes <= MAX_TEMPLATE_BYTES
            and self._template_bytes + nbytes * device_count <= MAX_TEMPLATE_BYTES_PER_PLAN
        )
        if uses_template:
            self._template_bytes += nbytes * device_count
            return ScalarSeeder(scalar_caster(dtype), dtype, target.shape, sharding)
        if isinstance(sharding, NamedSharding):
            sharding = NamedSharding(sharding.mesh, PartitionSpec())
        return ScalarSeeder(scalar_caster(dtype), dtype, (), sharding)


def _groups(
    targets: Sequence[Target | None], encoded: Collection[int], reused: Collection[int]
) -> dict[tuple[bool, int | None], dict[Target, list[int]]]:
    """The tensors that can be made in one call, each group as the positions of its targets.

    A group's key is whether its arrays are reused, and the position of its encoded tensor. Such a
    tensor has scales of its own, so it is alone in its group.
    """
    groups: dict[tuple[bool, int | None], dict[Target, list[int]]] = collections.defaultdict(dict)
    for position, target in enumerate(targets):
        if target is not None:
            encoded_position = position if position in encoded else None
            group = groups[position in reused, encoded_position]
            group.setdefault(target, []).append(position)
    return groups


def _output_indices(steps: Sequence[FillStep], count: int) -> list[int]:
    """For each position, the index of its array among all the steps' outputs, or else -1."""
    indices = [-1] * count
    next_index = 0
    for step in steps:
        for position in step.positions:
            indices[position] = next_index
            next_index += 1
    return indices

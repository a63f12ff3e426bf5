"""Plans: all that can be worked out once for a list of array types, leaving a call one dispatch."""

import collections
import math
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from .._meta.arrays import ArraySpec
from .._meta.dtypes import traits
from .._meta.placement import platform_of
from .host import fill_on_host, needs_no_program
from .programs import batches, own_settings, program
from .targets import default_device
from .values import scalar_caster

# On the CPU, each shape that XLA broadcasts to costs 10 ms or more of code generation, and a copy
# costs none. So small arrays are copied from a template made on the host.
MAX_TEMPLATE_BYTES = 2**18
MAX_TEMPLATE_BYTES_PER_PLAN = 2**23

MAX_PLANS = 512
MAX_CACHED_BYTES = 2**26
_BYTES_PER_LEAF = 256  # what a plan and its key hold for each leaf, rounded up


class Seed(NamedTuple):
    """How one argument of a program is made from the fill value."""

    cast: Callable[[Any], Any]
    dtype: Any
    shape: tuple[int, ...]
    sharding: Sharding | None

    def on_host(self, value: Any) -> Any:
        """One device's part."""
        if not self.shape:
            return self.cast(value)
        shape = self.sharding.shard_shape(self.shape) if self.sharding else self.shape
        part = np.empty(shape, self.dtype)
        part.fill(self.cast(value))
        return part

    def on_device(self, value: Any) -> Any:
        part = np.asarray(self.on_host(value))
        if self.sharding is None:
            return jax.device_put(part)
        return jax.make_array_from_callback(self.shape, self.sharding, lambda _: part, self.dtype)

    def for_one_call(self, value: Any) -> Any:
        # `jit` takes an array from the host faster than `device_put` does. On a mesh, though, it
        # would have another type than a kept seed, and compile again.
        is_on_mesh = isinstance(self.sharding, NamedSharding)
        return self.on_device(value) if is_on_mesh else self.on_host(value)


class Call(NamedTuple):
    program: Any
    seeds: list[int]
    positions: tuple[int, ...]
    device: Any


class Plan:
    """Makes arrays of the given types, all filled with one value. A `None` type gives `None`.

    With a `constant`, which is the value of every call, the seeds stay on their devices.
    """

    def __init__(
        self,
        specs: Sequence[ArraySpec | None],
        *,
        constant: int | None = None,
        donate: bool = False,
    ) -> None:
        self.constant, self.donate = constant, donate
        wanted = {position: spec for position, spec in enumerate(specs) if spec is not None}
        on_host = {spec for spec in set(wanted.values()) if needs_no_program(spec)}
        self.on_host = {position: spec for position, spec in wanted.items() if spec in on_host}
        compiled = {position: spec for position, spec in wanted.items() if spec not in on_host}

        seeds, template_bytes = _choose_seeds(list(dict.fromkeys(compiled.values())))
        self.seeds = list(seeds.values())
        self.kept: list[Any] = []
        self.nbytes = template_bytes + _BYTES_PER_LEAF * len(specs)
        numbers = {spec: number for number, spec in enumerate(seeds)}
        self.calls = [
            Call(
                program(counts, tuple(seeds[spec].sharding for spec, _ in counts), donate=donate),
                [numbers[spec] for spec, _ in counts],
                positions,
                counts[0][0].sharding,
            )
            for counts, positions in batches(compiled)
        ]

        made = [position for call in self.calls for position in call.positions] + list(self.on_host)
        places = {position: place for place, position in enumerate(made)}
        # The last output is a `None`, which also keeps `itemgetter` giving a tuple.
        self.arrange = operator.itemgetter(*(places.get(i, -1) for i in range(len(specs))), -1, -1)
        # The commonest plan is one program whose outputs are in order already.
        self.only = (
            self.calls[0].program
            if len(self.calls) == 1
            and made == list(range(len(specs)))
            and not self.on_host
            and not donate
            else None
        )
        self.is_guarded = (
            jax.config.jax_disable_jit
            or not jax.sharding.get_abstract_mesh().empty
            or any(isinstance(call.device, jax.Device) for call in self.calls)
        )

    def run(self, value: Any, old: Sequence[Any] = ()) -> Sequence[Any]:
        """The arrays. A bad value is refused before any of `old` is donated."""
        if self.is_guarded:
            with own_settings():
                return self._run(value, old)
        if self.only is None:
            return self._run(value, old)
        kept = self.kept
        arrays: Sequence[Any] = self.only(
            *(kept if kept and not kept[0].is_deleted() else self._seeds(value))
        )
        return arrays

    def _seeds(self, value: Any) -> list[Any]:
        if self.constant is None:
            return [seed.for_one_call(value) for seed in self.seeds]
        # People free memory by deleting all of `jax.live_arrays()`.
        if not self.kept or self.kept[0].is_deleted():
            self.kept = [seed.on_device(value) for seed in self.seeds]
        return self.kept

    def _run(self, value: Any, old: Sequence[Any]) -> Sequence[Any]:
        seeds = self._seeds(value)
        from_host = (
            [fill_on_host(spec, value) for spec in self.on_host.values()] if self.on_host else ()
        )
        arrays = []
        for function, numbers, positions, device in self.calls:
            arguments = [seeds[number] for number in numbers]
            if self.donate:
                arguments += [old[position] for position in positions]
            if self.is_guarded:
                with own_settings(device):
                    arrays += function(*arguments)
            else:
                arrays += function(*arguments)
        arranged: Sequence[Any] = self.arrange((*arrays, *from_host, None))
        return arranged[:-2]


def _choose_seeds(specs: list[ArraySpec]) -> tuple[dict[ArraySpec, Seed], int]:
    """Each type's seed, and the bytes of the templates among them."""
    seeds, total = {}, 0
    default_platform = default_device().platform
    for spec in specs:
        sharding = spec.sharding if isinstance(spec.sharding, Sharding) else None
        is_key = traits(spec.dtype).kind == "key"
        # Keys are always zero, and their program ignores the seed.
        dtype = np.dtype(np.uint32) if is_key else spec.dtype
        nbytes = math.prod(spec.shape) * dtype.itemsize
        copies = len(sharding.addressable_devices) if sharding else 1
        is_template = (
            (platform_of(sharding) or default_platform) == "cpu"
            and not is_key
            and 0 < nbytes <= MAX_TEMPLATE_BYTES
            and total + nbytes * copies <= MAX_TEMPLATE_BYTES_PER_PLAN
        )
        total += nbytes * copies * is_template
        if isinstance(sharding, NamedSharding) and not is_template:
            sharding = NamedSharding(sharding.mesh, PartitionSpec())
        seeds[spec] = Seed(scalar_caster(dtype), dtype, spec.shape if is_template else (), sharding)
    return seeds, total


class PlanCache:
    """The latest plans, bounded in number and in bytes."""

    def __init__(self) -> None:
        self._plans: collections.OrderedDict[Hashable, Plan] = collections.OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = 0
        self.get = self._plans.get

    def __len__(self) -> int:
        return len(self._plans)

    def add(self, key: Hashable, plan: Plan) -> Plan:
        with self._lock:
            if key not in self._plans and plan.nbytes <= MAX_CACHED_BYTES:
                self._plans[key] = plan
                self.nbytes += plan.nbytes
            while len(self._plans) > MAX_PLANS or self.nbytes > MAX_CACHED_BYTES:
                self.nbytes -= self._plans.popitem(last=False)[1].nbytes
        return plan


PLANS = PlanCache()


def settings() -> tuple[Any, ...]:
    """The ambient state that a plan depends on."""
    config: Any = jax.config
    mesh = jax.sharding.get_mesh() if jax.sharding.get_abstract_mesh().axis_names else None
    return config.jax_enable_x64, config.jax_default_device, config.jax_disable_jit, mesh

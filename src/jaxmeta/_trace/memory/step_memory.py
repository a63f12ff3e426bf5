"""`step_memory`: the bytes that a step needs on each device."""

import math
import numbers
from collections.abc import Callable

import jax

from ..._build.memory import device_memory
from ..._meta.errors import MetaError, format_bytes
from ..._meta.placement import is_offloaded
from ..._meta.types import PyTree
from ..._port.moving.progress import require_progress
from ..arguments import flat_arguments
from .figures import CompiledFigures, OverCapacityError, compile_figures
from .liveness import alive_at_peak
from .lowering import LoweredStep, lower_step, require_devices
from .progress import SearchProgress
from .report import FrozenSizes, MemoryDetails, StepMemory, with_details
from .search import largest_size
from .sizes import OpenDim, as_the_step_takes, open_dim_of


def step_memory(
    step: Callable[..., object],
    /,
    *args: PyTree,
    limit: float | None = None,
    progress: bool | None = None,
) -> StepMemory:
    """The memory that a step needs on each device, from the compiler. Nothing is allocated.

    Args:
        step: A function that JAX can trace. If it is jitted, by JAX, NNX or Equinox, its donation,
            shardings and static arguments count.
        args: Its arguments, as metas or arrays. Other objects pass as they are. One named dim may
            be left unbound, and its largest size that fits is then searched for.
        limit: The bytes that a device has. The default is the device's own figure, if it has one.
        progress: Whether to show each compile of a search. By default a long one does, on a
            terminal.

    Returns:
        A `StepMemory`. After a search, it is for the largest size that fits, or else the smallest.

    Raises:
        MetaError: Several dims are unbound, a search has no limit, the mesh is an `AbstractMesh`,
            or the compiler refuses even the smallest size for lack of memory.

    >>> rows = jm.TensorMeta(("batch", 256), "float32")
    >>> memory = jm.step_memory(jnp.sin, rows, limit=2**20)
    >>> memory.sizes, memory.nbytes
    ({'batch': 512}, 1048576)
    """
    if not callable(step):
        raise TypeError(f"step is a function, found {type(step).__name__}")
    require_progress(progress)
    limit = _as_limit(limit)
    arguments = flat_arguments(args)
    require_devices(arguments)
    dim = open_dim_of(arguments)
    try:
        if dim is not None:
            return _SizeSearch(step, dim, limit, SearchProgress(progress)).run()
        lowered = lower_step(step, arguments)
        figures = compile_figures(lowered)
    except OverCapacityError as error:
        raise MetaError(
            f"the step does not fit its device, so the compiler gives no figures; it says: {error}"
        ) from None
    return _result(lowered, figures, limit or _own_limit(figures), {})


def _as_limit(limit: float | None) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise TypeError(f"limit is a number of bytes, such as 80 * 10**9, found {limit!r}")
    if not 1 <= float(limit) < math.inf:
        raise MetaError(f"limit is a number of bytes, 1 or more, found {limit!r}")
    return int(limit)


def _own_limit(figures: CompiledFigures) -> int | None:
    return min(filter(None, map(device_memory, figures.devices)), default=None)


class _SizeSearch:
    """Compiles the step at the sizes that `largest_size` asks for, and keeps what came of each."""

    def __init__(
        self, step: Callable[..., object], dim: OpenDim, limit: int | None, progress: SearchProgress
    ) -> None:
        self._step = step
        self._dim = dim
        self._limit = limit
        self._progress = progress
        self._lowered: dict[int, LoweredStep] = {}
        self._figures: dict[int, CompiledFigures] = {}
        self._failures: dict[int, Exception] = {}

    def run(self) -> StepMemory:
        name = self._dim.name
        with self._progress.waiting_for("tracing"):
            sizes, smallest = as_the_step_takes(self._dim, self._lower)
        if self._measure(smallest) is None:
            raise self._failures[smallest]
        limit = self._limit = self._limit or _own_limit(self._figures[smallest])
        if limit is None:
            raise MetaError(
                f"{name} is unbound, and the device states no limit to fit it to; pass the bytes "
                f"of a device, as in limit=80 * 10**9, or call .bind({name}=...)"
            )
        size = largest_size(self._measure, sizes, smallest, limit)
        following = sizes.above(size)
        failure = self._failures.get(following)
        fits = self._figures[size].nbytes <= limit
        if fits and failure is not None and not isinstance(failure, OverCapacityError):
            raise MetaError(
                f"{name}={size} fits, and with {name}={following} the step fails, though not for "
                f"lack of memory. If {size} is its largest, call .bind({name}={size}). If it takes "
                f'only some multiples, such as those of 4, write the dim as "4*{name}". '
                f"{type(failure).__name__}: {failure}"
            ) from failure
        return _result(
            self._lowered[size],
            self._figures[size],
            limit,
            {name: size},
            following,
            self._figures.get(following),
        )

    def _lower(self, size: int) -> LoweredStep:
        if size not in self._lowered:
            self._lowered[size] = lower_step(self._step, self._dim.bind(size))
        return self._lowered[size]

    def _measure(self, size: int) -> int | None:
        if size in self._figures:
            return self._figures[size].nbytes
        label = f"{self._dim.name}={size}"
        try:
            with self._progress.waiting_for(f"compiling {label}"):
                self._figures[size] = compile_figures(self._lower(size))
        except Exception as error:
            # A try may overshoot what the model takes, such as the length of its position table.
            # That matters only if the search ends next to it.
            self._failures[size] = error
            self._progress.tell(f"{label} does not compile")
            return None
        nbytes = self._figures[size].nbytes
        verdict = ""
        if self._limit is not None:
            verdict = ", which fits" if nbytes <= self._limit else ", which does not fit"
        self._progress.tell(f"{label} needs {format_bytes(nbytes)}{verdict}")
        return nbytes


def _result(
    step: LoweredStep,
    figures: CompiledFigures,
    limit: int | None,
    sizes: dict[str, int],
    next_size: int | None = None,
    next_figures: CompiledFigures | None = None,
) -> StepMemory:
    device = figures.devices[0]
    memory = StepMemory(
        figures.arguments,
        figures.outputs,
        figures.donated,
        figures.temporaries,
        limit,
        FrozenSizes(sizes),
        device.platform,
    )
    donated = [argument.donated for argument in jax.tree.leaves(step.lowered.args_info)]
    details = MemoryDetails(
        device_count=len(figures.devices),
        device_kind=device.device_kind,
        has_auto_axes=figures.has_auto_axes,
        has_offloaded=any(is_offloaded(meta.sharding) for meta in step.arguments.metas),
        unread=figures.unread,
        constants=sum(getattr(constant, "nbytes", 0) for constant in step.body.consts),
        next_size=next_size,
        next_nbytes=None if next_figures is None else next_figures.nbytes,
        values=tuple(alive_at_peak(step.body.jaxpr, donated)),
    )
    return with_details(memory, details)

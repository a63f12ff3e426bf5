"""`StepMemory`: what `step_memory` gives, and how it prints."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ..._meta.errors import format_bytes
from ..._show.table import SummaryTable
from .liveness import LiveValues

if TYPE_CHECKING:
    from rich.text import Text

_MOST_ROWS = 8
_WIDEST_SOURCE = 56
_NOTABLE_BYTES = 2**20


class FrozenSizes(Mapping[str, int]):
    """Sizes by name, which cannot change. Unlike a `mappingproxy`, they hash and pickle."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = dict(sizes)

    def __getitem__(self, name: str) -> int:
        return self._sizes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __hash__(self) -> int:
        return hash(frozenset(self._sizes.items()))

    def __repr__(self) -> str:
        return repr(self._sizes)


@dataclasses.dataclass(frozen=True)
class MemoryDetails:
    """What a `StepMemory` only prints. `next_size` was seen not to fit."""

    device_count: int = 1
    device_kind: str = ""
    has_auto_axes: bool = False
    has_offloaded: bool = False
    unread: int = 0
    constants: int = 0
    next_size: int | None = None
    next_nbytes: int | None = None
    values: tuple[LiveValues, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class StepMemory:
    """What a step needs on each device, as `step_memory` gives it.

    `nbytes` is the peak: `arguments + outputs - donated + temporaries`. `fits` says whether that is
    within `limit`, and is `None` without one. It prints these, and the largest values at the peak.

    Args:
        arguments: The bytes of the step's arguments.
        outputs: The bytes of its results.
        donated: The part of `outputs` that reuses the memory of donated arguments.
        temporaries: The bytes of all else that it holds at once.
        limit: The bytes that a device has, if that is known.
        sizes: The size that the figures are for, by the name of the dim that was left unbound.
        platform: `"cpu"`, `"gpu"` or `"tpu"`: whose compiler gave the figures.

    >>> memory = jm.step_memory(jnp.sin, jm.TensorMeta((256,), "float32"), limit=2000)
    >>> memory.arguments, memory.outputs, memory.fits
    (1024, 1024, False)
    """

    arguments: int
    outputs: int
    donated: int
    temporaries: int
    limit: int | None
    sizes: Mapping[str, int]
    platform: str
    _details: MemoryDetails = dataclasses.field(default=MemoryDetails(), init=False, compare=False)

    @property
    def nbytes(self) -> int:
        return self.arguments + self.outputs - self.donated + self.temporaries

    @property
    def fits(self) -> bool | None:
        return None if self.limit is None else self.nbytes <= self.limit

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, _tables(self, self._details)))

    def __rich__(self) -> "Text":
        from rich.text import Text

        return Text(repr(self))


def with_details(memory: StepMemory, details: MemoryDetails) -> StepMemory:
    """Gives a new `StepMemory` what it only prints, which is no part of its constructor."""
    object.__setattr__(memory, "_details", details)
    return memory


def _tables(memory: StepMemory, details: MemoryDetails) -> list[SummaryTable]:
    parts = [("arguments", memory.arguments), ("outputs", memory.outputs)]
    if memory.donated:
        parts.append(("less donated", memory.donated))
    parts.append(("temporaries", memory.temporaries))
    totals = [("peak", memory.nbytes)]
    if memory.limit is not None:
        totals.append(("limit", memory.limit))
    sections = []
    for section in (parts, totals):
        sections.append([(label, format_bytes(nbytes)) for label, nbytes in section])
    notes = [_verdict(memory, details), _compiled_by(memory, details), *_cautions(memory, details)]
    header = (_format_sizes(memory.sizes), "per device")
    tables = [SummaryTable(header, sections, notes, numbers=1)]
    if details.values:
        tables.append(_values_table(details))
    return tables


def _format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _verdict(memory: StepMemory, details: MemoryDetails) -> str:
    if memory.limit is None:
        return "The device states no limit; pass limit= to see whether it fits."
    margin = format_bytes(abs(memory.limit - memory.nbytes))
    sizes = _format_sizes(memory.sizes)
    if not memory.fits:
        subject = f"Even {sizes}" if sizes else "It"
        return f"{subject} does not fit: it is {margin} over the limit."
    if details.next_size is None:
        return f"It fits, with {margin} to spare."
    following = _format_sizes(dict.fromkeys(memory.sizes, details.next_size))
    if details.next_nbytes is None:
        return f"{sizes} fits, and the compiler refuses {following} for lack of memory."
    excess = format_bytes(details.next_nbytes - memory.limit)
    return f"{sizes} fits, and {following} is {excess} over the limit."


def _compiled_by(memory: StepMemory, details: MemoryDetails) -> str:
    text = f"Compiled for {details.device_count} × {memory.platform}"
    if details.device_kind not in ("", memory.platform):
        text += f" ({details.device_kind})"
    if memory.platform == "cpu":
        return f"{text}. A GPU's or a TPU's temporaries will differ."
    return f"{text}."


def _cautions(memory: StepMemory, details: MemoryDetails) -> list[str]:
    cautions = []
    if details.has_offloaded and memory.platform == "cpu":
        cautions.append("A CPU is its own host, so what is offloaded counts here too.")
    if details.unread:
        cautions.append(f"The step does not read {format_bytes(details.unread)} of its arguments.")
    if details.constants >= _NOTABLE_BYTES:
        cautions.append(
            f"Not counted: {format_bytes(details.constants)} of arrays that the step closes over. "
            "Make them arguments."
        )
    return cautions


def _values_table(details: MemoryDetails) -> SummaryTable:
    rows = []
    for value in details.values[:_MOST_ROWS]:
        repeats = f"{value.repeats} × " if value.repeats > 1 else ""
        source = value.source
        if len(source) > _WIDEST_SOURCE:
            source = source[: _WIDEST_SOURCE - 1] + "…"
        rows.append((repeats + value.type, value.operation, source, format_bytes(value.nbytes)))
    rest = details.values[_MOST_ROWS:]
    if rest:
        count = sum(value.repeats for value in rest)
        rows.append((f"{count:,} more", "", "", format_bytes(sum(value.nbytes for value in rest))))
    notes = ["These are the values as traced. The compiler may fuse some away, and copy others."]
    if details.has_auto_axes:
        notes.append(
            "They are counted whole along Auto axes, where the compiler chooses the splits."
        )
    header = ("alive at the peak", "operation", "source", "bytes")
    return SummaryTable(header, [rows], notes, numbers=1)

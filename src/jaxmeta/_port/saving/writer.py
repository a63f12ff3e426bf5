"""Moving in the direction of saving: threads fill boxes side by side, and write them in turn."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

import numpy as np

from ..._meta.dtypes import traits
from ..._meta.host import HostArray, pack_bits
from ..._meta.processes import Team
from ..._meta.tensor import known_dtype
from ..moving.execute import Scratch
from ..moving.threads import Threads
from .exchange import collect_parts
from .filling import ModelPart, fill_box
from .layout import FileLayout
from .plan import SavePlan
from .schedule import Round, ShardKey, WriteJob


class WritableStream(Protocol):
    """A new file. `write` takes all that it is given, and keeps none of it after it returns."""

    def write(self, data: memoryview, /) -> object: ...


# Opens the file of this name. Leaving the context without an error finishes the file.
CreateFile: TypeAlias = Callable[[str], AbstractContextManager[WritableStream]]


class Writer:
    """A `Mover` that opens each of its files once, and writes it from start to end.

    A file is left open in `open_files` until the next one starts, and the caller closes the last.
    """

    label = "saving"

    def __init__(
        self, plan: SavePlan, team: Team, create: CreateFile, open_files: contextlib.ExitStack
    ) -> None:
        self._plan = plan
        self._team = team
        self._create = create
        self._open_files = open_files
        self._file: tuple[FileLayout, WritableStream] | None = None
        self._parts: Mapping[ShardKey, ModelPart] = {}
        self._turns = _Turns()
        # Elements of under 8 bits that wait for the next box to complete their byte.
        self._unpacked: HostArray = np.empty(0, np.uint8)

    def begin_wave(self, round: Round, threads: Threads) -> Iterable[tuple[int, WriteJob]]:
        needs = round.needs.get(self._team.own_process, {})
        values = collect_parts(round, self._plan, self._team, threads)
        self._parts = {key: ModelPart(part.box, values[key]) for key, part in needs.items()}
        self._turns = _Turns()
        return enumerate(round.jobs)

    def move(self, numbered_job: tuple[int, WriteJob], scratch: Scratch) -> int:
        number, job = numbered_job
        with self._turns.ending_all_on_error():
            values = fill_box(job.tensor, job.stored_box, self._parts, self._plan, scratch)
            if not self._turns.wait_for(number):
                return 0
            data = self._as_bytes(values, traits(known_dtype(job.tensor.meta)).bits)
            self._stream_of(job.file).write(memoryview(data.data))
            self._turns.pass_on()
        return data.size

    def end_wave(self) -> None:
        self._parts = {}

    def result(self) -> None:
        return

    def _as_bytes(self, values: HostArray, bits: int) -> HostArray:
        data = values.reshape(-1).view(np.uint8)
        if bits >= 8:
            return data
        data = np.concatenate([self._unpacked, data])
        count = data.size if data.size * bits % 8 == 0 else data.size - data.size % 8
        self._unpacked = data[count:]
        return pack_bits(data[:count], bits)

    def _stream_of(self, file: FileLayout) -> WritableStream:
        if self._file is None or self._file[0] is not file:
            self._open_files.close()
            stream = self._open_files.enter_context(self._create(file.name))
            stream.write(memoryview(file.header))
            self._file = file, stream
        return self._file[1]


class _Turns:
    """Lets threads go one at a time, in the order of their jobs' numbers."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next = 0
        self._has_failed = False

    def wait_for(self, number: int) -> bool:
        """False if the turn will never come, since another thread is raising an error."""
        with self._changed:
            self._changed.wait_for(lambda: self._next == number or self._has_failed)
            return not self._has_failed

    def pass_on(self) -> None:
        with self._changed:
            self._next += 1
            self._changed.notify_all()

    @contextlib.contextmanager
    def ending_all_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with self._changed:
                self._has_failed = True
                self._changed.notify_all()
            raise

"""The execute stage: a schedule's waves in turn, and each wave's jobs on several threads."""

import threading
from collections.abc import Iterable
from typing import Protocol, TypeVar

import numpy as np

from ..._meta.dtypes import DType
from ..._meta.host import HostArray
from ..._meta.placement import Box, shape_of, volume
from . import cutting
from .pages import in_own_pages
from .progress import ProgressBar
from .schedule import Schedule
from .threads import Threads

W_contra = TypeVar("W_contra", contravariant=True)
T_co = TypeVar("T_co", covariant=True)
W = TypeVar("W")
J = TypeVar("J")
T = TypeVar("T")


class Scratch(threading.local):
    """Memory for one stored box. Each thread sees its own.

    The many threads that wait for a store would hold too much, so theirs is not `kept`.
    """

    def __init__(self, *, kept: bool) -> None:
        self._is_kept = kept
        self._memory = np.empty(0, np.uint8)

    def array(self, box: Box, dtype: DType) -> HostArray:
        """An array for a box's values, which is valid until this thread asks for the next."""
        if not self._is_kept:
            return in_own_pages(shape_of(box), dtype)
        if volume(box) * dtype.itemsize > self._memory.size:
            self._memory = np.empty(cutting.MAX_BOX_BYTES, np.uint8)
        return np.ndarray(shape_of(box), dtype, self._memory)


class Mover(Protocol[W_contra, J, T_co]):
    """One direction of moving: from a source to the model's shards, or from those to files."""

    @property
    def label(self) -> str:
        """What a progress bar says."""

    def begin_wave(self, wave: W_contra, threads: Threads) -> Iterable[J]:
        """Gets the wave's memory on the host, and gives its jobs."""

    def move(self, job: J, scratch: Scratch) -> int:
        """Does one job, and gives the bytes that it moved. Several threads call this at once."""

    def end_wave(self) -> None:
        """Lets go of the wave's memory, once all of its jobs are done."""

    def result(self) -> T_co: ...


def execute(schedule: Schedule[W], mover: Mover[W, J, T], progress: bool | None) -> T:
    with (
        ProgressBar(mover.label, schedule.nbytes, progress) as bar,
        Threads(schedule.tensors) as threads,
    ):
        scratch = Scratch(kept=not threads.is_remote)
        for wave in schedule.waves:
            jobs = mover.begin_wave(wave, threads)
            threads.map(lambda job: bar.advance(mover.move(job, scratch)), jobs)
            mover.end_wave()
    return mover.result()

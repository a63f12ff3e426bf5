"""The execute stage: a schedule's waves in turn, and each wave's jobs on several threads."""

import functools
import threading
from collections.abc import Mapping
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from ..._meta.dtypes import DType
from ..._meta.host import HostArray
from ..._meta.placement import Box, shape_of, volume
from . import cutting
from .downloads import download_files
from .jobs import Job, jobs_in
from .progress import ProgressBar
from .schedule import ModelBox, Schedule, Wave
from .threads import Threads

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")

# The host's memory for each of a wave's boxes.
WaveValues: TypeAlias = Mapping[ModelBox, HostArray]


class Scratch(threading.local):
    """Memory for one stored box. Each thread sees its own."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def array(self, box: Box, dtype: DType) -> HostArray:
        """An array for a box's values, which is valid until this thread asks for the next."""
        if volume(box) * dtype.itemsize > self._memory.size:
            self._memory = np.empty(cutting.MAX_BOX_BYTES, np.uint8)
        return np.ndarray(shape_of(box), dtype, self._memory)


class Mover(Protocol[T_co]):
    """One direction of moving: from a source to the model's shards, or from those to files."""

    @property
    def label(self) -> str:
        """What a progress bar says."""

    def begin_wave(self, wave: Wave, threads: Threads) -> WaveValues:
        """Memory for the wave's boxes: empty if they are to be read, and else with their values."""

    def move(self, job: Job, values: WaveValues, scratch: Scratch) -> None:
        """Does one job. Several threads call this at once."""

    def end_wave(self, values: WaveValues) -> None:
        """Called once all of the wave's jobs are done."""

    def result(self) -> T_co: ...


def execute(schedule: Schedule, mover: Mover[T], progress: bool | None) -> T:
    # The hub draws bars of its own, which are done before this one appears.
    download_files(schedule)
    scratch = Scratch()

    def do(values: WaveValues, job: Job) -> None:
        mover.move(job, values, scratch)
        bar.advance(job.nbytes)

    with (
        ProgressBar(mover.label, schedule.nbytes, progress) as bar,
        Threads(schedule.match.tensors()) as threads,
    ):
        for wave in schedule.waves:
            values = mover.begin_wave(wave, threads)
            threads.map(functools.partial(do, values), jobs_in(wave))
            mover.end_wave(values)
            # The host must not hold this wave while it makes room for the next.
            del values
    return mover.result()

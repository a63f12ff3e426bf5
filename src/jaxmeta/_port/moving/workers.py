"""Threads that move chunks, the memory that they use, and a bar that shows how far they are."""

import concurrent.futures
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._meta.dtypes import DType
from ..._meta.host import HostArray
from . import chunks

MAX_THREADS = 16
# With `progress=None`, a bar appears once the work has taken this many seconds.
PATIENCE = 1.0

Job = Callable[[], int]  # it gives the bytes of the model that it has dealt with


class Workers:
    def __init__(self, pool: concurrent.futures.Executor, count: int, bar: "_Bar") -> None:
        self._pool, self._count, self.advance = pool, count, bar.advance
        self._local = threading.local()

    def scratch(self, shape: Sequence[int], dtype: DType) -> HostArray:
        """Room for a chunk, which is this thread's until it asks again."""
        if not hasattr(self._local, "memory"):
            self._local.memory = np.empty(chunks.CHUNK_BYTES, np.uint8)
        return np.ndarray(shape, dtype, self._local.memory)

    def run(self, jobs: Iterable[Job]) -> None:
        """Runs the jobs, which are drawn only as they are needed. The first failure stops them."""
        remaining, lock, stopped = iter(jobs), threading.Lock(), threading.Event()

        def work() -> None:
            try:
                while not stopped.is_set():
                    with lock:
                        job = next(remaining, None)
                    if job is None:
                        return
                    self.advance(job())
            except BaseException:
                stopped.set()
                raise

        others = [self._pool.submit(work) for _ in range(self._count - 1)]
        try:
            work()
        finally:
            concurrent.futures.wait(others)
        for other in others:
            other.result()


@contextlib.contextmanager
def working(
    label: str, nbytes: int, progress: bool | None, *, is_remote: bool = False
) -> Iterator[Workers]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Threads that wait for a store need no core.
    count = MAX_THREADS if is_remote else min(max(cores or 1, 2), MAX_THREADS)
    with (
        contextlib.closing(_Bar(label, nbytes, progress)) as bar,
        concurrent.futures.ThreadPoolExecutor(count, "jaxmeta") as pool,
    ):
        yield Workers(pool, count, bar)


def require_progress(progress: Any) -> None:
    if not isinstance(progress, bool | None):
        raise TypeError(f"progress is True, False or None, found {progress!r}")


class _Bar:
    def __init__(self, label: str, total: int, progress: bool | None) -> None:
        self._label, self._total, self._is_asked_for = label, total, bool(progress)
        self._due = time.monotonic() + {True: 0, None: PATIENCE, False: math.inf}[progress]
        self._lock, self._done = threading.Lock(), 0
        self._shown: Any = None

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            if time.monotonic() >= self._due:
                self._due = math.inf
                self._show()
            if self._shown is not None:
                self._shown.update(self._shown.task_ids[0], completed=self._done)

    def close(self) -> None:
        if self._shown is not None:
            self._shown.update(self._shown.task_ids[0], total=self._done)
            self._shown.stop()

    def _show(self) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        if self._is_asked_for or console.is_terminal or console.is_jupyter:
            self._shown = progress.Progress(
                self._label,
                progress.BarColumn(),
                progress.DownloadColumn(binary_units=True),
                progress.TimeRemainingColumn(),
                console=console,
                transient=not self._is_asked_for,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._shown.add_task(self._label, total=self._total, completed=self._done)
            self._shown.start()

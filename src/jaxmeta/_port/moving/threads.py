"""The threads that read and write stored tensors."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from ..._files.source import StoredTensor

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 16
# A thread that waits for a store needs no core.
REMOTE_THREADS = 48


class Threads:
    """A pool of as many threads as suit these tensors."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        self.is_remote = any(tensor.data and tensor.data.access.is_remote for tensor in tensors)
        cores = min(max(_count_cores(), 2), MAX_THREADS)
        self._count = REMOTE_THREADS if self.is_remote else cores
        self._pool = concurrent.futures.ThreadPoolExecutor(self._count, "jaxmeta")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The results in order. After a failure, the calls that have not started are dropped.

        Each thread takes the next item when it is free. A future for each item would cost more than
        moving a small tensor does. This thread only waits: Ctrl-C could stop it at any point of a
        call, and leave the others waiting for that call to end.
        """
        remaining = enumerate(items)
        results: dict[int, R] = {}
        lock, failed = threading.Lock(), threading.Event()

        def work() -> None:
            try:
                while not failed.is_set():
                    with lock:
                        taken = next(remaining, None)
                    if taken is None:
                        return
                    index, item = taken
                    results[index] = function(item)
            except BaseException:
                failed.set()
                raise

        try:
            for worker in [self._pool.submit(work) for _ in range(self._count)]:
                worker.result()
        except BaseException:
            failed.set()
            raise
        return [results[index] for index in range(len(results))]


def _count_cores() -> int:
    # A container or a scheduler may give this process only some of the machine's cores.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

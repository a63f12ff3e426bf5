"""The threads that read and write stored tensors."""

import concurrent.futures
import os
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from ..._files.source import StoredTensor

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 16


class Threads:
    """A pool of as many threads as suit these tensors."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        # A thread that waits for a store needs no core.
        is_remote = any(tensor.data and tensor.data.access.is_remote for tensor in tensors)
        count = MAX_THREADS if is_remote else min(max(_count_cores(), 2), MAX_THREADS)
        self._pool = concurrent.futures.ThreadPoolExecutor(count, "jaxmeta")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The results in order. After a failure, the calls that have not started are dropped."""
        futures = [self._pool.submit(function, item) for item in items]
        done, _ = concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION)
        if len(done) < len(futures):
            self._pool.shutdown(cancel_futures=True)
        # Calls start in order, so a failure comes before any call that was dropped.
        return [future.result() for future in futures]


def _count_cores() -> int:
    # A container or a scheduler may give this process only some of the machine's cores.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

"""The plans that are kept for repeat calls."""

import dataclasses
import itertools
import threading
from collections.abc import Hashable

from .plans import Plan

MAX_PLANS = 512
MAX_CACHED_BYTES = 2**26


@dataclasses.dataclass(slots=True)
class _Entry:
    plan: Plan
    last_used: int


class PlanCache:
    """The most recently used plans, bounded in number and in bytes."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()
        # Stamping an entry needs neither the lock nor a second hash of its key, as moving it would.
        self._clock = itertools.count()
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Plan | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_used = next(self._clock)
        return entry.plan

    def add(self, key: Hashable, plan: Plan) -> None:
        with self._lock:
            if key not in self._entries and plan.nbytes <= MAX_CACHED_BYTES:
                self._entries[key] = _Entry(plan, next(self._clock))
                self.nbytes += plan.nbytes
            while len(self._entries) > MAX_PLANS or self.nbytes > MAX_CACHED_BYTES:
                stalest, _ = min(self._entries.items(), key=lambda item: item[1].last_used)
                self.nbytes -= self._entries.pop(stalest).plan.nbytes

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0


PLANS = PlanCache()

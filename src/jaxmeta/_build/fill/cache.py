"""The plans that are kept for repeat calls."""

import collections
import threading
from collections.abc import Hashable

from .plans import FillPlan

MAX_PLANS = 512
MAX_CACHED_BYTES = 2**26


class PlanCache:
    """The most recently used plans, bounded in number and in bytes.

    `functools.lru_cache` bounds only the number, and 512 plans could hold 4 GiB of templates.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, FillPlan] = {}
        # Least recently used first. It goes by plan, so that a look-up hashes its long key once.
        self._keys: collections.OrderedDict[FillPlan, Hashable] = collections.OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, key: Hashable) -> FillPlan | None:
        try:
            plan = self._plans[key]
            self._keys.move_to_end(plan)
        except KeyError:  # It was never added, or another thread is just now dropping it.
            return None
        return plan

    def add(self, key: Hashable, plan: FillPlan) -> None:
        with self._lock:
            if key not in self._plans and plan.nbytes <= MAX_CACHED_BYTES:
                self._plans[key] = plan
                self._keys[plan] = key
                self.nbytes += plan.nbytes
            while len(self._plans) > MAX_PLANS or self.nbytes > MAX_CACHED_BYTES:
                oldest, oldest_key = self._keys.popitem(last=False)
                del self._plans[oldest_key]
                self.nbytes -= oldest.nbytes

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()
            self._keys.clear()
            self.nbytes = 0


PLANS = PlanCache()

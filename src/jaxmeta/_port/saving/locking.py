"""A lock for the few calls in which a save begins or commits, which needs only an exclusive create.

The system's own locks are not enough: a store has none, and gcsfuse has separate ones on each host.
"""

import contextlib
import errno
import os
import platform
import secrets
import time
from collections.abc import Iterator

from .sink import Sink

# A lock that stays the same for this long is a killed save's.
STALE_SECONDS = 10.0
POLL_SECONDS = 0.1


class ShortLock:
    """A file that names its holder. It can be taken any number of times, one after the other."""

    def __init__(self, sink: Sink, name: str) -> None:
        self._sink = sink
        self._name = name
        self._host = os.fsencode(f"{platform.node()}\n")
        self._holder = self._host + secrets.token_hex(8).encode()

    @contextlib.contextmanager
    def held(self, *, is_alone_on_host: bool) -> Iterator[None]:
        """If no other save can be running on this host, a lock from here is broken at once."""
        self._acquire(is_alone_on_host)
        try:
            yield
        finally:
            # One that stays behind is broken by the next save.
            with contextlib.suppress(OSError):
                if self._sink.read(self._name) in (self._holder, b""):
                    self._sink.remove(self._name)

    def _acquire(self, is_alone_on_host: bool) -> None:
        seen, since = None, time.monotonic()
        while not self._sink.put_new(self._name, self._holder):
            holder = self._sink.read(self._name)
            if holder == self._holder:
                return
            if holder != seen:
                seen, since = holder, time.monotonic()
            is_stale = time.monotonic() - since > STALE_SECONDS
            if holder is None and is_stale:
                raise OSError(errno.EEXIST, f"{self._name} can be neither made nor read")
            if is_stale or (is_alone_on_host and holder and holder.startswith(self._host)):
                self._sink.remove(self._name)
                seen, since = None, time.monotonic()
            else:
                time.sleep(POLL_SECONDS)

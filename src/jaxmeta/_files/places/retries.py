"""Repeating a request that a server was too busy for."""

import email.utils
import random
import time
from collections.abc import Callable
from typing import TypeVar

from ..._meta.errors import ReadError

T = TypeVar("T")

MAX_ATTEMPTS = 5
# For all the waits of one request together.
MAX_WAIT_SECONDS = 60
FIRST_WAIT_SECONDS = 0.25
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# The global generator is the user's, who may have seeded it.
_JITTER = random.SystemRandom()


class BusyError(ReadError):
    """A request failed, and may succeed later. `retry_after` is the header of that name."""

    def __init__(self, message: str, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def with_retries(request: Callable[[], T]) -> T:
    waited = 0.0
    for attempt in range(MAX_ATTEMPTS - 1):
        try:
            return request()
        except BusyError as error:
            # Threads that were turned away together should not all come back together.
            pause = FIRST_WAIT_SECONDS * 2**attempt * _JITTER.uniform(1, 1.5)
            pause = max(pause, _seconds_in(error.retry_after))
            if waited + pause > MAX_WAIT_SECONDS:
                raise BusyError(f"{error}, and it asks for a wait of {pause:,.0f} s") from None
        time.sleep(pause)
        waited += pause
    return request()


def _seconds_in(retry_after: str | None) -> float:
    """The header holds a number of seconds or a date."""
    if retry_after is None:
        return 0
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return 0

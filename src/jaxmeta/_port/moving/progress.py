"""A bar that shows how many bytes have been moved."""

import math
import threading
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

# With `progress=None`, a bar appears once the work has taken this many seconds.
PATIENCE = 1.0


def require_progress(progress: object) -> None:
    if not isinstance(progress, bool | None):
        raise TypeError(f"progress is True, False or None, found {progress!r}")


class ProgressBar:
    """`progress` is the user's argument: always, never, or only for long work on a terminal."""

    def __init__(self, label: str, total: int, progress: bool | None) -> None:
        self._label = label
        self._total = total
        self._is_asked_for = bool(progress)
        delays = {True: 0, None: PATIENCE, False: math.inf}
        self._appears_at = time.monotonic() + delays[progress]
        self._lock = threading.Lock()
        self._done = 0
        self._display: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._display is None:
            return
        if error_type is None:
            # Padding is counted in the total and is never moved, so the bar would stop short.
            self._display.update(self._display.task_ids[0], total=self._done)
        self._display.stop()

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            if time.monotonic() >= self._appears_at:
                self._appears_at = math.inf
                self._display = self._start_display()
            if self._display is not None:
                self._display.update(self._display.task_ids[0], completed=self._done)

    def _start_display(self) -> "Progress | None":
        from rich.console import Console

        console = Console(stderr=True)
        if not (self._is_asked_for or console.is_terminal or console.is_jupyter):
            return None
        from rich import progress

        display = progress.Progress(
            self._label,
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TimeRemainingColumn(),
            console=console,
            transient=not self._is_asked_for,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        display.add_task(self._label, total=self._total, completed=self._done)
        display.start()
        return display

"""Showing how a search goes, since each of its compiles may take minutes."""

import contextlib
import time
from collections.abc import Iterator

from ..._meta.errors import printable
from ..._port.moving import progress as bars


class SearchProgress:
    """`progress` is the user's argument: always, never, or only for long work on a terminal."""

    def __init__(self, progress: bool | None) -> None:
        from rich.console import Console

        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        is_watched = self._console.is_terminal or self._console.is_jupyter
        self._is_shown = is_watched if progress is None else progress
        self._lines_from = time.monotonic() + (0 if progress else bars.PATIENCE)

    @contextlib.contextmanager
    def waiting_for(self, work: str) -> Iterator[None]:
        """Shows a spinner, which leaves no trace."""
        from rich.text import Text

        if not self._is_shown:
            yield
            return
        with self._console.status(Text(printable(f"step_memory: {work}"))):
            yield

    def tell(self, result: str) -> None:
        if self._is_shown and time.monotonic() >= self._lines_from:
            self._console.print(printable(f"step_memory: {result}"))

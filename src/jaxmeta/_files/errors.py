"""Errors that say which file could not be read."""

import contextlib
from collections.abc import Iterator

from .._meta.errors import MetaError, MissingExtraError, names_its_file, unreadable


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turns a failure into a `ReadError` that names the file, unless it names one already."""
    try:
        yield
    except MetaError as error:
        if isinstance(error, MissingExtraError) or names_its_file(error):
            raise
        # It is only reworded, so it would say nothing new as the cause.
        raise unreadable(path, _cause_of(error)) from error.__cause__
    except OSError as error:
        raise unreadable(path, _cause_of(error)) from error


def _cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__

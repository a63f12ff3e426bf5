"""The errors, and what their messages share."""

import contextlib
import difflib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar

E = TypeVar("E", bound=Exception)


class MetaError(ValueError):
    """A description is invalid, or cannot be used as asked. All of jaxmeta's errors are under it.

    >>> jm.TensorMeta((-2,), "float32")
    Traceback (most recent call last):
    jaxmeta.MetaError: a dim cannot be negative, found -2; None or -1 is an unknown dim
    """

    __module__ = "jaxmeta"
    # The path that `located` last put before the message.
    _location: str | None = None


class MismatchError(MetaError):
    """Values disagree with their metas.

    Args:
        message: The report.
        diff: Every `Mismatch`, which the attribute `diff` then holds.

    >>> try:
    ...     jm.check(jm.TensorMeta((2,), "int32"), jnp.ones(3, "int32"))
    ... except jm.MismatchError as error:
    ...     print(error.diff[0].found)
    (3,)
    """

    __module__ = "jaxmeta"

    def __init__(self, message: str, diff: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.diff = diff


class ReadError(MetaError):
    """A file or a JSON text cannot be read. The message names the file and the cause.

    >>> jm.read("absent.npz")
    Traceback (most recent call last):
    jaxmeta.ReadError: cannot read absent.npz: No such file or directory
    """

    __module__ = "jaxmeta"
    _names_its_file = False


def unreadable(path: object, cause: str) -> ReadError:
    error = ReadError(printable(f"cannot read {path}: {cause}"))
    error._names_its_file = True
    return error


def names_its_file(error: Exception) -> bool:
    """Whether `unreadable` made this error, so that no caller needs to add a path to it."""
    return isinstance(error, ReadError) and error._names_its_file


class _AlsoBuiltIn(MetaError):
    """A `MetaError` that is one of Python's errors too. Tracebacks show it as `MetaError`."""

    def __init_subclass__(cls) -> None:
        cls.__module__, cls.__qualname__ = "jaxmeta", "MetaError"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (type(self).__name__, self.args)


class MissingExtraError(_AlsoBuiltIn, ImportError):
    """An optional dependency is not installed."""

    __str__ = MetaError.__str__


class UnknownNameError(_AlsoBuiltIn, KeyError):
    """A look-up failed. It is a `KeyError` too, as subscripting leads callers to expect."""

    __str__ = MetaError.__str__


class WriteError(_AlsoBuiltIn, OSError):
    """The system refused to write."""

    __str__ = MetaError.__str__


class ExistsError(_AlsoBuiltIn, FileExistsError):
    """Writing would replace what is there."""

    __str__ = MetaError.__str__


def _unpickle(name: str, args: tuple[object, ...]) -> Exception:
    # Stored pickles name this function.
    classes = {cls.__name__: cls for cls in _AlsoBuiltIn.__subclasses__()}
    return classes[name](*args)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a terminal does not act on them."""
    if text.isprintable():
        return text
    return "".join(map(_escaped, text))


def _escaped(char: str) -> str:
    return char if char.isprintable() else ascii(char)[1:-1]


def located(path: str | None, error: E) -> E:
    """`error`, with the place where it arose before its message."""
    if path:
        error.args = (f"{printable(path)}: {error}",)
        if isinstance(error, MetaError):
            error._location = path
    return error


def is_located_at(error: MetaError, path: str) -> bool:
    """Whether `located` has put `path` at the front of this error's message."""
    return error._location == path


@contextlib.contextmanager
def locating(path: str | None) -> Iterator[None]:
    """Puts `path` before the message of a `MetaError` that arises inside."""
    try:
        yield
    except MetaError as error:
        raise located(path, error) from None


def suggestions(name: str, known: Iterable[str]) -> str:
    """A clause that offers the known names nearest to `name`, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.6)
    if not nearest:
        return ""
    return f"; did you mean {' or '.join(map(repr, nearest))}?"


def format_bytes(count: int) -> str:
    """A byte count in binary units."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = max(count.bit_length() - 1, 0) // 10
    if not 0 < power < len(units):
        return f"{count:,} B"
    return f"{count / 1024**power:.1f} {units[power]}"


def import_extra(module: str, extra: str) -> ModuleType:
    """An optional dependency, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {module}, which is not installed; "
            f'in jaxmeta\'s folder, run: pip install ".[{extra}]"'
        ) from error

"""Where a value was computed: by which operation, in which loop, and on which of a user's lines."""

import dataclasses
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn

# A line in one of these is no place to look for a mistake in a model.
_LIBRARIES = (
    "beartype",
    "chex",
    "einops",
    "equinox",
    "flax",
    "haiku",
    "jax",
    "jaxlib",
    "jaxmeta",
    "jaxtyping",
    "numpy",
    "optax",
)


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str

    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


@dataclasses.dataclass(frozen=True, slots=True)
class Origin:
    """An operation as it ran once. `within` is the call or the loop that it ran inside."""

    operation: str
    equation: JaxprEqn | None = None
    within: "Origin | None" = None
    iteration: int | None = None

    def nesting(self) -> Iterator["Origin"]:
        """The calls and loops around the operation, outermost first, and then the operation."""
        if self.within is not None:
            yield from self.within.nesting()
        yield self

    def lines(self) -> list[SourceLine]:
        """The user's lines that led to the operation, outermost first."""
        lines = []
        for origin in self.nesting():
            if origin.equation is not None:
                lines += user_lines(origin.equation)
        return lines

    def iterations(self) -> str:
        """As in `iteration 2 of the scan`, or empty outside any loop."""
        loops = []
        for origin in self.nesting():
            if origin.iteration is not None:
                loops.append(f"iteration {origin.iteration} of the {origin.operation}")
        return ", ".join(loops)

    def name(self) -> str:
        """As in `scan[2].attend:41 dot_general`: the scopes and loops, the line, the operation."""
        parts = []
        for origin in self.nesting():
            if origin.equation is not None:
                scopes = str(origin.equation.source_info.name_stack).split("/")
                # `einsum` opens a scope that is named after its subscripts.
                parts += [scope for scope in scopes if scope.isidentifier()]
            if origin.iteration is not None:
                parts.append(f"{origin.operation}[{origin.iteration}]")
        if lines := self.lines():
            parts.append(f"{lines[-1].function}:{lines[-1].number}")
        return f"{'.'.join(parts)} {self.operation}".lstrip()


def user_lines(equation: JaxprEqn) -> list[SourceLine]:
    """The user's lines from the start of an equation's own jaxpr down to it, outermost first."""
    stack = equation.source_info.traceback
    if stack is None:
        return []
    lines = []
    for frame in stack.frames:
        # JAX traces a function once for all its callers, so the frames further out may be those
        # of another call.
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
        if not _is_in_library(frame.file_name):
            # A comprehension goes by the name of the function that it is in.
            qualified = re.sub(r"(\.<locals>)?\.<(genexpr|\w+comp)>", "", frame.function_name)
            function = qualified.rpartition("<locals>.")[2].removesuffix(".__call__")
            lines.append(SourceLine(frame.file_name, frame.line_num, function))
    return lines[::-1]


@functools.lru_cache(maxsize=1024)
def _is_in_library(file: str) -> bool:
    folder = os.path.dirname(file)
    if folder == sysconfig.get_path("stdlib") or file.startswith("<frozen "):
        return True
    for name in _LIBRARIES:
        for root in getattr(sys.modules.get(name), "__path__", ()):
            if file.startswith(root + os.sep):
                return True
    return False

"""Scopes for Flax NNX modules which, unlike Linen's, open none themselves."""

import inspect
import sys
from types import CodeType
from typing import Any


def module_calls() -> dict[CodeType, str]:
    """The class name behind the code of each NNX module's `__call__`."""
    nnx = sys.modules.get("flax.nnx")
    waiting = [] if nnx is None else [nnx.Module]
    calls = {}
    while waiting:
        cls = waiting.pop()
        waiting += cls.__subclasses__()
        if code := getattr(inspect.unwrap(vars(cls).get("__call__", len)), "__code__", None):
            calls[code] = cls.__name__
    return calls


def module_scope(equation: Any, calls: dict[CodeType, str]) -> str:
    """The modules that were being called when `equation` was traced, from the outermost."""
    traceback = equation.source_info.traceback
    if not calls or traceback is None:
        return ""
    return "/".join(calls[code] for code in reversed(traceback.raw_frames()[0]) if code in calls)

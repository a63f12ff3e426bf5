"""Flax NNX modules, which change as they run and, unlike Linen's, open no scopes."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import jax

from .._meta.tree import TreeMeta, as_tree
from .._meta.value import is_value


def with_own_variables(fn: Any) -> Any:
    """`fn` on a copy of its module, since Flax lets a trace change only what was made in it."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return fn
    if type(fn) is functools.partial:
        args, kwargs = list(map(with_own_variables, fn.args)), fn.keywords.items()
        keywords = {name: with_own_variables(value) for name, value in kwargs}
        return functools.partial(with_own_variables(fn.func), *args, **keywords)
    if isinstance(fn, MethodType):
        return MethodType(fn.__func__, with_own_variables(fn.__self__))
    return nnx.clone(fn) if isinstance(fn, nnx.Module | nnx.Rngs) else fn


def as_it_is(tree: Any) -> Any:
    return tree


def with_deferred_sharding(describe: Callable[[Callable[[Any], Any]], TreeMeta]) -> TreeMeta:
    """The result of a trace, though it makes annotated Variables that Flax finds no place for.

    `describe` is given a function to apply to the arguments of the trace.
    """
    nnx = sys.modules.get("flax.nnx")
    try:
        return describe(as_it_is)
    except Exception as error:
        if nnx is None or "in shard_value" not in "".join(traceback.format_exception(error)):
            raise
    # Each Variable records the setting, and the structure is to be that of the real model. So the
    # setting is a false value that can be told from a user's own, and is then taken back.
    deferred = _Deferred()

    def switched(old: Any, new: Any, tree: Any) -> Any:
        def switch(node: Any) -> Any:
            fields = node.get_metadata() if isinstance(node, nnx.Variable) else {}
            if fields.get("eager_sharding") is not old:
                return node
            return type(node).from_metadata(node.get_raw_value(), fields | {"eager_sharding": new})

        return jax.tree.map(
            switch, tree, is_leaf=lambda x: isinstance(x, nnx.Variable) or is_value(x)
        )

    with nnx.use_eager_sharding(deferred):
        described = describe(functools.partial(switched, True, deferred))
    return as_tree(switched(deferred, True, described.tree), scalars=False)


class _Deferred:
    def __bool__(self) -> bool:
        return False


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

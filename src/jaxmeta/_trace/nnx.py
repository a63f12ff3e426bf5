"""Tracing Flax NNX modules, which change as they run and, unlike Linen's, open no name scopes."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, MethodType, ModuleType
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn

from .._meta.errors import MetaError
from .._meta.imported import imported_class
from .._meta.tree import TreeMeta, as_tree
from .._meta.types import PyTree
from .._meta.value import is_value

TreeTransform: TypeAlias = Callable[[PyTree], PyTree]


def with_cloned_modules(fn: object) -> Any:
    """`fn` on a copy of each module that it is, is a method of, or holds as a `partial`.

    Flax lets a trace change only the Variables that were made inside it.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return fn
    if type(fn) is functools.partial:
        args = map(with_cloned_modules, fn.args)
        keywords = {name: with_cloned_modules(value) for name, value in fn.keywords.items()}
        return functools.partial(with_cloned_modules(fn.func), *args, **keywords)
    if isinstance(fn, MethodType):
        return MethodType(fn.__func__, with_cloned_modules(fn.__self__))
    if _has_variables(nnx, fn):
        return nnx.clone(fn)
    return fn


def modules_held_by(fn: object) -> list[object]:
    """The modules that `with_cloned_modules` would copy."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return []
    if type(fn) is functools.partial:
        modules = []
        for part in (fn.func, *fn.args, *fn.keywords.values()):
            modules += modules_held_by(part)
        return modules
    if isinstance(fn, MethodType):
        return modules_held_by(fn.__self__)
    return [fn] if _has_variables(nnx, fn) else []


def _has_variables(nnx: ModuleType, value: object) -> bool:
    return isinstance(value, nnx.Module | nnx.Rngs | nnx.Optimizer | nnx.Metric)


@contextlib.contextmanager
def explaining_changed_modules() -> Iterator[None]:
    """Says what to do if a trace changes a module that `with_cloned_modules` cannot reach."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, imported_class("flax.errors", "TraceContextError")):
            raise
        raise MetaError(
            "the function changes an NNX module that it closes over; "
            "pass the module itself, or make it an argument of the function"
        ) from error


def with_deferred_sharding(run: Callable[[TreeTransform | None], TreeMeta]) -> TreeMeta:
    """The result of the trace `run`, even if it makes annotated Variables and no mesh is set.

    Flax shards such a Variable as it is made, and fails without a mesh. The trace is then run again
    with that eager sharding off. `run` takes a function to apply to the arguments of the trace.
    """
    nnx = sys.modules.get("flax.nnx")
    try:
        return run(None)
    except Exception as error:
        if nnx is None or not _arose_in("shard_value", error):
            raise
    # Each Variable records the setting, which is thus part of the tree's structure, and the result
    # must have the real model's structure. So the setting is turned off with a false value that can
    # be told from a user's own `False`, and is turned on again in the result.
    off = _TemporarilyOff()
    with nnx.use_eager_sharding(off):
        result = run(functools.partial(_switch_eager_sharding, nnx, True, off))
    return as_tree(_switch_eager_sharding(nnx, off, True, result.tree), scalars=False)


class _TemporarilyOff:
    def __bool__(self) -> bool:
        return False


def _arose_in(function_name: str, error: Exception) -> bool:
    """Whether `error`, or one that led to it, passed through a function of this name.

    Flax's errors for a missing mesh have no class of their own.
    """
    link: traceback.TracebackException | None
    link = traceback.TracebackException.from_exception(error, lookup_lines=False, compact=True)
    while link is not None:
        if any(frame.name == function_name for frame in link.stack):
            return True
        link = link.__cause__ or link.__context__
    return False


def _switch_eager_sharding(nnx: ModuleType, old: object, new: object, tree: PyTree) -> PyTree:
    """`tree`, in which each Variable that has `old` as that setting has `new`."""

    def switch(node: PyTree) -> PyTree:
        if not isinstance(node, nnx.Variable):
            return node
        metadata = node.get_metadata()
        if metadata.get("eager_sharding") is not old:
            return node
        return type(node).from_metadata(node.get_raw_value(), metadata | {"eager_sharding": new})

    def is_leaf(node: object) -> bool:
        return isinstance(node, nnx.Variable) or is_value(node)

    return jax.tree.map(switch, tree, is_leaf=is_leaf)


def module_calls() -> dict[CodeType, str]:
    """The name of each NNX module class, by the code of its `__call__`."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return {}
    names = {}
    waiting = [nnx.Module]
    while waiting:
        cls = waiting.pop()
        waiting += cls.__subclasses__()
        if "__call__" in vars(cls):
            code = getattr(inspect.unwrap(vars(cls)["__call__"]), "__code__", None)
            if code is not None:
                names[code] = cls.__name__
    return names


def module_scope(equation: JaxprEqn, modules: Mapping[CodeType, str]) -> str:
    """The modules that were being called when `equation` was traced, as in `Model/Linear`."""
    stack = equation.source_info.traceback
    if not modules or stack is None:
        return ""
    codes, _ = stack.raw_frames()
    return "/".join(modules[code] for code in reversed(codes) if code in modules)

"""`check` and `checked`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeVar, cast

from .._meta.errors import MetaError, suggestions
from .._meta.shapes import as_dim, require_name
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, flat_view, tree_of
from .._meta.value import altered, per_value
from .comparison import Comparison, pattern_of
from .memo import MAX_LEAVES, Memo, signature

F = TypeVar("F", bound=Callable[..., Any])
_METAS = (TreeMeta, TensorMeta)
_EMPTY = inspect.Parameter.empty


def check(
    metas: Any, value: Any, *, dims: Mapping[str, Any] | None = None, strict: bool = False
) -> dict[str, Any]:
    """Holds arrays to their metas. No data moves, and nothing is added to a jitted program.

    Args:
        metas: A meta, or a tree of metas and arrays.
        value: JAX, NumPy or PyTorch arrays, tracers or metas, at the same paths.
        dims: Sizes that named dims must have.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.

    Returns:
        The size of each named dim.

    Raises:
        MismatchError: Anything disagrees. It lists every mismatch.

    >>> jm.check(jm.TensorMeta(("batch", 3), "float32"), np.zeros((8, 3), "float32"))
    {'batch': 8}
    """
    passed = None
    if dims is None and not strict and type(metas) in _METAS:
        passed = pattern_of(metas).passed
        if passed and (sizes := passed.get(signature(value))) is not None:
            return sizes.copy()  # type: ignore[no-any-return]
    comparison = Comparison(dims and _given_sizes(dims), strict)
    comparison.add(metas, value)
    comparison.require()
    if dims:
        _refuse_typos(dims.keys(), _names_of(metas) if type(metas) in _METAS else _names_in(metas))
    if passed is not None and comparison.is_repeatable and comparison.total < MAX_LEAVES:
        passed.remember(signature(value), dict(comparison.dims.sizes))
    return comparison.dims.sizes


def _names_in(metas: Any) -> set[str]:
    return flat_view(metas).dim_names()


_names_of = per_value(_names_in)


def _refuse_typos(given: Set[str], known: set[str]) -> None:
    """One check's sizes may be given to the next, so a name that is not needed is no error."""
    for name in given - known if known - given else ():
        if hint := suggestions(name, known - given):
            raise MetaError(f"dims gives {name!r}, which no dim is named{hint}")


def _given_sizes(dims: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {}
    for name, size in dict(dims).items():
        dim = as_dim(size)
        if dim is None or dim is ...:
            raise MetaError(f"dims gives {name} as {size!r}, which is no size")
        sizes[name] = dim if isinstance(dim, int) else size
    return sizes


def checked(
    parameters: Mapping[str, Any],
    /,
    *,
    returns: Any = None,
    dims: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> Callable[[F], F]:
    """A decorator that makes one `check` of a call's arguments and of its result.

    Args:
        parameters: Metas by parameter name. A parameter whose default is `None` may be `None`.
        returns: The metas of the result, which share their named dims with the parameters.
        dims: Sizes that named dims must have.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.

    Returns:
        The decorator. The function that it gives has the same signature.

    Raises:
        MetaError: A name is no parameter of the function, or no dim of the metas.
        MismatchError: In a call, an argument or the result disagrees.

    >>> rows = jm.TensorMeta(("n", "d"), "float32")
    >>> @jm.checked({"x": rows}, returns=jm.TensorMeta(("n",), "float32"))
    ... def row_sums(x):
    ...     return x.sum(axis=1)
    >>> row_sums(jnp.ones((2, 3)))
    Array([3., 3.], dtype=float32)
    """
    if not isinstance(parameters, Mapping):
        raise TypeError(
            f'checked takes a dict, as in @checked({{"x": meta}}), found {parameters!r}'
        )
    wanted = {name: _frozen(metas) for name, metas in parameters.items()}
    result_metas = None if returns is None else _frozen(returns)
    given = dims and _given_sizes(dims)
    for name in given or ():
        require_name(name, _names_in([*wanted.values(), result_metas]))

    def decorate(fn: F) -> F:
        if isinstance(fn, staticmethod | classmethod):
            return cast(F, type(fn)(decorate(fn.__func__)))
        guard = _Guard(fn, wanted, result_metas, Comparison(given, strict))
        enter, leave = guard.enter, guard.leave

        def call(*args: Any, **kwargs: Any) -> Any:
            return leave(enter(args, kwargs), fn(*args, **kwargs))

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return leave(enter(args, kwargs), await fn(*args, **kwargs))

        return cast(F, functools.wraps(fn)(call_async if inspect.iscoroutinefunction(fn) else call))

    return decorate


def _frozen(metas: Any) -> Any:
    """`metas` as one value. A lone meta loses its name, since the parameter's is the path."""
    return altered(metas, name=None) if isinstance(metas, TensorMeta) else tree_of(flat_view(metas))


class _Guard:
    """Checks the calls of one function."""

    def __init__(self, fn: Any, wanted: dict[str, Any], returns: Any, start: Comparison) -> None:
        self.signature, self.returns, self.start = inspect.signature(fn), returns, start
        self.label = getattr(fn, "__qualname__", type(fn).__name__)
        parameters = self.signature.parameters
        for name in wanted.keys() - parameters.keys():
            raise MetaError(
                f"{self.label} has no parameter {name!r}{suggestions(str(name), parameters)}"
            )
        places = [(i, p) for i, p in enumerate(parameters.values()) if p.name in wanted]
        self.wanted = [(p.name, wanted[p.name], p.default) for _, p in places]
        self.positions = [None if p.kind is p.KEYWORD_ONLY else i for i, p in places]
        # The other kinds of parameter need Python's own, slower, rules.
        self.needs_binding = any(
            p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for _, p in places
        )
        is_leading = self.positions == list(range(len(places))) and not self.needs_binding
        self.leading_count = len(places) if is_leading else None
        self.passed = Memo()

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Comparison, Memo]:
        """The comparison of the arguments, and the results that have passed with such arguments."""
        values = args if len(args) == self.leading_count else self._values(args, kwargs)
        state: tuple[Comparison, Memo] | None = (
            self.passed.get(signature(values)) if self.passed else None
        )
        if state is not None:
            return state
        comparison = self.start.fork()
        for (name, metas, default), value in zip(self.wanted, values, strict=True):
            # For an argument that was left out, the call itself raises the usual TypeError.
            if value is not _EMPTY and not (value is None and default is None):
                comparison.add(metas, value, name)
        comparison.require(f"in the arguments of {self.label}, ")
        state = comparison, Memo()
        if comparison.is_repeatable and comparison.total < MAX_LEAVES:
            self.passed.remember(signature(values), state)
        return state

    def leave(self, state: tuple[Comparison, Memo], result: Any) -> Any:
        entered, passed = state
        if self.returns is None or (passed and signature(result) in passed):
            return result
        comparison = entered.fork()
        comparison.add(self.returns, result, "return")
        comparison.require(f"in the result of {self.label}, ")
        if comparison.is_repeatable and not passed:
            passed.remember(signature(result), True)
        return result

    def _values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if self.needs_binding:
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = (), bound.arguments
        return tuple(
            args[at] if at is not None and at < len(args) else kwargs.get(name, default)
            for (name, _, default), at in zip(self.wanted, self.positions, strict=True)
        )

"""`check` and `checked`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeAlias, TypeVar, cast

import jax

from .._meta.errors import MetaError, suggestions
from .._meta.flat import FlatTree
from .._meta.paths import join
from .._meta.shapes import as_dim, require_name
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view, tree_of
from .._meta.value import altered
from .comparison import Comparison
from .plan import CheckPlan, Row, are_alike, plan_of
from .values.finding import require_untraced

F = TypeVar("F", bound=Callable[..., Any])
# The arguments' dims and sizes if they plainly agreed, or else their comparison.
_Entered: TypeAlias = tuple[Row, dict[str, Any]] | Comparison
_EMPTY = inspect.Parameter.empty


def check(
    metas: Any,
    value: Any,
    *,
    dims: Mapping[str, Any] | None = None,
    strict: bool = False,
    values: bool = False,
) -> dict[str, Any]:
    """Holds arrays to their metas. Without `values`, it moves no data and adds nothing to a trace.

    Args:
        metas: A meta, or a tree of metas and arrays.
        value: JAX, NumPy or PyTorch arrays, tracers or metas, at the same paths.
        dims: Sizes that named dims must have.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.
        values: Whether the numbers must also be within their bounds, and finite unless a bound is
            infinite. That waits for the devices, once.

    Returns:
        The size of each named dim, and a tuple of sizes for each `"*name"`.

    Raises:
        MismatchError: Anything disagrees. It lists every mismatch.
        MetaError: `values` is asked of a trace, or of what only describes arrays.

    >>> jm.check(jm.TensorMeta(("batch", 3), "float32"), np.zeros((8, 3), "float32"))
    {'batch': 8}
    """
    given = dims and _given_sizes(dims)
    if values:
        require_untraced()
    pattern = plan_of(metas)
    row = pattern.row_of(value, strict, values) if pattern else None
    sizes = pattern.sizes_in(row, given) if pattern and row else None
    if sizes is None:
        comparison = Comparison(given, strict)
        comparison.paired = [] if values else None
        if pattern or strict or values or not are_alike(metas, value):
            comparison.add(metas, value)
        if values:
            comparison.add_values()
        comparison.require()
        sizes = comparison.dims.sizes
    if given and not (pattern and given.keys() <= pattern.names):
        _refuse_typos(given.keys(), pattern.names if pattern else _names_in(metas))
    return sizes


def _names_in(metas: Any) -> set[str]:
    return flat_view(metas).dim_names()


def _refuse_typos(given: Set[str], known: set[str]) -> None:
    """One check's sizes may be given to the next, so a name that is not needed is no error."""
    for name in given - known if known - given else ():
        if hint := suggestions(name, known - given):
            raise MetaError(
                f"dims gives {name!r}, which no dim is named{hint} If not, leave it out"
            )


def _given_sizes(dims: Mapping[str, Any]) -> dict[str, Any]:
    sizes = dict(dims)
    for name, size in sizes.items():
        if type(size) is not int or size < 0:
            is_many = isinstance(size, tuple | list)
            sizes[name] = tuple(_size(name, x) for x in size) if is_many else _size(name, size)
    return sizes


def _size(name: str, size: Any) -> Any:
    dim = as_dim(size)
    if dim is None or dim is ...:
        raise MetaError(f"dims gives {name} as {size!r}, which is no size")
    return dim if isinstance(dim, int) else size


def checked(
    parameters: Mapping[str, Any],
    /,
    *,
    returns: Any = None,
    dims: Mapping[str, Any] | None = None,
    strict: bool = False,
    values: bool = False,
) -> Callable[[F], F]:
    """A decorator that makes one `check` of a call's arguments and of its result.

    Args:
        parameters: Metas by parameter name. A parameter whose default is `None` may be `None`.
        returns: The metas of the result, which share their named dims with the parameters.
        dims: Sizes that named dims must have.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.
        values: Whether the numbers are checked too, as by `check`. No call can then be traced.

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
        guard = _Guard(fn, wanted, result_metas, Comparison(given, strict), values)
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

    def __init__(
        self, fn: Any, wanted: dict[str, Any], returns: Any, start: Comparison, sees_values: bool
    ) -> None:
        self.sees_values = sees_values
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
        self.given, self.strict = start.dims.sizes, start.strict
        self.pattern = _plan_of_arguments([(name, metas) for name, metas, _ in self.wanted])
        self.result_pattern = None if returns is None else plan_of(returns)

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Entered:
        values = args if len(args) == self.leading_count else self._values(args, kwargs)
        if self.sees_values:
            require_untraced()
        row = self.pattern.row_of(values, self.strict, self.sees_values)
        if row and (sizes := self.pattern.sizes_in(row, self.given)) is not None:
            return row, sizes
        comparison = self.start.fork()
        comparison.paired = [] if self.sees_values else None
        for (name, metas, default), value in zip(self.wanted, values, strict=True):
            # For an argument that was left out, the call itself raises the usual TypeError.
            if value is not _EMPTY and not (value is None and default is None):
                comparison.add(metas, value, name)
        self._require(comparison, "arguments")
        return comparison

    def leave(self, entered: _Entered, result: Any) -> Any:
        pattern = self.result_pattern
        if pattern is None:
            return result
        if isinstance(entered, tuple):
            row = pattern.row_of(result, self.strict, self.sees_values)
            if row and pattern.sizes_in(row, entered[1]) is not None:
                return result
            comparison = self.start.fork()
            comparison.add_row(self.pattern, entered[0])
        else:
            comparison = entered
        comparison.paired = [] if self.sees_values else None
        comparison.add(self.returns, result, "return")
        self._require(comparison, "result")
        return result

    def _require(self, comparison: Comparison, part: str) -> None:
        if self.sees_values:
            comparison.add_values()
        comparison.require(f"in the {part} of {self.label}, ")

    def _values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if self.needs_binding:
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = (), bound.arguments
        return tuple(
            args[at] if at is not None and at < len(args) else kwargs.get(name, default)
            for (name, _, default), at in zip(self.wanted, self.positions, strict=True)
        )


def _plan_of_arguments(wanted: list[tuple[str, Any]]) -> CheckPlan:
    flats = [(name, flat_view(metas)) for name, metas in wanted]
    return CheckPlan(
        FlatTree(
            jax.tree_util.treedef_tuple(flat.structure for _, flat in flats),
            (leaf for _, flat in flats for leaf in flat.leaves),
            (join(name, path) for name, flat in flats for path in flat.leaf_paths),
        )
    )

"""`checked`: one check of a call's arguments and its result."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax

from .._meta.errors import MetaError, suggestions
from .._meta.flat import FlatTree
from .._meta.paths import join
from .._meta.shapes import require_name
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, flat_view, tree_of
from .._meta.types import PyTree
from .._meta.value import altered
from .checks import given_sizes
from .comparison import Comparison
from .plan import CheckPlan, DimRow, plan_of_value

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")
# What checking a call's arguments leaves for checking its result: their row and the names' sizes
# if the fast path sufficed, and otherwise their comparison.
_CheckedArguments: TypeAlias = tuple[DimRow, dict[str, object]] | Comparison


def checked(
    parameters: Mapping[str, PyTree],
    /,
    *,
    returns: PyTree = None,
    dims: Mapping[str, object] | None = None,
    strict: bool = False,
    values: bool = False,
) -> Callable[[F], F]:
    """A decorator that makes one `check` of a call's arguments and of its result.

    Args:
        parameters: Metas by parameter name. A parameter whose default is `None` may be `None`.
        returns: The metas of the result, which share their named dims with the parameters.
        dims: Sizes that named dims must have.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.
        values: Whether the numbers are checked too, as by `check`, and so also under `jit`.

    Returns:
        The decorator. The function that it gives has the same signature.

    Raises:
        MetaError: The function has no such parameter, or the metas have no such dim.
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
    parameter_metas = {name: _as_one_value(metas) for name, metas in parameters.items()}
    result_metas = None if returns is None else _as_one_value(returns)
    given = given_sizes(dims) if dims else {}
    if given:
        known: set[str] = set()
        for metas in [*parameter_metas.values(), result_metas]:
            known |= flat_view(metas).dim_names()
        for name in given:
            require_name(name, known)

    # Python's types cannot say that a wrapper is the same kind of callable as what it wraps.
    def decorate(fn: Any) -> Any:
        if isinstance(fn, staticmethod | classmethod):
            return type(fn)(decorate(fn.__func__))
        checker = _CallChecker(fn, parameter_metas, result_metas, given, strict, values)
        check_arguments, check_result = checker.check_arguments, checker.check_result

        def call(*args: object, **kwargs: object) -> object:
            return check_result(check_arguments(args, kwargs), fn(*args, **kwargs))

        async def call_async(*args: object, **kwargs: object) -> object:
            return check_result(check_arguments(args, kwargs), await fn(*args, **kwargs))

        if inspect.iscoroutinefunction(fn):
            return functools.wraps(fn)(call_async)
        return functools.wraps(fn)(call)

    return decorate


def _as_one_value(metas: PyTree) -> TensorMeta | TreeMeta:
    """`metas`, safe from later changes to the user's containers."""
    if isinstance(metas, TensorMeta):
        # Messages are to show the parameter's name, and not the meta's own.
        return altered(metas, name=None)
    return tree_of(flat_view(metas))


class _CheckedParameter(NamedTuple):
    name: str
    metas: TensorMeta | TreeMeta
    default: object
    position: int | None  # `None` if it is keyword-only


class _CallChecker:
    """Checks the calls of one function."""

    def __init__(
        self,
        fn: Callable[..., object],
        parameter_metas: Mapping[str, TensorMeta | TreeMeta],
        result_metas: TensorMeta | TreeMeta | None,
        given: Mapping[str, object],
        strict: bool,
        values: bool,
    ) -> None:
        self._given = given
        self._strict = strict
        self._values = values
        self._signature = inspect.signature(fn)
        self._function_name = getattr(fn, "__qualname__", type(fn).__name__)
        declared = self._signature.parameters
        for name in parameter_metas:
            if name not in declared:
                hint = suggestions(str(name), declared)
                raise MetaError(f"{self._function_name} has no parameter {name!r}{hint}")

        self._parameters: list[_CheckedParameter] = []
        # Positional-only parameters, `*args` and `**kwargs` need `Signature.bind`, which is slow.
        self._needs_binding = False
        for index, (name, parameter) in enumerate(declared.items()):
            if name not in parameter_metas:
                continue
            position = None if parameter.kind is parameter.KEYWORD_ONLY else index
            metas = parameter_metas[name]
            self._parameters.append(_CheckedParameter(name, metas, parameter.default, position))
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                self._needs_binding = True

        # If the checked parameters come first, a call with this many `args` needs no look-up.
        self._leading_count: int | None = None
        positions = [parameter.position for parameter in self._parameters]
        if positions == list(range(len(positions))) and not self._needs_binding:
            self._leading_count = len(positions)

        self._arguments_plan = _plan_of_arguments(self._parameters)
        self._result_plan = None if result_metas is None else plan_of_value(result_metas)

    def check_arguments(
        self, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> _CheckedArguments:
        arguments = args if len(args) == self._leading_count else self._look_up(args, kwargs)
        plan = self._arguments_plan
        row = plan.row_of(arguments, self._strict, self._values)
        if row:
            sizes = plan.sizes_in(row, self._given)
            if sizes is not None:
                return row, sizes

        comparison = self._new_comparison()
        if row:
            comparison.add_row(plan, row)
        else:
            for parameter, argument in zip(self._parameters, arguments, strict=True):
                # If a required argument was left out, the call itself raises the usual TypeError.
                is_left_out = argument is inspect.Parameter.empty
                is_optional_none = argument is None and parameter.default is None
                if not is_left_out and not is_optional_none:
                    comparison.add(plan_of_value(parameter.metas), argument, parameter.name)
        comparison.finish_check(f"in the arguments of {self._function_name}, ")
        return comparison

    def check_result(self, arguments: _CheckedArguments, result: T) -> T:
        plan = self._result_plan
        if plan is None:
            return result
        if isinstance(arguments, tuple):
            arguments_row, sizes = arguments
            row = plan.row_of(result, self._strict, self._values)
            if row and plan.sizes_in(row, sizes) is not None:
                return result
            # The arguments are compared too, so that the report can say which one set a name.
            comparison = self._new_comparison()
            comparison.add_row(self._arguments_plan, arguments_row)
            comparison.add_planned(plan, row, result, "return")
        else:
            comparison = arguments
            comparison.add(plan, result, "return")
        comparison.finish_check(f"in the result of {self._function_name}, ")
        return result

    def _new_comparison(self) -> Comparison:
        return Comparison(self._given, strict=self._strict, keeps_pairs=self._values)

    def _look_up(
        self, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[object, ...]:
        """The argument of each checked parameter."""
        if self._needs_binding:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = (), bound.arguments
        arguments = []
        for name, _, default, position in self._parameters:
            if position is not None and position < len(args):
                arguments.append(args[position])
            else:
                arguments.append(kwargs.get(name, default))
        return tuple(arguments)


def _plan_of_arguments(parameters: list[_CheckedParameter]) -> CheckPlan:
    """One plan for the tuple of all checked arguments, whose paths start with their names."""
    structures = []
    leaves: list[object] = []
    paths: list[str] = []
    for parameter in parameters:
        flat = flat_view(parameter.metas)
        structures.append(flat.structure)
        leaves += flat.leaves
        paths += [join(parameter.name, path) for path in flat.leaf_paths]
    return CheckPlan(FlatTree(jax.tree_util.treedef_tuple(structures), leaves, paths))

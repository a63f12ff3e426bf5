"""`check`: arrays against their metas."""

from collections.abc import Mapping, Set
from typing import Any

from .._meta.errors import MetaError, suggestions
from .._meta.shapes import as_dim
from .._meta.types import PyTree
from .comparison import Comparison
from .pairing import side_of, side_of_metas
from .plan import CheckPlan, UnplannedTree, plan_of


def check(
    metas: PyTree,
    value: PyTree,
    *,
    dims: Mapping[str, object] | None = None,
    strict: bool = False,
    values: bool = False,
    local: bool = False,
) -> dict[str, Any]:
    """Checks arrays against metas. Without `values`, it moves no data and adds nothing to a trace.

    Args:
        metas: A meta, or a tree of metas and arrays.
        value: JAX, NumPy or PyTorch arrays, tracers or metas, at the same paths.
        dims: Sizes that named dims must have.
        strict: Whether to compare what makes `jit` retrace too: weak types and containers.
        values: Whether the numbers must also be within their bounds, and finite unless a bound is
            infinite. That waits for the devices, once. Under `jit` the check becomes part of the
            program, which then fails with a `jax.errors.JaxRuntimeError` that holds the report.
        local: Whether the arrays are only this process's parts of those that the metas describe,
            as for `from_data`. Sizes, in `dims` and in the result, are still those of the whole.

    Returns:
        The size of each named dim, and a tuple of sizes for each `"*name"`.

    Raises:
        MismatchError: Anything disagrees. It lists every mismatch.
        MetaError: `values` is true, and `value` holds metas in place of arrays; or `local` is
            true, and no meta has a sharding.

    >>> jm.check(jm.TensorMeta(("batch", 3), "float32"), np.zeros((8, 3), "float32"))
    {'batch': 8}
    """
    given = given_sizes(dims) if dims else None
    plan = plan_of(metas)
    if isinstance(plan, CheckPlan) and not local:
        row = plan.row_of(value, strict, values)
        sizes = plan.sizes_in(row, given) if row else None
        if sizes is None:
            comparison = Comparison(given, strict=strict, keeps_pairs=values)
            comparison.add_planned(plan, row, value)
            sizes = comparison.finish_check()
        if given and not given.keys() <= plan.names:
            _refuse_typos(given.keys(), plan.names)
        return sizes

    is_plain = not strict and not values and not local
    if is_plain and isinstance(plan, UnplannedTree) and plan.agrees_with(value):
        return given or {}
    expected = side_of_metas(metas)
    if local and not any(
        leaf and leaf.is_tensor and leaf.meta.sharding for leaf in expected.leaves
    ):
        raise MetaError("local=True needs a sharding, to tell which part this process holds")
    comparison = Comparison(given, strict=strict, keeps_pairs=values, local=local)
    comparison.add_sides(expected, side_of(value))
    sizes = comparison.finish_check()
    if given:
        _refuse_typos(given.keys(), expected.dim_names())
    return sizes


def _refuse_typos(given: Set[str], known: set[str]) -> None:
    """Refuses a given name that the metas lack, if it is close to one that was not given.

    Other unused names are fine, so that one check's result can be the next one's `dims`.
    """
    not_given = known - given
    if not not_given:
        return
    for name in given - known:
        if hint := suggestions(name, not_given):
            raise MetaError(
                f"dims has {name!r}, but no dim has that name{hint} If not, leave it out"
            )


def given_sizes(dims: Mapping[str, object]) -> dict[str, object]:
    """The `dims` argument, validated."""
    sizes = dict(dims)
    for name, size in sizes.items():
        if type(size) is int and size >= 0:
            continue
        if isinstance(size, tuple | list):
            sizes[name] = tuple(_as_size(name, item) for item in size)
        else:
            sizes[name] = _as_size(name, size)
    return sizes


def _as_size(name: str, size: object) -> object:
    dim = as_dim(size)
    if dim is None or dim is ...:
        raise MetaError(
            f"dims gives {name} as {size!r}, which is an unknown dim; give a size, or leave it out"
        )
    if isinstance(dim, int):
        return dim
    # One of JAX's symbolic dims stays as it is, so that the caller can compute with it.
    return size

"""Which tensors `init` must supply, and whether what it has fits them, from shapes alone."""

import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ..._build.casting import scalar_if_possible
from ..._check.dims import DimSolver
from ..._check.report import ExplainedMismatch, Mismatch, contrast, explained_diff
from ..._meta.arrays import has_values, is_tensor
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.errors import MetaError, MismatchError, located, locating
from ..._meta.shapes import static
from ..._meta.tensor import TensorMeta, known_dtype
from ..._meta.transforms import names_in
from ..._meta.types import PyTree
from ..._meta.value import altered
from ..in_memory import require_values
from ..matching.dtypes import why_no_cast
from ..matching.match import Match
from ..rules.patterns import axes_in
from ..targets import settled
from ..user_tree import UserTree
from .supply import Supply, is_function, supply_of_function, supply_of_tree

# A number, a tree of arrays, or a function that returns one.
InitOption: TypeAlias = PyTree


@dataclasses.dataclass(frozen=True)
class FreshPlan:
    """What a load takes from `init`. Tensors go by their positions in the model.

    Attributes:
        paths: Those of all the model's tensors.
        declared: The model's meta for each tensor that is left out or has new rows, with the sizes
            of named dims that the checkpoint tells.
        metas: For each of those, the shape and the dtype to make it in.
        supply: What a tree or a function has for them, or `None` if `init` is `number`.
    """

    paths: Sequence[str] = ()
    declared: Mapping[int, TensorMeta] = dataclasses.field(default_factory=dict)
    metas: Mapping[int, TensorMeta] = dataclasses.field(default_factory=dict)
    supply: Supply | None = None
    number: object = None


def require_init(init: InitOption) -> None:
    if isinstance(init, str | bytes | os.PathLike):
        raise TypeError(
            f"init is a number, a tree of arrays or a function that returns one, found {init!r}"
        )


def plan_fresh(init: InitOption, model: UserTree, match: Match, *, may_cast: bool) -> FreshPlan:
    flat = model.flat
    grown = _grown_positions(match)
    if init is None:
        if grown:
            reason = (
                "its rule has grow=True, so pass init= for its new rows: "
                "a number, a tree of arrays, or the function that makes the model"
            )
            raise located(flat.paths[grown[0]], MetaError(reason))
        return FreshPlan()
    left_out = [position for position, meta in enumerate(match.metas) if meta is None]
    if _is_number(init):
        # The 0 that is meant for a new bias must not become a dropout rate.
        left_out = [position for position in left_out if flat.paths[position] not in model.numbers]
    positions = sorted(left_out + grown)
    if not positions:
        return FreshPlan()

    dims = _named_dims(match)
    declared = {position: _bound(flat.metas[position], dims) for position in positions}
    wanted = dict(declared)
    for position in positions:
        if (loaded := match.metas[position]) is not None:
            wanted[position] = settled(flat.metas[position], loaded)
    if _is_number(init):
        _require_fillable(wanted, flat.paths)
        return FreshPlan(flat.paths, declared, wanted, number=scalar_if_possible(init))

    if is_function(init):
        supply = supply_of_function(init, flat, positions)
    else:
        supply = supply_of_tree(init, flat, positions)
    _require_fit(supply, wanted, model, may_cast=may_cast)
    metas = {at: _completed(wanted[at], supply.metas[at]) for at in positions}
    return FreshPlan(flat.paths, declared, metas, supply)


def _grown_positions(match: Match) -> list[int]:
    """A checkpoint that has the new rows already leaves nothing to grow."""
    positions = []
    for use in match.uses:
        for index, position in use.model.items() if use.rule.grown_axes else ():
            axes = axes_in(use.fit.pattern.model[index.listed].dims)
            if any(axis.is_padding and use.fit.axis_sizes[axis] for axis in axes):
                positions.append(position)
    return positions


def _named_dims(match: Match) -> Mapping[str, object]:
    """The sizes that the tensors which are loaded give to the model's named dims."""
    solver = DimSolver()
    for path, meta, loaded in zip(match.model.paths, match.model.metas, match.metas, strict=True):
        if loaded is not None and not meta.is_static:
            solver.match_meta(path, meta, settled(meta, loaded).shape)
    solver.settle()
    return solver.sizes


def _bound(meta: TensorMeta, dims: Mapping[str, object]) -> TensorMeta:
    sizes = {name: dims[name] for name in names_in(meta) & dims.keys()}
    return meta.bind(sizes) if sizes else meta


def _is_number(init: InitOption) -> bool:
    if isinstance(init, numbers.Number | np.generic):
        return True
    is_scalar_array = is_tensor(init) and has_values(init) and tuple(init.shape) == ()
    return is_scalar_array and not _is_key(as_dtype(init))


def _is_key(dtype: DType | None) -> bool:
    return dtype is not None and traits(dtype).kind == "key"


def _require_fillable(wanted: Mapping[int, TensorMeta], paths: Sequence[str]) -> None:
    for position, meta in wanted.items():
        if _is_key(meta.dtype):
            reason = "a number makes no PRNG keys"
        elif not meta.is_static or meta.dtype is None:
            reason = f"neither the checkpoint nor a number completes {altered(meta, name=None)}"
        else:
            continue
        advice = "pass init= a tree of arrays, or the function that makes the model"
        raise located(paths[position], MetaError(f"{reason}; {advice}"))


def _require_fit(
    supply: Supply, wanted: Mapping[int, TensorMeta], model: UserTree, *, may_cast: bool
) -> None:
    faults = []
    shapes = DimSolver()
    for position, meta in wanted.items():
        path = model.flat.paths[position]
        if position not in supply.metas:
            mismatch = Mismatch(path, "missing", meta, None)
            note = "init must be, or return, a tree that has an array at this path"
            faults.append(ExplainedMismatch(mismatch, contrast(mismatch, note)))
            continue
        found = supply.metas[position]
        with locating(path):
            if position in supply.values:
                require_values(supply.values[position])
            elif position not in supply.computed:
                raise MetaError(f"init gives arrays, and this only describes one: {found}")
        shapes.match_meta(path, meta, found.shape)
        # A Python number has no dtype to keep.
        is_number = path in model.numbers or type(supply.values.get(position)) in (int, float)
        is_quantized = model.flat.metas[position].quant is not None
        reason = _why_not(meta, found, is_quantized=is_quantized, may_cast=may_cast or is_number)
        if reason is not None:
            mismatch = Mismatch(path, "dtype", meta.dtype, found.dtype)
            faults.append(ExplainedMismatch(mismatch, contrast(mismatch, reason)))
    shapes.settle()
    faults += shapes.mismatches()
    if faults:
        diff = explained_diff(faults, len(wanted))
        raise MismatchError(f"init does not fit the model: {diff}", diff)


def _why_not(
    meta: TensorMeta, found: TensorMeta, *, is_quantized: bool, may_cast: bool
) -> str | None:
    if meta.dtype is None or meta.dtype is found.dtype:
        return None
    if _is_key(meta.dtype) or _is_key(found.dtype):
        return "PRNG keys are never cast; make init's as the model's were made"
    return why_no_cast(meta.dtype, found.dtype, is_quantized=is_quantized, may_cast=may_cast)


def _completed(meta: TensorMeta, found: TensorMeta) -> TensorMeta:
    """`meta`, with the sizes and the dtype that it leaves open taken from `init`."""
    if meta.is_static and meta.dtype is not None:
        return meta
    dtype = known_dtype(found) if meta.dtype is None else meta.dtype
    return altered(meta, shape=static(found.shape), dtype=dtype, layout=None, quant=None)

"""The shape of each tensor's data: the one that it has, or the one that its count allows."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding

from ..._check.comparison import Comparison
from ..._check.dims import DimSolver, solve
from ..._meta.dtypes import dtype_name, packed_bytes, traits
from ..._meta.errors import MetaError, locating
from ..._meta.expressions import Polynomial
from ..._meta.flat import FlatTree
from ..._meta.settings import is_tracing, own_settings
from ..._meta.shapes import format_shape, has_rank
from ..._meta.tensor import TensorMeta, known_dtype
from ..placing import BuiltArray
from . import raw_bytes
from .inputs import GivenData

_Sizes: TypeAlias = tuple[int, ...]
# A dim whose bound names are filled in: a size, an expression over the other names, or unknown.
_OpenDim: TypeAlias = int | Polynomial | None
_HOW_TO_STATE_IT = "give shape=, or bind the meta's dims"


def stored_shapes(
    flat: FlatTree, givens: Sequence[GivenData], comparison: Comparison
) -> list[_Sizes]:
    """The shape of each whole stored array. Raises all the mismatches in `comparison`.

    Flat data takes its shape from its count. One tensor's count may bind a name that another's
    shape depends on, so this goes in rounds until every shape is known, or none is learned.
    """
    shapes: dict[int, _Sizes] = {}

    def accept(index: int, shape: _Sizes) -> None:
        shapes[index] = shape
        comparison.dims.match_meta(flat.paths[index], flat.metas[index], shape)

    def accept_if_shaped(_: str, __: TensorMeta, index: int) -> None:
        given = givens[index]
        if not _is_flat(given):
            accept(index, given.share.whole_shape(tuple(given.array.shape)))

    flat.each(accept_if_shaped, range(len(givens)))
    comparison.require()
    is_last_round = False
    while len(shapes) < len(givens):
        known_before = len(shapes)
        for index, given in enumerate(givens):
            if index in shapes:
                continue
            with locating(flat.paths[index]):
                shape = _shape_by_count(given, comparison.dims, must_decide=is_last_round)
                if shape is not None:
                    accept(index, shape)
        comparison.require()
        is_last_round = len(shapes) == known_before
    return [shapes[index] for index in range(len(givens))]


def values_in_shape(given: GivenData, whole_shape: _Sizes) -> BuiltArray:
    """The values that this process holds, in their shape."""
    shape = given.share.local_shape(whole_shape)
    if not given.is_raw:
        return _reshaped(given.array, shape)
    buffer, dtype = np.asarray(given.array), known_dtype(given.meta)
    if traits(dtype).kind == "key":
        return buffer.view(np.uint32).reshape(*shape, dtype.itemsize // 4)
    return raw_bytes.unpack(buffer, dtype, math.prod(shape)).reshape(shape)


def _is_flat(given: GivenData) -> bool:
    rank = len(given.array.shape)
    return rank == 1 or (rank == 0 and has_rank(given.meta.shape))


def _reshaped(array: BuiltArray, shape: _Sizes) -> BuiltArray:
    if tuple(array.shape) == shape:
        return array
    if not isinstance(array, jax.Array):
        return array.reshape(shape)
    with own_settings():
        mesh = jax.typeof(array).sharding.mesh
        if mesh.explicit_axes:
            # JAX refuses to guess how an Explicit split of flat data falls on the new dims.
            if not is_tracing() and isinstance(array.sharding, NamedSharding):
                mesh = array.sharding.mesh
            array = jax.device_put(array, NamedSharding(mesh, jax.P()))
        return array.reshape(shape)


def _shape_by_count(given: GivenData, solver: DimSolver, *, must_decide: bool) -> _Sizes | None:
    """The one shape that flat data fits. While several do, `None`, or an error if `must_decide`."""
    stated = given.meta.storage_shape
    pattern = solver.spread(stated)
    if not has_rank(pattern):
        if must_decide:
            raise MetaError(
                f"flat data cannot tell the rank of {format_shape(stated)}; {_HOW_TO_STATE_IT}"
            )
        return None
    dims: list[_OpenDim] = []
    for dim in pattern:
        if isinstance(dim, str):
            dims.append(solver.value_of(dim))
        else:
            dims.append(dim if isinstance(dim, int) else None)

    shapes: list[_Sizes] = []
    is_ambiguous = False
    for count in _possible_counts(given, dims):
        fitting = _shapes_with_count(dims, count)
        if fitting is None:
            is_ambiguous = True
        else:
            shapes += fitting
    if not is_ambiguous and not shapes:
        raise MetaError(_wrong_count(given, dims))
    if not is_ambiguous and len(shapes) == 1:
        return shapes[0]
    if must_decide:
        raise MetaError(
            f"{_amount(given)} fit {format_shape(stated)} in more than one way; {_HOW_TO_STATE_IT}"
        )
    return None


def _known_count(dims: Sequence[_OpenDim]) -> int:
    """The product of the dims that are sizes."""
    return math.prod(dim for dim in dims if isinstance(dim, int))


def _open_dims(dims: Sequence[_OpenDim]) -> list[Polynomial | None]:
    return [dim for dim in dims if not isinstance(dim, int)]


def _possible_counts(given: GivenData, dims: Sequence[_OpenDim]) -> list[int]:
    """The numbers of elements that the whole array may have."""
    dtype, length = known_dtype(given.meta), math.prod(given.array.shape)
    local_counts: Sequence[int] = [length]
    if given.is_raw and traits(dtype).kind == "float0":
        # float0 takes no bytes, so an empty buffer fits any count. Two counts are enough to show
        # that an open dim is ambiguous.
        return [] if length else sorted({0, _known_count(dims)})
    if given.is_raw:
        local_counts = raw_bytes.counts_in(length, dtype)
    counts = []
    for local_count in local_counts:
        count = given.share.whole_count(local_count)
        if count is not None:
            counts.append(count)
    return counts


def _shapes_with_count(dims: Sequence[_OpenDim], count: int) -> list[_Sizes] | None:
    """The shape of `count` elements that fits `dims`, or no shape. `None` if several may fit."""
    known, open_dims = _known_count(dims), _open_dims(dims)
    if known == 0:
        if count != 0:
            return []
        if open_dims:
            return None
    elif count % known or (not open_dims and count != known):
        return []
    if len(open_dims) <= 1:
        return [tuple(dim if isinstance(dim, int) else count // known for dim in dims)]

    # Several open dims can be solved for only if they depend on one name, as in ("n", "2*n").
    product = Polynomial.of(1)
    for dim in open_dims:
        if dim is None:
            return None
        product *= dim
    roots = solve(product, count // known)
    if roots is None or len(roots) > 1:
        return None
    return [_with_name_bound(dims, root) for root in roots]


def _with_name_bound(dims: Sequence[_OpenDim], size: int) -> _Sizes:
    shape = []
    for dim in dims:
        if isinstance(dim, Polynomial):
            shape.append(dim.evaluate(dict.fromkeys(dim.names, size)))
        else:
            shape.append(dim)
    return tuple(shape)


def _amount(given: GivenData) -> str:
    unit = "bytes" if given.is_raw else "values"
    return f"{math.prod(given.array.shape):,} {unit}"


def _wrong_count(given: GivenData, dims: Sequence[_OpenDim]) -> str:
    """The message for flat data that fits no shape."""
    dtype, share = known_dtype(given.meta), given.share
    count, open_dims = _known_count(dims), _open_dims(dims)
    is_exact = not open_dims or count == 0
    if is_exact:
        count = share.local_count(count)
    needed = f"{count:,} values"
    if given.is_raw and (is_exact or count * traits(dtype).bits % 8 == 0):
        needed = f"{packed_bytes(count, dtype):,} bytes"
    shown_dims = [None if dim is None else str(dim) for dim in dims]
    subject = dtype_name(dtype) + format_shape(shown_dims)
    if is_exact:
        if share.held != share.total:
            needed += " in this process"
        return f"{subject} takes {needed}, found {_amount(given)}"
    if len(open_dims) > 1:
        return f"no sizes of {subject} come to {_amount(given)}"
    return f"{subject} takes a multiple of {needed}, found {_amount(given)}"

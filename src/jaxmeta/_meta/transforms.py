"""Changing a meta's dims, so that its sharding, its scales and its bounds follow them."""

from typing import overload

import jax
from jax.sharding import NamedSharding

from . import placement
from .bounds import map_bounds
from .described import Described, MetaT
from .errors import MetaError
from .host import HostArray
from .layouts import parse_layout
from .quant import QuantParams, QuantValues, as_axes, map_values
from .shapes import Bindings, as_shape, bind_shape, dim_names, ranked
from .value import altered


def names_in(meta: Described) -> set[str]:
    """The names among the dims, its scale's included."""
    names = dim_names(meta.shape)
    if meta.quant is not None:
        names |= dim_names(as_shape(meta.quant.scale.shape))
    return names


def bound(meta: MetaT, bindings: Bindings) -> MetaT:
    """`bind`, with bindings that are validated already, and may have names that `meta` lacks."""
    if names_in(meta).isdisjoint(bindings):
        return meta

    def bind_values(values: QuantValues) -> QuantValues:
        if isinstance(values, Described):
            return bound(values, bindings)
        return values

    quant = meta.quant
    if quant is not None:
        quant = map_values(quant, bind_values)
    shape = bind_shape(meta.shape, bindings)
    sharding = meta.sharding
    if meta._drops_uneven and isinstance(sharding, NamedSharding):
        storage_shape = altered(meta, shape=shape).storage_shape
        splits = placement.splits_of(sharding.spec)
        splits = placement.even_splits(sharding.mesh, splits, storage_shape)
        sharding = placement.respec(sharding, splits)
    return meta.replace(shape=shape, sharding=sharding, quant=quant)


def with_leading_dims(meta: MetaT, dims: tuple[object, ...]) -> MetaT:
    """`meta` with `dims` in front. They are unsplit, and share the scales."""
    own_dims = (...,) if meta.shape is None else meta.shape
    shape = as_shape((*dims, *own_dims))
    sharding = meta.sharding
    if isinstance(sharding, NamedSharding):
        splits = placement.splits_of(sharding.spec)
        if splits:
            ranked(as_shape(dims))  # The splits can only move by a known number of dims.
            sharding = placement.respec(sharding, ((),) * len(dims) + splits)
    quant = meta.quant
    if quant is not None:
        quant = _batched_quant(quant, len(dims))
    layout = meta.layout
    if layout is not None:
        layout = parse_layout(layout).batched(len(dims))
    return meta.replace(shape=shape, sharding=sharding, quant=quant, layout=layout)


def _batched_quant(quant: QuantParams, count: int) -> QuantParams:
    if quant.axis is None:
        return quant

    def widen(values: QuantValues) -> QuantValues:
        if not _has_tensor_rank(quant, values):
            return values
        if isinstance(values, Described):
            return values.batched(*[1] * count)
        return values[(None,) * count]

    axes, _ = as_axes(quant.axis, None)
    new_axes = []
    for axis in axes:
        if axis >= 0:  # One that counts from the end stays as it is.
            axis += count
        new_axes.append(axis)
    return map_values(quant, widen, axis=new_axes)


@overload
def transposed(values: MetaT, order: tuple[int, ...], layout: str | None = None) -> MetaT: ...
@overload
def transposed(values: jax.Array | HostArray, order: tuple[int, ...]) -> jax.Array | HostArray: ...
def transposed(
    values: QuantValues, order: tuple[int, ...], layout: str | None = None
) -> QuantValues:
    """A meta, or the array of a scale, whose axis i is the old axis `order[i]`."""
    if not isinstance(values, Described):
        return values.transpose(order)
    meta = values

    def transpose_bound(array: HostArray) -> HostArray:
        return array[(None,) * (len(order) - array.ndim)].transpose(order)

    sharding = meta.sharding
    if isinstance(sharding, NamedSharding):
        splits = placement.splits_of(sharding.spec, len(order))
        if len(splits) > len(order):
            raise MetaError(
                f"the sharding splits the block dim that {meta.layout} stores last, which the new "
                "layout has no place for; shard it with that dim whole"
            )
        sharding = placement.respec(sharding, [splits[axis] for axis in order])
    old_dims = ranked(meta.shape)
    quant = meta.quant
    if quant is not None:
        quant = _transposed_quant(quant, order)
    return meta.replace(
        shape=[old_dims[axis] for axis in order],
        layout=layout,
        sharding=sharding,
        quant=quant,
        bounds=map_bounds(meta.bounds, transpose_bound),
    )


def _transposed_quant(quant: QuantParams, order: tuple[int, ...]) -> QuantParams:
    if quant.axis is None:
        return quant

    def transpose(values: QuantValues) -> QuantValues:
        if _has_tensor_rank(quant, values):
            return transposed(values, order)
        return values

    axes, _ = as_axes(quant.axis, None)
    new_axes = []
    for axis in axes:
        new_axis = order.index(axis % len(order))
        # An axis that counts from the end still does, so that a round trip gives an equal meta.
        if axis < 0:
            new_axis -= len(order)
        new_axes.append(new_axis)
    return map_values(quant, transpose, axis=new_axes)


def _has_tensor_rank(quant: QuantParams, values: QuantValues) -> bool:
    """Whether a scale or a zero point has a dim for each of the tensor's, as blocked ones do."""
    return quant.block_size is not None and values.shape != ()

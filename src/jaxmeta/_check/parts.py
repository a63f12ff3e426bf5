"""`local=True`: arrays that are this process's part of the whole that their metas describe."""

from typing import NamedTuple

import numpy as np
from jax.sharding import NamedSharding

from .._meta.arrays import HostArray
from .._meta.bounds import map_bounds
from .._meta.errors import MetaError
from .._meta.placement import box_of, count_ways, is_abstract, splits_of
from .._meta.shapes import Shape, format_shape
from .._meta.tensor import TensorMeta, layout_of
from .._meta.value import altered


class Cut(NamedTuple):
    """A dim is cut into `total` shards, of which this process holds some but not all."""

    axis: int
    total: int
    held: list[int]


def cuts_of(meta: TensorMeta) -> list[Cut]:
    sharding = meta.sharding
    if is_abstract(sharding):
        raise MetaError(
            "local=True needs a mesh of devices, to tell which part this process holds; "
            "an AbstractMesh has none"
        )
    if not isinstance(sharding, NamedSharding) or sharding.is_fully_addressable:
        return []
    counts = [
        count_ways(sharding.mesh, axes) for axes in splits_of(sharding.spec, len(sharding.spec))
    ]
    # In an array of the shape `counts`, each shard is one element.
    indices = sharding.addressable_devices_indices_map(tuple(counts)).values()
    if not indices:
        raise MetaError("this process holds no part of the array, so local=True has none to check")
    cuts = []
    for axis, count in enumerate(counts):
        held = sorted({box_of(index, counts)[axis][0] for index in indices})
        if len(held) < count:
            cuts.append(Cut(axis, count, held))
    return cuts


def whole_shape(part: Shape, cuts: list[Cut]) -> Shape | None:
    """The shape that has this part, or `None` if the part does not divide among its shards."""
    shape = list(part)
    for axis, count, held in cuts:
        size = shape[axis] if axis < len(shape) else None
        if isinstance(size, int):
            if size % len(held):
                return None
            shape[axis] = size // len(held) * count
    return tuple(shape)


def explain_part(part: Shape, cuts: list[Cut]) -> str:
    shares = [f"{len(held)} of the {count} shards of axis {axis}" for axis, count, held in cuts]
    return f"this process's part is {format_shape(part)}, for {' and '.join(shares)}"


def meta_for_values(meta: TensorMeta, whole: Shape, cuts: list[Cut]) -> TensorMeta:
    """`meta`, with only those bounds that apply to the part of an array of the shape `whole`."""
    is_padded = meta.layout is not None and layout_of(meta).padded_axis is not None
    has_many_scales = meta.bounds and meta.quant and meta.quant.axis is not None
    if is_padded or has_many_scales:
        raise MetaError(
            "the values of a part cannot be lined up with the padding or the scales of the whole; "
            "check the array that from_data(local=True) makes of it"
        )

    def own_part(bound: HostArray) -> HostArray:
        for axis, count, held in cuts:
            # A bound broadcasts from the last dim.
            its_axis = axis - len(whole) + bound.ndim
            if its_axis >= 0 and bound.shape[its_axis] > 1:
                shards = np.array_split(bound, count, its_axis)
                bound = np.concatenate([shards[number] for number in held], its_axis)
        return bound

    return altered(meta, bounds=map_bounds(meta.bounds, own_part))

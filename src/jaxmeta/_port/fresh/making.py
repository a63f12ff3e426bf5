"""The arrays that a `FreshPlan` calls for. Each is just as its target says, and owns its memory."""

from collections.abc import Mapping

import jax

from ..._build.casting import cast_array, cast_checked
from ..._build.data.from_data import require_stored_range
from ..._build.fill.plans import FillPlan
from ..._build.fill.seeds import needs_encoding
from ..._build.placing import BuiltArray, Target, place, place_jax
from ..._build.shards import Assembly, aligned, boxes_of
from ..._meta.arrays import LibraryArray, Shaped, is_concrete, is_number
from ..._meta.dtypes import DType, traits
from ..._meta.errors import locating
from ..._meta.host import HostArray, fetch
from ..._meta.placement import shape_of
from ..._meta.tensor import TensorMeta, known_dtype, meta_of
from ..in_memory import ArrayData
from ..matching.dtypes import as_stored
from .computing import compute_arrays
from .plan import FreshPlan
from .supply import Supply


def make_fresh(plan: FreshPlan, targets: Mapping[int, Target]) -> Mapping[int, LibraryArray]:
    if not plan.metas:
        return {}
    needed = {position: targets[position] for position in plan.metas}
    if plan.supply is None:
        return _filled(plan, needed)
    return _supplied(plan, plan.supply, needed)


def _filled(plan: FreshPlan, targets: Mapping[int, Target]) -> dict[int, BuiltArray]:
    positions = list(targets)
    encoded = {}
    for index, position in enumerate(positions):
        if needs_encoding(plan.declared[position], plan.number):
            encoded[index] = plan.declared[position]
    fill = FillPlan(
        list(targets.values()), in_tree=True, encoded=encoded, is_cached=False, is_constant=False
    )
    arrays = fill.run(plan.number, lambda index: f"init for {plan.paths[positions[index]]}")
    return {at: array for at, array in zip(positions, arrays, strict=True) if array is not None}


def _supplied(
    plan: FreshPlan, supply: Supply, targets: Mapping[int, Target]
) -> dict[int, LibraryArray]:
    values = {**supply.values, **compute_arrays(supply, targets, plan.paths)}
    arrays: dict[int, LibraryArray] = {}
    # Processes do this part together, so it comes before the checks, which one may fail alone.
    for position, target in targets.items():
        value = values[position]
        is_checked = plan.declared[position].quant is not None
        if not is_concrete(value) or not _has_the_devices(value, target):
            continue
        if value.dtype == target.dtype and not is_checked:
            arrays[position] = place(value, target, copy=position not in supply.computed)
        elif not value.is_fully_addressable:
            # The host can see only the shards that this process holds.
            values[position] = place_jax(value, target._replace(dtype=value.dtype, weak_type=False))
    for position, target in targets.items():
        value = values.pop(position)
        if position not in arrays:
            with locating(f"init for {plan.paths[position]}"):
                arrays[position] = _through_host(value, target, plan.declared[position])
    return arrays


def _has_the_devices(array: jax.Array, target: Target) -> bool:
    if target.library != "jax":
        return False
    if target.sharding is None:
        return not array.committed
    return array.sharding.device_set == target.sharding.device_set


def _through_host(value: Shaped | complex, target: Target, meta: TensorMeta) -> LibraryArray:
    """A checked copy. The host holds only one box of a sharded array at a time."""
    if is_number(value):
        return place(cast_checked(value, target.dtype), target)
    if target.sharding is None:
        return place(_checked(fetch(value), target.dtype, meta), target, copy=True)
    dtype = known_dtype(as_stored(meta_of(value)))
    assembly = Assembly(target)
    for box in boxes_of(target):
        values = aligned(shape_of(box), dtype)
        with ArrayData(value).open() as read:
            read(box, values)
        jax.block_until_ready(assembly.add({box: _checked(values, target.dtype, meta)}))
    return assembly.array()


def _checked(values: HostArray, dtype: DType, meta: TensorMeta) -> HostArray:
    if values.dtype != dtype and traits(dtype).kind != "key":
        values = cast_array(values, dtype, with_index=False)
    if meta.quant is not None:
        require_stored_range(meta, values)
    return values

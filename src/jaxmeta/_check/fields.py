"""Whether two tensors agree, in each field but the shape."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from .._meta.arrays import is_concrete, is_torch
from .._meta.dtypes import dtype_name, traits
from .._meta.placement import format_sharding, is_abstract, pending_sums, splits_of
from .._meta.quant import blocks_by_axis, same_values, stored_range
from .._meta.tensor import TensorMeta


def differences(
    expected: TensorMeta, found: TensorMeta, values: tuple[Any, Any], *, strict: bool
) -> Iterator[tuple[str, Any, Any, str]]:
    """Each differing field, both its sides and a note. `values` are what the metas describe."""
    if expected.dtype is not None and expected.dtype is not found.dtype:
        yield "dtype", expected.dtype, found.dtype, _cast_advice(expected, values[1])
    if strict and expected.weak_type != found.weak_type:
        advice = "a Python scalar is weakly typed; give it a dtype, as in jnp.int32(0)"
        yield "weak_type", expected.weak_type, found.weak_type, advice
    is_held = is_concrete(values[1])
    sharding = values[1].sharding if is_held else found.sharding
    if strict and is_held and is_concrete(values[0]) and values[0].committed != values[1].committed:
        yield "sharding", expected.sharding, found.sharding, "jax.device_put places an array"
    elif (
        strict
        and is_held
        and is_concrete(values[0])
        and _mesh_type(values[0]) != _mesh_type(values[1])
    ):
        yield (
            "sharding",
            expected.sharding,
            found.sharding,
            "the meshes' axes or their types differ",
        )
    elif expected.sharding is not None and sharding is not None:
        is_traced = any(isinstance(value, jax.core.Tracer) for value in values)
        if not same_placement(expected.sharding, sharding, is_traced):
            reads_alike = format_sharding(expected.sharding) == format_sharding(sharding)
            note = "on other devices, or in another order" if reads_alike else ""
            yield "sharding", expected.sharding, sharding, note
    if expected.layout and found.layout and expected.layout != found.layout:
        yield "layout", expected.layout, found.layout, ""
    if expected.quant and found.quant and not _same_quantization(expected, found):
        reads_alike = repr(expected.quant) == repr(found.quant)
        yield "quant", expected.quant, found.quant, "the values differ" if reads_alike else ""


def _mesh_type(array: Any) -> Any:
    return jax.typeof(array).sharding.mesh


def _cast_advice(expected: TensorMeta, value: Any) -> str:
    name = dtype_name(expected.dtype)
    if traits(expected.dtype).kind == "key":
        return "make keys with jax.random.key or jax.random.wrap_key_data"
    if is_torch(value):
        return f"cast it with .to(torch.{name})"
    is_castable = hasattr(value, "astype") and name not in ("string", "float0")
    return f'cast it with .astype("{name}")' if is_castable else ""


@functools.lru_cache(maxsize=1024)
def same_placement(left: Sharding, right: Sharding, is_traced: bool = False) -> bool:
    if (left.memory_kind or "device") != (right.memory_kind or "device"):
        return False
    if pending_sums(left) != pending_sums(right):
        return False
    named = [side for side in (left, right) if isinstance(side, NamedSharding)]
    if not is_abstract(left) and not is_abstract(right):
        return left.is_equivalent_to(right, max((len(side.spec) for side in named), default=0))
    if left.num_devices != right.num_devices or len(named) < 2:
        return left.num_devices == right.num_devices == 1
    # A tracer does not know its splits along Auto axes, and has none along Manual ones.
    unknown = {a for s in named if is_traced for a in (*s.mesh.auto_axes, *s.mesh.manual_axes)}

    def cuts(side: NamedSharding) -> Any:
        sizes = side.mesh.shape
        return splits_of(
            tuple((axis, sizes[axis]) for axis in axes if sizes[axis] > 1 and axis not in unknown)
            for axes in splits_of(side.spec)
        )

    return bool(cuts(named[0]) == cuts(named[1]))


def _same_quantization(expected: TensorMeta, found: TensorMeta) -> bool:
    def scheme(meta: Any) -> tuple[Any, ...]:
        quant = meta.quant
        axes = blocks_by_axis(quant.axis, quant.block_size, len(meta.shape or ()))
        limits = stored_range(meta.dtype, quant.bits, quant.narrow)
        return list(axes.items()), limits, quant.rounding, quant.scale.dtype

    def agree(left: Any, right: Any) -> bool:
        # Values that are only described may be any.
        if isinstance(left, TensorMeta) or isinstance(right, TensorMeta):
            return True
        if isinstance(left, jax.core.Tracer) or isinstance(right, jax.core.Tracer):
            return left is right
        if () in (left.shape, right.shape):
            return bool(np.all(np.asarray(left, np.float64) == np.asarray(right, np.float64)))
        return same_values(left, right)

    left: Any = expected.quant
    right: Any = found.quant
    return (
        scheme(expected) == scheme(found)
        and agree(left.scale, right.scale)
        and agree(left.zero_point, right.zero_point)
    )

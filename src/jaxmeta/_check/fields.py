"""Whether two tensors agree, in each field but the shape."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from .._meta.arrays import has_values, is_concrete, is_number, is_torch
from .._meta.dtypes import DType, allows_explicit_x64, canonical_dtype, dtype_name, traits
from .._meta.layouts import blocks_of
from .._meta.placement import (
    format_sharding,
    is_abstract,
    is_offloaded,
    memory_kind_of,
    pending_sums,
    splits_of,
)
from .._meta.quant import blocks_by_axis, same_values, stored_range
from .._meta.tensor import TensorMeta


def differences(
    expected: TensorMeta, found: TensorMeta, values: tuple[Any, Any], *, strict: bool
) -> Iterator[tuple[str, Any, Any, str]]:
    """Each differing field, both its sides and a note. `values` are what the metas describe."""
    if expected.dtype is not None and expected.dtype is not found.dtype:
        advice = _cast_advice(expected.dtype, found.dtype, values[1])
        yield "dtype", expected.dtype, found.dtype, advice
    if strict and expected.weak_type != found.weak_type:
        name = dtype_name((expected if expected.weak_type else found).dtype)
        advice = f'a Python scalar is weakly typed; give it a dtype, as in jnp.asarray(x, "{name}")'
        yield "weak_type", expected.weak_type, found.weak_type, advice
    if (
        strict
        and len(kinds := [_kind_of(x) for x in values if has_values(x)]) == len({*kinds}) == 2
    ):
        yield "structure", *kinds, ""  # type: ignore[misc]
    sharding = values[1].sharding if is_concrete(values[1]) else found.sharding
    if strict and (reason := _why_placed_apart(*values)):
        yield "sharding", expected.sharding, found.sharding, reason
    elif expected.sharding is not None and sharding is not None:
        is_traced = any(isinstance(value, jax.core.Tracer) for value in values)
        if not same_placement(expected.sharding, sharding, is_traced):
            reads_alike = format_sharding(expected.sharding) == format_sharding(sharding)
            note = "on other devices, or in another order" if reads_alike else ""
            yield "sharding", expected.sharding, sharding, note
    if expected.layout != found.layout and _both_tell_layouts(expected, found, values):
        yield "layout", expected.layout, found.layout, ""
    if expected.quant and found.quant and not _same_quantization(expected, found):
        reads_alike = repr(expected.quant) == repr(found.quant)
        yield "quant", expected.quant, found.quant, "the values differ" if reads_alike else ""


def _both_tell_layouts(expected: TensorMeta, found: TensorMeta, values: tuple[Any, Any]) -> bool:
    if blocks_of(expected.layout) or blocks_of(found.layout):
        # A meta without blocks says that it has none, while an array is what they decode to.
        return all(isinstance(value, TensorMeta) for value in values)
    return bool(expected.layout and found.layout)


def _kind_of(array: Any) -> str:
    return "a Ref" if isinstance(array, jax.Ref) else "an array"


def _why_placed_apart(left: Any, right: Any) -> str | None:
    """Why `jit` would trace or compile again for the places of two arrays that exist."""
    if is_concrete(left) and is_concrete(right) and left.committed != right.committed:
        return "jax.device_put places an array"
    on_devices = [x for x in (left, right) if is_concrete(x)]
    on_host = [
        x for x in (left, right) if isinstance(x, np.ndarray | np.generic | int | float | complex)
    ]
    if not on_devices or len(on_devices + on_host) < 2:
        return None
    first, second = (jax.typeof(x) for x in (*on_devices, 0)[:2])
    if first.sharding.mesh != second.sharding.mesh:
        return (
            "jax.device_put places an array"
            if on_host
            else "the meshes' axes or their types differ"
        )
    if on_host and is_offloaded(on_devices[0].sharding):
        return "jax.device_put places an array"
    if splits_of(first.sharding.spec) != splits_of(second.sharding.spec):
        return "the splits along Explicit axes are part of an array's type"
    return None


def _cast_advice(wanted: DType, found: DType, value: Any) -> str:
    row, kind = traits(wanted), found and traits(found).kind
    if row.kind == "key":
        return "make keys with jax.random.key or jax.random.wrap_key_data"
    if kind == "key":
        return "jax.random.key_data gives a key's data" if row.name == "uint32" else ""
    if {row.kind, kind} & {"string", "float0"} or (kind == "complex" and row.kind != kind):
        return ""
    if is_number(value):
        return f"{value!r:.40} is beyond its least or greatest value" if kind == row.kind else ""
    if is_torch(value):
        exists = row.bits >= 8 and hasattr(sys.modules["torch"], row.name)
        return f"cast it with .to(torch.{row.name})" if exists else ""
    if isinstance(value, jax.Array):
        if canonical_dtype(wanted) is not wanted and not allows_explicit_x64():
            return "JAX narrows 64 bits; turn on jax_enable_x64, or use the metas' .canonical()"
        return f'cast it with .astype("{row.name}")' if row.buildable else ""
    # NumPy has no cast between some of ml_dtypes' types.
    is_castable = isinstance(value, np.ndarray | np.generic) and np.can_cast(
        found, wanted, "unsafe"
    )
    return f'cast it with .astype("{row.name}")' if is_castable else ""


@functools.lru_cache(maxsize=1024)
def same_placement(left: Sharding, right: Sharding, is_traced: bool = False) -> bool:
    if memory_kind_of(left) != memory_kind_of(right):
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

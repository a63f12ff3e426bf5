"""Whether two tensors agree, in each field but the shape."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from .._meta.arrays import has_values, is_concrete, is_number, is_torch
from .._meta.dtypes import DType, allows_explicit_x64, canonical_dtype, dtype_name, holds, traits
from .._meta.layouts import blocks_of
from .._meta.placement import format_sharding
from .._meta.quant import QuantParams, blocks_by_axis, same_values, stored_range
from .._meta.tensor import TensorMeta
from .shardings import same_placement, why_jit_tells_apart
from .values.elements import Numbers


class FieldDifference(NamedTuple):
    """A field in which two tensors differ. The note, which may be empty, explains or advises."""

    field: str
    expected: object
    found: object
    note: str = ""


def differences(
    expected: TensorMeta, found: TensorMeta, leaves: tuple[object, object], *, strict: bool
) -> Iterator[FieldDifference]:
    """Each field that differs. `leaves` are the arrays, numbers or metas that the metas are of."""
    expected_leaf, found_leaf = leaves
    if expected.dtype is not None and expected.dtype is not found.dtype:
        advice = _cast_advice(expected.dtype, found.dtype, found_leaf)
        if advice and _may_be_quantized(found.dtype, expected.dtype):
            advice = f"unless it is quantized and has a scale, {advice}"
        yield FieldDifference("dtype", expected.dtype, found.dtype, advice)

    if strict and expected.weak_type != found.weak_type:
        weak = expected if expected.weak_type else found
        advice = (
            "a Python scalar is weakly typed; "
            f'give it a dtype, as in jnp.asarray(x, "{dtype_name(weak.dtype)}")'
        )
        yield FieldDifference("weak_type", expected.weak_type, found.weak_type, advice)

    if strict and has_values(expected_leaf) and has_values(found_leaf):
        expected_kind, found_kind = _kind_of(expected_leaf), _kind_of(found_leaf)
        if expected_kind != found_kind:
            yield FieldDifference("structure", expected_kind, found_kind)

    reason = why_jit_tells_apart(expected_leaf, found_leaf) if strict else None
    if reason:
        yield FieldDifference("sharding", expected.sharding, found.sharding, reason)
    elif expected.sharding is not None:
        # An uncommitted array's meta has no sharding, but the array does lie somewhere.
        sharding = found_leaf.sharding if is_concrete(found_leaf) else found.sharding
        is_traced = _is_tracer(expected_leaf) or _is_tracer(found_leaf)
        if sharding is not None and not same_placement(expected.sharding, sharding, is_traced):
            note = ""
            if format_sharding(expected.sharding) == format_sharding(sharding):
                note = "on other devices, or in another order"
            yield FieldDifference("sharding", expected.sharding, sharding, note)

    if expected.layout != found.layout and _both_state_layouts(expected, found, leaves):
        yield FieldDifference("layout", expected.layout, found.layout)

    if expected.quant and found.quant:
        is_same = (
            _scheme(expected, expected.quant) == _scheme(found, found.quant)
            and _values_agree(expected.quant.scale, found.quant.scale)
            and _values_agree(expected.quant.zero_point, found.quant.zero_point)
        )
        if not is_same:
            note = "the values differ" if repr(expected.quant) == repr(found.quant) else ""
            yield FieldDifference("quant", expected.quant, found.quant, note)


def _is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _kind_of(array: object) -> str:
    return "a Ref" if isinstance(array, jax.Ref) else "an array"


def _both_state_layouts(
    expected: TensorMeta, found: TensorMeta, leaves: tuple[object, object]
) -> bool:
    if blocks_of(expected.layout) or blocks_of(found.layout):
        # GGUF's blocks are compared between metas, where no layout means no blocks. An array is
        # what the blocks decode to, so it says nothing about them.
        return all(isinstance(leaf, TensorMeta) for leaf in leaves)
    return bool(expected.layout and found.layout)


def _cast_advice(expected: DType, found: DType | None, leaf: object) -> str:
    """How to give `leaf` the expected dtype, or nothing if there is no safe way."""
    target = traits(expected)
    found_kind = None if found is None else traits(found).kind
    if target.kind == "key":
        return "make keys with jax.random.key or jax.random.wrap_key_data"
    if found_kind == "key":
        return "jax.random.key_data gives a key's data" if target.name == "uint32" else ""
    if target.kind in ("string", "float0") or found_kind in ("string", "float0"):
        return ""
    if found_kind == "complex" and target.kind != "complex":
        return ""

    astype = f'cast it with .astype("{target.name}")'
    if is_number(leaf):
        if found_kind == target.kind and not holds(expected, leaf):
            return f"{leaf!r:.40} is outside the range of {target.name}"
    elif is_torch(leaf):
        if target.bits >= 8 and hasattr(sys.modules["torch"], target.name):
            return f"cast it with .to(torch.{target.name})"
    elif isinstance(leaf, jax.Array):
        if canonical_dtype(expected) is not expected and not allows_explicit_x64():
            return "JAX narrows 64 bits; turn on jax_enable_x64, or use the metas' .canonical()"
        if target.buildable:
            return astype
    elif isinstance(leaf, np.ndarray | np.generic) and found is not None:
        # NumPy has no cast between some of ml_dtypes' types.
        return astype if np.can_cast(found, expected, "unsafe") else ""
    return ""


def _may_be_quantized(found: DType | None, expected: DType) -> bool:
    """Whether these are the dtypes of a weight's quantized values, and of the weight."""
    if found is None or traits(expected).kind != "float" or traits(expected).bits not in (16, 32):
        return False
    return traits(found).name.startswith(("float8", "float4", "int8", "int4"))


class _QuantScheme(NamedTuple):
    """How a tensor is quantized, apart from the values of its scales and zero points."""

    block_by_axis: list[tuple[int, int]]
    stored_range: tuple[float, float]
    rounding: str
    scale_dtype: DType | None


def _scheme(meta: TensorMeta, quant: QuantParams) -> _QuantScheme:
    blocks = blocks_by_axis(quant.axis, quant.block_size, len(meta.shape or ()))
    limits = stored_range(meta.dtype, quant.bits, quant.narrow)
    return _QuantScheme(list(blocks.items()), limits, quant.rounding, quant.scale.dtype)


def _values_agree(left: Numbers | TensorMeta, right: Numbers | TensorMeta) -> bool:
    """Whether two scales, or two zero points, agree. A meta agrees with any values."""
    if isinstance(left, TensorMeta) or isinstance(right, TensorMeta):
        return True
    if _is_tracer(left) or _is_tracer(right):
        return left is right
    if left.shape == () or right.shape == ():
        return bool(np.all(np.asarray(left, np.float64) == np.asarray(right, np.float64)))
    return same_values(left, right)

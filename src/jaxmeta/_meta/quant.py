"""`QuantParams`: how stored values map to real ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import ml_dtypes
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from .described import Described
from .dtypes import DType, as_dtype, dtype_name, integer_range, traits, unpickled_dtype
from .errors import MetaError
from .host import read_only, to_numpy
from .placement import Splits, even_splits, splits_of
from .shapes import Shape, as_int, as_shape, count_blocks, format_shape, has_rank
from .value import CHILD, Record, changed_fields, per_value, static_fields

Ints: TypeAlias = int | Sequence[int] | None
_ROUNDINGS = ("half_even", "half_away")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class QuantParams(Record):
    """How stored values map to real ones: real = (stored - zero_point) * scale.

    The stored type is the dtype of the `TensorMeta` that holds these.

    Args:
        scale: Positive numbers, or a `TensorMeta` that describes values yet to come.
        zero_point: One value, or as many as the scale has, or a `TensorMeta`.
        bits: How many of an integer's bits are used.
        axis: The axis or axes that the scale varies along. The scale has one dim for each.
        block_size: Cuts those axes into blocks. The scale then has the tensor's rank.
        narrow: Whether the least integer is left out, so that the range is symmetric.
        rounding: `"half_even"` or `"half_away"`.

    Raises:
        MetaError: A scale is not positive and finite, or the shapes and the axes disagree.

    >>> jm.QuantParams([0.5, 0.25], axis=0)
    QuantParams([0.5, 0.25], axis=0)
    """

    scale: Any = dataclasses.field(metadata=CHILD)
    zero_point: Any = dataclasses.field(default=0, metadata=CHILD)
    bits: int | None = None
    axis: int | tuple[int, ...] | None = None
    block_size: int | tuple[int, ...] | None = None
    narrow: bool = False
    rounding: str = "half_even"

    def __init__(
        self,
        scale: Any,
        zero_point: Any = 0,
        *,
        bits: int | None = None,
        axis: int | Sequence[int] | None = None,
        block_size: int | Sequence[int] | None = None,
        narrow: bool = False,
        rounding: str = "half_even",
    ) -> None:
        if rounding not in _ROUNDINGS:
            raise MetaError(f"rounding is {' or '.join(map(repr, _ROUNDINGS))}, found {rounding!r}")
        if not isinstance(narrow, bool):
            raise TypeError(f"narrow is a bool, found {narrow!r}")
        axes, blocks = as_axes(axis, block_size)
        scale, zero_point = _as_scale(scale), _as_zero_point(zero_point)
        if not axes:
            scale, zero_point = _as_single(scale, "scale"), _as_single(zero_point, "zero point")
        if zero_point.shape != () and as_shape(zero_point.shape) != as_shape(scale.shape):
            raise MetaError(
                f"the zero point has shape {format_shape(zero_point.shape)}; "
                f"give one value, or the scale's shape {format_shape(scale.shape)}"
            )
        vars(self).update(
            scale=scale,
            zero_point=zero_point,
            bits=None if bits is None else as_int(bits, "bits is an int"),
            axis=axes[0] if len(axes) == 1 else axes or None,
            block_size=blocks[0] if len(set(blocks)) == 1 else blocks or None,
            narrow=narrow,
            rounding=rounding,
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantParams):
            return NotImplemented
        return (
            static_fields(self) == static_fields(other)
            and getattr(self.scale, "dtype", None) == getattr(other.scale, "dtype", None)
            and same_values(self.scale, other.scale)
            and same_values(self.zero_point, other.zero_point)
        )

    def __hash__(self) -> int:
        return hash(static_fields(self))

    def __repr__(self) -> str:
        shown = [_format_values(self.scale)]
        if not is_plain_zero(self.zero_point):
            shown.append(_format_values(self.zero_point))
        options = changed_fields(self).items()
        shown += [f"{name}={value!r}" for name, value in options if name != "zero_point"]
        return f"QuantParams({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (static_fields(self), jax.device_get((self.scale, self.zero_point)))


def _unpickle(static: Any, values: Any) -> QuantParams:
    # Stored pickles name this function.
    def mended(array: Any) -> Any:
        unpickled_dtype(np.asarray(array).dtype)
        return read_only(array)

    return QuantParams.tree_unflatten(static, jax.tree.map(mended, values))


def as_axes(axis: Ints, block_size: Ints) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes that a scale varies along, and each one's block size if they are blocked."""
    axes, blocks = _as_ints(axis, "axis"), _as_ints(block_size, "block_size")
    if axis is None and isinstance(block_size, Sequence):
        axes = tuple(range(len(blocks)))
    if blocks and (not axes or len(blocks) not in (1, len(axes)) or min(blocks) < 1):
        raise MetaError(
            "block_size needs an axis, and is a positive int or one for each axis; "
            f"found axis={axis} and block_size={block_size}"
        )
    return axes, blocks * len(axes) if len(blocks) == 1 else blocks


def blocks_by_axis(axis: Ints, block_size: Ints, rank: int) -> dict[int, int]:
    """The axes, counted from the front, each with its block size, which is 1 without blocks."""
    axes, blocks = as_axes(axis, block_size)
    if any(not -rank <= axis < rank for axis in axes):
        raise MetaError(f"quantization axis {axis} is beyond the rank, {rank}")
    by_axis = {a % rank: size for a, size in zip(axes, blocks or [1] * len(axes), strict=True)}
    if len(by_axis) < len(axes):
        raise MetaError(f"quantization axis {axis} names an axis twice")
    return by_axis


def scale_shape(axis: Ints, block_size: Ints, shape: Shape) -> Shape:
    """The shape of the scale for a tensor of `shape`."""
    by_axis = blocks_by_axis(axis, block_size, len(shape))
    if block_size is None:
        return tuple(shape[index] for index in by_axis)
    return tuple(count_blocks(dim, by_axis.get(index, 1)) for index, dim in enumerate(shape))


def scale_splits(
    meta: Described, shape: Shape | None, mesh: Mesh | AbstractMesh, splits: Splits
) -> Splits:
    """The splits for a scale or zero point of `shape`: those of the dims that it varies along."""
    if not shape:
        return ()
    quant, padded = meta.quant, splits_of(splits, meta.ndim)
    along = blocks_by_axis(quant.axis, quant.block_size, meta.ndim)
    axes = range(meta.ndim) if quant.block_size else along
    return even_splits(mesh, tuple(padded[axis] for axis in axes), shape)


def scale_counts(meta: Described) -> list[tuple[int, int, int]]:
    """Each axis that has no size but a number of scales, with its block size and that number."""
    quant, shape = meta.quant, meta.shape or ()
    if quant is None or quant.axis is None:
        return []
    blocks = blocks_by_axis(quant.axis, quant.block_size, len(shape))
    axes = list(blocks if quant.block_size is None else range(len(shape)))
    counts = getattr(quant.scale, "shape", None) or ()
    return [
        (axis, blocks.get(axis, 1), count)
        # Scales that `vmap` has stacked have more dims in front.
        for axis, count in zip(axes[::-1], counts[::-1], strict=False)
        if type(count) is int and type(shape[axis]) is not int and (axis in blocks or count != 1)
    ]


@per_value
def scale_extremes(quant: QuantParams) -> tuple[float, float] | None:
    """The least scale above 0 and the greatest, if they can be seen."""
    values = _host_values(quant.scale)
    if values is None:
        return None
    return float(values.min(initial=1, where=values > 0)), float(values.max(initial=1))


def stored_range(dtype: DType | None, bits: int | None, narrow: bool) -> tuple[float, float]:
    """The least and the greatest value that quantizing may store."""
    row = None if dtype is None else traits(dtype)
    if row and row.kind == "int" and 2 <= row.bits <= 32:
        if bits is not None and not 1 <= bits <= row.bits:
            raise MetaError(f"bits={bits} does not fit {row.name}, which has {row.bits}")
        low, high = integer_range(dtype, bits)
        return low + narrow, high
    if row and row.kind == "float" and row.bits <= 8 and ml_dtypes.finfo(dtype).min < 0:
        if narrow or bits not in (None, row.bits):
            raise MetaError(f"bits and narrow apply to integers, and the dtype is {row.name}")
        largest = float(ml_dtypes.finfo(dtype).max)
        return -largest, largest
    raise MetaError(
        f"{dtype_name(dtype)} cannot store quantized values; "
        "use an integer of 2 to 32 bits, or a signed float8 or float4"
    )


def require_fit(quant: QuantParams, shape: Shape | None, dtype: DType | None) -> None:
    """Refuses parameters that do not suit a tensor of this shape and dtype."""
    low, high = stored_range(dtype, quant.bits, quant.narrow)
    if quant.rounding != "half_even" and traits(dtype).kind == "float":
        raise MetaError(f"{dtype} always rounds half to even, so it cannot take {quant.rounding!r}")
    points = _host_values(quant.zero_point)
    if points is not None:
        bad = ~((low <= points) & (points <= high))
        if bad.any():
            raise MetaError(f"zero point {points[bad][0]:.10g} is outside {low} to {high}")
        if (points.astype(dtype).astype(np.float64) != points).any():
            raise MetaError(f"the zero point must be a value that {dtype} holds exactly")
    if quant.axis is None:
        return
    if not has_rank(shape):
        raise MetaError(f"a quantization axis needs a known rank, found {format_shape(shape)}")
    wanted = scale_shape(quant.axis, quant.block_size, shape)
    found = as_shape(quant.scale.shape)
    if quant.block_size is not None and found is not None and len(found) == len(wanted):
        # Along an axis without blocks, one scale may serve all.
        blocked = blocks_by_axis(quant.axis, quant.block_size, len(shape))
        found = tuple(wanted[i] if n == 1 and i not in blocked else n for i, n in enumerate(found))
    if found is None or len(found) != len(wanted) or any(map(_clash, found, wanted)):
        blocks = "" if quant.block_size is None else f" in blocks of {quant.block_size}"
        raise MetaError(
            f"axis {quant.axis} of {format_shape(shape)}{blocks} needs a scale of shape "
            f"{format_shape(wanted)}, found {format_shape(quant.scale.shape)}"
        )


def map_values(quant: QuantParams, fn: Callable[[Any], Any], **fields: Any) -> QuantParams:
    """`quant` with `fn` applied to its scale and its zero point, and other fields replaced."""
    return dataclasses.replace(
        quant, scale=fn(quant.scale), zero_point=fn(quant.zero_point), **fields
    )


def batched_quant(quant: QuantParams, count: int) -> QuantParams:
    """`quant` for a tensor with `count` more leading dims, all of which share the scales."""
    if quant.axis is None:
        return quant

    def widen(values: Any) -> Any:
        if quant.block_size is None or values.shape == ():
            return values
        return (
            values.batched(*[1] * count)
            if isinstance(values, Described)
            else values[(None,) * count]
        )

    axes = [axis + count if axis >= 0 else axis for axis in _as_ints(quant.axis, "axis")]
    return map_values(quant, widen, axis=axes)


def transposed_quant(
    quant: QuantParams, order: tuple[int, ...], transposed: Callable[[Any, Any], Any]
) -> QuantParams:
    """`quant` for the tensor whose axis i is this one's axis `order[i]`."""
    if quant.axis is None:
        return quant

    def transpose(values: Any) -> Any:
        is_like_tensor = quant.block_size is not None and values.shape != ()
        return transposed(values, order) if is_like_tensor else values

    # An axis that counts from the end still does, so that a round trip gives an equal meta.
    rank = len(order)
    axes = [order.index(axis % rank) - rank * (axis < 0) for axis in _as_ints(quant.axis, "axis")]
    return map_values(quant, transpose, axis=axes)


def same_values(left: Any, right: Any) -> bool:
    """Whether two scales or zero points are equal. Traced ones compare by identity."""
    if left is right:
        return True
    if isinstance(left, jax.core.Tracer) or isinstance(right, jax.core.Tracer):
        return False
    if isinstance(left, Described) or isinstance(right, Described):
        return isinstance(left, Described) and left == right
    return np.array_equal(left, right)


def is_plain_zero(zero_point: object) -> bool:
    """Whether this is the single zero point 0, which no format stores."""
    return getattr(zero_point, "shape", None) == () and same_values(zero_point, 0)


def _clash(left: Any, right: Any) -> bool:
    are_sizes = isinstance(left, int) and isinstance(right, int)
    are_names = all(isinstance(dim, str) and dim.isidentifier() for dim in (left, right))
    return (are_sizes or are_names) and left != right


def _as_ints(value: Any, label: str) -> tuple[int, ...]:
    values = () if value is None else value if isinstance(value, Sequence) else (value,)
    return tuple(as_int(item, f"{label} is an int or a tuple of ints") for item in values)


def _as_values(values: Any, label: str, python_dtype: Callable[[Any], Any]) -> Any:
    """`values`, safe from later changes. Python numbers get the dtype that `python_dtype` picks."""
    is_typed = hasattr(values, "dtype")
    if not isinstance(values, Described | jax.Array):
        values = to_numpy(values)
    if values.dtype == object or traits(as_dtype(values)).kind not in ("int", "float"):
        raise TypeError(f"the {label} is real numbers or a TensorMeta, found {values!r}")
    if not isinstance(values, np.ndarray):
        return values
    with np.errstate(over="ignore"):
        return read_only(values.astype(as_dtype(values) if is_typed else python_dtype(values)))


def _as_scale(scale: Any) -> Any:
    scale = _as_values(scale, "scale", lambda _: np.float32)
    values = _host_values(scale)
    if values is not None and (bad := ~(np.isfinite(values) & (values > 0))).any():
        raise MetaError(f"a scale is positive and finite, found {values[bad][0]} in {scale.dtype}")
    return scale


def _as_zero_point(zero_point: Any) -> Any:
    def exact_dtype(values: Any) -> Any:
        with np.errstate(invalid="ignore"):
            exact = (
                t for t in (np.int32, np.uint32, np.float32) if (values.astype(t) == values).all()
            )
            return next(exact, values.dtype)

    return _as_values(zero_point, "zero point", exact_dtype)


def _as_single(values: Any, label: str) -> Any:
    if values.shape == ():
        return values
    if isinstance(values, Described) or values.size != 1:
        raise MetaError(
            f"the {label} has shape {format_shape(values.shape)}; "
            "say with axis= what it varies along"
        )
    return values.reshape(())


def _host_values(values: Any) -> np.ndarray[Any, Any] | None:
    """The values that this process can inspect, as a flat float64 array."""
    if isinstance(values, Described | jax.core.Tracer):
        return None
    is_spread = isinstance(values, jax.Array) and not values.is_fully_addressable
    parts = [shard.data for shard in values.addressable_shards] if is_spread else [values]
    return np.concatenate([to_numpy(part).astype(np.float64).ravel() for part in parts])


def _format_values(values: Any) -> str:
    if not isinstance(values, np.ndarray | jax.Array):
        return repr(values)
    if isinstance(values, np.ndarray) and values.ndim <= 1 and values.size <= 4:
        text = ", ".join(map(str, values.ravel()))
        return f"[{text}]" if values.ndim else text
    return f"<{values.dtype}{format_shape(values.shape)}>"

"""`QuantParams`: how stored values map to real ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import ml_dtypes
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from .described import Described
from .dtypes import DType, as_dtype, dtype_name, integer_range, traits, unpickled_dtype
from .errors import MetaError
from .host import HostArray, read_only, to_numpy
from .placement import Splits, even_splits, splits_of
from .shapes import Dim, Shape, as_int, as_shape, count_blocks, format_shape, has_rank
from .value import CHILD, Record, changed_fields, per_value, static_fields

Ints: TypeAlias = int | Sequence[int] | None
# A scale or a zero point: its values, or a `TensorMeta` that describes values yet to come.
QuantValues: TypeAlias = HostArray | jax.Array | Described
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

    # Both are `QuantValues`. That union would make users narrow it before any arithmetic.
    scale: Any = dataclasses.field(metadata=CHILD)
    zero_point: Any = dataclasses.field(default=0, metadata=CHILD)
    bits: int | None = None
    axis: int | tuple[int, ...] | None = None
    block_size: int | tuple[int, ...] | None = None
    narrow: bool = False
    rounding: str = "half_even"

    def __init__(
        self,
        scale: object,
        zero_point: object = 0,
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
        scale = _as_scale(scale)
        zero_point = _as_values(zero_point, "zero point", _exact_dtype)
        if not axes:
            scale = _as_single(scale, "scale")
            zero_point = _as_single(zero_point, "zero point")
        if len(set(blocks)) == 1:
            blocks = blocks[:1]
        if zero_point.shape != () and as_shape(zero_point.shape) != as_shape(scale.shape):
            raise MetaError(
                f"the zero point has shape {format_shape(zero_point.shape)}; "
                f"give one value, or the scale's shape {format_shape(scale.shape)}"
            )
        vars(self).update(
            scale=scale,
            zero_point=zero_point,
            bits=None if bits is None else as_int(bits, "bits is an int"),
            axis=_compact(axes),
            block_size=_compact(blocks),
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
        for name, value in changed_fields(self).items():
            if name != "zero_point":
                shown.append(f"{name}={value!r}")
        return f"QuantParams({', '.join(shown)})"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (static_fields(self), jax.device_get((self.scale, self.zero_point)))


def _unpickle(static: Iterable[object], values: Iterable[object]) -> QuantParams:
    # Stored pickles name this function.
    def restored(array: object) -> HostArray:
        unpickled_dtype(np.asarray(array).dtype)  # This repairs the dtype in place.
        return read_only(array)

    return QuantParams.tree_unflatten(static, jax.tree.map(restored, values))


def as_axes(axis: Ints, block_size: Ints) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes that a scale varies along, and each one's block size if they are blocked."""
    axes = _as_ints(axis, "axis")
    blocks = _as_ints(block_size, "block_size")
    if axis is None and isinstance(block_size, Sequence):
        axes = tuple(range(len(blocks)))
    if blocks and (not axes or len(blocks) not in (1, len(axes)) or min(blocks) < 1):
        raise MetaError(
            "block_size needs an axis, and is a positive int or one for each axis; "
            f"found axis={axis} and block_size={block_size}"
        )
    if len(blocks) == 1:
        blocks *= len(axes)
    return axes, blocks


def blocks_by_axis(axis: Ints, block_size: Ints, rank: int) -> dict[int, int]:
    """The axes, counted from the front, each with its block size, which is 1 without blocks."""
    axes, blocks = as_axes(axis, block_size)
    by_axis = {}
    for index, block in zip(axes, blocks or [1] * len(axes), strict=True):
        if not -rank <= index < rank:
            raise MetaError(f"quantization axis {axis} is beyond the rank, {rank}")
        by_axis[index % rank] = block
    if len(by_axis) < len(axes):
        raise MetaError(f"quantization axis {axis} names an axis twice")
    return by_axis


def scale_shape(axis: Ints, block_size: Ints, shape: Shape) -> Shape:
    """The shape of the scale for a tensor of `shape`."""
    by_axis = blocks_by_axis(axis, block_size, len(shape))
    if block_size is None:
        return tuple(shape[index] for index in by_axis)
    dims = []
    for index, dim in enumerate(shape):
        dims.append(count_blocks(dim, by_axis.get(index, 1)))
    return tuple(dims)


def scale_splits(
    meta: Described, shape: Shape | None, mesh: Mesh | AbstractMesh, splits: Splits
) -> Splits:
    """The splits for a scale or zero point of `shape`: those of the dims that it varies along."""
    if not shape:
        return ()
    tensor_splits = splits_of(splits, meta.ndim)
    axes = _axes_of_scale(meta.quant, meta.ndim)
    return even_splits(mesh, tuple(tensor_splits[axis] for axis in axes), shape)


def _axes_of_scale(quant: QuantParams, rank: int) -> list[int]:
    """For each dim of the scale, the tensor's axis that it belongs to."""
    blocks = blocks_by_axis(quant.axis, quant.block_size, rank)
    if quant.block_size is None:
        return list(blocks)
    return list(range(rank))


class ScaleCount(NamedTuple):
    """A tensor's axis, the elements along it that share a scale, and the number of scales."""

    axis: int
    block_size: int
    scales: int


def scale_counts(meta: Described) -> list[ScaleCount]:
    """What the scale's shape tells of each dim that has no size. 4 scales of 32 mean 97 to 128."""
    quant = meta.quant
    if quant is None or quant.axis is None:
        return []
    shape = meta.shape or ()
    blocks = blocks_by_axis(quant.axis, quant.block_size, len(shape))
    axes = _axes_of_scale(quant, len(shape))
    scale_dims = getattr(quant.scale, "shape", None) or ()
    counts = []
    # From the end, since scales that `vmap` has stacked have more dims in front.
    for axis, count in zip(axes[::-1], scale_dims[::-1], strict=False):
        is_shared = count == 1 and axis not in blocks
        if type(count) is int and type(shape[axis]) is not int and not is_shared:
            counts.append(ScaleCount(axis, blocks.get(axis, 1), count))
    return counts


@per_value
def scale_extremes(quant: QuantParams) -> tuple[float, float] | None:
    """The least scale above 0 and the greatest, if they can be seen."""
    values = _host_values(quant.scale)
    if values is None:
        return None
    return float(values.min(initial=1, where=values > 0)), float(values.max(initial=1))


def stored_range(dtype: DType | None, bits: int | None, narrow: bool) -> tuple[float, float]:
    """The least and the greatest value that quantizing may store."""
    if dtype is None:
        raise _cannot_store(dtype)
    row = traits(dtype)
    if row.kind == "int" and 2 <= row.bits <= 32:
        if bits is not None and not 1 <= bits <= row.bits:
            raise MetaError(f"bits={bits} does not fit {row.name}, which has {row.bits}")
        low, high = integer_range(dtype, bits)
        if narrow:
            low += 1
        return low, high
    if row.kind == "float" and row.bits <= 8 and ml_dtypes.finfo(dtype).min < 0:
        if narrow or bits not in (None, row.bits):
            raise MetaError(f"bits and narrow apply to integers, and the dtype is {row.name}")
        largest = float(ml_dtypes.finfo(dtype).max)
        return -largest, largest
    raise _cannot_store(dtype)


def _cannot_store(dtype: DType | None) -> MetaError:
    return MetaError(
        f"{dtype_name(dtype)} cannot store quantized values; "
        "use an integer of 2 to 32 bits, or a signed float8 or float4"
    )


def require_fit(quant: QuantParams, shape: Shape | None, dtype: DType | None) -> None:
    """Refuses parameters that do not suit a tensor of this shape and dtype."""
    if dtype is None:
        raise _cannot_store(dtype)
    _require_dtype_fit(quant, dtype)
    if quant.axis is not None:
        _require_shape_fit(quant, shape)


def _require_dtype_fit(quant: QuantParams, dtype: DType) -> None:
    low, high = stored_range(dtype, quant.bits, quant.narrow)
    if quant.rounding != "half_even" and traits(dtype).kind == "float":
        raise MetaError(f"{dtype} always rounds half to even, so it cannot take {quant.rounding!r}")
    points = _host_values(quant.zero_point)
    if points is None:
        return
    is_outside = ~((low <= points) & (points <= high))
    if is_outside.any():
        raise MetaError(f"zero point {points[is_outside][0]:.10g} is outside {low} to {high}")
    if (points.astype(dtype).astype(np.float64) != points).any():
        raise MetaError(f"the zero point must be a value that {dtype} holds exactly")


def _require_shape_fit(quant: QuantParams, shape: Shape | None) -> None:
    if not has_rank(shape):
        raise MetaError(f"a quantization axis needs a known rank, found {format_shape(shape)}")
    wanted = scale_shape(quant.axis, quant.block_size, shape)
    if not _scale_fits(quant, wanted):
        blocks = "" if quant.block_size is None else f" in blocks of {quant.block_size}"
        raise MetaError(
            f"axis {quant.axis} of {format_shape(shape)}{blocks} needs a scale of shape "
            f"{format_shape(wanted)}, found {format_shape(quant.scale.shape)}"
        )


def _scale_fits(quant: QuantParams, wanted: Shape) -> bool:
    found = as_shape(quant.scale.shape)
    if found is None or len(found) != len(wanted):
        return False
    # A blocked scale has the tensor's rank, and may have size 1 along an axis without blocks.
    shared_axes: set[int] = set()
    if quant.block_size is not None:
        blocked_axes = blocks_by_axis(quant.axis, quant.block_size, len(wanted))
        shared_axes = set(range(len(wanted))).difference(blocked_axes)
    for axis, dim in enumerate(found):
        is_shared = dim == 1 and axis in shared_axes
        if not is_shared and _surely_differ(dim, wanted[axis]):
            return False
    return True


def _surely_differ(left: Dim, right: Dim) -> bool:
    """Whether these are two different sizes, or two different names."""
    if isinstance(left, str) and isinstance(right, str):
        return left.isidentifier() and right.isidentifier() and left != right
    return isinstance(left, int) and isinstance(right, int) and left != right


def map_values(
    quant: QuantParams, fn: Callable[[QuantValues], QuantValues], **fields: Any
) -> QuantParams:
    """`quant` with `fn` applied to its scale and its zero point, and other fields replaced."""
    return dataclasses.replace(
        quant, scale=fn(quant.scale), zero_point=fn(quant.zero_point), **fields
    )


def same_values(left: object, right: object) -> bool:
    """Whether two scales or zero points are equal. Traced ones compare by identity."""
    if left is right:
        return True
    if isinstance(left, jax.core.Tracer) or isinstance(right, jax.core.Tracer):
        return False
    if isinstance(left, Described) or isinstance(right, Described):
        return isinstance(left, Described) and left == right
    return np.array_equal(np.asarray(left), np.asarray(right))


def is_plain_zero(zero_point: object) -> bool:
    """Whether this is the single zero point 0, which no format stores."""
    # While JAX maps over a `QuantParams`, its fields may be any objects.
    return getattr(zero_point, "shape", None) == () and same_values(zero_point, 0)


def _as_ints(value: Ints, label: str) -> tuple[int, ...]:
    if value is None:
        return ()
    expectation = f"{label} is an int or a tuple of ints"
    if not isinstance(value, Sequence):
        return (as_int(value, expectation),)
    return tuple(as_int(item, expectation) for item in value)


def _compact(ints: tuple[int, ...]) -> int | tuple[int, ...] | None:
    """How the fields hold several ints: `None` for none, and a lone one without its tuple."""
    if len(ints) == 1:
        return ints[0]
    return ints or None


def _as_values(given: object, label: str, pick_dtype: Callable[[HostArray], DType]) -> QuantValues:
    """A scale or a zero point, safe from later changes. `pick_dtype` is for Python's numbers."""
    values = given if isinstance(given, Described | jax.Array) else to_numpy(given)
    if values.dtype == object or traits(as_dtype(values)).kind not in ("int", "float"):
        raise TypeError(f"the {label} is real numbers or a TensorMeta, found {values!r}")
    if not isinstance(values, np.ndarray):
        return values
    with np.errstate(over="ignore"):
        dtype = as_dtype(values) if hasattr(given, "dtype") else pick_dtype(values)
        return read_only(values.astype(dtype))


def _as_scale(given: object) -> QuantValues:
    scale = _as_values(given, "scale", lambda _: as_dtype("float32"))
    values = _host_values(scale)
    if values is None:
        return scale
    is_bad = ~(np.isfinite(values) & (values > 0))
    if is_bad.any():
        raise MetaError(
            f"a scale is positive and finite, found {values[is_bad][0]} in {scale.dtype}"
        )
    return scale


def _exact_dtype(values: HostArray) -> DType:
    """The first 32-bit dtype that holds all the values exactly, or else their own."""
    with np.errstate(invalid="ignore"):
        for dtype in map(as_dtype, ("int32", "uint32", "float32")):
            if (values.astype(dtype) == values).all():
                return dtype
    return as_dtype(values)


def _as_single(values: QuantValues, label: str) -> QuantValues:
    if values.shape == ():
        return values
    if isinstance(values, Described) or values.size != 1:
        raise MetaError(
            f"the {label} has shape {format_shape(values.shape)}; "
            "say with axis= what it varies along"
        )
    return values.reshape(())


def _host_values(values: QuantValues) -> HostArray | None:
    """The values that this process can inspect, as a flat float64 array."""
    if isinstance(values, Described | jax.core.Tracer):
        return None
    parts = [values]
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        parts = [shard.data for shard in values.addressable_shards]
    return np.concatenate([to_numpy(part).astype(np.float64).ravel() for part in parts])


def _format_values(values: object) -> str:
    if not isinstance(values, np.ndarray | jax.Array):
        return repr(values)
    if isinstance(values, np.ndarray) and values.ndim <= 1 and values.size <= 4:
        text = ", ".join(map(str, values.ravel()))
        return f"[{text}]" if values.ndim else text
    return f"<{values.dtype}{format_shape(values.shape)}>"

"""`Quantized`: stored values and their scales, as an ordinary pytree."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from .._check.checks import check
from .._meta.display import Renderer
from .._meta.errors import MetaError, locating
from .._meta.host import HostArray, as_array
from .._meta.placement import respec, splits_of
from .._meta.quant import Ints, QuantParams, blocks_by_axis, is_plain_zero, scale_splits
from .._meta.shapes import Shape
from .._meta.tensor import TensorMeta, known_dtype, meta_of
from .._meta.transforms import transposed
from .._meta.value import altered
from .arithmetic import quant_of
from .calibration import calibrate
from .layouts import stored_pattern
from .quantization import quantized, real_values, require_quantized

_CHILDREN = ("values", "scale", "zero_point")
_PLAIN = QuantParams(1)
# A scale or a zero point: its values, or a description of them.
_Parameter: TypeAlias = jax.Array | HostArray | TensorMeta


class Scheme(NamedTuple):
    """The static part of a `Quantized`: which values each scale serves.

    Its axes count from the end, so they stay right when `scan` or `vmap` takes or adds a leading
    dim. For example, values of shape [16,4] with one scale for each row have `shared=(-1,)`.
    """

    shared: tuple[int, ...]  # without blocks, the axes that the scale does not have
    blocks: tuple[tuple[int, int], ...]  # each blocked axis, and its block size
    bits: int | None
    narrow: bool
    rounding: str


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Quantized:
    """A quantized tensor as a container of its `values`, its `scale` and its `zero_point`.

    The zero point is `None` for a plain 0. Nothing else in it holds a shape, so a part of a tensor
    has the structure of the whole, and every function takes it as it takes a dict.

    Args:
        meta: A quantized meta.
        values: Its stored values. Without them, the three children are metas, sharded alike.

    Raises:
        MismatchError: `values` does not match `meta`.
        MetaError: `meta` is not quantized or is padded, or only describes the scales of `values`.

    >>> scales = jm.QuantParams(jm.TensorMeta((16,), "float16"), axis=0)
    >>> cache = jm.zeros(jm.Quantized(jm.TensorMeta((16, 4), "int8", quant=scales)))
    >>> cache
    Quantized(values=int8[16,4], scale=float16[16], zero_point=None)
    """

    # As in any pytree, these are whatever JAX puts there: arrays, metas, shardings and so on.
    values: Any
    scale: Any
    zero_point: Any
    _scheme: Scheme

    def __init__(self, meta: TensorMeta, values: object = None) -> None:
        require_quantized(meta)
        if values is not None:
            check(stored_pattern(meta), values)
        with locating(meta.name):
            if meta.storage_shape != meta.shape:
                raise MetaError(
                    f"{meta.layout} is padded, and a Quantized cannot hold padding; "
                    "choose another layout with .with_layout"
                )
            scheme = _scheme_of(meta)
            scale, zero_point = _parameters_of(meta)
            if values is None:
                values = altered(meta, quant=None, bounds=None)
                scale = _described(scale, meta)
                if zero_point is not None:
                    zero_point = _described(zero_point, meta)
            elif isinstance(scale, TensorMeta) or isinstance(zero_point, TensorMeta):
                raise MetaError(
                    "the meta's scales are only described, and have no values; "
                    "Quantized.from_real computes them"
                )
            else:
                values = as_array(values)
        scale = _in_axis_order(scale, meta)
        if zero_point is not None:
            zero_point = _in_axis_order(zero_point, meta)
        vars(self).update(values=values, scale=scale, zero_point=zero_point, _scheme=scheme)

    @classmethod
    def from_real(cls, x: object, dtype: object, **options: Any) -> Quantized:
        """Calibrates and quantizes an array, under `jit` too.

        Args:
            x: Real values.
            dtype: The stored type.
            options: Those of `calibrate`, such as `axis` and `scale_dtype`.

        Returns:
            A `Quantized` of arrays.

        Raises:
            MetaError: As for `calibrate`.

        >>> jm.Quantized.from_real(jnp.array([254.0, 4.0]), "int8").values
        Array([127,   2], dtype=int8)
        """
        meta = calibrate(x, dtype, **options)
        made = cls(meta, quantized(meta, x))
        if made.zero_point is None and not options.get("symmetric", True):
            # The structure must not depend on whether the values happen to give a 0.
            children = made.values, made.scale, quant_of(meta).zero_point
            return cls.tree_unflatten(made._scheme, children)
        return made

    @property
    def meta(self) -> TensorMeta:
        """The quantized meta of the children as they now are, with its axes in ascending order.

        >>> jm.Quantized.from_real(jnp.ones((3, 2)), "int8", axis=0).meta.nbytes
        18
        """
        plain, scheme = meta_of(self.values), self._scheme
        scale = _as_parameter(self.scale)
        zero_point = _PLAIN.zero_point
        if self.zero_point is not None:
            zero_point = _in_rank_of(_as_parameter(self.zero_point), scale)
        axis, block_size = _axis_and_block_size(scheme, rank=len(plain.shape or ()))
        # Not through the constructor, which refuses the scales of 0 that `zeros` gives.
        quant = altered(
            _PLAIN,
            scale=scale,
            zero_point=zero_point,
            axis=axis,
            block_size=block_size,
            bits=scheme.bits,
            narrow=scheme.narrow,
            rounding=scheme.rounding,
        )
        return altered(plain, quant=quant)

    def dequantize(self, dtype: object = jnp.float32) -> jax.Array:
        """The real values.

        Args:
            dtype: The float dtype of the result.

        Returns:
            `(values - zero_point) * scale`.

        Raises:
            MetaError: The children are metas, or their shapes no longer fit each other.

        >>> jm.Quantized.from_real(jnp.array([254.0, 4.0]), "int8").dequantize()
        Array([254.,   4.], dtype=float32)
        """
        if isinstance(self.values, TensorMeta | jax.ShapeDtypeStruct):
            raise MetaError(
                "this Quantized holds metas, which have no values; zeros and load make arrays"
            )
        return real_values(self.meta, self.values, dtype)

    def __repr__(self) -> str:
        shown = []
        for name in _CHILDREN:
            child = getattr(self, name)
            text = meta_of(child) if hasattr(child, "dtype") else repr(child)
            shown.append(f"{name}={text}")
        return f"Quantized({', '.join(shown)})"

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> object:
        from treescope.repr_lib import render_object_constructor

        children = {name: getattr(self, name) for name in _CHILDREN}
        return render_object_constructor(type(self), children, path, subtree_renderer)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], Scheme]:
        key = jax.tree_util.GetAttrKey
        return [(key(name), getattr(self, name)) for name in _CHILDREN], self._scheme

    @classmethod
    def tree_unflatten(cls, scheme: Scheme, children: Iterable[object]) -> Self:
        made = object.__new__(cls)
        vars(made).update(zip(_CHILDREN, children, strict=True), _scheme=scheme)
        return made


def _scheme_of(meta: TensorMeta) -> Scheme:
    quant, rank = quant_of(meta), meta.ndim
    block_sizes = blocks_by_axis(quant.axis, quant.block_size, rank)
    shared, blocks = [], []
    for axis in range(rank):
        if quant.block_size is None and axis not in block_sizes:
            shared.append(axis - rank)
        elif quant.block_size is not None and axis in block_sizes:
            blocks.append((axis - rank, block_sizes[axis]))
    return Scheme(tuple(shared), tuple(blocks), quant.bits, quant.narrow, quant.rounding)


def _axis_and_block_size(scheme: Scheme, rank: int) -> tuple[Ints, Ints]:
    """The reverse of `_scheme_of` for values of this rank, in the form that `QuantParams` keeps."""
    axes, sizes = [], []
    for axis, size in scheme.blocks:
        if axis >= -rank:  # `scan` may have taken it away
            axes.append(rank + axis)
            sizes.append(size)
    if not axes:
        axes = [axis for axis in range(rank) if axis - rank not in scheme.shared]
    axis_field = axes[0] if len(axes) == 1 else tuple(axes)
    size_field = sizes[0] if len(set(sizes)) == 1 else tuple(sizes)
    return (axis_field if axes else None), (size_field if sizes else None)


def block_shape(scheme: Scheme, shape: Sequence[int], scale_shape: Shape | None) -> tuple[int, ...]:
    """How many of the values share a scale, along each of their dims."""
    block_sizes = dict(scheme.blocks)
    scale_dims = dict(enumerate(scale_shape or (), start=-len(scale_shape or ())))
    block = []
    for axis, size in enumerate(shape, start=-len(shape)):
        count = block_sizes.get(axis, 1)
        # A blocked scale may have size 1 along an axis without blocks.
        if axis in scheme.shared or (block_sizes and scale_dims.get(axis) == 1):
            count = size
        block.append(max(min(count, size), 1))
    return tuple(block)


def _parameters_of(meta: TensorMeta) -> tuple[_Parameter, _Parameter | None]:
    """The scale, and the zero point in the stored dtype, or `None` for a plain 0."""
    quant = quant_of(meta)
    if is_plain_zero(quant.zero_point):
        return quant.scale, None
    if isinstance(quant.zero_point, TensorMeta):
        return quant.scale, quant.zero_point
    return quant.scale, quant.zero_point.astype(known_dtype(meta))


def _described(parameter: _Parameter, meta: TensorMeta) -> TensorMeta:
    """The meta of a scale or a zero point, placed as the values are unless it states a place."""
    described, sharding = meta_of(parameter), meta.sharding
    if sharding is None or (isinstance(parameter, TensorMeta) and parameter.sharding is not None):
        return described
    if isinstance(sharding, NamedSharding):
        splits = scale_splits(meta, described.shape, sharding.mesh, splits_of(sharding.spec))
        sharding = respec(sharding, splits)
    return described.replace(sharding=sharding)


def _in_axis_order(parameter: _Parameter, meta: TensorMeta) -> _Parameter:
    """A scale or a zero point with its dims in the values' order. `axis=(1, 0)` transposes it."""
    quant = quant_of(meta)
    if quant.block_size is not None or not parameter.shape:
        return parameter
    axes = list(blocks_by_axis(quant.axis, None, meta.ndim))
    if axes != sorted(axes):
        parameter = transposed(parameter, tuple(axes.index(axis) for axis in sorted(axes)))
    return parameter


def _as_parameter(child: _Parameter | jax.ShapeDtypeStruct) -> _Parameter:
    return meta_of(child) if isinstance(child, jax.ShapeDtypeStruct) else child


def _in_rank_of(zero_point: _Parameter, scale: _Parameter) -> _Parameter:
    """A zero point that is a scalar or has the scale's shape, as `QuantParams` needs.

    `vmap` turns a scalar zero point into one for each example, which is neither.
    """
    if not zero_point.shape:
        return zero_point
    missing = len(scale.shape or ()) - len(zero_point.shape)
    if not missing:
        return zero_point
    if isinstance(zero_point, TensorMeta):
        return altered(zero_point, shape=scale.shape, sharding=None)
    column = zero_point.reshape(*zero_point.shape, *[1] * missing)
    return jnp.broadcast_to(column, scale.shape)

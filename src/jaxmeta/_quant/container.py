"""`Quantized`: stored values and their scales, as an ordinary pytree."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from .._check.checks import check
from .._meta.errors import MetaError, locating
from .._meta.host import as_array
from .._meta.placement import respec, splits_of
from .._meta.quant import QuantParams, blocks_by_axis, is_plain_zero, scale_splits
from .._meta.tensor import TensorMeta, meta_of
from .._meta.transforms import transposed
from .._meta.value import altered
from .calibration import calibrate
from .layouts import stored_pattern
from .quantization import quantized, real_values, require_quantized

_CHILDREN = ("values", "scale", "zero_point")
_PLAIN = QuantParams(1)


class Scheme(NamedTuple):
    """How the scales lie over the values, whatever leading dims `scan` and `vmap` take or add.

    Axes count from the end. A scale serves all of each `shared` axis, which its own shape lacks.
    With `blocks`, which are axes and their block sizes, it has the rank of the values.
    """

    shared: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...]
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

    values: Any
    scale: Any
    zero_point: Any
    _scheme: Scheme

    def __init__(self, meta: TensorMeta, values: Any = None) -> None:
        require_quantized(meta)
        quant: Any = meta.quant
        parts = [quant.scale, None if is_plain_zero(quant.zero_point) else quant.zero_point]
        if values is not None:
            check(stored_pattern(meta), values)
        with locating(meta.name):
            if meta.storage_shape != meta.shape:
                raise MetaError(f"{meta.layout} is padded; choose another with .with_layout")
            scheme, order = _scheme_of(meta)
            if parts[1] is not None and not isinstance(parts[1], TensorMeta):
                parts[1] = parts[1].astype(meta.dtype)
            if values is None:
                values = altered(meta, quant=None, bounds=None)
                parts = [x if x is None else _described(x, meta) for x in parts]
            elif any(isinstance(part, TensorMeta) for part in parts):
                raise MetaError("the scales are only described; Quantized.from_real makes them")
            else:
                values = as_array(values)
        parts = [transposed(x, order) if order and x is not None and x.shape else x for x in parts]
        vars(self).update(zip(_CHILDREN, [values, *parts], strict=True), _scheme=scheme)

    @classmethod
    def from_real(cls, x: Any, dtype: Any, **options: Any) -> Quantized:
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
        meta: Any = calibrate(x, dtype, **options)
        made = cls(meta, quantized(meta, x))
        if made.zero_point is None and not options.get("symmetric", True):
            # The structure must not depend on whether the values happen to give a 0.
            vars(made)["zero_point"] = meta.quant.zero_point
        return made

    @property
    def meta(self) -> TensorMeta:
        """The quantized meta of the children as they now are, with its axes in ascending order.

        >>> jm.Quantized.from_real(jnp.ones((3, 2)), "int8", axis=0).meta.nbytes
        18
        """
        plain, scheme = meta_of(self.values), self._scheme
        rank = len(plain.shape or ())
        scale, point = (
            meta_of(x) if isinstance(x, jax.ShapeDtypeStruct) else x
            for x in (self.scale, _PLAIN.zero_point if self.zero_point is None else self.zero_point)
        )
        blocks = {rank + axis: size for axis, size in scheme.blocks if axis >= -rank}
        axes = list(blocks) or [axis for axis in range(rank) if axis - rank not in scheme.shared]
        if point.shape and (missing := len(scale.shape or ()) - len(point.shape)):
            point = _spread(point, scale, missing)
        sizes = tuple(blocks.values())
        # Not through the constructor, which refuses the scales of 0 that `zeros` gives.
        quant = altered(
            _PLAIN,
            scale=scale,
            zero_point=point,
            axis=axes[0] if len(axes) == 1 else tuple(axes) or None,
            block_size=sizes[0] if len(set(sizes)) == 1 else sizes or None,
            bits=scheme.bits,
            narrow=scheme.narrow,
            rounding=scheme.rounding,
        )
        return altered(plain, quant=quant)

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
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
            raise MetaError("it holds metas, and no values; zeros and load give it arrays")
        return real_values(self.meta, self.values, dtype)

    def __repr__(self) -> str:
        children = ((name, getattr(self, name)) for name in _CHILDREN)
        shown = (f"{name}={meta_of(x) if hasattr(x, 'dtype') else repr(x)}" for name, x in children)
        return f"Quantized({', '.join(shown)})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(jax.tree_util.GetAttrKey(x), getattr(self, x)) for x in _CHILDREN], self._scheme

    @classmethod
    def tree_unflatten(cls, scheme: Scheme, children: Any) -> Self:
        made = object.__new__(cls)
        vars(made).update(zip(_CHILDREN, children, strict=True), _scheme=scheme)
        return made


def _scheme_of(meta: TensorMeta) -> tuple[Scheme, tuple[int, ...]]:
    """The scheme, and the order that puts the scale's dims as the tensor has them, if it must."""
    quant, rank = cast(QuantParams, meta.quant), meta.ndim
    along = blocks_by_axis(quant.axis, quant.block_size, rank)
    options = quant.bits, quant.narrow, quant.rounding
    if quant.block_size is not None:
        return Scheme((), tuple((a - rank, n) for a, n in sorted(along.items())), *options), ()
    shared = tuple(axis - rank for axis in range(rank) if axis not in along)
    order = tuple(list(along).index(axis) for axis in sorted(along))
    return Scheme(shared, (), *options), order if list(along) != sorted(along) else ()


def _described(part: Any, meta: TensorMeta) -> TensorMeta:
    """The meta of a scale or a zero point, placed as the values are unless it states a place."""
    described, sharding = meta_of(part), meta.sharding
    if sharding is None or (isinstance(part, TensorMeta) and part.sharding is not None):
        return described
    if isinstance(sharding, NamedSharding):
        splits = scale_splits(meta, described.shape, sharding.mesh, splits_of(sharding.spec))
        sharding = respec(sharding, splits)
    return described.replace(sharding=sharding)


def _spread(point: Any, scale: Any, missing: int) -> Any:
    """One zero point for each example of a `vmap`, in the shape of the scale."""
    if isinstance(point, TensorMeta):
        return altered(point, shape=scale.shape, sharding=None)
    return jnp.broadcast_to(point.reshape(*point.shape, *[1] * missing), scale.shape)

"""`TensorMeta`: the description of one tensor."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from . import placement
from .arrays import ArraySpec, spec_of_array
from .dtypes import STRING, DType, as_dtype, canonical_dtype, dtype_name, packed_bytes, traits
from .errors import MetaError, located, printable
from .expressions import Polynomial
from .layouts import Layout, parse_layout
from .quant import (
    QuantParams,
    batched_quant,
    is_plain_zero,
    map_values,
    require_fit,
    transposed_quant,
)
from .shapes import (
    Shape,
    as_bindings,
    as_shape,
    bind_shape,
    dim_names,
    format_shape,
    ranked,
    static,
)
from .sharder import MAX_REPLICATED, Axes, Rules, Sharder
from .value import Described, assemble

_OPTIONAL_FIELDS = ("name", "sharding", "layout", "quant", "weak_type", "const")
_FIELDS = ("shape", "dtype", *_OPTIONAL_FIELDS)
_field_values = operator.attrgetter(*_FIELDS)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class TensorMeta(Described):
    """One tensor's shape, dtype, placement, layout and quantization, without its data.

    A dim is a size, `None` (unknown), a name, an expression over names, or one `...`.

    >>> tokens = TensorMeta(("batch", 128), "int32", name="tokens")
    >>> print(tokens)
    tokens: int32[batch,128]
    >>> tokens.bind(batch=8).nbytes
    4096
    """

    shape: Shape | None
    dtype: DType
    name: str | None = None
    sharding: Sharding | None = None
    layout: str | None = None
    quant: QuantParams | None = None
    weak_type: bool = False
    const: bool = False

    def __init__(
        self,
        shape: Sequence[Any] | None,
        dtype: Any,
        *,
        name: str | None = None,
        sharding: Any = None,
        layout: str | None = None,
        quant: QuantParams | None = None,
        weak_type: bool = False,
        const: bool = False,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name is a str, found {name!r}")
        if type(weak_type) is not bool or type(const) is not bool:
            raise TypeError(f"weak_type and const are bools, found {weak_type!r} and {const!r}")
        try:
            vars(self).update(
                shape=as_shape(shape),
                dtype=None if dtype is None else as_dtype(dtype),
                name=name,
                sharding=placement.as_sharding(sharding),
                layout=None if layout is None else parse_layout(layout).name,
                quant=quant,
                weak_type=weak_type,
                const=const,
            )
            self._validate()
        except MetaError as error:
            raise located(name, error) from None

    def _validate(self) -> None:
        if self.layout is not None:
            self._layout.require_rank(self.shape)
        if self.sharding is not None:
            if self.dtype is STRING:
                raise MetaError("strings live on the host, so they take no sharding")
            placement.shard_shape(self.sharding, self.storage_shape)
        if (
            self.weak_type
            and self.dtype is not None
            and traits(self.dtype).kind in ("key", "string")
        ):
            raise MetaError(f"{dtype_name(self.dtype)} cannot be weakly typed")
        if self.quant is not None:
            if not isinstance(self.quant, QuantParams):
                raise TypeError(f"quant is a QuantParams, found {self.quant!r}")
            require_fit(self.quant, self.shape, self.dtype)

    @property
    def storage_shape(self) -> Shape | None:
        """The array's shape, which differs from `shape` under a padded or blocked layout."""
        if self.layout is None or self.shape is None:
            return self.shape
        return self._layout.storage_shape(self.shape)

    @property
    def ndim(self) -> int:
        """The number of logical dims."""
        return len(ranked(self.shape))

    @property
    def is_static(self) -> bool:
        """Whether every dim is a size."""
        return self.shape is not None and all(type(dim) is int for dim in self.shape)

    @property
    def size(self) -> int:
        """The number of elements, without padding."""
        return math.prod(static(self.shape))

    @property
    def nbytes(self) -> int:
        """The packed bytes, with padding, scales and zero points."""
        own = packed_bytes(math.prod(static(self.storage_shape)), self.dtype)
        return own + sum(meta.nbytes for meta in self._quant_metas())

    @property
    def nbytes_per_device(self) -> int:
        """The part of `nbytes` that one device holds. An unplaced tensor counts whole."""
        shape = self.storage_shape
        if self.sharding is not None:
            shape = placement.shard_shape(self.sharding, static(shape))
        own = packed_bytes(math.prod(static(shape)), self.dtype)
        return own + sum(meta.nbytes_per_device for meta in self._quant_metas())

    @property
    def platform(self) -> str | None:
        """`"cpu"`, `"gpu"` or `"tpu"`; `None` if unplaced or on an abstract mesh."""
        return placement.platform_of(self.sharding)

    @property
    def channels(self) -> int:
        """The size of the layout's C axis."""
        if "C" not in self._layout.letters:
            raise MetaError(f"layout {self.layout} has no C axis")
        return static((ranked(self.shape)[self._layout.letters.index("C")],))[0]

    def replace(self, **fields: Any) -> TensorMeta:
        """A meta with these fields changed."""
        return TensorMeta(**(self._fields() | fields))

    def bind(
        self, mapping: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), /, **dims: Any
    ) -> TensorMeta:
        """A meta with these names replaced by sizes. Other names stay."""
        return self._bind(as_bindings(dict(mapping, **dims), self._dim_names()))

    def batched(self, *dims: Any) -> TensorMeta:
        """A meta with `dims` in front. The new dims are unsplit, and share any scales."""
        shape = as_shape((*dims, *((...,) if self.shape is None else self.shape)))
        sharding, quant, layout = self.sharding, self.quant, self.layout
        if isinstance(sharding, NamedSharding) and (splits := placement.splits_of(sharding.spec)):
            ranked(as_shape(dims))
            sharding = placement.respec(sharding, [*[()] * len(dims), *splits])
        return self.replace(
            shape=shape,
            sharding=sharding,
            quant=quant and batched_quant(quant, len(dims)),
            layout=layout and self._layout.batched(len(dims)),
        )

    def cast_floats(self, dtype: Any) -> TensorMeta:
        """A meta of this float dtype, if this one holds floats and is not quantized."""
        dtype = as_float_dtype(dtype)
        if self.dtype is None or traits(self.dtype).kind != "float" or self.quant is not None:
            return self
        return self._with(dtype=dtype, weak_type=False)

    def canonical(self) -> TensorMeta:
        """A meta with dtypes as JAX would now hold them: 32 bits wide, unless x64 is on."""

        def narrow(values: Any) -> Any:
            if isinstance(values, TensorMeta):
                return values.canonical()
            held = canonical_dtype(as_dtype(values))
            return values if held == values.dtype else values.astype(held)

        quant = self.quant and map_values(self.quant, narrow)
        return self._with(dtype=canonical_dtype(self.dtype), quant=quant)

    def with_layout(self, layout: str) -> TensorMeta:
        """The same tensor in another layout. Dim names, splits and scales follow their axes.

        >>> print(TensorMeta(("n", 3, 8, 8), "float32", layout="NCHW").with_layout("NHWC"))
        float32[n,8,8,3]
        """
        target = parse_layout(layout)
        return self._transposed(self._layout.permutation_to(target), target.name)

    def shard(
        self,
        mesh: Mesh | AbstractMesh,
        *,
        rules: Rules = (),
        axes: Axes | None = None,
        fsdp: str | Sequence[str] | None = None,
        max_replicated: int = MAX_REPLICATED,
    ) -> TensorMeta:
        """A meta placed on `mesh`, as `TreeMeta.shard` would. Rules match its name."""
        sharder = Sharder(mesh, rules, axes, fsdp, max_replicated)
        sharder.require_used([self.name or ""], [self])
        return sharder.apply(self.name or "", self)

    def __str__(self) -> str:
        text = dtype_name(self.dtype) + format_shape(self.shape)
        return f"{printable(self.name)}: {text}" if self.name else text

    def __repr__(self) -> str:
        dtype = None if self.dtype is None else dtype_name(self.dtype)
        shown = [repr(self.shape).replace("Ellipsis", "..."), repr(dtype)]
        return f"TensorMeta({', '.join(shown + self._changed_fields(_OPTIONAL_FIELDS))})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorMeta):
            return NotImplemented
        return self._static == other._static and self.quant == other.quant

    def __hash__(self) -> int:
        return hash((self._static, self.quant))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._fields() | {"sharding": placement.portable(self.sharding)},)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        if self.quant is None:
            return (), self
        return ((jax.tree_util.GetAttrKey("quant"), self.quant),), self._unquantized

    @classmethod
    def tree_unflatten(cls, plain: TensorMeta, children: Any) -> TensorMeta:
        return plain._with(quant=children[0]) if children else plain

    @functools.cached_property
    def _static(self) -> tuple[Any, ...]:
        # The dtype goes by name, because NumPy's float64 equals None.
        sharding = self.sharding and placement.identity_of(self.sharding)
        return (
            self.shape,
            dtype_name(self.dtype),
            self.name,
            sharding,
            self.layout,
            self.weak_type,
            self.const,
        )

    @functools.cached_property
    def _unquantized(self) -> TensorMeta:
        return self._with(quant=None)

    @functools.cached_property
    def _spec(self) -> ArraySpec:
        return ArraySpec(self.storage_shape, self.dtype, self.sharding, self.weak_type)

    @functools.cached_property
    def _is_encoded(self) -> bool:
        """Whether the stored elements are other than the real ones."""
        return self.quant is not None or self.storage_shape != self.shape

    @property
    def _layout(self) -> Layout:
        if self.layout is None:
            raise MetaError(f'{self} has no layout; state one, as in .replace(layout="NHWC")')
        return parse_layout(self.layout)

    def _fields(self) -> dict[str, Any]:
        return dict(zip(_FIELDS, _field_values(self), strict=True))

    def _with(self, **fields: Any) -> TensorMeta:
        """`replace`, for fields that need no validation."""
        meta = object.__new__(TensorMeta)
        meta.__dict__.update(zip(_FIELDS, _field_values(self)), **fields)  # noqa: B905
        return meta

    def _transposed(self, order: tuple[int, ...], layout: str | None = None) -> TensorMeta:
        sharding = self.sharding
        if isinstance(sharding, NamedSharding):
            splits = placement.splits_of(sharding.spec, len(order))
            if len(splits) > len(order):
                raise MetaError(
                    f"the blocks of {self.layout} are split, and no other layout has them"
                )
            sharding = placement.respec(sharding, (splits[axis] for axis in order))
        return self.replace(
            shape=[ranked(self.shape)[axis] for axis in order],
            layout=layout,
            sharding=sharding,
            quant=self.quant and transposed_quant(self.quant, order),
        )

    def _quant_metas(self) -> list[TensorMeta]:
        """What the scale and the zero point take in storage."""
        if self.quant is None:
            return []
        scale, point = self.quant.scale, self.quant.zero_point
        metas = [meta_of(scale)]
        if isinstance(point, TensorMeta):
            metas.append(point)
        elif not is_plain_zero(point):
            metas.append(meta_of(point)._with(dtype=self.dtype))
        return metas

    def _dim_names(self) -> set[str]:
        scale_shape = None if self.quant is None else as_shape(self.quant.scale.shape)
        return dim_names(self.shape) | dim_names(scale_shape)

    def _bind(self, bindings: Mapping[str, Polynomial]) -> TensorMeta:
        if self._dim_names().isdisjoint(bindings):
            return self
        quant = self.quant and map_values(
            self.quant, lambda x: x._bind(bindings) if isinstance(x, TensorMeta) else x
        )
        return self.replace(shape=bind_shape(self.shape, bindings), quant=quant)


def _unpickle(fields: dict[str, Any]) -> TensorMeta:
    dtype = fields.pop("dtype")
    return assemble(TensorMeta, dtype=None if dtype is None else as_dtype(dtype), **fields)


def as_float_dtype(dtype: Any) -> DType:
    dtype = as_dtype(dtype)
    if traits(dtype).kind != "float":
        raise MetaError(f"expected a float dtype, found {dtype_name(dtype)}")
    return dtype


def meta_of(x: Any) -> TensorMeta:
    """The meta of an array, a Python scalar or a meta."""
    return x if isinstance(x, TensorMeta) else meta_of_spec(spec_of_array(x))


@functools.lru_cache(maxsize=4096)
def meta_of_spec(spec: ArraySpec) -> TensorMeta:
    # A model has few distinct types, so its leaves share their metas.
    return TensorMeta(
        spec.shape, spec.dtype, sharding=spec.sharding, weak_type=bool(spec.weak_type)
    )

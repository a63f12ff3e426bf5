"""`TensorMeta`: the description of one tensor."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
from jax.sharding import AbstractMesh, Mesh, Sharding

from . import placement
from .arrays import ArraySpec, Shaped, is_array, spec_of_array
from .bounds import Bounds, as_bounds, format_bounds, identity_of, map_bounds, narrowed
from .described import Described
from .display import Renderer, treescope_view
from .dtypes import (
    STRING,
    DType,
    as_dtype,
    canonical_dtype,
    dtype_name,
    packed_bytes,
    pickled_dtype,
    traits,
    unpickled_dtype,
)
from .errors import MetaError, located, printable
from .host import read_only
from .layouts import Layout, blocks_of, parse_layout
from .quant import QuantParams, QuantValues, is_plain_zero, map_values, require_fit
from .shapes import Shape, as_bindings, as_shape, format_shape, is_static, ranked, static
from .sharding.logical import Axes
from .sharding.sharder import MAX_REPLICATED, Rules, Sharder
from .spaces import fields_of_space
from .transforms import bound, names_in, transposed, with_leading_dims
from .types import PyTree
from .value import KeyedChildren, altered, assemble, changed_fields, per_value


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class TensorMeta(Described):
    """One tensor's description, without its data: an immutable, hashable value.

    Args:
        shape: Its dims, or `None` for an unknown rank. A dim is a size, `None` (unknown), a name,
            an expression over names, or one `...` or `"*name"`, which stand for any number of dims.
        dtype: Anything that `as_dtype` takes, or `None` if it is unknown.
        name: What messages call it.
        sharding: A `Sharding` or a `Device`.
        layout: A letter for each axis, such as `"NHWC"`, or a padded layout such as `"NC4HW4"`.
            `read` also puts the blocks of a GGUF tensor here.
        quant: How its stored values map to real ones.
        weak_type: Whether it is weakly typed, as a Python scalar is in JAX.
        const: Whether it is a constant of a graph.
        bounds: `(low, high)`, inclusive: each a number, `None` for open, or an array that
            broadcasts to the shape. They are real values, which `sample` and `values=True` look at.

    Raises:
        MetaError: A field is not valid, or does not fit the shape or the dtype.

    >>> tokens = jm.TensorMeta(("batch", 128), "int32", name="tokens")
    >>> print(tokens)
    tokens: int32[batch,128]
    >>> tokens.bind(batch=8).nbytes
    4096
    """

    shape: Shape | None
    dtype: DType | None
    name: str | None = None
    sharding: Sharding | None = None
    layout: str | None = None
    quant: QuantParams | None = None
    weak_type: bool = False
    const: bool = False
    bounds: Bounds | None = None
    # For the meta of a tracer: the axes of the enclosing `shard_map` that it varies along. They
    # mean nothing outside it, so this is not a field, and is neither compared nor stored.
    _varying: ClassVar[frozenset[str]] = frozenset()

    def __init__(
        self,
        shape: Sequence[object] | None,
        dtype: object,
        *,
        name: str | None = None,
        sharding: Sharding | jax.Device | None = None,
        layout: str | None = None,
        quant: QuantParams | None = None,
        weak_type: bool = False,
        const: bool = False,
        bounds: Sequence[object] | None = None,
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
                bounds=None,
            )
            self._validate()
            if bounds is not None:
                vars(self)["bounds"] = as_bounds(
                    bounds, self.shape, self.dtype, is_quantized=quant is not None
                )
        except MetaError as error:
            raise located(name, error) from None

    def _validate(self) -> None:
        if self.layout is not None:
            layout_of(self).require_rank(self.shape)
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
        """The array's shape, which differs from `shape` under a padded or blocked layout.

        >>> jm.TensorMeta((2, 3), "int8", layout="NC4").storage_shape
        (2, 4)
        """
        if self.layout is None or self.shape is None:
            return self.shape
        return layout_of(self).storage_shape(self.shape)

    @property
    def ndim(self) -> int:
        """The number of logical dims. It is a `MetaError` if the rank is unknown.

        >>> jm.TensorMeta(("n", 3), "int8").ndim
        2
        """
        return len(ranked(self.shape))

    @property
    def is_static(self) -> bool:
        """Whether every dim is a size.

        >>> jm.TensorMeta(("n", 3), "int8").is_static
        False
        """
        return is_static(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, without padding. It is a `MetaError` unless `is_static`.

        >>> jm.TensorMeta((2, 3), "int8").size
        6
        """
        return math.prod(static(self.shape))

    @property
    def nbytes(self) -> int:
        """The packed bytes, with padding, scales and zero points.

        It is a `MetaError` if a dim or the dtype does not tell them.

        >>> jm.TensorMeta((2, 3), "int4").nbytes
        3
        """
        own = _bytes_of(self, math.prod(static(self.storage_shape)))
        return own + sum(meta.nbytes for meta in self._quant_metas())

    @property
    def nbytes_per_device(self) -> int:
        """The part of `nbytes` that one device holds. An unplaced tensor counts whole.

        >>> mesh = jax.sharding.AbstractMesh((4,), ("x",))
        >>> jm.TensorMeta((8,), "int8").shard(mesh, fsdp="x").nbytes_per_device
        2
        """
        return sum(nbytes for _, nbytes in loads_of(self))

    def nbytes_in(self, memory_kind: str) -> int:
        """The part of `nbytes_per_device` that is in one kind of memory.

        Args:
            memory_kind: `"device"`, where an unplaced tensor counts, or `"pinned_host"`.

        Returns:
            A number of bytes.

        Raises:
            MetaError: There is no such kind, or a dim or the dtype does not tell the bytes.

        >>> jm.TensorMeta((8,), "int8").nbytes_in("pinned_host")
        0
        """
        return placement.fullest_device(loads_of(self), placement.as_memory_kind(memory_kind))

    @property
    def platform(self) -> str | None:
        """`"cpu"`, `"gpu"` or `"tpu"`; `None` if unplaced or on an abstract mesh.

        >>> jm.TensorMeta((), "int8", sharding=jax.devices("cpu")[0]).platform
        'cpu'
        """
        return placement.platform_of(self.sharding)

    @property
    def channels(self) -> int:
        """The size of the layout's C axis. It is a `MetaError` if there is no such size.

        >>> jm.TensorMeta((1, 8, 8, 3), "uint8", layout="NHWC").channels
        3
        """
        letters = layout_of(self).letters
        if "C" not in letters:
            raise MetaError(f"layout {self.layout} has no C axis")
        dim = ranked(self.shape)[letters.index("C")]
        (size,) = static((dim,))
        return size

    def replace(self, **fields: object) -> TensorMeta:
        """Changes fields.

        Args:
            fields: Any of the constructor's arguments.

        Returns:
            A new meta.

        Raises:
            MetaError: As for the constructor.

        >>> jm.TensorMeta((2,), "int8").replace(name="x")
        TensorMeta((2,), 'int8', name='x')
        """
        arguments = _fields_of(self)
        arguments.update(fields)
        # `altered` keeps `_varying` and `_drops_uneven`, which the constructor does not take.
        return altered(self, **vars(TensorMeta(**arguments)))

    def bind(
        self, mapping: Mapping[str, object] | Iterable[tuple[str, object]] = (), /, **dims: object
    ) -> TensorMeta:
        """Gives named dims their sizes.

        Args:
            mapping: Sizes or expressions, by name, and a tuple of them for a `"*name"`.
            dims: More of them, as keywords.

        Returns:
            A meta with those names replaced. Other names stay.

        Raises:
            MetaError: No dim has such a name, or a size does not fit the sharding or the scale.

        >>> jm.TensorMeta(("n", "n + m"), "int8").bind(n=3).shape
        (3, 'm + 3')
        """
        return bound(self, as_bindings(dict(mapping, **dims), names_in(self)))

    def batched(self, *dims: object) -> TensorMeta:
        """Adds leading dims.

        Args:
            dims: Sizes or names. They are unsplit, and share any scales.

        Returns:
            A meta with `dims` in front.

        Raises:
            MetaError: A dim is not valid.

        >>> jm.TensorMeta((3,), "int8").batched("batch").shape
        ('batch', 3)
        """
        return with_leading_dims(self, dims)

    def cast_floats(self, dtype: object) -> TensorMeta:
        """Changes the precision.

        Args:
            dtype: A float dtype.

        Returns:
            A meta of `dtype` if this one holds floats and is not quantized, or else this one.

        Raises:
            MetaError: `dtype` is no float.

        >>> jm.TensorMeta((3,), "float32").cast_floats("bf16")
        TensorMeta((3,), 'bfloat16')
        """
        dtype = as_float_dtype(dtype)
        if self.dtype is None or traits(self.dtype).kind != "float" or self.quant is not None:
            return self
        bounds = narrowed(self.bounds, self.shape, dtype)
        layout = None if blocks_of(self.layout) else self.layout
        return altered(self, dtype=dtype, weak_type=False, layout=layout, bounds=bounds)

    def canonical(self) -> TensorMeta:
        """A meta with dtypes as JAX would now hold them: 32 bits wide, unless x64 is on.

        >>> jm.TensorMeta((3,), "int64").canonical()
        TensorMeta((3,), 'int32')
        """

        dtype = canonical_dtype(self.dtype)
        if self.quant is None:
            return altered(self, dtype=dtype, bounds=narrowed(self.bounds, self.shape, dtype))
        return altered(self, dtype=dtype, quant=map_values(self.quant, _canonical_values))

    def with_layout(self, layout: str) -> TensorMeta:
        """The same tensor in another layout.

        Args:
            layout: A layout of the same letters as the present one.

        Returns:
            A meta whose dims, splits and scales have followed their axes.

        Raises:
            MetaError: This meta has no layout, or one of other letters.

        >>> print(jm.TensorMeta(("n", 3, 8, 8), "float32", layout="NCHW").with_layout("NHWC"))
        float32[n,8,8,3]
        """
        target = parse_layout(layout)
        return transposed(self, layout_of(self).permutation_to(target), target.name)

    def shard(
        self,
        mesh: Mesh | AbstractMesh,
        *,
        rules: Rules = (),
        axes: Axes | None = None,
        fsdp: str | Sequence[str] | None = None,
        max_replicated: int = MAX_REPLICATED,
        like: PyTree = None,
        uneven: str = "error",
        memory_kind: str | None = None,
    ) -> TensorMeta:
        """Chooses the sharding, as `TreeMeta.shard` does. Nothing is allocated.

        Args:
            mesh: A `Mesh`, or an `AbstractMesh` to plan for devices that are not here.
            rules: Pairs of a glob and a `PartitionSpec`. The first that matches the name counts.
            axes: The mesh axes for each logical name: a dict, or pairs as in Flax's
                `logical_axis_rules`, of which earlier ones win and unused ones are fine.
            fsdp: Mesh axes that then split the largest unsplit dim, unless the rule is `P()`.
            max_replicated: The most bytes of a tensor that `fsdp` may fail to split.
            like: A sharded tree, such as the parameters. A tensor whose name ends with one of its
                paths takes that one's splits, on the dims that can be told apart.
            uneven: `"replicate"` drops a split that does not divide its dim, and `"error"` raises.
            memory_kind: `"pinned_host"` offloads, and `"device"` brings back. `None` leaves it.

        Returns:
            A meta with a `NamedSharding`.

        Raises:
            MetaError: A rule or a name does not apply, a split is uneven, or the tensor exceeds
                `max_replicated`.

        >>> mesh = jax.sharding.AbstractMesh((4,), ("data",))
        >>> jm.TensorMeta(("batch", 3), "int8").shard(mesh, axes={"batch": "data"}).sharding.spec
        P('data',)
        """
        sharder = Sharder(mesh, rules, axes, fsdp, max_replicated, like, uneven, memory_kind)
        sharder.require_used([self.name or ""], [self], ())
        return sharder.apply(self.name or "", self)

    def __str__(self) -> str:
        text = dtype_name(self.dtype) + format_shape(self.shape)
        if self.bounds:
            text += f" in {format_bounds(self.bounds)}"
        if self.name:
            text = f"{printable(self.name)}: {text}"
        return text

    def __repr__(self) -> str:
        dtype = None if self.dtype is None else dtype_name(self.dtype)
        shown = [repr(self.shape).replace("Ellipsis", "..."), repr(dtype)]
        for name, value in changed_fields(self).items():
            text = format_bounds(value) if name == "bounds" else repr(value)
            shown.append(f"{name}={text}")
        return f"TensorMeta({', '.join(shown)})"

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> object:
        return treescope_view(self, path, subtree_renderer)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorMeta):
            return NotImplemented
        return self is other or _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return _hash_of(self)

    def __reduce__(self) -> tuple[object, ...]:
        fields = _fields_of(self)
        fields["dtype"] = pickled_dtype(self.dtype)
        fields["sharding"] = placement.portable(self.sharding)
        return _unpickle, (fields,)

    def tree_flatten_with_keys(self) -> tuple[KeyedChildren, TensorMeta]:
        if self.quant is None:
            return (), self
        return ((jax.tree_util.GetAttrKey("quant"), self.quant),), _unquantized(self)

    @classmethod
    def tree_unflatten(cls, plain: TensorMeta, children: Sequence[object]) -> TensorMeta:
        if children:
            return altered(plain, quant=children[0])
        return plain

    def _quant_metas(self) -> list[TensorMeta]:
        """The metas of the scale and the zero point as they are stored, to count their bytes."""
        if self.quant is None:
            return []
        metas = [meta_of(self.quant.scale)]
        point = self.quant.zero_point
        if isinstance(point, TensorMeta):
            metas.append(point)
        elif not is_plain_zero(point):
            metas.append(altered(meta_of(point), dtype=self.dtype))
        return metas


_FIELDS = tuple(field.name for field in dataclasses.fields(TensorMeta))
_field_values = operator.attrgetter(*_FIELDS)


def _fields_of(meta: TensorMeta) -> dict[str, Any]:
    return dict(zip(_FIELDS, _field_values(meta), strict=True))


@per_value
def _identity(meta: TensorMeta) -> tuple[object, ...]:
    """The fields, each in a form that is equal just when the two mean the same."""
    fields = _fields_of(meta)
    # NumPy's float64 equals None, and P("d") differs from P("d", None).
    fields["dtype"] = dtype_name(meta.dtype)
    if meta.sharding is not None:
        fields["sharding"] = placement.identity_of(meta.sharding)
    fields["bounds"] = identity_of(meta.bounds)
    return tuple(fields.values())


@per_value
def _hash_of(meta: TensorMeta) -> int:
    return hash(_identity(meta))


@per_value
def _unquantized(meta: TensorMeta) -> TensorMeta:
    return altered(meta, quant=None)


def _unpickle(fields: dict[str, Any]) -> TensorMeta:
    # Stored pickles name this function. A field that one lacks has its default.
    dtype = unpickled_dtype(fields["dtype"])
    bounds = map_bounds(fields.get("bounds"), read_only)
    return assemble(TensorMeta, **(fields | {"dtype": dtype, "bounds": bounds}))


@per_value
def array_spec(meta: TensorMeta) -> ArraySpec:
    """The type of the array that `meta` describes."""
    return ArraySpec(meta.storage_shape, meta.dtype, meta.sharding, meta.weak_type, meta._varying)


def error_about(meta: TensorMeta, predicate: str) -> MetaError:
    """The error `x: float32[2] has no layout`, to which `FlatTree.each` adds no second `x:`."""
    return located(meta.name, MetaError(f"{altered(meta, name=None)} {predicate}"))


def known_dtype(meta: Described) -> DType:
    """The dtype of a meta that must have one. `static(meta.shape)` does the same for its shape."""
    if meta.dtype is None:
        raise MetaError("the dtype is unknown; state it with .replace(dtype=...)")
    return meta.dtype


def _canonical_values(values: QuantValues) -> QuantValues:
    if isinstance(values, Described):
        return values.canonical()
    dtype = canonical_dtype(as_dtype(values))
    if dtype == values.dtype:
        return values
    return values.astype(dtype)


def _bytes_of(meta: TensorMeta, count: int) -> int:
    blocks = blocks_of(meta.layout)
    if blocks is not None:
        return -(-count // blocks.length) * blocks.nbytes
    return packed_bytes(count, meta.dtype)


def loads_of(meta: TensorMeta) -> list[tuple[Sharding | None, int]]:
    """The sharding and the bytes per device of the values, the scale and the zero point."""
    shape = static(meta.storage_shape)
    if meta.sharding is not None:
        shape = static(placement.shard_shape(meta.sharding, shape))
    loads = [(meta.sharding, _bytes_of(meta, math.prod(shape)))]
    for part in meta._quant_metas():
        loads += loads_of(part)
    return loads


def is_encoded(meta: TensorMeta) -> bool:
    """Whether the array is quantized or padded, so that it does not hold just the real values."""
    return meta.quant is not None or (meta.layout is not None and meta.storage_shape != meta.shape)


def layout_of(meta: TensorMeta) -> Layout:
    if meta.layout is None:
        raise error_about(meta, 'has no layout; state one, as in .replace(layout="NHWC")')
    return parse_layout(meta.layout)


def as_float_dtype(dtype: object) -> DType:
    dtype = as_dtype(dtype)
    if traits(dtype).kind != "float":
        raise MetaError(f"expected a float dtype, found {dtype_name(dtype)}")
    return dtype


def meta_of(x: Shaped | complex) -> TensorMeta:
    """The meta of an array, a Python scalar, another library's spec or a meta."""
    if isinstance(x, TensorMeta):
        return x
    space = None if is_array(x) else fields_of_space(x)
    if space is not None:
        return TensorMeta(space.shape, space.dtype, name=space.name, bounds=space.bounds)
    return meta_of_spec(spec_of_array(x))


@functools.lru_cache(maxsize=4096)
def meta_of_spec(spec: ArraySpec) -> TensorMeta:
    # A model has few distinct types, so its leaves share their metas.
    meta = TensorMeta(
        spec.shape, spec.dtype, sharding=spec.sharding, weak_type=bool(spec.weak_type)
    )
    if spec.varying:
        return altered(meta, _varying=spec.varying)
    return meta

"""Hypothesis strategies for metas, and for arrays that match them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from ._build.placing import Target, place
from ._build.resolving import require_dtype
from ._build.sample.limits import real_distribution_of
from ._meta import dtypes as _dtypes
from ._meta.dtypes import DType
from ._meta.errors import MetaError, import_extra
from ._meta.host import HostArray
from ._meta.quant import QuantParams, scale_shape, stored_range
from ._meta.shapes import Dim, Shape, dim_names, has_rank, is_variadic, ranked, static
from ._meta.tensor import TensorMeta, is_encoded, known_dtype
from ._meta.tree import TreeMeta, flat_view, tree_of
from ._meta.types import PyTree
from ._quant.layouts import to_storage

if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = import_extra("hypothesis.strategies", "hypothesis")

__all__ = ["arrays", "dtypes", "shapes", "tensor_metas", "tree_metas"]

_NUMERIC = ("bool", "int", "float", "complex")
_NAMES = ("batch", "seq", "width")
_STORED_DTYPES = (
    *("int8", "uint8", "int4", "uint4", "int2", "uint2", "int16", "uint16", "int32", "uint32"),
    *("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"),
)
_DIM_SIZES = st.integers(1, 4)
_LETTERS = "NCHWD"
_PACKED_LAYOUTS = {2: ["NC4"], 4: ["NHWC4", "NC4HW4", "NC8HW8"]}


def dtypes(*, kinds: Sequence[str] = _NUMERIC, buildable: bool = True) -> st.SearchStrategy[DType]:
    """Draws dtypes.

    Args:
        kinds: Of `"bool"`, `"int"`, `"float"`, `"complex"`, `"key"`, `"float0"` and `"string"`.
        buildable: Whether to keep to those that JAX can build, under x64 as it is at the draw.

    Returns:
        A strategy.

    Raises:
        MetaError: A kind is unknown.

    >>> from hypothesis import find
    >>> find(jm.strategies.dtypes(kinds=["complex"]), lambda dtype: True)
    dtype('complex64')
    """
    known = [*_dtypes.BY_NAME.values(), *map(_dtypes.as_dtype, ("key<fry>", "key<rbg>"))]
    unknown = set(kinds) - {_dtypes.traits(dtype).kind for dtype in known}
    if unknown:
        raise MetaError(f"unknown kinds of dtype: {sorted(unknown)}")
    chosen = st.sampled_from([dtype for dtype in known if _dtypes.traits(dtype).kind in kinds])
    if not buildable:
        return chosen
    return chosen.filter(lambda dtype: _dtypes.traits(dtype).buildable).map(_dtypes.canonical_dtype)


def shapes(
    *,
    min_rank: int = 0,
    max_rank: int = 4,
    min_size: int = 0,
    max_size: int = 5,
    static: bool = True,
) -> st.SearchStrategy[Shape]:
    """Draws shapes, scalar and empty ones too.

    Args:
        min_rank: The fewest dims.
        max_rank: The most dims.
        min_size: The least size of a dim.
        max_size: The greatest.
        static: Whether every dim is a size. Otherwise there are names, expressions and `None` too.

    Returns:
        A strategy.

    >>> from hypothesis import find
    >>> find(jm.strategies.shapes(min_size=1), lambda shape: len(shape) == 2)
    (1, 1)
    """
    dims: st.SearchStrategy[Dim] = st.integers(min_size, max_size)
    if not static:
        names = st.sampled_from(_NAMES)
        dims |= names | st.none() | names.map("2*{}".format) | names.map("{} + 1".format)
    return st.lists(dims, min_size=min_rank, max_size=max_rank).map(tuple)


# The arguments of `tensor_metas` hide these two names.
_any_dtypes = dtypes
_any_shapes = shapes


@st.composite
def tensor_metas(
    draw: st.DrawFn,
    *,
    dtypes: st.SearchStrategy[object] | None = None,
    shapes: st.SearchStrategy[Sequence[object] | None] | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    quantized: bool = False,
    layouts: bool = False,
) -> TensorMeta:
    """Draws `TensorMeta`s, by default ones that `zeros` can build.

    Args:
        dtypes: A strategy for their dtypes.
        shapes: A strategy for their shapes.
        mesh: A mesh to shard them over.
        quantized: Whether they have scales.
        layouts: Whether those that have dims have a layout.

    Returns:
        A strategy.

    >>> from hypothesis import find
    >>> find(jm.strategies.tensor_metas(), lambda meta: meta.size == 2).shape
    (2,)
    """
    if dtypes is None and quantized:
        dtypes = st.sampled_from(_STORED_DTYPES)
    elif dtypes is None:
        dtypes = _any_dtypes().filter(_has_zero)
    if shapes is None:
        shapes = _any_shapes()
    meta = draw(_plain_metas(dtypes, shapes, mesh))
    if layouts and meta.shape and has_rank(meta.shape) and meta.ndim <= len(_LETTERS):
        orders = st.permutations(_LETTERS[: meta.ndim]).map("".join)
        packed = []
        if mesh is None:
            packed = _PACKED_LAYOUTS.get(meta.ndim, [])
        meta = meta.replace(layout=draw(st.one_of(orders, *map(st.just, packed))))
    if quantized:
        meta = meta.replace(quant=draw(_quant_params(meta)), weak_type=False)
    return meta


@st.composite
def _quant_params(draw: st.DrawFn, meta: TensorMeta) -> QuantParams:
    shape = ranked(meta.shape)
    dtype = known_dtype(meta)
    sized = [axis for axis, dim in enumerate(shape) if isinstance(dim, int)]
    axes = draw(st.permutations(sized))[: draw(st.integers(0, 2))]
    block_size = None
    if axes and meta.is_static:
        block_size = draw(st.none() | st.integers(1, 3))
    sizes = static(scale_shape(axes, block_size, shape))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    scale = random.uniform(0.01, 2, sizes).astype(np.float32)
    row = _dtypes.traits(dtype)
    if row.kind == "float":
        return QuantParams(scale, axis=axes, block_size=block_size)
    bits = draw(st.none() | st.integers(2, row.bits))
    narrow = draw(st.booleans())
    low, high = map(int, stored_range(dtype, bits, narrow))
    points = random.integers(low, high, draw(st.sampled_from([(), sizes])), endpoint=True)
    return QuantParams(
        scale,
        np.asarray(points).astype(dtype),
        bits=bits,
        axis=axes,
        block_size=block_size,
        narrow=narrow,
        rounding=draw(st.sampled_from(("half_even", "half_away"))),
    )


@st.composite
def _plain_metas(
    draw: st.DrawFn,
    dtypes: st.SearchStrategy[object],
    shapes: st.SearchStrategy[Sequence[object] | None],
    mesh: Mesh | AbstractMesh | None,
) -> TensorMeta:
    names = st.none() | st.sampled_from(("x", "kernel", "dense/bias"))
    meta = TensorMeta(draw(shapes), draw(dtypes), name=draw(names))
    kind = _dtypes.traits(known_dtype(meta)).kind
    # About one in four is weakly typed.
    if kind in ("int", "float", "complex") and draw(st.booleans()) and draw(st.booleans()):
        meta = meta.replace(weak_type=True)
    if mesh is None or kind in ("string", "float0"):
        return meta
    return _draw_sharded(draw, meta, mesh)


def _draw_sharded(draw: st.DrawFn, meta: TensorMeta, mesh: Mesh | AbstractMesh) -> TensorMeta:
    """`meta`, with some dims split, and multiplied so that their splits are even."""
    shape = list(ranked(meta.shape))
    spec: list[str | None] = [None] * len(shape)
    unsplit = {axis: dim for axis, dim in enumerate(shape) if type(dim) is int}
    for name, ways in mesh.shape.items():
        axis = draw(st.sampled_from([None, *unsplit]))
        if axis is not None:
            shape[axis] = unsplit.pop(axis) * ways
            spec[axis] = name
    return meta.replace(shape=shape, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def _has_zero(dtype: DType) -> bool:
    return bool(np.zeros((), dtype) == 0)


def tree_metas(
    leaves: st.SearchStrategy[TensorMeta] | None = None, *, max_leaves: int = 6
) -> st.SearchStrategy[TreeMeta]:
    """Draws `TreeMeta`s of nested dicts, lists and tuples.

    Args:
        leaves: A strategy for their tensors.
        max_leaves: The most tensors in one.

    Returns:
        A strategy.

    >>> from hypothesis import find
    >>> len(find(jm.strategies.tree_metas(), lambda tree: len(tree) > 0))
    1
    """

    def containers(children: st.SearchStrategy[PyTree]) -> st.SearchStrategy[PyTree]:
        items = st.lists(children, max_size=3)
        keys = st.sampled_from(("a", "b", "bias", "layer"))
        return st.dictionaries(keys, children, max_size=3) | items | items.map(tuple)

    if leaves is None:
        leaves = tensor_metas()
    return st.recursive(containers(leaves), containers, max_leaves=max_leaves).map(TreeMeta)


@st.composite
def arrays(draw: st.DrawFn, metas: PyTree) -> PyTree:
    """Draws arrays that match metas, placed as they say, with finite values within the bounds.

    Args:
        metas: A meta or a tree. Sizes are drawn for its unbound dims.

    Returns:
        A strategy.

    Raises:
        MetaError: At the draw, a dtype cannot be built.

    >>> from hypothesis import find
    >>> find(jm.strategies.arrays(jm.TensorMeta(("n",), "int8")), lambda x: len(x) > 1).shape
    (2,)
    """
    flat = flat_view(metas)
    variadic_names: set[str] = set()
    for meta in flat.metas:
        variadic_names |= dim_names(filter(is_variadic, meta.shape or ()))
    sizes: dict[str, Shape | int] = {}
    for name in sorted(flat.dim_names()):
        if name in variadic_names:
            sizes[name] = draw(shapes(max_rank=2))
        else:
            sizes[name] = draw(_DIM_SIZES)
    flat = flat_view(tree_of(flat).bind(sizes))
    return flat.rebuild(flat.each(lambda _, meta: _draw_array(draw, meta)))


def _draw_array(draw: st.DrawFn, meta: TensorMeta) -> object:
    dtype = known_dtype(meta)
    require_dtype(dtype, "data", "jax")
    meta = meta.replace(shape=_draw_unknown_dims(draw, meta.shape))
    values = _draw_values(draw, meta)
    if is_encoded(meta):
        values = to_storage(np, meta, values)
    if _dtypes.traits(dtype).kind in ("string", "float0"):
        return values
    return place(values, Target(values.shape, dtype, "jax", meta.sharding, meta.weak_type))


def _draw_unknown_dims(draw: st.DrawFn, shape: Shape | None) -> list[Dim]:
    if shape is None:
        shape = (...,)
    dims: list[Dim] = []
    for dim in shape:
        if dim is ...:
            dims += draw(shapes(max_rank=2))
        elif dim is None:
            dims.append(draw(_DIM_SIZES))
        else:
            dims.append(dim)
    return dims


def _draw_values(draw: st.DrawFn, meta: TensorMeta) -> jax.Array | HostArray:
    shape = static(meta.shape)
    dtype = known_dtype(meta)
    row = _dtypes.traits(dtype)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    if row.kind == "string":
        words = np.array(draw(st.lists(st.text(max_size=4), min_size=1, max_size=4)), dtype)
        return np.asarray(words[random.integers(len(words), size=shape)], dtype)
    if row.kind == "float0":
        return np.zeros(shape, dtype)
    if row.kind == "key":
        data = random.integers(2**32, size=(*shape, row.bits // 32), dtype=np.uint32)
        impl = _dtypes.key_impl(dtype)
        keys: jax.Array = jax.random.wrap_key_data(jax.numpy.asarray(data), impl=impl)
        return keys
    if meta.bounds is not None:
        return _values_within_bounds(random, meta)
    if row.kind in ("bool", "int"):
        low, high = _dtypes.integer_range(dtype)
        if meta.quant is not None:
            low, high = map(int, stored_range(dtype, meta.quant.bits, meta.quant.narrow))
        wide = np.int64 if low else np.uint64
        return random.integers(low, high, shape, wide, endpoint=True).astype(dtype)
    values: HostArray = random.uniform(0.25, 4, shape)
    if _has_zero(dtype):
        values = values * random.integers(-1, 2, shape)
    if row.kind == "complex":
        values = values + 1j * random.uniform(-4, 4, shape)
    return np.asarray(values).astype(dtype)


def _values_within_bounds(random: np.random.Generator, meta: TensorMeta) -> HostArray:
    shape = static(meta.shape)
    dtype = known_dtype(meta)
    distribution, limits = real_distribution_of(meta, shape)
    least, most = np.asarray(limits.least), np.asarray(limits.most)
    if _dtypes.traits(dtype).kind != "float":
        inner = random.integers(least, most, shape, distribution.working, endpoint=True)
    else:
        share = random.uniform(size=shape)
        inner = np.clip(least * (1 - share) + most * share, least, most)
    # Bugs gather at the ends, so each end gets an eighth of the values.
    ends = random.integers(8, size=shape)
    return np.where(ends == 0, least, np.where(ends == 1, most, inner)).astype(dtype)

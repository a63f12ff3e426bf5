"""Hypothesis strategies for metas, and for arrays that match them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ._build.placing import Target, place
from ._build.resolving import require_dtype
from ._build.sample.limits import law_of
from ._meta import dtypes as _dtypes
from ._meta.errors import MetaError, import_extra
from ._meta.quant import QuantParams, scale_shape, stored_range
from ._meta.shapes import Shape, dim_names, has_rank, is_variadic, ranked
from ._meta.tensor import TensorMeta, is_encoded, known_dtype
from ._meta.tree import TreeMeta, flat_view, tree_of
from ._quant.layouts import to_storage

if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = import_extra("hypothesis.strategies", "hypothesis")

__all__ = ["arrays", "dtypes", "shapes", "tensor_metas", "tree_metas"]

_NUMERIC = ("bool", "int", "float", "complex")
_NAMES = ("batch", "seq", "width")
_STORED_DTYPES = (
    *(f"{sign}int{bits}" for bits in (8, 4, 2, 16, 32) for sign in ("", "u")),
    *("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"),
)
_LETTERS = "NCHWD"
_PACKED_LAYOUTS = {2: ["NC4"], 4: ["NHWC4", "NC4HW4", "NC8HW8"]}


def dtypes(*, kinds: Sequence[str] = _NUMERIC, buildable: bool = True) -> st.SearchStrategy[Any]:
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
    if unknown := set(kinds) - {_dtypes.traits(dtype).kind for dtype in known}:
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
    dims: st.SearchStrategy[Any] = st.integers(min_size, max_size)
    if not static:
        names = st.sampled_from(_NAMES)
        dims |= names | st.none() | names.map("2*{}".format) | names.map("{} + 1".format)
    return st.lists(dims, min_size=min_rank, max_size=max_rank).map(tuple)


_any_dtypes, _any_shapes = dtypes, shapes


@st.composite
def tensor_metas(
    draw: st.DrawFn,
    *,
    dtypes: st.SearchStrategy[Any] | None = None,
    shapes: st.SearchStrategy[Any] | None = None,
    mesh: Any = None,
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
    if quantized and dtypes is None:
        dtypes = st.sampled_from(_STORED_DTYPES)
    meta = draw(_plain_metas(dtypes, shapes, mesh))
    if layouts and meta.shape and has_rank(meta.shape) and meta.ndim <= len(_LETTERS):
        orders = st.permutations(_LETTERS[: meta.ndim]).map("".join)
        packed = [] if mesh is not None else _PACKED_LAYOUTS.get(meta.ndim, [])
        meta = meta.replace(layout=draw(st.one_of(orders, *map(st.just, packed))))
    return meta.replace(quant=draw(_quant_params(meta)), weak_type=False) if quantized else meta


@st.composite
def _quant_params(draw: st.DrawFn, meta: TensorMeta) -> QuantParams:
    shape = ranked(meta.shape)
    sized = [axis for axis, dim in enumerate(shape) if isinstance(dim, int)]
    axes = draw(st.permutations(sized))[: draw(st.integers(0, 2))]
    block_size = draw(st.none() | st.integers(1, 3)) if axes and meta.is_static else None
    sizes: Any = scale_shape(axes, block_size, shape)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    scale = random.uniform(0.01, 2, sizes).astype(np.float32)
    row = _dtypes.traits(meta.dtype)
    if row.kind == "float":
        return QuantParams(scale, axis=axes, block_size=block_size)
    bits, narrow = draw(st.none() | st.integers(2, row.bits)), draw(st.booleans())
    low, high = map(int, stored_range(meta.dtype, bits, narrow))
    points = random.integers(low, high, draw(st.sampled_from([(), sizes])), endpoint=True)
    return QuantParams(
        scale,
        np.asarray(points).astype(meta.dtype),
        bits=bits,
        axis=axes,
        block_size=block_size,
        narrow=narrow,
        rounding=draw(st.sampled_from(("half_even", "half_away"))),
    )


@st.composite
def _plain_metas(draw: st.DrawFn, dtypes: Any, shapes: Any, mesh: Any) -> TensorMeta:
    meta = TensorMeta(
        draw(_any_shapes() if shapes is None else shapes),
        draw(_any_dtypes().filter(_has_zero) if dtypes is None else dtypes),
        name=draw(st.none() | st.sampled_from(("x", "kernel", "dense/bias"))),
    )
    kind = _dtypes.traits(meta.dtype).kind
    if kind in ("int", "float", "complex") and draw(st.booleans()) and draw(st.booleans()):
        meta = meta.replace(weak_type=True)
    if mesh is None or kind in ("string", "float0"):
        return meta
    shape = list(ranked(meta.shape))
    spec: list[Any] = [None] * len(shape)
    for name, ways in mesh.shape.items():
        free = [axis for axis, dim in enumerate(shape) if spec[axis] is None and type(dim) is int]
        axis = draw(st.sampled_from([None, *free]))
        if axis is not None:
            shape[axis], spec[axis] = shape[axis] * ways, name
    return meta.replace(shape=shape, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def _has_zero(dtype: Any) -> bool:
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

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        items = st.lists(children, max_size=3)
        keys = st.sampled_from(("a", "b", "bias", "layer"))
        return st.dictionaries(keys, children, max_size=3) | items | items.map(tuple)

    leaves = tensor_metas() if leaves is None else leaves
    return st.recursive(containers(leaves), containers, max_leaves=max_leaves).map(TreeMeta)


@st.composite
def arrays(draw: st.DrawFn, metas: Any) -> Any:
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
    flat, sizes = flat_view(metas), st.integers(1, 4)
    many = dim_names(dim for meta in flat.metas for dim in meta.shape or () if is_variadic(dim))
    drawn = {x: draw(shapes(max_rank=2) if x in many else sizes) for x in sorted(flat.dim_names())}
    flat = flat_view(tree_of(flat).bind(drawn))

    def draw_array(_: str, meta: TensorMeta) -> Any:
        require_dtype(known_dtype(meta), "data", "jax")
        dims = (...,) if meta.shape is None else meta.shape
        shape: list[Any] = []
        for dim in dims:
            shape += (
                draw(shapes(max_rank=2)) if dim is ... else [draw(sizes) if dim is None else dim]
            )
        meta = meta.replace(shape=shape)
        values = _draw_values(draw, meta)
        if is_encoded(meta):
            values = to_storage(np, meta, values)
        if _dtypes.traits(meta.dtype).kind in ("string", "float0"):
            return values
        return place(values, Target(values.shape, meta.dtype, "jax", meta.sharding, meta.weak_type))

    return flat.rebuild(flat.each(draw_array))


def _draw_values(draw: st.DrawFn, meta: TensorMeta) -> Any:
    shape: Any = meta.shape
    row = _dtypes.traits(meta.dtype)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    if row.kind == "string":
        words = np.array(draw(st.lists(st.text(max_size=4), min_size=1, max_size=4)), meta.dtype)
        return np.asarray(words[random.integers(len(words), size=shape)], meta.dtype)
    if row.kind == "float0":
        return np.zeros(shape, meta.dtype)
    if row.kind == "key":
        impl = _dtypes.key_impl(meta.dtype)
        data = random.integers(2**32, size=(*shape, row.bits // 32), dtype=np.uint32)
        return jax.random.wrap_key_data(jax.numpy.asarray(data), impl=impl)
    if meta.bounds is not None:
        law, limits = law_of(meta, shape)
        least, most = limits[-2:]
        if row.kind != "float":
            inner = random.integers(least, most, shape, law.working, endpoint=True)
        else:
            share = random.uniform(size=shape)
            inner = np.clip(least * (1 - share) + most * share, least, most)
        # Bugs gather at the ends.
        ends = random.integers(8, size=shape)
        return np.where(ends == 0, least, np.where(ends == 1, most, inner)).astype(meta.dtype)
    if row.kind in ("bool", "int"):
        low, high = _dtypes.integer_range(meta.dtype)
        if meta.quant is not None:
            low, high = map(int, stored_range(meta.dtype, meta.quant.bits, meta.quant.narrow))
        wide = np.int64 if low else np.uint64
        return random.integers(low, high, shape, wide, endpoint=True).astype(meta.dtype)
    values = random.uniform(0.25, 4, shape)
    if _has_zero(meta.dtype):
        values = values * random.integers(-1, 2, shape)
    if row.kind == "complex":
        values = values + 1j * random.uniform(-4, 4, shape)
    return np.asarray(values).astype(meta.dtype)

"""Metas as `ShapeDtypeStruct`s, with JAX's symbolic dims for the named and the unknown ones."""

import contextlib
import contextvars
import itertools
import threading
import weakref
from collections.abc import Iterator, Set
from typing import Any, overload

import jax

from .errors import MetaError
from .expressions import parse
from .shapes import UNKNOWN_PREFIX, Shape, dim_names, ranked, static
from .tensor import TensorMeta, array_spec, known_dtype
from .tree import flat_view
from .types import PyTree

_unknown_numbers = itertools.count()
_scope_lock = threading.Lock()
# At most one entry, which lasts for as long as a symbol of that scope is in use.
_scopes: weakref.WeakValueDictionary[None, jax.export.SymbolicScope] = weakref.WeakValueDictionary()
_traced_names = contextvars.ContextVar[Set[str]]("traced_names", default=frozenset())


@overload
def abstract(metas: TensorMeta) -> jax.ShapeDtypeStruct: ...
@overload
def abstract(metas: object) -> PyTree: ...
def abstract(metas: PyTree) -> PyTree:
    """Metas as other libraries take them: `eval_shape`, `lower`, optax and Orbax.

    Args:
        metas: A meta, or a tree of metas and arrays.

    Returns:
        `ShapeDtypeStruct`s in the same structure. Named and unknown dims are JAX's symbolic ones.

    Raises:
        MetaError: A dtype or a rank is unknown.

    >>> jm.abstract(jm.TensorMeta(("batch", 3), "float32"))
    ShapeDtypeStruct(shape=(batch, 3), dtype=float32)
    """
    flat = flat_view(metas)
    return flat.rebuild(flat.each(lambda _, meta: struct_of(meta)))


def struct_of(meta: TensorMeta) -> jax.ShapeDtypeStruct:
    dtype = known_dtype(meta)
    shape = _symbolic_shape(ranked(meta.storage_shape))
    struct = jax.ShapeDtypeStruct(shape, dtype, sharding=meta.sharding, weak_type=meta.weak_type)
    varying = varying_here(meta)
    if varying:
        sharding = meta.sharding or jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        axis_type = jax.sharding.ManualAxisType(varying=varying)
        struct = struct.update(sharding=sharding, manual_axis_type=axis_type)
    return struct


def varying_here(meta: TensorMeta) -> frozenset[str]:
    """For the meta of a tracer: the axes of the enclosing `shard_map` that it varies along."""
    varying = array_spec(meta).varying
    if not varying:
        return varying
    return varying.intersection(jax.sharding.get_abstract_mesh().manual_axes)


@contextlib.contextmanager
def tracing_names(names: Set[str]) -> Iterator[None]:
    """Lets the constructors use these names as dims, while a function is traced with them."""
    token = _traced_names.set(_traced_names.get() | names)
    try:
        yield
    finally:
        _traced_names.reset(token)


def buildable_shape(shape: Shape | None) -> tuple[int, ...]:
    """`shape` as sizes, and as symbols for the names that are being traced."""
    names = dim_names(shape)
    if names and names <= _traced_names.get() and None not in ranked(shape):
        return _symbolic_shape(ranked(shape))
    return static(shape)


def _symbolic_shape(shape: Shape) -> tuple[int, ...]:
    """`shape` with JAX's symbolic dims, which JAX's own annotations call ints."""
    dims = []
    for dim in shape:
        if isinstance(dim, int):
            dims.append(dim)
        elif isinstance(dim, str):
            dims.append(_symbolic_dim(dim))
        else:
            dims.append(_symbolic_dim(f"{UNKNOWN_PREFIX}{next(_unknown_numbers)}"))
    return tuple(dims)


def _symbolic_dim(expression: str) -> Any:
    polynomial = parse(expression)
    # Symbols of different scopes do not mix, so all share one.
    with _scope_lock:
        scope = _scopes.get(None)
        if scope is None:
            scope = _scopes[None] = jax.export.SymbolicScope()
    symbols = {}
    for name in polynomial.names:
        try:
            (symbols[name],) = jax.export.symbolic_shape(name, scope=scope)
        except (ValueError, TypeError):
            raise MetaError(f"JAX reserves the dim name {name!r}; bind it, or rename it") from None
    return polynomial.evaluate(symbols)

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
from .tensor import TensorMeta, array_spec
from .tree import flat_view

_unknown_numbers = itertools.count()
_scope_lock = threading.Lock()
_scopes: weakref.WeakValueDictionary[None, Any] = weakref.WeakValueDictionary()
_traced_names = contextvars.ContextVar[Set[str]]("traced_names", default=frozenset())


@overload
def abstract(metas: TensorMeta) -> jax.ShapeDtypeStruct: ...
@overload
def abstract(metas: object) -> Any: ...
def abstract(metas: Any) -> Any:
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
    if meta.dtype is None:
        raise MetaError("the dtype is unknown; state it with .replace(dtype=...)")
    shape = _symbolic_shape(ranked(meta.storage_shape))
    struct = jax.ShapeDtypeStruct(
        shape, meta.dtype, sharding=meta.sharding, weak_type=meta.weak_type
    )
    if varying := varying_here(meta):
        here = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        kind = jax.sharding.ManualAxisType(varying=varying)
        return struct.update(sharding=meta.sharding or here, manual_axis_type=kind)  # type: ignore[no-any-return]
    return struct


def varying_here(meta: TensorMeta) -> frozenset[str]:
    """The axes that a described tracer varies along, of the `shard_map` that is being traced."""
    varying = array_spec(meta).varying
    return varying and varying.intersection(jax.sharding.get_abstract_mesh().manual_axes)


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


def _symbolic_shape(shape: Shape) -> tuple[Any, ...]:
    return tuple(dim if isinstance(dim, int) else _symbolic_dim(dim) for dim in shape)


def _symbolic_dim(dim: Any) -> Any:
    polynomial = parse(dim or f"{UNKNOWN_PREFIX}{next(_unknown_numbers)}")
    # Symbols of different scopes do not mix, so one scope serves for as long as any is in use.
    with _scope_lock:
        scope = _scopes.get(None) or _scopes.setdefault(None, jax.export.SymbolicScope())
    symbols = {}
    for name in polynomial.names:
        try:
            (symbols[name],) = jax.export.symbolic_shape(name, scope=scope)
        except (ValueError, TypeError):
            raise MetaError(f"JAX reserves the dim name {name!r}; bind it, or rename it") from None
    return polynomial.evaluate(symbols)

"""Shapes: tuples of sizes, names, expressions, `None`, and at most one `...` or `"*name"`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import TypeAlias, TypeGuard

import jax
import numpy as np

from .errors import MetaError, suggestions
from .expressions import Polynomial, parse

Dim: TypeAlias = int | str | EllipsisType | None
Shape: TypeAlias = tuple[Dim, ...]
Bindings: TypeAlias = Mapping[str, Polynomial | Shape]

# JAX has no unknown dim, so each `None` travels through it as a symbol with this prefix.
UNKNOWN_PREFIX = "_unknown_"


def as_shape(shape: object) -> Shape | None:
    """`shape` validated, in its normal form."""
    if shape is None:
        return None
    if type(shape) is tuple and all(type(dim) is int and dim >= 0 for dim in shape):
        return shape
    if isinstance(shape, str | bytes) or not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"a shape is a tuple of dims, found {shape!r}; write ({shape!r},)")
    dims = tuple(map(as_dim, shape))
    if sum(map(is_variadic, dims)) > 1:
        raise MetaError(f"a shape has at most one ... or *name, found {format_shape(dims)}")
    return dims


def as_dim(dim: object) -> Dim:
    if dim is None or dim is ...:
        return dim
    if isinstance(dim, str):
        return str(dim) if dim[:1] == "*" and dim[1:].isidentifier() else _to_dim(parse(dim), dim)
    if jax.export.is_symbolic_dim(dim):
        return None if UNKNOWN_PREFIX in str(dim) else as_dim(str(dim))
    size = as_int(dim, "a dim is an int, a name, None or ...")
    if size < -1:
        raise MetaError(f"a dim cannot be negative, found {size}; None or -1 is an unknown dim")
    return None if size == -1 else size


def is_variadic(dim: object) -> bool:
    """Whether `dim` stands for any number of dims."""
    return dim is ... or (type(dim) is str and dim[0] == "*")


def variadic_axis(shape: Iterable[Dim]) -> int | None:
    for axis, dim in enumerate(shape):
        if type(dim) is not int and is_variadic(dim):
            return axis
    return None


def has_rank(shape: Shape | None) -> TypeGuard[Shape]:
    return shape is not None and variadic_axis(shape) is None


def require_broadcast(subject: str, found: tuple[int, ...], shape: Shape | None) -> None:
    """Refuses an array that no sizes of the open dims would let broadcast to `shape`."""
    at = variadic_axis(shape or ())
    known = () if shape is None else shape if at is None else shape[at + 1 :]
    pairs = zip(reversed(found), reversed(known), strict=False)
    is_too_long = known is shape and len(found) > len(known)
    if is_too_long or any(
        size != 1 and not isinstance(dim, str | None) and size != dim for size, dim in pairs
    ):
        ours, theirs = format_shape(found), format_shape(shape)
        raise MetaError(f"{subject} of shape {ours} does not broadcast to {theirs}")


def as_int(value: object, expectation: str) -> int:
    """`value` as a Python int. Bools and floats are refused."""
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{expectation}, found {value!r}")
    return operator.index(value)


def _to_dim(value: Polynomial | int, source: str) -> int | str:
    size = Polynomial.of(value).constant
    if size is None:
        return str(value)
    if size < 0:
        raise MetaError(f"dim {source!r} comes to {size}, and a dim cannot be negative")
    return size


def dim_names(shape: Iterable[Dim] | None) -> set[str]:
    texts = (dim.removeprefix("*") for dim in shape or () if isinstance(dim, str))
    return {name for text in texts for name in parse(text).names}


def as_bindings(sizes: Mapping[str, object], known: set[str]) -> Bindings:
    """The arguments of `bind`, validated against the names that occur."""
    bindings: dict[str, Polynomial | Shape] = {}
    for name, size in sizes.items():
        require_name(name, known)
        is_many = isinstance(size, tuple | list)
        dims = as_shape(size if is_many else [size]) or ()
        if None in dims or ... in dims or not (is_many or has_rank(dims)):
            raise MetaError(f"cannot bind {name} to {size!r}; give a size or an expression")
        bindings[name] = dims if is_many else parse(str(dims[0]))
    return bindings


def require_name(name: str, known: set[str]) -> None:
    if name not in known:
        listing = f" (the names are {', '.join(sorted(known))})" if known else ""
        raise MetaError(f"no dim is named {name!r}{listing}{suggestions(str(name), known)}")


def bind_shape(shape: Shape | None, bindings: Bindings) -> Shape | None:
    if shape is None:
        return None
    return tuple(new for dim in shape for new in _bind_dim(dim, bindings))


def _bind_dim(dim: Dim, bindings: Bindings) -> Shape:
    if not isinstance(dim, str):
        return (dim,)
    if is_variadic(dim):
        dims = bindings.get(dim[1:], (dim,))
        if not isinstance(dims, tuple):
            raise MetaError(
                f"{dim} stands for any number of dims; bind it to a tuple, as ({dims},)"
            )
        return dims
    for name in parse(dim).names:
        if isinstance(bindings.get(name), tuple):
            raise MetaError(f"{name} is one dim, and only *{name} could be bound to a tuple")
    try:
        value = parse(dim).evaluate(bindings)
    except MetaError as error:
        raise MetaError(f"cannot bind dim {dim!r}: {error}") from None
    return (_to_dim(value, dim),)


def count_blocks(dim: Dim, block: int) -> Dim:
    """How many blocks cover `dim`, the last of them perhaps in part."""
    if isinstance(dim, str):
        return as_dim(f"({dim} + {block - 1})//{block}")
    return dim if dim is None or dim is ... else (dim + block - 1) // block


def ranked(shape: Shape | None) -> Shape:
    """`shape`, if its rank is known."""
    if not has_rank(shape):
        names = dim_names(filter(is_variadic, shape or ()))
        fix = f"call .bind({names.pop()}=(...))" if names else "state it with .replace(shape=...)"
        raise MetaError(f"the rank of {format_shape(shape)} is unknown; {fix}")
    return shape


def static(shape: Shape | None) -> tuple[int, ...]:
    """`shape`, if all its dims are sizes."""
    for axis, dim in enumerate(ranked(shape)):
        if dim is None:
            raise MetaError(
                f"axis {axis} of {format_shape(shape)} is unknown; "
                "state it with .replace(shape=...)"
            )
        if isinstance(dim, str):
            names = sorted(dim_names(shape))
            raise MetaError(
                f"{format_shape(shape)} has unbound dims: {', '.join(names)}; "
                f"call .bind({', '.join(f'{name}=...' for name in names)})"
            )
    return shape  # type: ignore[return-value]


def format_shape(shape: Iterable[Dim] | None) -> str:
    if shape is None:
        return "[*]"
    dims = ("?" if dim is None else "..." if dim is ... else str(dim) for dim in shape)
    return f"[{','.join(dims)}]"

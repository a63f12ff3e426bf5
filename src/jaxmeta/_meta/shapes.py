"""Shapes: tuples of sizes, names, expressions, `None`, and at most one `...` or `"*name"`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard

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
        if dim.startswith("*") and dim[1:].isidentifier():
            return str(dim)
        return _to_dim(parse(dim), dim)
    if is_symbolic(dim):
        if UNKNOWN_PREFIX in str(dim):
            return None
        return as_dim(str(dim))
    size = as_int(dim, "a dim is an int, a name, None or ...")
    if size < -1:
        raise MetaError(f"a dim cannot be negative, found {size}; None or -1 is an unknown dim")
    return None if size == -1 else size


def is_symbolic(value: Any) -> bool:
    """Whether `value` is a symbolic dim. JAX's test takes anything, despite its annotation."""
    return jax.export.is_symbolic_dim(value)


def is_variadic(dim: object) -> bool:
    """Whether `dim` stands for any number of dims."""
    return dim is ... or (type(dim) is str and dim[0] == "*")


def variadic_axis(shape: Iterable[Dim]) -> int | None:
    for axis, dim in enumerate(shape):
        if type(dim) is not int and is_variadic(dim):
            return axis
    return None


def leading_dims(shape: Shape) -> Shape:
    """The dims before the `...` or `"*name"`, or all of them if there is none."""
    return shape[: variadic_axis(shape)]


def is_static(shape: Shape | None) -> TypeGuard[tuple[int, ...]]:
    """Whether every dim is a size."""
    if shape is None:
        return False
    return all(type(dim) is int for dim in shape)


def has_rank(shape: Shape | None) -> TypeGuard[Shape]:
    return shape is not None and variadic_axis(shape) is None


def require_broadcast(subject: str, found: tuple[int, ...], shape: Shape | None) -> None:
    """Refuses an array that no sizes of the open dims would let broadcast to `shape`."""
    if shape is None:
        return
    variadic = variadic_axis(shape)
    if variadic is None:
        last_dims = shape
        fits = len(found) <= len(shape)
    else:
        last_dims = shape[variadic + 1 :]
        fits = True
    for size, dim in zip(reversed(found), reversed(last_dims), strict=False):
        is_open = isinstance(dim, str | None)
        if not is_open and size != 1 and size != dim:
            fits = False
    if not fits:
        raise MetaError(
            f"{subject} of shape {format_shape(found)} does not broadcast to {format_shape(shape)}"
        )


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
    names: set[str] = set()
    for dim in shape or ():
        if isinstance(dim, str):
            names |= parse(dim.removeprefix("*")).names
    return names


def as_bindings(sizes: Mapping[str, object], known: set[str]) -> Bindings:
    """The arguments of `bind`, validated against the names that occur."""
    bindings: dict[str, Polynomial | Shape] = {}
    for name, size in sizes.items():
        require_name(name, known)
        is_many = isinstance(size, tuple | list)
        dims = as_shape(size if is_many else [size]) or ()
        if None in dims or ... in dims or not (is_many or has_rank(dims)):
            raise MetaError(f"cannot bind {name} to {size!r}; give a size or an expression")
        if is_many:
            bindings[name] = dims
        else:
            bindings[name] = parse(str(dims[0]))
    return bindings


def require_name(name: str, known: set[str]) -> None:
    if name not in known:
        message = f"no dim is named {name!r}"
        if known:
            message += f" (the names are {', '.join(sorted(known))})"
        raise MetaError(message + suggestions(str(name), known))


def bind_shape(shape: Shape | None, bindings: Bindings) -> Shape | None:
    if shape is None:
        return None
    dims: list[Dim] = []
    for dim in shape:
        dims += bind_dim(dim, bindings)
    return tuple(dims)


def bind_dim(dim: Dim, bindings: Bindings) -> Shape:
    """The dims that `dim` becomes: one, or any number of them for a `"*name"`."""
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
    if dim is None or dim is ...:
        return dim
    return (dim + block - 1) // block


def ranked(shape: Shape | None) -> Shape:
    """`shape`, if its rank is known."""
    if has_rank(shape):
        return shape
    names = dim_names(filter(is_variadic, shape or ()))
    fix = "state it with .replace(shape=...)"
    if names:
        fix = f"call .bind({names.pop()}=(...))"
    raise MetaError(f"the rank of {format_shape(shape)} is unknown; {fix}")


def static(shape: Shape | None) -> tuple[int, ...]:
    """`shape`, if all its dims are sizes."""
    if _has_no_open_dim(shape):
        return shape
    for axis, dim in enumerate(ranked(shape)):
        if isinstance(dim, str):
            break
        if dim is None:
            raise MetaError(
                f"axis {axis} of {format_shape(shape)} is unknown; "
                "state it with .replace(shape=...)"
            )
    names = sorted(dim_names(shape))
    arguments = [f"{name}=..." for name in names]
    raise MetaError(
        f"{format_shape(shape)} has unbound dims: {', '.join(names)}; "
        f"call .bind({', '.join(arguments)})"
    )


def _has_no_open_dim(shape: Shape | None) -> TypeGuard[tuple[int, ...]]:
    """Like `is_static`, but a traced array's symbolic dims count as sizes, as they do in JAX."""
    if shape is None:
        return False
    for dim in shape:
        if type(dim) is not int and isinstance(dim, str | EllipsisType | None):
            return False
    return True


def format_shape(shape: Iterable[Dim] | None) -> str:
    if shape is None:
        return "[*]"
    return f"[{','.join(map(_format_dim, shape))}]"


def _format_dim(dim: Dim) -> str:
    if dim is None:
        return "?"
    if dim is ...:
        return "..."
    return str(dim)

"""`zeros`, `ones` and `full`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import jax

from ..._meta.dtypes import traits
from ..._meta.settings import is_tracing, settings
from ..._meta.tensor import TensorMeta, array_spec, is_encoded
from ..._meta.tree import TreeMeta, flat_view
from ..._meta.value import per_value
from ..casting import SCALARS, scalar_if_possible
from ..memory import require_room
from ..resolving import Verb, library_of, resolve
from .cache import PLANS
from .plans import MAX_TEMPLATE_BYTES, Plan
from .programs import constant_program
from .seeds import needs_encoding

# Finding a plan costs about as much as making one small array. A program of its own spares that,
# and this many calls pay for compiling it.
CALLS_BEFORE_DIRECT = 1000


@overload
def zeros(
    metas: TensorMeta,
    *,
    device: Any = None,
    xp: None = None,
    skip_unsupported: Literal[False] = False,
) -> jax.Array: ...
@overload
def zeros(
    metas: object, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False
) -> Any: ...
def zeros(metas: Any, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False) -> Any:
    """New arrays of zeros, made by compiled programs and born in their shards.

    Args:
        metas: A meta, or a tree of metas and arrays. Every dim must be a size.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.
        skip_unsupported: Whether a tensor whose dtype cannot be built gives `None`.

    Returns:
        Arrays in the structure of `metas`, each with a buffer of its own.

    Raises:
        MetaError: A dim is unbound, a dtype cannot be built, the device is absent, or the arrays
            exceed the memory.

    >>> jm.zeros({"w": jm.TensorMeta((2,), "bf16")})
    {'w': Array([0, 0], dtype=bfloat16)}
    """
    return _construct(metas, "zeros", 0, device, xp, skip_unsupported)


@overload
def ones(
    metas: TensorMeta,
    *,
    device: Any = None,
    xp: None = None,
    skip_unsupported: Literal[False] = False,
) -> jax.Array: ...
@overload
def ones(
    metas: object, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False
) -> Any: ...
def ones(metas: Any, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False) -> Any:
    """New arrays of ones, made by compiled programs and born in their shards.

    Args:
        metas: A meta, or a tree of metas and arrays. Every dim must be a size.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.
        skip_unsupported: Whether a tensor whose dtype cannot be built gives `None`.

    Returns:
        Arrays in the structure of `metas`, each with a buffer of its own.

    Raises:
        MetaError: As for `zeros`, or a dtype has no 1, as PRNG keys and strings have none.

    >>> jm.ones(jm.TensorMeta((2,), "int8"), xp=np)
    array([1, 1], dtype=int8)
    """
    return _construct(metas, "ones", 1, device, xp, skip_unsupported)


@overload
def full(
    metas: TensorMeta,
    value: Any,
    *,
    device: Any = None,
    xp: None = None,
    skip_unsupported: Literal[False] = False,
) -> jax.Array: ...
@overload
def full(
    metas: object, value: Any, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False
) -> Any: ...
def full(
    metas: Any, value: Any, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False
) -> Any:
    """New arrays of one value. Another value compiles nothing new.

    Args:
        metas: A meta, or a tree of metas and arrays. Every dim must be a size.
        value: A scalar, a tracer (cast unchecked) or, for one meta, an array that broadcasts. For
            a quantized meta it is the real value.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.
        skip_unsupported: Whether a tensor whose dtype cannot be built gives `None`.

    Returns:
        Arrays in the structure of `metas`, each with a buffer of its own.

    Raises:
        MetaError: As for `zeros`, or `value` would wrap, truncate or overflow in a dtype.

    >>> jm.full(jm.TensorMeta((2,), "uint8"), 200)
    Array([200, 200], dtype=uint8)
    """
    return _construct(metas, "full", value, device, xp, skip_unsupported)


class _Specs(tuple[Any, ...]):
    """The array type of each tensor in a tree, hashed once."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


class _Request:
    """What a call needs to know of its metas."""

    def __init__(self, metas: Any) -> None:
        self.flat = flat = flat_view(metas)
        self.is_single = flat.is_lone and bool(flat.metas)
        self.specs = (
            array_spec(flat.metas[0]) if self.is_single else _Specs(map(array_spec, flat.metas))
        )
        self.encoded = {i: meta for i, meta in enumerate(flat.metas) if is_encoded(meta)}
        self.path_of = flat.paths.__getitem__
        self.calls = 0
        self.direct: dict[Verb, Callable[[], Any]] = {}


_request_of = per_value(_Request)


def _construct(metas: Any, verb: Verb, value: Any, device: Any, xp: Any, skip: bool) -> Any:
    is_meta = type(metas) is TensorMeta or type(metas) is TreeMeta
    request = _request_of(metas) if is_meta else _Request(metas)
    if verb in request.direct and device is None and xp is None:
        return request.direct[verb]()
    library = "jax" if xp is None else library_of(xp)
    if not isinstance(value, SCALARS):
        value = scalar_if_possible(value)
    encoded = request.encoded
    if encoded:
        encoded = {i: meta for i, meta in encoded.items() if needs_encoding(meta, value)}
    is_kept = library == "jax" and isinstance(value, SCALARS) and not encoded and not is_tracing()
    key = (request.specs, verb, device, skip, settings()) if is_kept else None
    plan = PLANS.get(key)
    if plan is None:
        targets = resolve(request.flat, verb, library, device, skip_unsupported=skip)
        if library != "jax" or not is_tracing():
            require_room(targets)
        plan = Plan(
            targets,
            in_tree=not request.is_single,
            encoded=encoded,
            for_scalars=is_kept,
            is_constant=verb != "full",
        )
        if is_kept:
            PLANS.add(key, plan)
    arrays = plan.run(value, request.path_of)
    if not request.is_single:
        return request.flat.rebuild(arrays)
    request.calls += 1
    if request.calls > CALLS_BEFORE_DIRECT and is_kept and verb != "full":
        (meta,) = request.flat.metas
        if arrays[0] is not None and _is_direct(meta):
            request.direct[verb] = constant_program(meta.shape, meta.dtype, value)
    return arrays[0]


def _is_direct(meta: TensorMeta) -> bool:
    """Whether `jnp.full` gives the same as a plan under all of JAX's settings."""
    if meta.sharding is not None or meta.weak_type or is_encoded(meta) or array_spec(meta).varying:
        return False
    row = traits(meta.dtype)
    is_narrow = row.kind in ("bool", "int", "float") and row.bits in (8, 16, 32)
    return is_narrow and meta.is_static and meta.nbytes <= MAX_TEMPLATE_BYTES

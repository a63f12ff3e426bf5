"""`zeros`, `ones` and `full`."""

import functools
from types import ModuleType
from typing import Literal, overload

import jax

from ..._meta.arrays import ArraySpec
from ..._meta.settings import is_tracing, settings
from ..._meta.tensor import TensorMeta, array_spec, is_encoded
from ..._meta.tree import TreeMeta, flat_view
from ..._meta.types import PyTree
from ..._meta.value import per_value
from ..casting import SCALARS, scalar_if_possible
from ..memory import require_room
from ..resolving import DeviceOption, Verb, library_of, resolve
from .cache import PLANS
from .plans import FillPlan
from .seeds import needs_encoding


@overload
def zeros(
    metas: TensorMeta,
    *,
    device: DeviceOption = None,
    xp: None = None,
    skip_unsupported: Literal[False] = False,
) -> jax.Array: ...
@overload
def zeros(
    metas: object,
    *,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    skip_unsupported: bool = False,
) -> PyTree: ...
def zeros(
    metas: PyTree,
    *,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    skip_unsupported: bool = False,
) -> PyTree:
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
    device: DeviceOption = None,
    xp: None = None,
    skip_unsupported: Literal[False] = False,
) -> jax.Array: ...
@overload
def ones(
    metas: object,
    *,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    skip_unsupported: bool = False,
) -> PyTree: ...
def ones(
    metas: PyTree,
    *,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    skip_unsupported: bool = False,
) -> PyTree:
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
    value: object,
    *,
    device: DeviceOption = None,
    xp: None = None,
    skip_unsupported: Literal[False] = False,
) -> jax.Array: ...
@overload
def full(
    metas: object,
    value: object,
    *,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    skip_unsupported: bool = False,
) -> PyTree: ...
def full(
    metas: PyTree,
    value: object,
    *,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    skip_unsupported: bool = False,
) -> PyTree:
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


class _TreeSpecs(tuple[ArraySpec, ...]):
    """The array type of each tensor in a tree. A plain tuple would hash them all on every call."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


class _MetasToFill:
    """What a constructor needs to know of its metas. It is kept with a meta or a `TreeMeta`."""

    def __init__(self, metas: PyTree) -> None:
        self.flat = flat_view(metas)
        self.path_of = self.flat.paths.__getitem__
        self.is_one_tensor = self.flat.is_lone and bool(self.flat.metas)
        self.specs: ArraySpec | _TreeSpecs
        if self.is_one_tensor:
            self.specs = array_spec(self.flat.metas[0])
        else:
            self.specs = _TreeSpecs(map(array_spec, self.flat.metas))
        # The quantized and the padded tensors, by position.
        self.encoded: dict[int, TensorMeta] = {}
        for position, meta in enumerate(self.flat.metas):
            if is_encoded(meta):
                self.encoded[position] = meta

    def encoded_for(self, value: object) -> dict[int, TensorMeta]:
        """Those of the `encoded` tensors that do not simply store `value` in every element."""
        encoded = {}
        for position, meta in self.encoded.items():
            if needs_encoding(meta, value):
                encoded[position] = meta
        return encoded


_kept_metas_to_fill = per_value(_MetasToFill)


def _construct(
    metas: PyTree,
    verb: Verb,
    value: object,
    device: DeviceOption,
    xp: ModuleType | None,
    skip_unsupported: bool,
) -> PyTree:
    if type(metas) is TensorMeta or type(metas) is TreeMeta:
        wanted = _kept_metas_to_fill(metas)
    else:
        wanted = _MetasToFill(metas)
    library = "jax" if xp is None else library_of(xp)
    if not isinstance(value, SCALARS):
        value = scalar_if_possible(value)
    encoded = wanted.encoded
    if encoded:
        encoded = wanted.encoded_for(value)

    is_cached = library == "jax" and isinstance(value, SCALARS) and not encoded and not is_tracing()
    key = plan = None
    if is_cached:
        key = (wanted.specs, verb, device, skip_unsupported, settings())
        plan = PLANS.get(key)
    if plan is None:
        targets = resolve(wanted.flat, verb, library, device, skip_unsupported=skip_unsupported)
        if library != "jax" or not is_tracing():
            require_room(targets)
        plan = FillPlan(
            targets,
            in_tree=not wanted.is_one_tensor,
            encoded=encoded,
            is_cached=is_cached,
            is_constant=verb != "full",
        )
        if is_cached:
            PLANS.add(key, plan)

    arrays = plan.run(value, wanted.path_of)
    if wanted.is_one_tensor:
        return arrays[0]
    return wanted.flat.rebuild(arrays)

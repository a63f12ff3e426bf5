"""`zeros`, `ones` and `full`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._meta.arrays import ArraySpec
from .._meta.dtypes import traits
from .._meta.errors import MetaError
from .._meta.placement import is_offloaded
from .._meta.shapes import format_shape
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, as_metas, unwrapped
from . import host
from .encoded import fill_encoded, stores_value_as_it_is
from .plans import PLANS, Plan, settings
from .programs import own_settings, run_once
from .targets import Library, Verb, is_tracing, library_of, require_room, resolve
from .values import SCALARS, require_broadcast, scalar_if_possible

_CONSTANTS = {"zeros": 0, "ones": 1}


def zeros(metas: Any, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False) -> Any:
    """New arrays of zeros, in the structure of `metas` and placed as they say.

    `device` is a `Device`, a `Sharding` or a name such as `"gpu:1"`, and overrides the metas'.
    `xp=numpy` or `xp=torch` gives that library's arrays. `skip_unsupported` gives `None` for a
    tensor whose dtype cannot be built.

    >>> zeros({"w": TensorMeta((2,), "bf16")})
    {'w': Array([0, 0], dtype=bfloat16)}
    """
    return _construct(metas, "zeros", 0, device, xp, skip_unsupported)


def ones(metas: Any, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False) -> Any:
    """New arrays of ones. The options are those of `zeros`."""
    return _construct(metas, "ones", 1, device, xp, skip_unsupported)


def full(
    metas: Any, value: Any, *, device: Any = None, xp: Any = None, skip_unsupported: bool = False
) -> Any:
    """New arrays of `value`, which each dtype must hold. The options are those of `zeros`.

    `value` is a scalar, a tracer (cast unchecked) or, for one meta, an array that broadcasts.

    >>> full(TensorMeta((2,), "uint8"), 200)
    Array([200, 200], dtype=uint8)
    """
    return _construct(metas, "full", value, device, xp, skip_unsupported)


def _construct(metas: Any, verb: Verb, value: Any, device: Any, xp: Any, skip: bool) -> Any:
    is_single = type(metas) is TensorMeta
    if not is_single and type(metas) is not TreeMeta:
        metas = as_metas(metas)
    library = "jax" if xp is None else library_of(xp)
    if not isinstance(value, SCALARS):
        value = scalar_if_possible(value)
    if metas._is_encoded and not all(
        stores_value_as_it_is(m, value) for m in as_metas(metas)._metas
    ):
        return _construct_encoded(as_metas(metas), verb, value, device, library, skip)
    if library != "jax" or not isinstance(value, SCALARS) or is_tracing():
        return _construct_unplanned(as_metas(metas), verb, value, device, library, skip)
    key = (metas._spec, verb, device, skip, settings())
    plan = PLANS.get(key)
    if plan is None:
        specs = resolve(as_metas(metas), verb, "jax", device, skip_unsupported=skip)
        require_room(specs)
        plan = PLANS.add(key, Plan(specs, constant=_CONSTANTS.get(verb)))
    try:
        arrays = plan.run(value)
    except MetaError:
        # A plan knows no paths. Going leaf by leaf meets the same fault, and names its place.
        return _construct_unplanned(as_metas(metas), verb, value, device, library, skip)
    return arrays[0] if is_single else metas._rebuild(arrays)


def _construct_encoded(
    tree: TreeMeta, verb: Verb, value: Any, device: Any, library: Library, skip: bool
) -> Any:
    _require_one_tensor_or_scalar(tree, np.shape(value))
    specs = resolve(tree, verb, library, device, skip_unsupported=skip)
    if library != "jax" or not is_tracing():
        require_room(specs, library)
    is_plain = [stores_value_as_it_is(meta, value) for meta in tree._metas]
    # The other tensors are made together, as usual.
    others = [spec if plain else None for spec, plain in zip(specs, is_plain, strict=True)]
    remaining = iter(
        zip(specs, is_plain, _arrays(tree, others, value, device, library), strict=True)
    )

    def fill(_: str, meta: TensorMeta) -> Any:
        spec, plain, array = next(remaining)
        if plain or spec is None:
            return array
        array = fill_encoded(meta, spec, value, on_host=library != "jax")
        if library == "torch":
            return host.to_torch(array).to(host.torch_device(device, meta.sharding))
        return array

    return tree._rebuild(tree._each(fill))


def _require_one_tensor_or_scalar(tree: TreeMeta, shape: tuple[Any, ...]) -> None:
    if shape and unwrapped(tree) is tree:
        raise MetaError(f"a tree is filled with a scalar, found shape {format_shape(shape)}")


def _construct_unplanned(
    tree: TreeMeta, verb: Verb, value: Any, device: Any, library: Library, skip: bool
) -> Any:
    specs = resolve(tree, verb, library, device, skip_unsupported=skip)
    return tree._rebuild(_arrays(tree, specs, value, device, library))


def _arrays(
    tree: TreeMeta, specs: list[ArraySpec | None], value: Any, device: Any, library: Library
) -> list[Any]:
    seeds = seeds_for(tree, specs, value, library)
    if library == "jax":
        return grow(specs, seeds)
    if library == "numpy":
        host.require_host(device)
        require_room(specs, library)
        return [
            spec and host.numpy_array(spec.shape, seed)
            for spec, seed in zip(specs, seeds, strict=True)
        ]
    places = tree._each(lambda _, meta: host.torch_device(device, meta.sharding))
    require_room((s for s, at in zip(specs, places, strict=True) if at.type == "cpu"), library)
    return [
        spec and host.torch_array(spec.shape, seed, place)
        for spec, seed, place in zip(specs, seeds, places, strict=True)
    ]


def seeds_for(
    tree: TreeMeta, specs: Sequence[ArraySpec | None], value: Any, library: Library
) -> list[Any]:
    """For each tensor, `value` in its dtype, ready to broadcast."""
    is_traced = isinstance(value, jax.core.Tracer)
    if is_traced and library != "jax":
        raise MetaError(f"a traced value cannot fill {library}'s arrays")
    by_dtype: dict[Any, Any] = {}
    remaining = iter(specs)

    def seed_for(_: str, meta: TensorMeta) -> Any:
        spec = next(remaining)
        if spec is None:
            return None
        if spec.dtype not in by_dtype:
            by_dtype[spec.dtype] = (_cast_traced if is_traced else host.seed_for)(value, spec.dtype)
        seed = by_dtype[spec.dtype]
        _require_one_tensor_or_scalar(tree, seed.shape)
        require_broadcast(seed.shape, spec.shape)
        return seed

    return tree._each(seed_for)


def _cast_traced(value: Any, dtype: Any) -> Any:
    if traits(dtype).kind in ("string", "float0", "key"):
        raise MetaError(f"a traced value cannot fill {traits(dtype).name}")
    return value.astype(dtype)


def grow(specs: Sequence[ArraySpec | None], seeds: list[Any]) -> list[Any]:
    """An array of each type, broadcast from its seed, inside a trace or outside."""
    is_traced = is_tracing()
    if not is_traced:
        require_room(specs)
    arrays: list[Any] = [None] * len(specs)
    compiled = {}
    for position, (spec, seed) in enumerate(zip(specs, seeds, strict=True)):
        if spec is not None and traits(spec.dtype).kind in ("string", "float0"):
            arrays[position] = host.numpy_array(spec.shape, seed)
        elif spec is not None:
            # A program's output is in device memory, whatever its sharding says, inside a trace.
            sharding = (
                spec.sharding.with_memory_kind("device")
                if is_offloaded(spec.sharding)
                else spec.sharding
            )
            compiled[position] = spec._replace(sharding=sharding)
    with jax.disable_jit(False), contextlib.nullcontext() if is_traced else own_settings():
        for position, array in run_once(compiled, seeds):
            target = specs[position].sharding  # type: ignore[union-attr]
            arrays[position] = jax.device_put(array, target) if is_offloaded(target) else array
    return arrays

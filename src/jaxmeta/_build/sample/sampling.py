"""`sample`."""

import functools
from collections.abc import Hashable
from types import ModuleType
from typing import Any, overload

import jax
import numpy as np

from ..._meta.dtypes import as_dtype, traits
from ..._meta.flat import FlatTree
from ..._meta.settings import is_tracing, settings
from ..._meta.tensor import TensorMeta
from ..._meta.tree import flat_view
from ..._meta.types import PyTree
from ..placing import Library
from ..resolving import DeviceOption, library_of
from .plans import SamplePlan

MAX_PLANS = 64


@overload
def sample(
    metas: TensorMeta, key: object, *, device: DeviceOption = None, xp: None = None
) -> jax.Array: ...
@overload
def sample(
    metas: object, key: object, *, device: DeviceOption = None, xp: ModuleType | None = None
) -> PyTree: ...
def sample(
    metas: PyTree, key: object, *, device: DeviceOption = None, xp: ModuleType | None = None
) -> PyTree:
    """Random arrays within their bounds, born in their shards. It works under `jit` and `vmap`.

    Integers are uniform. A float is uniform between two bounds, exponential beside one, and normal
    with none. A leaf's values depend on the key, its path and its meta, and not on its sharding.

    Args:
        metas: A meta, or a tree of metas and arrays. Every dim must be a size.
        key: One PRNG key of JAX's.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.

    Returns:
        Arrays in the structure of `metas`. A quantized meta gives stored values.

    Raises:
        MetaError: As for `zeros`, or a tensor holds strings, or no value lies within its bounds.

    >>> dice = jm.TensorMeta((1000,), "int8", bounds=(1, 6))
    >>> np.unique(jm.sample(dice, jax.random.key(0)))
    array([1, 2, 3, 4, 5, 6], dtype=int8)
    """
    flat, library = flat_view(metas), library_of(xp)
    typed_key = _as_key(key)
    if is_tracing() or any(meta.quant for meta in flat.metas):
        # Scales may be large or traced, so a plan that holds them is not cached.
        plan = SamplePlan(flat, library, device)
    else:
        plan = _cached_plan(flat.paths, flat.metas, library, device, settings())
    return flat.rebuild(plan.run(typed_key))


def _as_key(key: Any) -> jax.Array:
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and key.dtype == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)  # from the older `jax.random.PRNGKey`
    if not isinstance(key, jax.Array) or traits(as_dtype(key.dtype)).kind != "key":
        raise TypeError(f"key must be a PRNG key from jax.random.key, found {key!r:.80}")
    if key.shape:
        raise TypeError(f"sample takes one key, found {key.shape} of them; use jax.vmap")
    return key


@functools.lru_cache(maxsize=MAX_PLANS)
def _cached_plan(
    paths: tuple[str, ...],
    metas: tuple[TensorMeta, ...],
    library: Library,
    device: DeviceOption,
    jax_settings: Hashable,  # only part of the cache's key
) -> SamplePlan:
    as_list = FlatTree(jax.tree.structure([0] * len(paths)), metas, paths)
    return SamplePlan(as_list, library, device)

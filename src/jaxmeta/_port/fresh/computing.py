"""Running `init` under `jit`, for only the arrays that are needed, each where it is to be."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import jax
import ml_dtypes
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ..._build.placing import Target
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.errors import MetaError, located
from ..._meta.placement import for_computing
from ..._meta.settings import explicit_transfers
from .supply import Supply

_Shardings: TypeAlias = dict[int, Sharding | None]


def compute_arrays(
    supply: Supply, targets: Mapping[int, Target], paths: Sequence[str]
) -> dict[int, jax.Array]:
    """The supply's arrays, with their targets' dtypes and shardings where `jit` can give those.

    A program runs on one list of devices, so there is one for each mesh.
    """
    by_devices: dict[Hashable, _Shardings] = collections.defaultdict(dict)
    for position in sorted(supply.computed):
        sharding = _birthplace(targets[position], supply.mesh)
        devices = sharding.mesh if isinstance(sharding, NamedSharding) else sharding
        by_devices[devices][position] = sharding
    arrays = {}
    for shardings in by_devices.values():
        dtypes = {position: targets[position].dtype for position in shardings}
        arrays.update(_run(supply, dtypes, shardings, paths))
    return arrays


def _birthplace(target: Target, current: Mesh | None) -> Sharding | None:
    """The function may need the current mesh, under which a program can use no other devices."""
    sharding = for_computing(target.sharding)
    if current is None:
        return sharding
    has_its_devices = isinstance(sharding, NamedSharding) and (
        sharding.mesh.device_ids.ravel().tolist() == current.device_ids.ravel().tolist()
    )
    return sharding if has_its_devices else NamedSharding(current, PartitionSpec())


def _run(
    supply: Supply, dtypes: Mapping[int, DType], shardings: _Shardings, paths: Sequence[str]
) -> dict[int, jax.Array]:
    def needed() -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        everything = supply.compute()
        arrays = {}
        overflows = {}
        for position, dtype in dtypes.items():
            array = everything[position]
            if _is_cast_here(as_dtype(array), dtype):
                overflows[position] = _overflows(array, dtype)
                array = array.astype(dtype)
            arrays[position] = array
        return arrays, overflows

    arrays: dict[int, jax.Array]
    with jax.set_mesh(supply.mesh), jax.disable_jit(False), explicit_transfers():
        arrays, overflows = jax.jit(needed, out_shardings=(shardings, None))()
    for position, has_overflowed in jax.device_get(overflows).items():
        if has_overflowed:
            reason = f"a value is beyond {dtypes[position]}'s greatest; change it, or the dtype"
            raise located(f"init for {paths[position]}", MetaError(reason))
    return arrays


def _is_cast_here(source: DType, target: DType) -> bool:
    """The host makes the rarer casts, which can lose more, or give a dtype that JAX narrows."""
    if source is target or not traits(source).kind == traits(target).kind == "float":
        return False
    return traits(source).bits >= 16 and traits(target).bits in (16, 32)


def _overflows(array: jax.Array, dtype: DType) -> jax.Array:
    info = ml_dtypes.finfo(dtype)
    # XLA may skip the rounding of a cast whose result is only tested, but never this one.
    rounded = jax.lax.reduce_precision(array, info.nexp, info.nmant)
    return jax.numpy.any(jax.numpy.isinf(rounded) & jax.numpy.isfinite(array))

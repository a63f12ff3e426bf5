"""Running `init` under `jit`, for only the arrays that are needed, each where it is to be."""

import collections
from collections.abc import Callable, Hashable, Mapping

import jax
import ml_dtypes
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from ..._build.placing import Target
from ..._meta.dtypes import DType, as_dtype, traits
from ..._meta.placement import for_computing
from ..._meta.settings import explicit_transfers


def compute_arrays(
    compute: Callable[[], Mapping[int, jax.Array]], targets: Mapping[int, Target]
) -> dict[int, jax.Array]:
    """An array for each target. It has the target's dtype and sharding where `jit` can give those.

    A program runs on one list of devices, so there is one for each mesh.
    """
    by_devices: dict[Hashable, dict[int, Sharding | None]] = collections.defaultdict(dict)
    for position, target in targets.items():
        sharding = _birthplace(target)
        devices = sharding.mesh if isinstance(sharding, NamedSharding) else sharding
        by_devices[devices][position] = sharding
    arrays = {}
    for shardings in by_devices.values():
        arrays.update(_run(compute, {at: targets[at].dtype for at in shardings}, shardings))
    return arrays


def _birthplace(target: Target) -> Sharding | None:
    """The function may need the current mesh, under which a program can use no other devices."""
    sharding = for_computing(target.sharding)
    current = jax.sharding.get_mesh()
    if current.empty:
        return sharding
    has_its_devices = isinstance(sharding, NamedSharding) and (
        sharding.mesh.device_ids.ravel().tolist() == current.device_ids.ravel().tolist()
    )
    return sharding if has_its_devices else NamedSharding(current, PartitionSpec())


def _run(
    compute: Callable[[], Mapping[int, jax.Array]],
    dtypes: Mapping[int, DType],
    shardings: dict[int, Sharding | None],
) -> dict[int, jax.Array]:
    def needed() -> dict[int, jax.Array]:
        everything = compute()
        arrays = {}
        for position, dtype in dtypes.items():
            array = everything[position]
            if _only_rounds(as_dtype(array), dtype):
                array = array.astype(dtype)
            arrays[position] = array
        return arrays

    with jax.disable_jit(False), explicit_transfers():
        arrays: dict[int, jax.Array] = jax.jit(needed, out_shardings=shardings)()
    return arrays


def _only_rounds(source: DType, target: DType) -> bool:
    """Any other cast might wrap or overflow, and is left to the host, which sees if it does."""
    are_floats = traits(source).kind == traits(target).kind == "float"
    # JAX would narrow a 64-bit dtype that is meant for another library.
    if not are_floats or traits(target).bits not in (16, 32):
        return False
    return bool(ml_dtypes.finfo(source).maxexp <= ml_dtypes.finfo(target).maxexp)

"""One of two JAX processes that decode: python two_processes_decoding.py PORT INDEX FOLDER"""

import sys
from pathlib import Path

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh

import jaxmeta as jm

address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 4)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

# The processes take turns along the mesh, so that no two shards of one lie side by side.
mesh = Mesh(np.reshape(jax.devices(), (2, 4)).T.ravel(), ("all",))
folders = sorted(Path(sys.argv[3]).iterdir())
assert folders
for folder in folders:
    key, weight = next(iter(np.load(folder / "expected.npz").items()))
    for spec in (("all", None), (None, "all")):
        sharding = NamedSharding(mesh, P(*[None] * (weight.ndim - 2), *spec))
        meta = jm.TensorMeta(weight.shape, weight.dtype, sharding=sharding)
        array = jm.load({key: meta}, folder, decode=True, subset=True)[key]
        assert len(array.addressable_shards) == 4
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, weight[shard.index])
print("done")

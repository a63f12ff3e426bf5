"""One of the two JAX processes of build/test_processes.py: python two_processes.py PORT INDEX"""

import sys

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh

import jaxmeta as jm

address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)


def assert_holds(array, whole):
    """This process has its two shards of `whole`, and no more."""
    assert not array.is_fully_addressable
    assert len(array.addressable_shards) == 2
    for shard in array.addressable_shards:
        assert shard.data.size == whole.size // 4
        np.testing.assert_array_equal(shard.data, whole[shard.index])


for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = Mesh(jax.devices(), ("data",), axis_types=(axis_type,))
    rows = jm.TensorMeta(("n", 3), "float32").shard(mesh, axes={"n": "data"})
    # The small one is copied from a template, and the large one is broadcast.
    for count in (8, 2**16):
        meta = rows.bind(n=count)
        whole = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
        own = np.split(whole, 2)[index]
        assert_holds(jm.zeros(meta), 0 * whole)
        assert_holds(jm.full(meta, 2.5), 0 * whole + 2.5)
        assert_holds(jm.refill(jm.zeros(meta), 7), 0 * whole + 7)
        assert_holds(jm.from_data(rows, whole), whole)
        for part in (own, own.ravel().tolist(), own.tobytes(), jax.device_put(own)):
            assert_holds(jm.from_data(rows, part, local=True), whole)
            assert_holds(jm.from_data(meta, part, local=True), whole)
        assert jm.check(rows, jm.ones(meta)) == {"n": count}
        assert [m.field for m in jm.diff(meta.shard(mesh, rules=[("*", P())]), jm.ones(meta))] == [
            "sharding"
        ]
        with pytest.raises(jm.MetaError, match="in this process"):
            jm.from_data(meta, whole.tobytes(), local=True)
        with pytest.raises(jm.MetaError, match="other processes"):
            jm.to_bytes(meta, jm.zeros(meta))
    bounded, key = meta.replace(bounds=(0, 1)), jax.random.key(0)
    drawn = jm.sample(bounded, key)
    assert_holds(drawn, np.asarray(jm.sample(bounded.replace(sharding=None), key)))
    jm.check(bounded, drawn, values=True)
    last = np.zeros_like(whole)
    last[-1, 2] = 2
    for expected in (bounded, jm.zeros(meta), 0 * last):
        assert f"at [{count - 1}, 2]" in str(
            jm.diff(expected, jm.from_data(meta, last), values=True)
        )
    largest = max(
        s.data.nbytes
        for x in jax.live_arrays()
        if not x.is_fully_addressable
        for s in x.addressable_shards
    )
    assert largest <= whole.nbytes // 4
print("done")

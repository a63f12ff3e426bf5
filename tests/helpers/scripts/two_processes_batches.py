"""One of two JAX processes that give data: python two_processes_batches.py PORT INDEX"""

import concurrent.futures
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh, NamedSharding

import jaxmeta as jm
from jaxmeta._meta.processes import Team

address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "chips"))
EVERY_DEVICE = ("hosts", "chips")


def split(*spec, dtype="int32"):
    return jm.TensorMeta(("b", "seq"), dtype, sharding=NamedSharding(mesh, P(*spec)))


def assert_holds(array, whole):
    whole = np.array(whole)
    assert array.shape == whole.shape
    assert not array.is_fully_addressable
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])


def refused(message):
    return pytest.raises(jm.MetaError, match=message)


def from_data_refuses_what_makes_no_one_array():
    rows, own = split(EVERY_DEVICE), np.full((4, 4), index, np.int32)
    for meta in (rows, rows.bind(b=4, seq=4), split()):
        for data in (own, own.tolist(), jax.device_put(own), own.T):
            with refused("x: processes 0 and 1 gave different data.*pass local=True"):
                jm.from_data({"x": meta}, {"x": data})
    for data in (own, own.tobytes()):
        with refused("pass local=True"):
            jm.from_data(rows.bind(b=8, seq=4), data)
    with jax.set_mesh(mesh), refused("pass local=True"):
        jm.from_data(rows.replace(sharding=None), own)
    assert_holds(jm.from_data(rows, own, local=True), [[0] * 4] * 4 + [[1] * 4] * 4)

    with refused(r"\[8,4\] by the part of process 0, and \[4,4\] by that of process 1"):
        jm.from_data(rows, own[: 4 - 2 * index], local=True)
    with refused(r"\[8,4\] by the part of process 0, and \[8,3\]"):
        jm.from_data(rows, own[:, : 4 - index], local=True)
    with refused(r"expected \[8,seq\], found \[4,4\]"):
        jm.from_data(rows.bind(b=8), own[: 4 - 2 * index], local=True)
    with refused("does not divide evenly"):
        jm.from_data(rows, own[: 4 - index], local=True)
    with refused("outside int32"):
        jm.from_data(rows, [[2**31 * index]] * 4, local=True)
    with refused("though they hold the same part"):
        jm.from_data(split("chips"), own, local=True)


def from_data_takes_equal_data_in_any_form():
    whole = np.full((4, 2), np.nan, np.float32)
    meta = split(EVERY_DEVICE, dtype="float32").bind(seq=2)
    array = jm.from_data(meta, whole.tobytes() if index else np.asfortranarray(whole))
    assert_holds(array, whole)
    assert_holds(jm.from_data(meta, array), whole)
    assert_holds(jax.jit(lambda x: jm.from_data(meta, x))(array), whole)
    # The report on so many tensors takes several exchanges.
    many = jm.from_data([meta] * 150, [whole] * 150)
    assert_holds(many[-1], whole)
    with refused("149: processes 0 and 1"):
        jm.from_data([meta] * 150, [whole] * 149 + [np.full_like(whole, index)])


def collate_agrees_on_sizes():
    rows, own = split(EVERY_DEVICE), [[[1], [2], [3]], [[4, 5, 6]]][index]
    batch, masks = jm.collate(rows, own, local=True)
    whole = np.zeros((8, 3), int)
    whole[:3, 0], whole[4] = [1, 2, 3], [4, 5, 6]
    assert_holds(batch, whole)
    assert_holds(masks["b"], whole.any(axis=1))
    assert_holds(masks["seq"], whole > 0)

    sizes = {"b": (4, 8), "seq": (1, 4)}
    batch, masks = jm.collate(rows, [[7, 8]] * index, sizes=sizes, side="left", local=True)
    assert_holds(batch, [[0] * 4, [0] * 4, [0, 0, 7, 8], [0] * 4])
    assert_holds(masks["b"], [False, False, True, False])
    assert masks["b"].any()
    assert not jm.collate(rows, [], sizes=sizes, local=True)[1]["b"].any()

    # Both hold every row, and each holds half of every example.
    same = [[1, 2, 3]]
    for local in (True, False):
        batch, masks = jm.collate(split("chips", "hosts"), same, local=local)
        assert_holds(batch, [[1, 2, 3, 0], [0] * 4])
        assert_holds(masks["seq"], [[1, 1, 1, 0], [0] * 4])


def collate_fails_in_all():
    rows = split(EVERY_DEVICE)
    with refused("different data.*pass local=True"):
        jm.collate(rows, [[index]])
    with refused("though they hold the same part"):
        jm.collate(split("chips"), [[index]], local=True)
    with refused("example 0 has seq=3, and sizes allows at most 2"):
        jm.collate(rows, [[1] * 3 * index], sizes={"seq": 2}, local=True)
    with refused("3 examples.*b=4, of which this process holds 2"):
        jm.collate(rows, [[1]] * 3 * index, sizes={"b": 4}, local=True)
    with pytest.raises(jm.MismatchError, match="example 0"):
        jm.collate({"x": rows}, [{"y" if index else "x": [1]}], local=True)
    with refused("the same metas and sizes"):
        jm.collate(rows, [], sizes={"seq": 2 + index}, local=True)
    with refused("the same rows of every tensor"):
        jm.collate({"x": rows, "y": split()}, [], local=True)


def a_loaders_thread_makes_no_exchange_if_all_sizes_are_fixed():
    rows, sizes = split(EVERY_DEVICE), {"b": 4, "seq": 1}
    with concurrent.futures.ThreadPoolExecutor() as thread:
        with mock.patch.object(Team, "pool", side_effect=AssertionError):
            made = thread.submit(jm.from_data, rows.bind(sizes), [[index]] * 2, local=True)
            assert_holds(made.result(), [[0], [0], [1], [1]])
            made = thread.submit(jm.collate, rows, [[index]], sizes=sizes, fill=7, local=True)
            assert_holds(made.result()[0], [[0], [7], [1], [7]])
        made = thread.submit(jm.collate, rows, [[1] * index], local=True)
        assert_holds(made.result()[0], [[0], [0], [1], [0]])


from_data_refuses_what_makes_no_one_array()
from_data_takes_equal_data_in_any_form()
collate_agrees_on_sizes()
collate_fails_in_all()
a_loaders_thread_makes_no_exchange_if_all_sizes_are_fixed()
print("done")

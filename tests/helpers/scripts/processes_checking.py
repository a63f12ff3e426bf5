"""One of two processes for check/test_processes.py: python processes_checking.py PORT INDEX"""

import logging
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxmeta as jm
from jaxmeta import TensorMeta as T

address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
logging.disable(logging.ERROR)  # JAX logs each callback that raises.

GOOD = np.arange(24, dtype="float32").reshape(8, 3)
BAD = GOOD.copy()
BAD[7, 1] = np.nan
ROWS = T(("n", 3), "float32")
FIRST_NAN = r"found 1 of 24 outside: first nan at \[7, 1\]"


def placed(mesh, array, spec=("data",)):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def a_fault_in_one_process_is_raised_in_both(mesh):
    metas = {"own": ROWS, "shared": ROWS}
    shared = placed(mesh, GOOD)
    assert jm.check(metas, {"own": GOOD, "shared": shared}, values=True) == {"n": 8}
    deleted = jnp.array(GOOD)
    deleted.delete()
    # With too few rows, it is the shared array that takes the blame.
    faults = [
        (BAD, FIRST_NAN),
        (jnp.array(BAD), FIRST_NAN),
        (GOOD[:4], "shape"),
        (deleted, "deleted"),
    ]
    for fault, words in faults:
        with pytest.raises(jm.MetaError, match=words) as caught:
            jm.check(metas, {"own": fault if index else GOOD, "shared": shared}, values=True)
        assert str(caught.value).startswith("process 1 failed") == (index == 0)

    both = {"own": BAD if index else GOOD, "shared": placed(mesh, BAD)}
    assert [x.path for x in jm.diff(metas, both, values=True)] == ["own", "shared"][1 - index :]
    unbounded = {"own": both["own"], "shared": placed(mesh, GOOD.astype("int32"))}
    with pytest.raises(jm.MismatchError, match=FIRST_NAN):
        jm.check({"own": ROWS, "shared": T((8, 3), "int32")}, unbounded, values=True)

    # Each has all of a replicated array, so one may check it without the other.
    replicated = placed(mesh, BAD, ())
    if index:
        with pytest.raises(jm.MismatchError, match=FIRST_NAN):
            jm.check(ROWS, replicated, values=True)


def a_whole_tree_is_compared_with_a_sharded_one_in_its_shards(mesh):
    refusing = mock.patch("jax.experimental.multihost_utils.assert_equal", side_effect=SystemExit)
    with refusing:
        for whole in (BAD, jnp.array(BAD), placed(mesh, BAD, ())):
            options = {"values": True, "ignore": "sharding"}
            assert not jm.diff({"w": whole}, {"w": placed(mesh, BAD)}, **options)
            assert not jm.diff({"w": placed(mesh, BAD, ())}, {"w": whole}, **options)
            report = str(jm.diff({"w": placed(mesh, GOOD)}, {"w": whole}, **options))
            assert "1 of 24 differ: most by inf at [7, 1] (expected 22.0, found nan)" in report


def a_staged_check_fails_in_both(mesh):
    def centered(x):
        jm.check(ROWS, x, values=True)
        return x - x.mean(axis=0, keepdims=True)

    def summed(x):
        jm.check(ROWS, x, values=True)
        return jax.lax.psum(x, "data")

    mapped = jax.shard_map(summed, mesh=mesh, in_specs=P("data"), out_specs=P())
    for fn, words in [(centered, FIRST_NAN), (mapped, r"at \[1, 1\], in the shard at data=3")]:
        step = jax.jit(fn)
        with pytest.raises(jax.errors.JaxRuntimeError, match=words):
            jax.block_until_ready(step(placed(mesh, BAD)))
        jax.block_until_ready(step(placed(mesh, GOOD)))


def parts_are_checked_against_the_whole(mesh):
    rows = ROWS.shard(mesh, axes={"n": "data"})
    own = np.split(GOOD, 2)[index]
    for part in (own, jnp.array(own)):
        assert jm.check(rows, part, local=True, values=True) == {"n": 8}
    whole = jm.from_data(rows, own, local=True)
    assert jm.check(rows, whole) == jm.check([rows, ROWS], [own, GOOD], local=True, dims={"n": 8})
    with pytest.raises(jm.MetaError, match="leave out local=True"):
        jm.check(rows, whole, local=True)

    note = r"this process's part is \[{},3\], for 2 of the 4 shards of axis 0"
    with pytest.raises(jm.MismatchError, match=r"\[8,3\], found \[16,3\].*" + note.format(8)):
        jm.check(rows.bind(n=8), GOOD, local=True)
    with pytest.raises(jm.MismatchError, match=note.format(3)) as caught:
        jm.check(rows, BAD[5:], local=True, values=True)
    assert [x.field for x in caught.value.diff] == ["shape"]

    # Each row has bounds of its own, which only its own values are within.
    narrow = rows.bind(n=8).replace(bounds=(GOOD[:, :1], GOOD[:, 2:]))
    jm.check(narrow, own, local=True, values=True)
    with pytest.raises(jm.MismatchError, match="12 of 12 outside"):
        jm.check(narrow, np.split(GOOD, 2)[1 - index], local=True, values=True)
    scales = jm.QuantParams(scale=np.ones(8, "float32"), axis=0)
    quantized = rows.bind(n=8).replace(dtype="int8", quant=scales, bounds=(0, 99))
    jm.check(quantized, own.astype("int8"), local=True)
    with pytest.raises(jm.MetaError, match="from_data"):
        jm.check(quantized, own.astype("int8"), local=True, values=True)


for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = Mesh(jax.devices(), ("data",), axis_types=(axis_type,))
    a_fault_in_one_process_is_raised_in_both(mesh)
    a_whole_tree_is_compared_with_a_sharded_one_in_its_shards(mesh)
    a_staged_check_fails_in_both(mesh)
    parts_are_checked_against_the_whole(mesh)
print("done")

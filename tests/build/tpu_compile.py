"""The real TPU compiler, with no TPU. Run it with `nox -s tpu`, which cuts off the network."""

import numpy as np
import pytest
from helpers.planned_step import assert_the_compiler_agrees
from helpers.programs import assert_born_sharded, programs_for
from jax import P
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

import jaxmeta as jm


@pytest.fixture(scope="module", params=["v5e:2x4", "v5e:16x16"])
def chips(request):
    if has_route():
        pytest.fail("libtpu may ask a cloud's metadata host; run this with nox -s tpu")
    return np.array(topologies.get_topology_desc(request.param, "tpu").devices).reshape(-1, 4)


def has_route():
    with open("/proc/net/route") as routes:
        return len(routes.readlines()) > 1


def state(mesh):
    layer = {
        "kernel": jm.TensorMeta((8192, 4096), "bfloat16"),
        "moment": jm.TensorMeta((8192, 4096), "float32"),
        "cache": jm.TensorMeta((256, 32, 512), "int8"),
        "norm": jm.TensorMeta((4096,), "float32"),
    }
    rules = [("*norm", P()), ("*kernel", P(None, "model"))]
    return jm.TreeMeta([layer] * 2).shard(mesh, rules=rules, fsdp="data")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("verb", ["zeros", "full", "refill"])
def test_arrays_are_born_sharded(chips, axis_type, verb):
    metas = state(Mesh(chips, ("data", "model"), axis_types=(axis_type,) * 2))
    assert metas["0/kernel"].platform == "tpu"
    assert_born_sharded(metas, verb)


def test_a_narrow_array_is_padded_beyond_its_logical_bytes(chips):
    narrow = jm.TreeMeta([jm.TensorMeta((4096, 3), "float32")]).shard(
        Mesh(chips.ravel(), ("all",)), fsdp="all"
    )
    ((program, arguments, _),) = programs_for(narrow, "zeros")
    memory = program.lower(*arguments).compile().memory_analysis()
    assert memory.output_size_in_bytes > narrow.nbytes_per_device == 4096 * 12 // chips.size


def test_a_planned_train_state_is_what_a_step_takes(chips):
    # On eight chips every shard is a whole number of tiles, so only the step count is padded.
    assert_the_compiler_agrees(Mesh(chips.ravel()[:8].reshape(4, 2), ("data", "model")), slack=4096)

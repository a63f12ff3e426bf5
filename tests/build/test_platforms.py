"""What runs on JAX's default platform, whichever it is, and what lowers for the others."""

import jax
import numpy as np
import pytest
from helpers.programs import assert_born_sharded, programs_for
from jax.sharding import Mesh

import jaxmeta as jm

METAS = jm.TreeMeta(
    {
        f"{dtype}/{size}": jm.TensorMeta((size, 8), dtype)
        for dtype in ("bool", "int4", "int32", "float8_e4m3fn", "bfloat16", "float32", "complex64")
        for size in (8, 2**17)
    }
)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("verb", ["zeros", "full", "refill"])
def test_the_constructors_lower_for_accelerators(platform, verb, mesh, monkeypatch):
    # Accelerators broadcast every array, and copy none from a template.
    monkeypatch.setattr("jaxmeta._build.fill.plans.MAX_TEMPLATE_BYTES", 0)
    for metas in (METAS, METAS.shard(mesh, fsdp="data")):
        ((program, arguments, outputs),) = programs_for(metas, verb)
        exported = jax.export.export(program, platforms=[platform])(*arguments)
        assert [(x.shape, x.dtype) for x in exported.out_avals] == [
            (m.shape, m.dtype) for m in outputs
        ]
        assert len(exported.mlir_module_serialized) < 2**14


@pytest.mark.parametrize("verb", ["zeros", "full", "refill"])
def test_arrays_are_born_sharded_on_cpus(verb, mesh):
    layer = {"kernel": jm.TensorMeta((1024, 512), "bf16"), "moment": jm.TensorMeta((2**18,), "f32")}
    assert_born_sharded(jm.TreeMeta([layer] * 2).shard(mesh, fsdp="data"), verb)


def test_arrays_land_on_the_default_platform():
    platform = jax.default_backend()
    sharded = METAS.shard(Mesh(jax.devices(), ("all",)), fsdp="all")
    for arrays in (jm.zeros(METAS, device=platform), jm.zeros(sharded)):
        assert {meta.platform for _, meta in jm.describe(arrays).items()} == {platform}
        assert not any(np.asarray(array).any() for array in arrays.values())
        assert all((np.asarray(array) == 1).all() for array in jm.refill(arrays, 1).values())

"""`Quantized`: what is planned is what is allocated."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import jaxmeta as jm
from jaxmeta import QuantParams as Q
from jaxmeta import TensorMeta as T
from jaxmeta import strategies

CACHE = T((16, 8, 32), "int8", quant=Q(T((16, 8), "float16"), axis=(0, 1)))
REAL = np.random.default_rng(0).normal(size=(4, 6, 8)).astype("float32")


def test_a_cache_is_made_from_its_meta(mesh):
    for meta in (
        CACHE.shard(mesh, rules={"": P("data", None, "model")}),
        CACHE.replace(sharding=jax.NamedSharding(mesh, P("data", None, "model"))),
    ):
        cache = jm.zeros(jm.Quantized(meta))
        assert sum(x.nbytes for x in jax.tree.leaves(cache)) == meta.nbytes == 4352
        assert cache.scale.sharding.spec == P("data")
        assert not np.any(cache.dequantize())
        assert jm.check(jm.Quantized(meta), cache) == {}
    assert jm.Quantized(CACHE).meta == CACHE
    assert str(jm.summary(cache)).splitlines()[-3].split()[:4] == ["total", "2", "tensors", "4,224"]
    assert jm.describe(cache).nbytes == cache.meta.nbytes == 4352


@settings(max_examples=15)
@given(st.data(), strategies.tensor_metas(quantized=True))
def test_it_holds_what_the_meta_does(data, meta):
    values = data.draw(strategies.arrays(meta))
    held = jm.Quantized(meta, values)
    assert np.array_equal(held.dequantize(), jm.dequantize(meta, values))
    assert not jm.diff(jm.Quantized(meta), held, strict=True, ignore=["weak_type"])
    assert jm.TreeMeta(jm.Quantized(meta)).nbytes == meta.nbytes


@pytest.mark.parametrize("symmetric", [True, False])
def test_tokens_are_written_with_one_trace_and_the_same_memory(symmetric):
    point = 0 if symmetric else T((16, 8), "int8")
    meta, traces = CACHE.replace(quant=Q(CACHE.quant.scale, point, axis=(0, 1))), []

    def write(cache, at, token):
        traces.append(1)
        new = jm.Quantized.from_real(
            token, "int8", axis=0, scale_dtype="float16", symmetric=symmetric
        )
        return jax.tree.map(lambda old, new: old.at[at].set(new), cache, new)

    tokens = np.random.default_rng(0).normal(size=(3, 8, 32)).astype("float32")
    cache, write = jm.zeros(jm.Quantized(meta)), jax.jit(write, donate_argnums=0)
    for at, token in enumerate(tokens):
        old, cache = cache, write(cache, at, token)
        assert old.scale.is_deleted()
    assert len(traces) == 1
    np.testing.assert_allclose(cache.dequantize()[:3], tokens, atol=0.02)
    assert not np.any(cache.dequantize()[3:])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("int8", {}),
        ("uint8", {"axis": 1}),
        ("int8", {"axis": (1, 0), "symmetric": False}),
        ("float8_e4m3fn", {"axis": -1, "block_size": 3}),
    ],
)
def test_it_goes_through_vmap_and_scan(dtype, options):
    stacked = jax.vmap(lambda x: jm.Quantized.from_real(x, dtype, **options))(REAL)
    wanted = np.stack([jm.fake_quant(jm.calibrate(x, dtype, **options), x) for x in REAL])
    scanned = jax.lax.scan(lambda _, layer: (None, layer.dequantize()), None, stacked)[1]
    for found in (stacked.dequantize(), scanned, jax.vmap(jm.Quantized.dequantize)(stacked)):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_it_is_stored_as_any_container_is(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    state = {"w": jm.Quantized.from_real(REAL, "int8", axis=(0, 1), symmetric=False)}
    metas = pickle.loads(pickle.dumps(jm.TreeMeta({"w": jm.Quantized(state["w"].meta)})))
    jm.save(state, tmp_path / "ours")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "orbax", state)
    assert not jm.diff(metas, jm.read(tmp_path / "orbax"))
    for found in (restored, jm.load(metas, tmp_path / "ours")):
        assert np.array_equal(found["w"].dequantize(), state["w"].dequantize())


def test_the_structure_does_not_depend_on_the_values():
    made = [jm.Quantized.from_real(jnp.array([x, 1.0]), "uint8", symmetric=False) for x in (0, -1)]
    assert jax.tree.structure(made[0]) == jax.tree.structure(made[1])


@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"])
@pytest.mark.parametrize("size", [1e-9, 1e-4, 100])
def test_a_narrow_scale_still_covers_the_range(scale_dtype, size):
    x = REAL[0] * np.float32(size)
    meta = jm.calibrate(x, "int8", axis=0, scale_dtype=scale_dtype)
    scale = np.asarray(meta.quant.scale, "float64")[:, None]
    assert meta.quant.scale.dtype == scale_dtype
    assert np.all(abs(x) <= 127.0001 * scale)
    assert np.all(abs(jm.fake_quant(meta, x) - x) <= 0.5001 * scale)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.Quantized(T((2,), "int8")), "not quantized"),
        (lambda: jm.Quantized(CACHE, np.zeros(CACHE.shape, "int8")), "only described"),
        (lambda: jm.Quantized(T((2,), "int8", quant=Q(1)), np.zeros(3, "int8")), "shape"),
        (lambda: jm.Quantized(T((2, 3), "int8", quant=Q(1), layout="NC4")), "padded"),
        (lambda: jm.Quantized(CACHE).dequantize(), "no values"),
        (lambda: jm.calibrate(np.float32([1e9]), "int8", scale_dtype="float16"), "finite"),
        (lambda: jm.calibrate(REAL, "int8", scale_dtype="int8"), "float"),
    ],
)
def test_a_mistake_is_refused(call, message):
    with pytest.raises(jm.MetaError, match=message):
        call()


def test_under_jit_a_scale_that_would_overflow_saturates():
    write = jax.jit(lambda x: jm.Quantized.from_real(x, "int4", scale_dtype="float16"))
    assert write(jnp.array([5e5, 0])).dequantize().tolist() == [7 * 65504, 0]

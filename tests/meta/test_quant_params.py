import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax import P
from jax.sharding import AbstractMesh

import jaxmeta as jm
from jaxmeta import QuantParams, TensorMeta, TreeMeta, strategies


def int8(shape, *args, **kwargs):
    return TensorMeta(shape, "int8", quant=QuantParams(*args, **kwargs))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[
            (lambda s=s: QuantParams(s), "positive and finite")
            for s in (0, -1.0, np.inf, np.nan, 1e-60, 1e60)
        ],
        (lambda: QuantParams(jnp.array([1.0, 0.0]), axis=0), "positive and finite"),
        (lambda: QuantParams([1.0, 2.0]), "axis="),
        (lambda: QuantParams(1.0, rounding="up"), "half_even"),
        (lambda: QuantParams([1.0], block_size=2), "needs an axis"),
        (lambda: int8((2,), 1.0, 128), "outside -128 to 127"),
        (lambda: int8((2,), 1.0, -128, narrow=True), "outside -127"),
        (lambda: int8((2,), 1.0, 8, bits=4), "outside -8 to 7"),
        (lambda: int8((2,), 1.0, 0.5), "holds exactly"),
        (lambda: int8((2,), 1.0, bits=9), "does not fit"),
        (lambda: int8((2, 3), [1.0, 2.0], axis=1), r"needs a scale of shape \[3\]"),
        (lambda: int8((2, 5), np.ones((2, 2)), axis=1, block_size=2), r"\[2,3\]"),
        (lambda: int8((2,), [1.0, 2.0], axis=1), "beyond the rank"),
        (lambda: int8(("n",), [1.0, 2.0], axis=0).bind(n=3), "needs a scale"),
        (lambda: TensorMeta((2,), "float32", quant=QuantParams(1.0)), "cannot store"),
        (
            lambda: TensorMeta((), "fp4", quant=QuantParams(1.0, rounding="half_away")),
            "half to even",
        ),
    ],
)
def test_bad_parameters_are_refused(make, message):
    with pytest.raises(jm.MetaError, match=message):
        make()


def test_scales_are_the_leaves_and_are_safe_from_later_changes():
    scale = np.float16([1, 2])
    meta = int8((2,), scale, [3, 4], axis=0)
    scale[0] = 9
    assert [(leaf.tolist(), leaf.dtype) for leaf in jax.tree.leaves(meta)] == [
        ([1, 2], np.float16),
        ([3, 4], np.int32),
    ]
    assert len(jax.tree.leaves(TreeMeta({"a": meta, "b": TensorMeta((), "f32")}))) == 2


def test_a_new_scale_does_not_retrace():
    traces = []

    @jax.jit
    def step(metas, x):
        traces.append(1)
        return jm.quantize(metas["w"], x), metas

    for scale in (1.0, 2.0):
        metas = TreeMeta({"w": int8((1,), [scale], axis=0)})
        stored, returned = step(metas, jnp.array([8.0]))
        assert (stored.tolist(), returned) == ([8 / scale], metas)
    assert len(traces) == 1


@given(strategies.tensor_metas(quantized=True, layouts=True))
def test_equality_and_hashing_follow_the_values(meta):
    for same in (copy.deepcopy(meta), pickle.loads(pickle.dumps(meta)), jax.device_put(meta)):
        assert len({meta, same}) == len({TreeMeta([meta]), TreeMeta([same])}) == 1
        assert not jm.diff(meta, same)
    if meta.quant.scale.size:
        other = jax.tree.unflatten(
            jax.tree.structure(meta), [meta.quant.scale * 2, meta.quant.zero_point]
        )
        assert TreeMeta([meta]) != TreeMeta([other])
        assert [m.field for m in jm.diff(meta, other)] == ["quant"]


def test_diff_compares_what_both_sides_state():
    meta = int8((2, 3), np.ones(3, np.float32), axis=1)
    assert not jm.diff(meta, meta.replace(quant=None))
    assert not jm.diff(meta, int8((2, 3), np.ones(3, np.float32), [0, 0, 0], axis=-1, bits=8))
    assert not jm.diff(int8((2, 3), TensorMeta((3,), "f32"), axis=1), meta)
    assert jm.diff(meta, int8((2, 3), np.ones(3, np.float32), axis=1, narrow=True))


def test_a_kv_cache_is_budgeted_with_nothing_allocated():
    scale = TensorMeta(("batch", "seq", "heads"), "float16")
    cache = int8(("batch", "seq", "heads", 128), scale, axis=(0, 1, 2))
    mesh = AbstractMesh((4, 2), ("data", "model"))
    plan = cache.shard(mesh, axes={"batch": "data", "heads": "model"}).bind(
        batch=8, seq=2**20, heads=4
    )
    assert plan.quant.scale.sharding.spec == P("data", None, "model")
    assert plan.nbytes == 8 * plan.nbytes_per_device == 32 * 2**20 * (128 + 2)
    assert "int8 quantized" in str(jm.summary(plan))
    assert "520.0 MiB" in str(jm.summary(plan))
    small = cache.bind(batch=1, seq=2, heads=1)
    assert not jm.zeros(small).any()
    for needs_values in (jm.ones, lambda meta: jm.dequantize(meta, jm.zeros(meta))):
        with pytest.raises(jm.MetaError, match="scale is described"):
            needs_values(small)


@given(strategies.tensor_metas(quantized=True, layouts=True))
def test_a_batched_meta_quantizes_each_example_alike(meta):
    x = np.random.default_rng(0).normal(0, 20, (2, *meta.storage_shape)).astype(np.float32)
    together = np.asarray(jm.quantize(meta.batched("n"), x))
    assert together[1].tobytes() == np.asarray(jm.quantize(meta, x[1])).tobytes()


def test_eval_meta_describes_a_traced_scale():
    meta = jm.eval_meta(lambda x: jm.calibrate(x, "int8", axis=0), TensorMeta(("n", 4), "f32"))
    assert meta.bind(n=2).nbytes == 8 + 2 * 4

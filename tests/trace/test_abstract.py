import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import equinox_model, nnx_model
from hypothesis import given
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import TensorMeta, strategies

X = TensorMeta(("b", 3), "float32")


@given(strategies.tree_metas(strategies.tensor_metas(shapes=strategies.shapes(static=False))))
def test_abstract_round_trips(tree):
    assert jm.describe(jm.abstract(tree)) == tree.map(lambda meta: meta.replace(name=None))


def test_names_are_shared_between_calls_and_each_unknown_is_new():
    assert jm.abstract(X).shape[0] == jm.abstract(X.replace(dtype="int8")).shape[0]
    first, second = jm.abstract(TensorMeta((None, None), "float32")).shape
    assert first != second


def test_abstract_serves_export_and_lower(auto_mesh):
    exported = jax.export.export(jax.jit(lambda x: x.sum(0)))(jm.abstract(X))
    assert exported.call(np.ones((5, 3), "float32")).tolist() == [5, 5, 5]
    sharding = NamedSharding(auto_mesh, P("data"))
    lowered = jax.jit(jnp.negative).lower(jm.abstract(X.replace(sharding=sharding).bind(b=8)))
    assert lowered.compile().output_shardings.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(None, "f32"), ((..., 2), "f32"), ((2,), None), (("_",), "f32"), (("max",), "f32")],
)
def test_abstract_refuses_what_jax_cannot_express(shape, dtype):
    with pytest.raises(jm.MetaError, match="^w: "):
        jm.abstract({"w": TensorMeta(shape, dtype)})


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x.reshape(-1), ("3*b",)),
        (lambda x: x[::2], ("(b + 1)//2", 3)),
        (lambda x: x[:128], ("min(b, 128)", 3)),
        (lambda x: (x @ x.T).ravel(), ("b*b",)),
        (lambda x: jm.zeros(jm.describe(x).batched(2)), (2, "b", 3)),
        (jm.refill, ("b", 3)),
    ],
)
def test_named_dims_flow_through(fn, shape):
    result = jm.eval_meta(fn, X)
    assert result == TensorMeta(shape, "float32")
    assert result.bind(b=7).shape == fn(jnp.ones((7, 3))).shape


def test_unknown_dims_come_back_unknown():
    assert jm.eval_meta(jnp.ravel, TensorMeta((None, 3), "float32")).shape == (None,)


def test_a_dim_that_jax_cannot_follow_advises_bind():
    with pytest.raises(jm.MetaError, match=r"\.bind\(b=\.\.\.\)"):
        jm.eval_meta(lambda x: x if x.shape[0] > 4 else -x, X)
    with pytest.raises(TypeError, match="dot_general"):
        jm.eval_meta(lambda x: x @ x, X.bind(b=2))


def test_nothing_runs_and_other_objects_pass_as_they_are(count_compiles):
    def init(key, size, *, mode, fn):
        assert (size, mode) == (2**20, "train")
        return {"w": jax.random.normal(key, (size, size)), "rate": 0.5, "fn": fn}

    key = jax.random.key(0)
    with count_compiles() as compiles:
        result = jm.eval_meta(init, key, 2**20, mode="train", fn=abs)
    assert not compiles
    assert result.tree == {"w": TensorMeta((2**20, 2**20), "float32"), "rate": 0.5, "fn": abs}


def test_a_64_bit_meta_is_not_narrowed_silently():
    with pytest.raises(jm.MetaError, match="x64"):
        jm.eval_meta(jnp.sin, TensorMeta((2,), "float64"))
    assert jm.eval_meta(jnp.sin, np.zeros(2)).dtype == jnp.sin(np.zeros(2)).dtype


def test_shardings_are_those_known_at_trace_time(mesh):
    meta = TensorMeta((8, 2), "float32", sharding=NamedSharding(mesh, P("data", "model")))
    expected = None if mesh.auto_axes else NamedSharding(mesh, P("model", "data"))
    assert jm.eval_meta(jnp.transpose, meta).sharding == expected


def test_modules_are_described_without_being_built():
    assert jm.eval_meta(nnx_model)["hidden/kernel"] == TensorMeta((3, 4), "float32")
    assert jm.eval_meta(equinox_model) == jm.describe(equinox_model(), scalars=False)
    assert jm.eval_meta(lambda net, x: net(x), nnx_model(), X).shape == ("b", 2)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import TensorMeta, strategies


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@given(data=st.data())
def test_types_are_kept_and_values_replaced(x64, wrap, data):
    arrays = data.draw(strategies.arrays(data.draw(strategies.tree_metas())))
    before = jm.describe(arrays)
    refilled = wrap(lambda x: jm.refill(x, 1))(arrays)
    assert jm.describe(refilled) == before
    assert all((np.asarray(leaf) == 1).all() for leaf in jax.tree.leaves(refilled))


@pytest.mark.parametrize("value", [0, 2.5, np.arange(4.0)], ids=["zero", "scalar", "array"])
@pytest.mark.parametrize("rows", [8, 2**16])
def test_the_memory_is_reused(rows, value):
    old = jm.ones(TensorMeta((rows, 4), "float32"))
    pointer = old.unsafe_buffer_pointer()
    new = jm.refill(old, value)
    assert old.is_deleted()
    assert new.unsafe_buffer_pointer() == pointer
    np.testing.assert_array_equal(new, np.broadcast_to(value, (rows, 4)))


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: jax.jit(f, donate_argnums=0)],
    ids=["eager", "jit", "donated"],
)
def test_shardings_are_kept(mesh, wrap):
    specs = P("data"), P(None, "model"), P()
    tree = jm.TreeMeta([TensorMeta((8, 4), "f32", sharding=NamedSharding(mesh, s)) for s in specs])
    assert jm.describe(wrap(lambda x: jm.refill(x, 2))(jm.zeros(tree))) == tree


def test_an_uncommitted_array_stays_where_it_is(auto_mesh):
    device = jax.devices("cpu")[2]
    with jax.default_device(device):
        away = jnp.ones(3)
    home = jnp.ones(3)
    with jax.set_mesh(auto_mesh):
        away, home = jm.refill([away, home], 5)
    assert (away.devices(), home.devices()) == ({device}, {jax.devices()[0]})
    assert not away.committed


def test_a_refused_refill_leaves_its_arguments_usable(auto_mesh):
    x, small, key = jnp.ones(4), jnp.ones(4, "uint8"), jax.random.key(3)
    sharded = jm.ones(TensorMeta((4,), "float32", sharding=NamedSharding(auto_mesh, P("data"))))
    gone = jnp.ones(2)
    gone.delete()
    for others, value, message in [
        ({"y": small}, 300, "y: the value 300"),
        ({"y": x}, 0, "'x' and 'y' share one buffer"),
        ({"y": jax.device_put(x, next(iter(x.devices())))}, 0, "share one buffer"),
        ({"y": sharded, "z": sharded.addressable_data(3)}, 0, "'y' and 'z' share one buffer"),
        ({"y": key}, 1, "y: PRNG keys"),
        ({"y": gone}, 0, "y: the array was deleted"),
        ({"y": np.zeros(2, "int8")}, 0.5, "y: the value 0.5"),
    ]:
        with pytest.raises(jm.MetaError, match=message):
            jm.refill({"x": x, **others}, value)
        assert x.sum() == small.sum() == sharded.sum() == 4
        assert jax.random.key_data(key).tolist() == [0, 3]


def test_a_mixed_state_is_refilled_as_zeros_would_make_it():
    meta = TensorMeta((2,), "int8", quant=jm.QuantParams(0.5))
    source = np.ones(2)
    state = {
        "host": source,
        "step": 7,
        "w": jnp.ones(2),
        "key": jax.random.key(1),
        "meta": meta,
        "tag": "a",
    }
    new = jm.refill(state)
    assert (new["host"].tolist(), new["w"].tolist(), source.tolist()) == ([0, 0], [0, 0], [1, 1])
    assert (new["step"], new["step"].weak_type) == (0, True)
    assert (new["meta"], new["tag"]) == (meta, "a")
    assert not jax.random.key_data(jax.jit(jm.refill)(jax.random.key(5))).any()
    with pytest.raises(TypeError, match="zeros and full take metas"):
        jm.refill(meta)


def test_a_new_value_does_not_compile_again(count_compiles):
    arrays = jm.refill([jnp.ones((3, 11)), jnp.ones((300, 301))])
    with count_compiles() as compiles:
        for value in (1, 2.5, 0, np.array(3.0)):
            arrays = jm.refill(arrays, value)
    assert not compiles


def test_a_repeat_refill_plans_nothing(monkeypatch):
    arrays = jm.refill({"w": jnp.ones((3, 13))}, 1)
    monkeypatch.setattr("jaxmeta._build.fill.refill.FillPlan", None)
    assert jm.refill(arrays, 2)["w"].sum() == 78


def test_refill_works_under_each_transformation(auto_mesh):
    x = jnp.ones((4, 2))
    assert jax.vmap(jm.refill)(x, jnp.arange(4.0))[:, 1].tolist() == [0, 1, 2, 3]
    by_array, by_value = jax.grad(lambda x, value: jm.refill(x, value).sum(), (0, 1))(x, 2.0)
    assert (by_array.sum(), by_value) == (0, 8)
    assert jax.lax.scan(lambda c, v: (jm.refill(c, v), None), x, jnp.arange(3))[0][0, 0] == 2
    mapped = jax.shard_map(jm.refill, mesh=auto_mesh, in_specs=P("data"), out_specs=P("data"))
    assert not jax.jit(mapped)(x).any()
    assert jax.jit(lambda: jm.refill(x, 3))().sum() == 24
    assert x.sum() == 8


def test_an_offloaded_array_is_refilled_inside_jit(auto_mesh):
    on_host = jax.NamedSharding(auto_mesh, jax.P("data"), memory_kind="pinned_host")
    array = jax.device_put(np.zeros(8, np.float32), on_host)
    refill = jax.jit(lambda x: jm.refill(x, 1))
    assert refill.trace(array).jaxpr.out_avals[0].memory_space == jax.memory.Space.Host
    assert np.asarray(refill(array)).tolist() == [1] * 8

"""All of an array's type is kept, under each of JAX's settings, and on backends that tell less."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import import_nnx, nnx_model
from helpers.programs import forgetting_plans
from jax.experimental.layout import Format, Layout

import jaxmeta as jm
from jaxmeta import TensorMeta as T


@pytest.mark.parametrize(
    "make",
    [
        lambda x: jm.zeros(jm.describe(x)),
        lambda x: jm.full(jm.describe({"x": x}).cast_floats("float32"), 0)["x"],
        lambda x: jm.zeros(jm.describe(x[0]).replace(name="x").batched(2)),
        lambda x: jm.zeros(jm.eval_meta(jnp.sin, x)),
        lambda x: jm.from_data(jm.describe(x), [0, 0]),
        lambda x: jm.refill(x + 0),
    ],
)
def test_in_shard_map_an_array_varies_as_the_one_that_was_described(mesh, make):
    def twice(x):
        assert jm.describe(x) == T((2,), "float32") == pickle.loads(pickle.dumps(jm.describe(x)))
        total = jax.lax.scan(lambda c, _: (c + x, None), make(x), length=2)[0]
        return total, jm.zeros(T((), "float32"))

    spec = jax.P("data")
    x = jax.device_put(np.arange(8, dtype="float32"), jax.NamedSharding(mesh, spec))
    mapped = jax.shard_map(twice, mesh=mesh, in_specs=spec, out_specs=(spec, jax.P()))
    assert jax.jit(mapped)(x)[0].tolist() == list(range(0, 16, 2))


@pytest.mark.parametrize("rows", [4, 2**16])
def test_refill_keeps_a_layout(auto_mesh, rows):
    for sharding in (jnp.ones(1).sharding, jax.NamedSharding(auto_mesh, jax.P("data"))):
        wanted = Format(Layout((1, 0)), sharding)
        turned, plain = (jax.device_put(jnp.ones((rows, 3)), x) for x in (wanted, sharding))
        turned, plain = jm.refill([turned, plain], 2)
        assert turned.format.layout.major_to_minor == (1, 0)
        assert plain.format.layout.major_to_minor == (0, 1)
        assert np.all(np.asarray(turned) == 2)


def test_an_unreduced_array_is_refused_and_left_whole(explicit_mesh, tmp_path):
    with jax.set_mesh(explicit_mesh):
        x = jax.device_put(np.ones((4, 4), "float32"), jax.P(None, "data"))
        partial = jnp.einsum("ij,kj->ik", x, x, out_sharding=jax.P(unreduced={"data"}))
        for use in (jm.refill, jax.jit(jm.refill), lambda tree: jm.save(tree, tmp_path)):
            with pytest.raises(jm.MetaError, match="^w: .*unreduced"):
                use({"w": partial})
    assert not partial.is_deleted()


@pytest.mark.parametrize(
    "impl", ["threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg"]
)
def test_a_key_of_any_generator_is_stored_and_made(impl):
    try:
        key = jax.random.key(0, impl=impl)
    except ValueError:
        pytest.skip(f"this JAX has no {impl}")
    assert jm.zeros(jm.from_json(jm.to_json(jm.describe(key)))).dtype == key.dtype


def test_to_json_refuses_what_from_json_would():
    zeroed = jax.tree.map(np.zeros_like, jm.QuantParams(0.5))
    twice = jm.QuantParams(T((), "int8", quant=jm.QuantParams(0.5)))
    for value in (zeroed, jm.QuantParams(0.5, np.nan), twice):
        with pytest.raises(jm.MetaError):
            jm.to_json(value)


def test_an_offloaded_leaf_is_never_on_the_device(auto_mesh, count_compiles):
    sharding = jax.NamedSharding(auto_mesh, jax.P("data"), memory_kind="pinned_host")
    meta = T((2**10, 257), "float32", sharding=sharding)
    with count_compiles() as compiles:
        arrays = [jm.full(meta, 2), jm.refill(jm.zeros(meta), 2)]
    # Only a compiled program could have filled a device's memory.
    assert not compiles
    assert all(x.sharding == sharding and np.all(np.asarray(x) == 2) for x in arrays)


def test_transfers_are_explicit(mesh):
    sharding, host = jax.NamedSharding(mesh, jax.P("data")), np.ones(8, "float32")
    quant = jm.QuantParams(0.5, 1)
    with forgetting_plans(), jax.transfer_guard("disallow"):
        for place in (None, sharding, jax.devices()[1]):
            meta = T((8,), "float32", sharding=place)
            stored = meta.replace(dtype="int8", quant=quant)
            jm.zeros([meta, meta.replace(dtype="key<fry>"), meta.replace(weak_type=True), stored])
            jm.refill(jm.full(meta, 2), 3)
            jm.from_data(meta, jm.from_data(meta.replace(sharding=None), host))
            jm.to_bytes(meta, jm.load({"w": meta}, {"w": host})["w"])
            jm.calibrate(
                jm.dequantize(stored, jm.quantize(stored, jm.from_data(meta, host))), "int8"
            )
    with jax.transfer_guard("disallow_explicit"), pytest.raises(Exception, match="[Dd]isallowed"):
        jm.from_data(T((8,), "float32", sharding=sharding), host)


@contextlib.contextmanager
def explicit_x64():
    before = jax.config.jax_explicit_x64_dtypes
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    try:
        yield
    finally:
        jax.config.update("jax_explicit_x64_dtypes", before)


def test_64_bits_are_made_where_jax_allows_them_on_request(auto_mesh):
    for sharding in (None, jax.NamedSharding(auto_mesh, jax.P())):
        meta = T((1,), "float64", sharding=sharding, layout="C")
        with explicit_x64():
            arrays = [
                jm.full(meta, 0.1),
                jax.jit(functools.partial(jm.full, meta, 0.1))(),
                jm.refill(jm.zeros(meta), 0.1),
                jm.from_data(meta, [0.1]),
                jm.load({"w": meta}, {"w": np.array([0.1])})["w"],
                jm.relayout(meta, np.array([0.1]), "C"),
            ]
            assert [np.asarray(x).item() for x in arrays] == [0.1] * 6
            for given in (meta, arrays[0]):
                assert jm.eval_meta(jnp.negative, given).dtype == "float64"
        with pytest.raises(jm.MetaError, match="narrow"):
            jm.full(meta, 0.1)


def test_nothing_needs_a_backend_to_tell_its_memory_or_its_addresses(monkeypatch, auto_mesh):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED")

    monkeypatch.setattr(type(jnp.ones(1)), "unsafe_buffer_pointer", refuse)
    monkeypatch.setattr(jax.Device, "memory_stats", refuse)
    monkeypatch.setattr(jax.Device, "platform", "proxy")
    with forgetting_plans():
        for sharding in (None, jax.NamedSharding(auto_mesh, jax.P("data"))):
            meta = T((4,), "int32", sharding=sharding)
            array = jm.refill([jm.ones(meta), jm.from_data(meta, range(4), copy=None)], 2)[0]
            assert array.tolist() == [2] * 4
            with pytest.raises(jm.MetaError, match="share one buffer"):
                jm.refill([array, array])


def test_a_module_that_changes_as_it_runs_is_traced_and_left_as_it_was():
    nnx, model, x = import_nnx(), nnx_model(), T((1, 3), "float32")
    for fn, arguments in [
        (model, [x]),
        (model.__call__, [x]),
        (functools.partial(type(model).__call__, model), [x]),
        (lambda module, x: module(x), [model, x]),
    ]:
        assert "random_bits" in {op.type for op in jm.trace(fn, *arguments).operations}
        assert jm.eval_meta(fn, *arguments).shape == (1, 2)
    assert jax.tree.leaves(nnx.state(model, nnx.RngCount)) == [0]
    with pytest.raises(jm.MetaError, match="make it an argument"):
        jm.trace(lambda x: model(x), x)

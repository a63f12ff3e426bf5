"""Planning a train state as Flax and optax users declare it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import import_nnx
from helpers.planned_step import assert_the_compiler_agrees, plan
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P
from jax.sharding import AbstractMesh

import jaxmeta as jm
from jaxmeta import TensorMeta as T

nn = pytest.importorskip("flax.linen")
optax = pytest.importorskip("optax")

MESH = AbstractMesh((4, 2), ("data", "model"))
TABLE = [("layers", None), ("embed", "data"), ("mlp", "model"), ("unused", "elsewhere")]


def specs(tree):
    return {path: meta.sharding.spec for path, meta in tree.items()}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_logical_partitioning(nn.initializers.ones, ("embed", "mlp"))
        return nn.Dense(8, kernel_init=init, use_bias=False, name="up")(x), None


def linen_init():
    stacked = nn.scan(
        Block,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=16,
        metadata_params={nn.PARTITION_NAME: "layers"},
    )
    return stacked().init(jax.random.key(0), jnp.ones((1, 8)), None)


def nnx_maker(names, **stacking):
    nnx = import_nnx()

    def layer(_=None):
        init = nnx.with_partitioning(nnx.initializers.ones, names)
        return nnx.Linear(8, 8, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))

    return (lambda: nnx.vmap(layer, **stacking)(jnp.arange(16))) if stacking else layer


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_the_annotations_of_stacked_layers_are_honoured(library, auto_mesh):
    make = linen_init
    if library == "nnx":
        make = nnx_maker(
            ("embed", "mlp"), transform_metadata={import_nnx().PARTITION_NAME: "layers"}
        )
    model = jm.eval_meta(make)

    def spec(tree):
        return tree.values()[0].sharding.spec

    planned = model.shard(MESH, axes=TABLE)
    assert spec(planned) == spec(planned.shard(auto_mesh)) == P(None, "data", "model")
    assert spec(model.shard(MESH, axes={"mlp": "model"})) == P(None, None, "model")
    assert spec(model.shard(MESH, fsdp="data")) == P("data")
    assert spec(model.shard(MESH, axes=TABLE[:1], fsdp="data")) == P(None, "data")
    assert spec(model.shard(MESH, axes=TABLE, rules=[("*kernel", P("mlp"))])) == P("model")


def test_an_annotation_may_name_mesh_axes_and_fits_the_real_model(auto_mesh):
    make = nnx_maker((None, "model"))
    model = jm.eval_meta(make).shard(auto_mesh)
    assert specs(model) == {"kernel": P(None, "model")}
    with jax.set_mesh(auto_mesh):
        real = jax.jit(make, out_shardings=jm.shardings(model))()
    assert not jm.diff(model, real, strict=True)


def test_an_annotated_model_and_its_optimizer_are_described_under_any_mesh(auto_mesh):
    nnx, make = import_nnx(), nnx_maker(("embed", "mlp"))
    model = jm.eval_meta(make)
    with jax.set_mesh(auto_mesh):
        assert jm.eval_meta(make) == model
    state = jm.eval_meta(lambda net: nnx.Optimizer(net, optax.adam(1), wrt=nnx.Param), model)
    assert specs(state.shard(MESH, axes=TABLE))["opt_state/0/mu/kernel"] == P("data", "model")
    assert specs(jm.eval_meta(nnx_maker(("data",))).shard(MESH)) == {"kernel": P("data")}


def test_linens_constraints_do_not_meet_a_mesh_that_nobody_set(explicit_mesh):
    layer = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.zeros, (None, "model")))
    x = T((8, 4), "f32", sharding=jax.NamedSharding(explicit_mesh, P("data")))
    assert jm.eval_meta(layer.init, jax.random.key(0), x).size == 20


def test_a_moment_that_is_a_container_is_split_too():
    moment = jm.Quantized(T((8, 16), "int8", quant=jm.QuantParams(T((8,), "f16"), axis=0)))
    found = specs(jm.TreeMeta({"mu": {"w": moment}}).shard(MESH, like=PARAMS))
    assert found == {"mu/w/values": P("data", "model"), "mu/w/scale": P("data")}


def test_a_box_brings_its_own_rules():
    box = nn.LogicallyPartitioned(
        T((8, 8), "f32"), ("a", "b"), rules=[("a", "data"), ("b", "data")]
    )
    assert specs(jm.TreeMeta([box]).shard(MESH)) == {"0/value": P("data")}
    assert specs(jm.TreeMeta([box]).shard(MESH, axes={"a": "model"})) == {
        "0/value": P("model", "data")
    }


def test_an_annotation_for_fewer_dims_is_not_guessed_at():
    with pytest.raises(jm.MetaError, match="^kernel: .*transform_metadata"):
        jm.eval_meta(nnx_maker((None, "model"), in_axes=0)).shard(MESH)


NAMES = ["batch", "embed", "mlp", "heads"]
TARGETS = [None, "x", "y", "z", ("x", "y"), ["z", "x"]]


@settings(max_examples=150)
@given(
    st.permutations([*NAMES, None, None]).map(lambda names: tuple(names[:4])),
    st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(TARGETS)), max_size=7),
)
def test_a_table_means_what_it_means_in_flax(names, table):
    mesh, meta = AbstractMesh((2, 2, 2), ("x", "y", "z")), T((8,) * 4, "f32")
    wanted = meta.replace(sharding=jax.NamedSharding(mesh, nn.logical_to_mesh_axes(names, table)))
    named = T([name or 8 for name in names], "f32").shard(mesh, axes=table)
    assert named.bind({name: 8 for name in names if name}) == wanted
    assert meta.shard(mesh, rules=[("", P(*names))], axes=table) == wanted
    assert jm.TreeMeta(nn.Partitioned(meta, names)).shard(mesh, axes=table)["value"] == wanted


PARAMS = jm.TreeMeta(
    {"w": T((8, 16), "f32"), "in": {"w": T((3, 8, 8), "f32")}, "b": T((16,), "f32")}
)
PARAMS = PARAMS.shard(
    MESH, rules={"w": P("data", "model"), "in/w": P(None, "model", "data"), "b": P("model")}
)
ADAM = optax.adam(1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAM,
        optax.ema(0.9),
        optax.MultiSteps(ADAM, 2),
        optax.masked(ADAM, {"w": True, "in": True, "b": False}),
        optax.multi_transform({0: ADAM, 1: optax.sgd(0.1, 0.9)}, {"w": 0, "in": 1, "b": 0}),
    ],
)
def test_an_optimizers_state_is_split_like_its_weights(optimizer):
    unplaced = PARAMS.map(lambda meta: meta.replace(sharding=None))
    state = jm.eval_meta(optimizer.init, unplaced).shard(MESH, like=PARAMS)
    by_shape = {meta.shape: meta.sharding.spec for meta in PARAMS.values()} | {(): P()}
    assert [meta.sharding.spec for meta in state.values()] == [
        by_shape[x.shape] for x in state.values()
    ]
    assert len(state) > 2


def test_a_factored_moment_keeps_the_dims_that_can_be_told():
    unplaced = PARAMS.map(lambda meta: meta.replace(sharding=None))
    state = jm.eval_meta(optax.adafactor(0.1, min_dim_size_to_factor=4).init, unplaced)
    split = {path: spec for path, spec in specs(state.shard(MESH, like=PARAMS)).items() if spec}
    assert split == {"0/v_row/w": P("data"), "0/v_col/w": P("model"), "0/v/b": P("model")}


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((8, 1), P("data")),
        ((8, 8), P()),
        ((16, 8), P()),
        ((5, 8, 16), P(None, "data", "model")),
        ((8, 8, 16), P(None, None, "model")),
        ((7,), P()),
    ],
)
def test_other_shapes_are_split_only_where_it_is_sure(shape, spec):
    assert T(shape, "f32", name="state/w").shard(MESH, like=PARAMS).sharding.spec == spec


def test_like_ranks_between_rules_and_axes(auto_mesh):
    like = jm.zeros(PARAMS.shard(auto_mesh))
    state = jm.TreeMeta({"a/b": T((16,), "f32"), "c/b": T(("n",), "f32"), "d": T(("n",), "f32")})
    found = state.shard(MESH, rules={"a/*": P()}, like=like, axes={"n": "data"})
    assert specs(found) == {"a/b": P(), "c/b": P(), "d": P("data")}
    assert specs(state.shard(MESH, like=like))["a/b"] == P("model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": {"x": T((2,), "f32")}}, "no tensor on a mesh"),
        ({"like": PARAMS}, "like matches no tensor; one of its paths must be the end"),
        ({"uneven": "pad"}, "uneven is"),
        ({"memory_kind": "host"}, "pinned_host"),
        ({"rules": {"x": P("modle")}}, "has no axis 'modle'"),
        ({"axes": [("n", "modle")]}, "has no axis 'modle'"),
    ],
)
def test_a_mistake_is_refused(options, message):
    with pytest.raises(jm.MetaError, match=message):
        jm.TreeMeta({"x": T(("n",), "f32")}).shard(MESH, **options)


def test_eval_meta_keeps_explicit_splits_with_no_mesh_set(explicit_mesh):
    params = PARAMS.shard(explicit_mesh)
    for given_as in (params, jm.zeros(params)):
        assert jm.eval_meta(ADAM.init, given_as)["0/mu"] == params


def test_an_uneven_split_can_be_dropped():
    cache, axes = T(("batch", "kv"), "f32"), {"batch": "data", "kv": "model"}
    planned = cache.shard(MESH, axes=axes, uneven="replicate")
    assert planned.bind(batch=4).bind(kv=3).sharding.spec == P("data")
    assert planned.bind(batch=4, kv=2).sharding.spec == P("data", "model")
    rules = {"": P("data", "model")}
    assert T((4, 3), "f32").shard(MESH, rules=rules, uneven="replicate").sharding.spec == P("data")
    with pytest.raises(jm.MetaError, match="cannot split"):
        cache.shard(MESH, axes=axes).bind(batch=4, kv=3)


def test_shardings_go_straight_into_jit_and_device_put(mesh):
    metas = jm.describe({"p": PARAMS.shard(mesh), "free": T((2,), "f32"), "n": 1}, scalars=False)
    placed = jax.device_put(jm.zeros(metas, xp=np), jm.shardings(metas))
    assert placed["p"]["w"].sharding == metas["p/w"].sharding
    assert not jm.diff(
        metas["p"], jax.jit(lambda x: x, out_shardings=jm.shardings(metas))(placed)["p"]
    )


def test_a_linen_box_is_reached_without_its_value(tmp_path):
    model, boxed = jm.eval_meta(linen_init), linen_init()
    plain = jax.tree.map(lambda x: x + 1, nn.unbox(boxed))
    assert list(model) == ["params/up/kernel/value"]
    ruled = jm.describe(plain).shard(MESH, rules={"params/up/kernel": P("data")})
    assert model.shard(MESH, rules={"params/up/kernel": P("data")}).values() == ruled.values()
    assert model.shard(MESH, like=ruled).values() == ruled.values()
    assert jm.describe(plain).shard(MESH, like=model.shard(MESH, like=ruled)) == ruled

    jm.save(plain, tmp_path / "plain")
    jm.save(jm.load(model, tmp_path / "plain"), tmp_path / "boxed")
    for folder, rules in [
        (x, r) for x in ("plain", "boxed") for r in ([], [jm.Rule("{*p}", "{*p}")])
    ]:
        assert not jm.diff(model, jm.read(tmp_path / folder), rules=rules)
        assert (
            jm.load(model, tmp_path / folder, rules=rules)["params"]["up"]["kernel"].value.min()
            == 2
        )
    assert not jm.diff(plain, boxed)
    assert jm.diff(plain, boxed, strict=True)
    for source in (boxed, tmp_path / "boxed"):
        assert not jm.diff(plain, jm.load(plain, source))
    rules = [jm.Rule("{*p}.weight", "params/{*p}/kernel")]
    jm.save(boxed, tmp_path / "ported", rules=rules)
    assert list(jm.read(tmp_path / "ported")) == ["up/weight"]
    assert not jm.diff(boxed, jm.load(model, tmp_path / "ported", rules=rules), strict=True)


def test_every_planned_number_is_what_is_allocated(mesh):
    for offload in (False, True):
        state = plan(mesh, offload=offload)
        held = {kind: dict.fromkeys(mesh.devices.flat, 0) for kind in ("device", "pinned_host")}
        arrays = jax.tree.leaves(jm.zeros(state))
        for shard in (shard for array in arrays for shard in array.addressable_shards):
            held[shard.data.sharding.memory_kind][shard.device] += shard.data.nbytes
        fullest = {kind: max(by_device.values()) for kind, by_device in held.items()}
        assert {kind: state.nbytes_in(kind) for kind in held} == fullest
        assert bool(fullest["pinned_host"]) == offload
        assert state.nbytes_per_device == sum(fullest.values())
        assert (state.size, state.nbytes) == tuple(np.sum([(x.size, x.nbytes) for x in arrays], 0))
    assert state.shard(mesh, memory_kind="device") == plan(mesh, offload=False)


def test_the_plan_is_what_the_compiler_gives_a_step(auto_mesh):
    assert_the_compiler_agrees(auto_mesh, slack=0)

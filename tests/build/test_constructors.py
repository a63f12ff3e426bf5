import concurrent.futures

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers.models import LIBRARIES, train_state
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P
from jax.sharding import AbstractMesh

import jaxmeta as jm
from jaxmeta import TensorMeta, TreeMeta, strategies
from jaxmeta._build.fill import cache, constructors

SMALL, LARGE = TensorMeta((8, 4), "float32"), TensorMeta((512, 256), "float32")


def unnamed(tree):
    return tree.map(lambda meta: meta.replace(name=None))


def pointers(tree):
    shards = [shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards]
    return [shard.data.unsafe_buffer_pointer() for shard in shards]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@given(data=st.data())
def test_what_is_built_is_what_was_described(x64, wrap, data):
    tree = data.draw(strategies.tree_metas())
    for build, value in ((jm.zeros, 0), (jm.ones, 1)):
        arrays = wrap(lambda build=build: build(tree))()
        assert jm.describe(arrays) == unnamed(tree)
        assert all((np.asarray(leaf) == value).all() for leaf in jax.tree.leaves(arrays))


@given(data=st.data())
def test_sharded_arrays_are_what_was_described(mesh, data):
    dtypes = strategies.dtypes(kinds=("bool", "int", "complex", "key")) | st.just("bfloat16")
    tree = data.draw(strategies.tree_metas(strategies.tensor_metas(mesh=mesh, dtypes=dtypes)))
    arrays = jm.zeros(tree)
    assert jm.describe(arrays) == unnamed(tree)
    assert jm.describe(jm.refill(arrays)) == unnamed(tree)


@given(strategies.tensor_metas(dtypes=strategies.dtypes(buildable=False)))
def test_numpy_arrays_round_trip_in_every_dtype(meta):
    array = jm.ones(meta, xp=np) if meta.dtype.name != "int1" else jm.full(meta, -1, xp=np)
    assert type(array) is np.ndarray
    assert array.flags.writeable
    assert jm.describe(array) == TensorMeta(meta.shape, meta.dtype)


@given(data=st.data())
def test_torch_tensors_round_trip(torch, data):
    names = (
        "bool",
        "uint8",
        "uint32",
        "int64",
        "bfloat16",
        "float8_e4m3fn",
        "float64",
        "complex64",
    )
    meta = data.draw(strategies.tensor_metas(dtypes=st.sampled_from(names)))
    tensor = jm.ones(meta, xp=torch)
    assert jm.describe(tensor) == TensorMeta(meta.shape, meta.dtype)
    assert tensor.flatten().tolist() == [1] * meta.size


def test_torch_fills_exactly_and_on_the_device_named(torch):
    assert jm.full(TensorMeta((), "int64"), 2**24 + 1, xp=torch).item() == 16_777_217
    assert jm.zeros(SMALL, xp=torch, device="meta").is_meta
    assert jm.full(SMALL, torch.tensor(2.5, dtype=torch.bfloat16))[0, 0] == 2.5
    with pytest.raises(jm.MetaError, match="'gpu:99' is absent"):
        jm.zeros(SMALL, xp=torch, device="gpu:99")


def test_keys_float0_and_strings():
    tree = TreeMeta(
        {kind: TensorMeta((2,), kind) for kind in ("key<fry>", "key<rbg>", "float0", "str")}
    )
    arrays = jm.zeros(tree)
    assert jm.describe(arrays) == tree
    assert arrays["str"].tolist() == ["", ""]
    assert not jax.random.key_data(arrays["key<rbg>"]).any()
    assert jm.full(tree["str"], "é\0").tolist() == ["é\0", "é\0"]
    assert jax.jit(lambda: jm.zeros(tree["key<fry>"]))().dtype == tree["key<fry>"].dtype
    with pytest.raises(jm.MetaError, match="holds str"):
        jm.full(tree["str"], 1)


@pytest.mark.parametrize(
    "dtype", ["float6_e2m3fn", "float6_e3m2fn", "int1", "uint1", "key<fry>", None]
)
def test_what_cannot_be_built_is_refused_before_compiling(dtype, count_compiles):
    if dtype in ("int1", "uint1") and not hasattr(ml_dtypes, dtype):
        pytest.skip(f"this ml_dtypes has no {dtype}")
    tree = {"bad": TensorMeta((8,), dtype), "good": SMALL}
    with count_compiles() as compiles:
        for build in (jm.ones, lambda metas: jm.full(metas, 0), jax.jit(jm.ones)):
            with pytest.raises(jm.MetaError, match="^bad: "):
                build(tree)
    assert not compiles
    arrays = jm.ones(tree, skip_unsupported=True)
    assert arrays["bad"] is None
    assert arrays["good"].sum() == 32


def test_a_plan_does_not_outlive_x64():
    meta = TensorMeta((2,), "float64")
    with jax.enable_x64(True):
        assert jm.zeros(meta).dtype == np.float64
    with pytest.raises(jm.MetaError, match="narrow float64 to float32"):
        jm.zeros(meta)


@pytest.mark.parametrize("meta", [SMALL, LARGE], ids=["small", "large"])
def test_a_plan_does_not_outlive_the_default_device_or_the_mesh(meta, mesh):
    home = jm.zeros(meta).devices()
    with jax.default_device(jax.devices("cpu")[3]):
        for array in (jm.zeros(meta), jm.full(meta, 2)):
            assert (array.devices(), array.committed) == ({jax.devices("cpu")[3]}, False)
    with jax.set_mesh(mesh):
        assert jm.zeros(meta).sharding.is_equivalent_to(jnp.zeros(meta.shape).sharding, 2)
        assert jm.zeros(meta, device="cpu:5").devices() == {jax.devices("cpu")[5]}
    assert jm.zeros(meta).devices() == home


def test_disable_jit_drops_no_sharding(auto_mesh):
    meta = LARGE.replace(sharding=NamedSharding(auto_mesh, P("data")))
    with jax.disable_jit():
        assert jm.zeros(meta).sharding == jm.full(meta, np.ones(256)).sharding == meta.sharding


def test_device_overrides_the_metas_placement(auto_mesh):
    devices = jax.devices("cpu")
    meta = SMALL.replace(sharding=devices[1])
    sharding = NamedSharding(auto_mesh, P("data"))
    assert jm.zeros(meta).devices() == {devices[1]}
    assert jm.zeros(meta, device=devices[2]).devices() == jm.zeros(meta, device="CPU:2").devices()
    assert jm.zeros(meta, device="cpu").devices() == {devices[0]}
    assert jm.zeros(meta, device=sharding).sharding == sharding
    with pytest.raises(jm.MetaError, match="^step: "):
        jm.zeros({"step": 0}, device=sharding)


def test_leaves_on_different_devices_share_a_tree(auto_mesh, explicit_mesh):
    places = [
        None,
        jax.devices("cpu")[6],
        *(NamedSharding(m, P("data")) for m in (auto_mesh, explicit_mesh)),
    ]
    tree = TreeMeta([meta.replace(sharding=place) for meta in (SMALL, LARGE) for place in places])
    assert jm.describe(jm.full(tree, 3)) == tree


@pytest.mark.parametrize("device", ["tpu", "cpu:8", "cpu:x", "abacus", ""])
def test_an_absent_device_is_named(device):
    with pytest.raises(jm.MetaError, match=f"'{device}'"):
        jm.zeros(SMALL, device=device)


def test_other_bad_arguments_are_refused():
    with pytest.raises(jm.MetaError, match="cache/k: .*unbound dims: batch"):
        jm.zeros({"cache": {"k": TensorMeta(("batch", 2), "float32")}})
    with pytest.raises(jm.MetaError, match="batch"):
        jax.jit(jm.zeros)(TensorMeta(("batch",), "float32"))
    with pytest.raises(jm.MetaError, match="shard"):
        jm.zeros(SMALL, device=NamedSharding(AbstractMesh((2,), ("x",)), P("x")))
    with pytest.raises(jm.MetaError, match="host"):
        jm.zeros(SMALL, xp=np, device="gpu")
    for call in (lambda: jm.zeros((2, 3)), lambda: jm.zeros("x"), lambda: jm.zeros(SMALL, xp="np")):
        with pytest.raises(TypeError):
            call()


@pytest.mark.parametrize("xp", [None, np])
@pytest.mark.parametrize(
    ("metas", "size"),
    [
        (TensorMeta((2**20, 2**24), "float32"), "64.0 TiB"),
        ([TensorMeta((2**30,), "int8")] * 2**16, "64.0 TiB"),
        (TensorMeta((2**40, 2**40), "int8"), f"{2**80:,}"),
    ],
    ids=["one", "many", "overflow"],
)
def test_a_size_that_no_machine_holds_fails_at_once(metas, size, xp):
    with pytest.raises(jm.MetaError, match=size):
        jm.ones(metas, xp=xp)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_step_does_not_retrace_on_zeros_of_its_state(library):
    state, traces = train_state(library), []
    step = jax.jit(lambda state: traces.append(1))
    step(state)
    step(jm.zeros(jm.describe(state)))
    assert len(traces) == 1


def test_a_sharded_step_does_not_retrace_under_its_mesh(mesh):
    traces = []
    step = jax.jit(lambda state: traces.append(1))
    with jax.set_mesh(mesh):
        state = {"w": jax.device_put(jnp.ones((8, 2)), P("data")), "step": 0}
        step(state)
        step(jm.zeros(jm.describe(state)))
    assert len(traces) == 1


@pytest.mark.parametrize("ambient", [False, True], ids=["bare", "set_mesh"])
def test_a_sharding_is_kept_inside_jit(mesh, ambient):
    meta = LARGE.replace(sharding=NamedSharding(mesh, P("data", "model")))
    like = jm.zeros(meta)

    def build(value):
        array = jm.full(meta, value)
        assert jax.typeof(array) == jax.typeof(like)
        return array

    with jax.set_mesh(mesh if ambient else None):
        assert jm.describe(jax.jit(build)(2.0)) == meta
        memory = jax.jit(build).lower(2.0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < meta.nbytes_per_device
    assert memory.output_size_in_bytes == meta.nbytes_per_device


def test_constructors_work_under_each_transformation(auto_mesh):
    tree = TreeMeta({"a": SMALL, "b": SMALL})
    values = jnp.arange(4.0)
    batched = jax.vmap(lambda value: jm.full(tree, value))(values)
    assert batched["b"].shape == (4, 8, 4)
    assert batched["b"][:, 0, 0].tolist() == [0, 1, 2, 3]
    assert jax.grad(lambda value: jm.full(tree, value)["a"].sum())(1.0) == 32
    total, _ = jax.lax.scan(lambda c, x: (c + jm.full(SMALL, x), None), jm.zeros(SMALL), values)
    assert total[0, 0] == 6

    def per_shard(x):
        return (
            x
            + jm.ones(jm.describe(x))
            + jm.ones(SMALL.replace(shape=(1,), sharding=NamedSharding(auto_mesh, P())))
        )

    mapped = jax.shard_map(per_shard, mesh=auto_mesh, in_specs=P("data"), out_specs=P("data"))
    assert mapped(values).tolist() == jax.jit(mapped)(values).tolist() == [2, 3, 4, 5]


def test_a_split_meta_inside_shard_map_is_refused_with_the_shards_shape(auto_mesh):
    meta = SMALL.replace(sharding=NamedSharding(auto_mesh, P("data")))
    with pytest.raises(jm.MetaError, match=r"shape=\(2, 4\)"):
        jax.shard_map(lambda: jm.zeros(meta), mesh=auto_mesh, in_specs=(), out_specs=P("data"))()


def test_no_large_constant_enters_the_callers_program():
    tree = TreeMeta([TensorMeta((100, 100), "float32"), LARGE])
    jm.ones(tree)
    traced = jax.jit(lambda: jm.ones(tree)).trace()
    assert all(np.size(constant) == 1 for constant in traced.jaxpr.consts)
    assert len(traced.lower().as_text()) < 3000


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: lambda: jax.jvp(lambda _: f(), (1.0,), (1.0,))[0]],
    ids=["eager", "jit", "jvp"],
)
def test_every_leaf_has_a_buffer_of_its_own(wrap, auto_mesh):
    metas = [SMALL, LARGE, TensorMeta((), "float32")] * 3
    placed = [meta.replace(sharding=NamedSharding(auto_mesh, P())) for meta in metas]
    for tree in map(TreeMeta, (metas, placed)):
        build = wrap(lambda tree=tree: jm.ones(tree))
        first, second = build(), build()
        assert len(set(pointers([first, second]))) == len(pointers([first, second]))
        jax.jit(lambda x: [leaf + 1 for leaf in x], donate_argnums=0)(first)
        assert all((leaf == 1).all() for leaf in second + build())


def test_a_tree_of_many_programs_keeps_its_order():
    shapes = [(i % 7 + 1,) for i in range(1500)] + [(i, 0) for i in range(600)]
    arrays = jm.ones([TensorMeta(shape, "int8") for shape in shapes])
    assert [array.shape for array in arrays] == shapes
    assert len(set(pointers(arrays[:1500]))) == 1500


@pytest.mark.parametrize("spec", [None, P(), P("data")], ids=str)
def test_neither_a_name_nor_a_value_compiles_again(count_compiles, auto_mesh, spec):
    sharding = None if spec is None else NamedSharding(auto_mesh, spec)
    tree = TreeMeta([TensorMeta((rows, 259), "f32", sharding=sharding) for rows in (4, 1024)])
    jm.zeros(tree)
    with count_compiles() as compiles:
        jm.ones(tree.map(lambda meta: meta.replace(name="other")))
        for value in (2, 0.5, np.float64(3), True, jnp.float32.dtype.type(7), np.array(4.0)):
            assert np.asarray(jm.full({"a": tree["0"], "b": tree["1"]}, value)["b"])[0, 0] == value
    assert not compiles


def test_deleting_all_live_arrays_breaks_no_plan():
    before = {id(array) for array in jax.live_arrays()}
    meta = TensorMeta((13, 17), "float32")
    jm.ones(meta)
    for array in jax.live_arrays():
        if id(array) not in before:
            array.delete()
    assert jm.ones(meta).sum() == 13 * 17


def test_the_cache_is_bounded_in_entries_and_in_bytes(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 5)
    for size in range(1, 9):
        jm.zeros(TensorMeta((size, 3, 1), "int8"))
    assert len(cache.PLANS) == 5
    monkeypatch.setattr(cache, "MAX_CACHED_BYTES", 300_000)
    for size in range(4):
        jm.zeros(TensorMeta((200_000 + size,), "int8"))
    assert cache.PLANS.nbytes <= 300_000


@pytest.fixture
def planned(monkeypatch):
    """The shapes that each new plan of a constructor is made for."""
    shapes, plan = [], constructors.FillPlan

    def counting(targets, **options):
        shapes.append(targets[0].shape)
        return plan(targets, **options)

    monkeypatch.setattr(constructors, "FillPlan", counting)
    return shapes


def test_a_repeat_call_plans_nothing(planned):
    for value in range(3):
        jm.zeros(TensorMeta((3, 1, 19), "int8"))
        jm.full({"w": TensorMeta((3, 2, 19), "int8")}, value)
    assert planned == [(3, 1, 19), (3, 2, 19)]


def test_the_least_recently_used_plan_is_the_one_to_go(planned, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 2)
    for size in (1, 2, 1, 3, 1, 2):
        jm.zeros(TensorMeta((size, 1, 23), "int8"))
    assert [shape[0] for shape in planned] == [1, 2, 3, 2]


def test_threads_share_metas_and_plans():
    tree = TreeMeta({"a": TensorMeta((5, 9), "int32"), "b": SMALL})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda value: int(jm.full(tree, value)["a"][0, 0]), range(64)))
    assert results == list(range(64))

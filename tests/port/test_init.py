"""`load(init=)` and `load(cast=False)`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import equinox_model, import_nnx, nnx_model
from jax import NamedSharding, P

import jaxmeta as jm
from jaxmeta import Rule, TensorMeta
from jaxmeta._meta.arrays import buffers_of

BODY = np.arange(32, dtype="f4").reshape(8, 4)
HEAD = -np.arange(16, dtype="f4").reshape(4, 4)
NEW_HEAD = [Rule(None, "head")]
KINDS = {
    "numpy": lambda tree: tree,
    "jax": lambda tree: jax.tree.map(jnp.asarray, tree),
    "function": lambda tree: lambda: jax.tree.map(lambda x: jnp.asarray(x) + 0, tree),
    "function of constants": lambda tree: lambda: tree,
}
any_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def f32(*shape, **options):
    return TensorMeta(shape, "float32", **options)


def load_head(meta, init, **options):
    model = {"body": f32("rows", "d"), "head": meta}
    loaded = jm.load(model, {"body": BODY}, rules=NEW_HEAD, init=init, **options)
    np.testing.assert_array_equal(loaded["body"], BODY)
    return loaded["head"]


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr("jaxmeta._port.loading.execute", None)


@any_kind
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_a_new_head_is_as_its_meta_says(kind, explicit_mesh, dtype):
    meta = TensorMeta((4, 4), dtype, sharding=NamedSharding(explicit_mesh, P("data", "model")))
    head = load_head(meta, kind({"head": HEAD}))
    assert jm.describe(head) == meta
    np.testing.assert_array_equal(head, HEAD.astype(dtype))


@pytest.mark.parametrize("kind", [KINDS["jax"], KINDS["function"]], ids=["jax", "function"])
@pytest.mark.parametrize("under_a_mesh", [False, True])
def test_each_tensor_goes_to_its_own_place(kind, mesh, under_a_mesh):
    devices = jax.devices("cpu")
    split = NamedSharding(mesh, P("data"))
    model = {
        "split": f32(4, 4, sharding=split),
        "offloaded": f32(4, 4, sharding=split.with_memory_kind("pinned_host")),
        "renamed": f32(4, 4, sharding=NamedSharding(jax.sharding.Mesh(devices, "x"), P())),
        "elsewhere": f32(4, 4, sharding=NamedSharding(jax.sharding.Mesh(devices[:2], "x"), P("x"))),
        "single": f32(4, 4, sharding=devices[3]),
        "unplaced": f32(4, 4),
        "weak": f32(4, 4, weak_type=True),
    }
    init = kind(dict.fromkeys(model, HEAD))
    with jax.set_mesh(mesh if under_a_mesh else None):
        loaded = jm.load(model, {}, rules=[Rule(None, "*")], init=init)
    assert jm.describe(loaded) == jm.TreeMeta(model)
    np.testing.assert_equal(jax.device_get(loaded), dict.fromkeys(model, HEAD))


@any_kind
def test_device_and_xp_apply_to_what_init_gives(kind):
    init = kind({"head": HEAD})
    assert load_head(f32(4, 4), init, device="cpu:5").devices() == {jax.devices("cpu")[5]}
    head = load_head(TensorMeta((4, 4), "float64"), init, xp=np)
    np.testing.assert_array_equal(head, HEAD.astype("f8"), strict=True)
    head = load_head(f32(4, 4), init, xp=np)
    assert head.flags.writeable
    assert not np.shares_memory(head, HEAD)


def test_pytorch_gives_and_takes(torch, auto_mesh):
    given = torch.tensor(HEAD)
    for init in (2, {"head": given}, lambda: {"head": given}, lambda: {"head": jnp.ones((4, 4))}):
        head = load_head(TensorMeta((4, 4), "bfloat16"), init, xp=torch)
        assert head.dtype == torch.bfloat16
    assert load_head(f32(4, 4), {"head": given}, xp=torch).data_ptr() != given.data_ptr()
    split = f32(4, 4, sharding=NamedSharding(auto_mesh, P("data")))
    np.testing.assert_array_equal(load_head(split, {"head": given}), HEAD)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_results_own_their_memory(auto_mesh, is_sharded):
    meta = f32(4, 4, sharding=NamedSharding(auto_mesh, P("data")) if is_sharded else None)
    given, on_host = jm.ones(meta), np.ones((4, 4), "f4")
    arrays = [given]
    for init in (
        1,
        {"a": given, "b": given},
        {"a": on_host, "b": on_host},
        lambda: {"a": given, "b": given},
        lambda: dict.fromkeys("ab", jnp.ones((4, 4))),
    ):
        arrays += jm.load({"a": meta, "b": meta}, {}, rules=[Rule(None, "*")], init=init).values()
    on_host[...] = 5
    buffers = [set(buffers_of(array)) for array in arrays]
    assert len(set().union(*buffers)) == sum(map(len, buffers))
    np.testing.assert_array_equal(arrays, 1)


@pytest.mark.parametrize("under_a_mesh", [False, True])
def test_a_function_computes_only_the_shards_that_are_needed(mesh, under_a_mesh, monkeypatch):
    calls, programs, jit = [], [], jax.jit

    def make():
        calls.append(None)
        key = jax.random.key(0)
        return {"body": jax.random.normal(key, (8, 4)), "head": jax.random.uniform(key, (64, 6))}

    def catching_jit(function, **options):
        if "out_shardings" in options:
            programs.append(jit(function, **options).lower())
        return jit(function, **options)

    monkeypatch.setattr(jax, "jit", catching_jit)
    with jax.set_mesh(mesh if under_a_mesh else None):
        head = load_head(f32(64, 6, sharding=NamedSharding(mesh, P("data", "model"))), make)
    text = programs[0].compile().as_text()
    assert len(calls) == 1
    assert "[16,3]" in text
    assert "[64,6]" not in text
    assert "[8,4]" not in text
    np.testing.assert_array_equal(head, make()["head"])


def test_a_function_may_shard_its_arrays_or_use_sharded_ones(explicit_mesh):
    meta = f32(4, 4, sharding=NamedSharding(explicit_mesh, P("model")))
    with jax.set_mesh(explicit_mesh):
        ones = jnp.ones((4, 4), out_sharding=P("data"))
        for make in (lambda: jnp.ones((4, 4), out_sharding=P("data")), lambda: ones * ones):
            head = load_head(meta, lambda make=make: {"head": make()})
            assert jm.describe(head) == meta
            np.testing.assert_array_equal(head, 1)


def test_a_cast_keeps_infinities_and_rounds_to_the_greatest_value():
    values = np.float32([np.inf, -np.inf, np.nan, 65519])
    head = load_head(TensorMeta((4,), "float16"), KINDS["function"]({"head": values}))
    np.testing.assert_array_equal(head, values.astype("f2"))


def test_the_users_settings_do_not_matter():
    with jax.disable_jit(), jax.transfer_guard_host_to_device("disallow"), jax.checking_leaks():
        head = load_head(f32(4, 4), lambda: {"head": jnp.negative(HEAD)})
    np.testing.assert_array_equal(head, -HEAD)


@pytest.mark.parametrize("number", [0, 2.5, True, np.float16(3), np.array(4), jnp.float32])
def test_a_number_fills_with_the_dims_that_the_checkpoint_tells(number):
    number = number(5) if callable(number) else number
    np.testing.assert_array_equal(load_head(f32("2*d", 3), number), np.full((8, 3), number))


def test_a_number_is_the_real_value_of_a_quantized_tensor():
    meta = TensorMeta(("d",), "int8", quant=jm.QuantParams(0.5, 3))
    np.testing.assert_array_equal(load_head(meta, 1), [5] * 4)


@any_kind
def test_what_the_checkpoint_leaves_open_is_inits(kind):
    head = load_head(TensorMeta(("d", "classes"), None), kind({"head": HEAD[:, :3]}))
    np.testing.assert_array_equal(head, HEAD[:, :3], strict=True)


def test_keys_python_numbers_and_a_lone_meta(mesh):
    def make():
        return {"keys": jax.random.split(jax.random.key(3, impl="rbg"), 4), "step": 2**40, "p": 0.1}

    keys = TensorMeta((4,), "key<rbg>", sharding=NamedSharding(mesh, P("data")))
    on_one_device = make() | {"keys": jax.device_put(make()["keys"], jax.devices()[0])}
    for init in (make, make(), on_one_device):
        loaded = jm.load(
            {"keys": keys, "step": 0, "p": 0.5}, {}, rules=[Rule(None, "*")], init=init
        )
        assert jm.describe(loaded["keys"]) == keys
        np.testing.assert_array_equal(*(jax.random.key_data(x["keys"]) for x in (loaded, make())))
        assert (loaded["step"], loaded["p"]) == (2**40, 0.1)
    lone = jm.load(f32(4, 4, name="head"), {}, rules=NEW_HEAD, init=HEAD)
    np.testing.assert_array_equal(lone, HEAD)


@any_kind
@pytest.mark.parametrize(
    ("meta", "head", "cause"),
    [
        (f32(4, 4), None, "init does not fit.*\n +head +missing"),
        (f32(4, 3), HEAD, r"head +shape +expected \[4,3\], found \[4,4\]"),
        (f32("rows", 4), HEAD, r"expected \[8,4\], found \[4,4\]"),
        (f32(4, 4), HEAD.astype("i4"), "only a float is cast to a float"),
        (TensorMeta((), "key<fry>"), np.uint32(1), "PRNG keys are never cast"),
        (TensorMeta((4, 4), "float16"), HEAD * 1e9, "init for head.*beyond float16"),
        (TensorMeta((1,), "bfloat16"), np.float32([-3.4e38]), "init for head.*beyond bfloat16"),
        (TensorMeta((1,), "int8"), np.int32([300]), "init for head.*outside int8"),
        (
            TensorMeta((1,), "int8", quant=jm.QuantParams(1.0, bits=4)),
            np.int8([9]),
            "init for head",
        ),
    ],
)
def test_wrong_arrays_are_refused_before_any_weight_is_read(no_reading, kind, meta, head, cause):
    with pytest.raises(jm.MetaError, match=cause):
        load_head(meta, kind({"head": head}))


@pytest.mark.parametrize(
    ("meta", "init", "error", "cause"),
    [
        (f32(4), "zeros", TypeError, "init is a number"),
        (f32(4), lambda key: key, TypeError, "missing 1 required"),
        (f32(4), lambda: None, jm.MismatchError, "missing"),
        (f32(4), {"head": f32(4)}, jm.MetaError, "only describes"),
        (f32("classes"), 0, jm.MetaError, "head: neither the checkpoint nor a number"),
        (TensorMeta((), "key<fry>"), 0, jm.MetaError, "a number makes no PRNG keys"),
        (TensorMeta((4,), "int8"), 0.5, jm.MetaError, "init for head.*not a whole number"),
        (f32(2**45), lambda: {"head": jnp.zeros(2**45)}, jm.MetaError, "the arrays need"),
    ],
)
def test_other_wrong_inits_are_refused_too(no_reading, meta, init, error, cause):
    with pytest.raises(error, match=cause):
        load_head(meta, init)


def test_init_supplies_only_what_a_rule_leaves_out():
    model = {"body": BODY, "head": HEAD}
    with pytest.raises(jm.MismatchError, match="head +missing"):
        jm.load(model, {"body": BODY}, init=0)
    np.testing.assert_equal(jm.load(model, model, init=lambda: 1 / 0, xp=np), model)
    assert jm.load(model, {"body": BODY}, rules=NEW_HEAD)["head"] is HEAD
    assert not jm.load(model, {"body": BODY}, rules=NEW_HEAD, init=0)["head"].any()


@pytest.mark.parametrize("absent", [["h/0/b", "h/1/b"], ["h/1/b"], ["h/0/w", "h/1/b", "x[y]"]])
def test_the_advice_for_a_missing_tensor_leaves_out_no_other(absent):
    model = dict.fromkeys(["h/0/b", "h/0/w", "h/1/b", "h/1/w", "x[y]"], HEAD)
    stored = {path: HEAD for path in model if path not in absent}
    with pytest.raises(jm.MismatchError, match="init=") as caught:
        jm.load(model, stored, subset=True)
    rule = eval(re.search(r"put (Rule.*) first", str(caught.value))[1])
    loaded = jm.load(model, stored, rules=[rule], subset=True, init=0, xp=np)
    np.testing.assert_equal(loaded, dict.fromkeys(absent, 0 * HEAD) | stored)


def test_a_gap_in_a_stack_is_not_taken_for_a_new_tensor():
    found = jm.diff({"w": f32(2, 4)}, {"0": f32(4)}, rules=[Rule("{l}", "w", "d -> l d")])
    assert "missing" in str(found)
    assert "init" not in str(found)


def test_whispers_absent_key_bias_stacked_or_fused():
    stored = {f"{n}.{x}.bias": HEAD[n + 2 * (x == "v")] for n in range(2) for x in "qv"}
    q, k, v = HEAD[:2], np.zeros((2, 4), "f4"), HEAD[2:]
    rules = [Rule(None, "k"), Rule("{l}.{x}.bias", "{x}", "d -> l d")]
    stacked = jm.load(dict.fromkeys("qkv", f32("l", "d")), stored, rules=rules, init=0, xp=np)
    np.testing.assert_equal(stacked, {"q": q, "k": k, "v": v})

    names = ["{l}.q.bias", "{l}.k.bias", "{l}.v.bias"]
    with pytest.raises(jm.MismatchError, match=r"write _ for its term, as in \(d \+ _ \+ d\)"):
        jm.load({"b": f32(2, 12)}, stored, rules=[Rule(names, "b", "d -> l (d + d + d)")])
    fused = jm.load({"b": f32(2, 12)}, stored, rules=[Rule(names[::2], "b", "d -> l (d + _ + d)")])
    np.testing.assert_array_equal(fused["b"], np.hstack([q, k, v]))


@pytest.mark.parametrize("is_function", [False, True])
def test_an_nnx_model_gets_its_head_and_its_keys(is_function):
    nnx = import_nnx()
    stored = {"hidden.kernel": np.ones((3, 4), "f4"), "hidden.bias": np.ones(4, "f4")}
    init = nnx_model if is_function else nnx_model()
    rules = [Rule(None, ["out/*", "drop/*"])]
    model = jm.load(jm.eval_meta(nnx_model), stored, rules=rules, init=init)
    expected = nnx_model()
    nnx.update(expected.hidden, {"kernel": jnp.ones((3, 4)), "bias": jnp.ones(4)})
    np.testing.assert_allclose(model(jnp.ones((9, 3))), expected(jnp.ones((9, 3))), rtol=1e-5)


@pytest.mark.parametrize("under_a_mesh", [False, True])
def test_an_annotated_nnx_model_needs_no_mesh_set(mesh, under_a_mesh):
    nnx = import_nnx()

    def make():
        init = nnx.with_partitioning(nnx.initializers.ones, ("embed", "model"))
        return nnx.Linear(4, 4, kernel_init=init, rngs=nnx.Rngs(0))

    metas = jm.eval_meta(make).shard(mesh, axes={"embed": "data"})
    with jax.set_mesh(mesh if under_a_mesh else None):
        model = jm.load(metas, {"bias": HEAD[0]}, rules=[Rule(None, "kernel")], init=make)
    assert model.kernel[...].sharding == NamedSharding(mesh, P("data", "model"))
    np.testing.assert_array_equal(model.kernel[...], 1)


@pytest.mark.parametrize("boxed_side", ["model", "init"])
def test_a_linen_parameter_is_found_with_or_without_its_box(boxed_side):
    nn = pytest.importorskip("flax.linen")
    layer = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, None)))
    boxed = functools.partial(layer.init, jax.random.key(0), HEAD)
    makers = [boxed, lambda: nn.unbox(boxed())]
    describe, init = makers if boxed_side == "model" else makers[::-1]
    rules = [Rule(None, "*/kernel")]
    loaded = jm.load(jm.eval_meta(describe), {"params.bias": HEAD[0]}, rules=rules, init=init)
    kernels = [nn.unbox(tree)["params"]["kernel"] for tree in (loaded, boxed())]
    np.testing.assert_allclose(*kernels, rtol=1e-5)


def test_an_equinox_model_is_a_tree_though_it_can_be_called():
    expected = equinox_model()
    stored = {
        "layers.0.weight": expected.layers[0].weight,
        "layers.0.bias": expected.layers[0].bias,
    }
    for init in (expected, equinox_model, jax.tree_util.Partial(lambda x: x, expected)):
        rules = [Rule(None, "layers/1/*")]
        model = jm.load(jm.eval_meta(equinox_model), stored, rules=rules, init=init)
        np.testing.assert_allclose(model(jnp.ones(3)), expected(jnp.ones(3)), rtol=1e-5)


def test_a_carried_number_that_is_left_out_stays():
    model = jm.eval_meta(lambda: {"rate": 0.25, "w": jnp.ones(4)})
    loaded = jm.load(model, {"rate": 0.5, "w": HEAD[0]}, rules=[Rule(None, "rate")], subset=True)
    assert loaded["rate"] == 0.25


@pytest.mark.parametrize(("stored", "wanted"), [("f4", "bfloat16"), ("f2", "f32"), ("i1", "int32")])
def test_without_cast_any_change_of_dtype_is_a_mismatch(no_reading, stored, wanted):
    source = {"a": np.ones(2, stored), "b": np.ones(2, stored)}
    model = {"a": TensorMeta((2,), wanted), "b": TensorMeta((2,), None)}
    with pytest.raises(jm.MismatchError, match="cast=False") as caught:
        jm.load(model, source, cast=False)
    assert [mismatch[:2] for mismatch in caught.value.diff] == [("a", "dtype")]


def test_without_cast_a_state_resumes_exactly(tmp_path):
    state = {"w": jnp.ones(2, "bfloat16"), "key": jax.random.key(0), "step": 7, "rate": 0.1}
    jm.save(state, tmp_path)
    assert not jm.diff(state, jm.load(state, tmp_path, cast=False), values=True)
    with pytest.raises(jm.MismatchError, match="init does not fit.*\n.*cast=False"):
        load_head(TensorMeta((4, 4), "bfloat16"), {"head": HEAD}, cast=False)
    with pytest.raises(TypeError, match="cast is a bool"):
        jm.load(state, tmp_path, cast="bfloat16")

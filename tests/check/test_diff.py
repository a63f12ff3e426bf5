import collections
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import LIBRARIES, equinox_model, train_state
from jax import NamedSharding, P
from jax.sharding import Mesh

import jaxmeta as jm
from jaxmeta import TensorMeta


def meta(*shape, **fields):
    return TensorMeta(shape, "float32", **fields)


def found(*args, **kwargs):
    return [(mismatch.path, mismatch.field) for mismatch in jm.diff(*args, **kwargs)]


def test_a_moment_that_drifts_to_float32_is_named_before_any_compile(count_compiles):
    optax = pytest.importorskip("optax")
    optimizer = optax.adam(1e-3)
    params = jm.TreeMeta({"w": TensorMeta((2, 3), "bf16"), "b": TensorMeta((3,), "bf16")})
    with count_compiles() as compiles:
        state = jm.eval_meta(optimizer.init, params)
        after = jm.eval_meta(
            lambda g, s: optimizer.update(g, s)[1], params.cast_floats("f32"), state
        )
        drift = found(state, after)
    real = optimizer.update(jm.zeros(params.cast_floats("f32")), jm.zeros(state))[1]
    assert drift == [(m.path, "dtype") for m in jm.diff(jm.zeros(state), real)]
    assert ("0/mu/w", "dtype") in drift
    assert not compiles


@pytest.mark.parametrize(("weak", "strong"), [(0, jnp.int32), (0.0, jnp.float32)])
def test_strict_reports_a_weak_type(weak, strong):
    before, after = {"step": weak}, {"step": strong(1)}
    assert found(before, after) == []
    assert found(before, after, strict=True) == [("step", "weak_type")]
    assert found(after, before, strict=True) == [("step", "weak_type")]


def test_strict_reports_placing_between_concrete_arrays_only():
    loose = jnp.zeros(2)
    placed = jax.device_put(loose, jax.devices()[0])
    for left, right in [(loose, placed), (placed, loose)]:
        assert found(left, right) == []
        assert found(left, right, strict=True) == [("", "sharding")]
        assert found(left, jm.describe(right), strict=True) == []


def test_shapes_and_layers():
    one = {"layers": [{"w": meta(2, 20)}]}
    two = {"layers": [{"w": meta(2, 10)}, {"w": meta(2, 10), "b": meta(2)}]}
    extra = [("layers/1/b", "extra"), ("layers/1/w", "extra")]
    assert found(one, two) == found(one, two, strict=True) == [("layers/0/w", "shape"), *extra]
    assert found(two, one, ignore="shape") == [(path, "missing") for path, _ in extra]
    assert (
        found(one, two, subset=True) == found(one, two, skip=["*/1/*"]) == [("layers/0/w", "shape")]
    )
    assert str(jm.diff(one, one)) == "no differences"
    assert str(jm.diff(one, two)[1]) == "layers/1/b  extra  found float32[2]"
    assert str(pickle.loads(pickle.dumps(jm.diff(one, two)))) == str(jm.diff(one, two))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_step_that_returns_its_sharded_state_raises_no_alarm(library, mesh):
    state = train_state(library) | {"step": jnp.int32(0)}
    split = lambda x: P("model") if x.ndim and x.shape[0] % 2 == 0 else P()  # noqa: E731
    state = jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, split(x))), state)

    def step(state):
        return state | {"params": jax.tree.map(lambda w: w * 0.9, state["params"])}

    assert found(state, jm.eval_meta(step, state), strict=True) == []
    assert found(state, jax.jit(step)(state), strict=True) == []


def test_strict_reports_containers_and_their_static_fields():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        w: object
        mode: str = dataclasses.field(metadata={"static": True})

    left = {"a": [meta()], "b": Layer(meta(), "train"), "c": {"x": meta(), "y": None}}
    right = {"a": (meta(),), "b": Layer(meta(), "eval"), "c": {"x": meta()}}
    assert found(left, right) == []
    assert found(left, right, strict=True) == [(path, "structure") for path in "abc"]
    assert found(left, right, strict=True, skip=["a/*", "b"]) == [("c", "structure")]


def test_leaves_that_spell_one_path_are_never_merged():
    twice = {"a/b": meta(1), "a": {"b": meta(2)}}
    assert found(twice, {"a/b": meta(1), "a": {"b": meta(3)}}) == [("a/b", "shape")]
    for sides in [(twice, {"a/b": meta(1)}), ({"a/b": meta(1)}, twice)]:
        with pytest.raises(jm.MetaError, match="two leaves have the path 'a/b'"):
            jm.diff(*sides)


def test_rename_takes_paths_prefixes_and_functions():
    new = {"encoder": {"w": meta(1), "b": meta(2)}}
    old = {"enc": {"w": meta(1), "bias": meta(2)}, "junk": meta()}
    assert found(new, old, rename={"enc": "encoder", "enc/bias": "encoder/b", "junk": None}) == []
    assert found(new, old, rename=lambda path: None) == [(f"encoder/{x}", "missing") for x in "bw"]
    with pytest.raises(jm.MetaError, match="two leaves"):
        jm.diff(new, old, rename={"junk": "enc/w"})


def test_carried_leaves_are_no_tensors():
    model = {"net": equinox_model(), "rate": 0.1, "name": "mlp"}
    for scalars in (True, False):
        assert found(jm.describe(model, scalars=scalars), model, strict=True) == []
        assert jm.check(jm.describe(model, scalars=scalars), model) == {}
    assert found({"rate": 0.1}, {"rate": jnp.ones(2)}) == [("rate", "shape")]
    assert found({"f": len}, {"f": jnp.ones(2)}) == [("f", "extra")]
    assert found({"inner": jm.describe(model)}, {"inner": model}, strict=True) == []


@pytest.mark.parametrize(
    ("expected", "other", "agrees"),
    [
        (("b", 3), ("n", 3), True),
        (("b", "b"), ("n", "m"), False),
        (("b", "2*b"), ("n", "2*n"), True),
        ((3,), ("n",), False),
        ((3,), (None,), False),
        (("b",), (None,), True),
        (("b", "b"), (None, 3), False),
        ((3,), None, False),
        ((...,), None, True),
        ((None,), (...,), False),
        ((..., 3), (2, ..., 3), True),
        ((2, ...), (..., 3), False),
    ],
)
def test_a_found_meta_agrees_only_where_it_is_sure_to(expected, other, agrees):
    assert (not jm.diff(TensorMeta(expected, "f32"), TensorMeta(other, "f32"))) == agrees


def test_an_unknown_dtype_accepts_any_and_promises_none():
    for dtype in ("float64", "int8"):
        assert found(TensorMeta((), None), TensorMeta((), dtype)) == []
        assert found(TensorMeta((), dtype), TensorMeta((), None)) == [("", "dtype")]


def test_placements_agree_by_what_they_mean(auto_mesh):
    def on(mesh, *spec, **options):
        return meta(8, 8, sharding=NamedSharding(mesh, P(*spec), **options))

    rows = on(auto_mesh, "data")
    reversed_mesh = Mesh(auto_mesh.devices[::-1], auto_mesh.axis_names)
    assert found(rows, on(auto_mesh.abstract_mesh, "data", None)) == []
    for other in (
        on(auto_mesh.abstract_mesh, None, "data"),
        on(reversed_mesh, "data"),
        on(auto_mesh, "data", memory_kind="pinned_host"),
        meta(8, 8, sharding=jax.devices("cpu")[0]),
    ):
        assert found(rows, other) == found(other, rows) == [("", "sharding")]
    assert "another order" in str(jm.diff(rows, on(reversed_mesh, "data")))


def test_a_key_agrees_with_stored_data_but_not_with_a_raw_array():
    key = jax.random.key(0)
    assert found(key, TensorMeta((2,), "uint32")) == found(TensorMeta((2,), "uint32"), key) == []
    assert found(key, TensorMeta((4,), "uint32")) == [("", "shape")]
    assert ("", "dtype") in found(key, jax.random.key_data(key))


def test_bad_arguments_are_named():
    with pytest.raises(jm.MetaError, match="did you mean 'sharding'"):
        jm.diff(meta(), meta(), ignore=["shardings"])
    with pytest.raises(TypeError, match="model.safetensors"):
        jm.diff({"w": meta()}, "model.safetensors")


def test_control_characters_in_paths_stay_text():
    report = str(
        jm.diff({"\x1b[2J": meta("n"), "z": meta("n")}, {"\x1b[2J": np.ones(1), "z": meta(2)})
    )
    assert "\\x1b[2J" in report
    assert "\x1b" not in report


def test_tensors_in_what_is_no_pytree_are_never_passed_over():
    plain = dataclasses.make_dataclass("Plain", ["w"])
    for wrap, fix in [(plain, "register_dataclass"), (lambda x: collections.UserDict(w=x), "dict")]:
        for call in (jm.zeros, jm.summary, lambda tree: jm.check(tree, tree)):
            with pytest.raises(jm.MetaError, match=f"m: .* is no pytree; .*{fix}"):
                call({"m": wrap(meta(2))})
    assert jm.zeros({"config": plain(3)}) == {"config": plain(3)}
    assert jm.eval_meta(lambda held: held.w, plain(jnp.ones(2))) == meta(2)


def test_strict_reports_a_mesh_that_retraces(auto_mesh, explicit_mesh):
    left, right = (jm.zeros(meta(8).shard(m, fsdp="data")) for m in (auto_mesh, explicit_mesh))
    assert found(left, right) == []
    difference = jm.diff(left, right, strict=True)
    assert [mismatch.field for mismatch in difference] == ["sharding"]
    assert str(pickle.loads(pickle.dumps(difference))) == str(difference)


def test_an_extra_leaf_of_any_dtype_is_just_extra():
    dated = {"x": meta(), "when": np.zeros(3, "M8[s]")}
    assert found({"x": meta()}, dated) == [("when", "extra")]
    assert found({"x": meta()}, dated, subset=True) == []


def test_partial_sums_are_described_but_not_built(explicit_mesh):
    partial = meta(8, sharding=NamedSharding(explicit_mesh, P("data", unreduced={"model"})))
    whole = meta(8, sharding=NamedSharding(explicit_mesh, P("data")))
    assert partial != whole
    assert "unreduced" in str(jm.diff(partial.batched(2), whole.batched(2)))
    for call in (jm.ones, jm.to_json, lambda x: x.shard(explicit_mesh)):
        with pytest.raises(jm.MetaError, match="unreduced"):
            call(partial)

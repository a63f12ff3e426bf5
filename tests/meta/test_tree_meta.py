import copy
import dataclasses
import pickle
import sys
import tracemalloc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.models import LIBRARIES, equinox_model, nnx_model, train_state
from hypothesis import given

import jaxmeta as jm
from jaxmeta import TensorMeta, TreeMeta, strategies

W, B = TensorMeta(("d", "d"), "float32"), TensorMeta(("d",), "float32")


class Layer(NamedTuple):
    w: Any
    b: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    layers: Any
    activation: Any


MODEL = TreeMeta(Model([Layer(W, B), Layer(W, B)], "relu"))


def test_tensors_are_found_by_path():
    assert list(MODEL) == ["layers/0/w", "layers/0/b", "layers/1/w", "layers/1/b"]
    assert len(MODEL) == 4
    assert dict(MODEL.items())["layers/1/b"] == MODEL["layers/1/b"] == B
    assert "layers/0/w" in MODEL
    assert "layers/0/" not in MODEL
    assert "activation" not in MODEL


def test_a_prefix_gives_the_users_own_subtree():
    assert MODEL["layers/1"] == TreeMeta(Layer(W, B))
    assert MODEL["layers"].tree == [Layer(W, B), Layer(W, B)]
    assert TreeMeta({"a": {"b": {"c": W}}, "0": None})["a"].tree == {"b": {"c": W}}
    assert TreeMeta({"a/x": W, "a/y": B, "ab": W})["a"].tree == {"x": W, "y": B}


def test_an_unknown_path_suggests_the_nearest():
    with pytest.raises(jm.MetaError, match="did you mean 'layers/0/w'"):
        MODEL["layer/0/w"]
    with pytest.raises(KeyError):
        MODEL["nothing"]


def test_two_leaves_with_one_path_are_not_merged():
    tree = TreeMeta({"a/b": W, "a": {"b": B}})
    assert len(tree) == 2
    for path in ("a/b", "a"):
        with pytest.raises(jm.MetaError, match="two leaves have the path 'a/b'"):
            tree[path]


def test_changing_the_source_or_the_result_leaves_the_tree_alone():
    source = {"layers": [W]}
    tree = TreeMeta(source)
    source["layers"].append(B)
    tree.tree["layers"].append(B)
    assert tree.tree == {"layers": [W]}


def test_map_and_filter():
    named = MODEL.map(lambda path, meta: meta.replace(name=path), with_path=True)
    assert named["layers/0/w"].name == "layers/0/w"
    assert MODEL.filter("*/w").tree == Model([Layer(W, None), Layer(W, None)], "relu")
    assert not MODEL.filter("w")
    assert not MODEL.filter("*/W")
    assert list(TreeMeta([W]).map(lambda meta: {"mu": meta, "nu": meta})) == ["0/mu", "0/nu"]
    with pytest.raises(TypeError, match="must give metas"):
        MODEL.map(lambda meta: meta.shape)


def test_sizes_and_methods_cover_all_leaves():
    bound = MODEL.bind(d=4)
    assert (bound.size, bound.nbytes, bound.is_static, MODEL.is_static) == (40, 160, True, False)
    assert bound.batched(2).cast_floats("bf16").nbytes == 160
    with pytest.raises(jm.MetaError, match="layers/0/w: .* unbound dims: d"):
        _ = MODEL.nbytes
    with pytest.raises(jm.MetaError, match="no dim is named 'e'"):
        MODEL.bind(e=1)


def test_bytes_per_device_are_those_of_the_fullest():
    meta = TensorMeta((4,), "float32")
    first, second = (meta.replace(sharding=device) for device in jax.devices("cpu")[:2])
    assert TreeMeta([first, second, second]).nbytes_per_device == 32


def test_nested_trees_are_opened():
    assert list(TreeMeta({"m": MODEL["layers/0"], "x": np.zeros(2)})) == ["m/w", "m/b", "x"]


@given(strategies.tree_metas())
def test_copies_and_round_trips_are_equal_and_hash_alike(tree):
    leaves, treedef = jax.tree.flatten(tree)
    assert leaves == []
    for other in (
        treedef.unflatten(leaves),
        TreeMeta(tree.tree),
        copy.deepcopy(tree),
        pickle.loads(pickle.dumps(tree)),
    ):
        assert other == tree
        assert hash(other) == hash(tree)


def test_structure_and_carried_leaves_count_for_equality():
    assert TreeMeta([W]) != TreeMeta((W,))
    assert TreeMeta({"a": W}) != TreeMeta({"b": W})
    assert TreeMeta([W, "relu"]) != TreeMeta([W, "gelu"])
    assert jm.describe([W, 1], scalars=False) != jm.describe([W, True])
    assert len({TreeMeta([W, {1}]), TreeMeta([W, {1}])}) == 1


def test_python_numbers_are_weak_scalars_and_other_leaves_are_carried(x64):
    state = {"step": 3, "rate": 0.5, "train": True, "act": jnp.tanh, "name": "m"}
    tree = jm.describe(state)
    assert list(tree) == ["rate", "step"]
    for path, meta in tree.items():
        assert meta == TensorMeta((), jax.typeof(state[path]).dtype, weak_type=True)
    assert jm.zeros(tree) == {**state, "step": 0, "rate": 0}
    assert jm.zeros(jm.describe(state, scalars=False)) == state
    assert jm.describe(2**40).dtype == np.int64


def test_describe_reads_arrays_of_each_kind():
    expected = TensorMeta((2, 3), "float16")
    array = jnp.zeros((2, 3), "float16")
    assert jm.describe(array) == jm.describe(np.asarray(array)) == expected
    assert jm.describe(jax.ShapeDtypeStruct((2, 3), "float16")) == expected
    assert jax.jit(jm.describe)(array) == expected
    assert jm.describe(np.float64(1)) == TensorMeta((), "float64")
    assert jm.describe(jax.ShapeDtypeStruct((-1, 3), "float32")).shape == (None, 3)
    assert jm.describe(np.array(["a"])) == TensorMeta((1,), "string")
    device = jax.devices("cpu")[1]
    assert jm.describe(jax.device_put(array, device)) == expected.replace(sharding=device)
    assert jm.describe({"w": array}, name="net")["w"].name == "net/w"
    with pytest.raises(jm.MetaError, match="bad: JAX has no dtype"):
        jm.describe({"bad": np.array([None])})
    with pytest.raises(TypeError):
        jm.describe("text")


def test_describe_moves_no_data_and_compiles_nothing(count_compiles):
    state = {"w": jnp.ones(3), "key": jax.random.key(0)}
    state["w"].delete()
    with jax.transfer_guard("disallow_explicit"), count_compiles() as compiles:
        assert jm.describe(state).nbytes == 20
    assert not compiles


def test_describe_reads_torch_tensors(torch):
    for options in ({}, {"requires_grad": True}, {"device": "meta"}):
        tensor = torch.zeros(2, 3, dtype=torch.bfloat16, **options)
        assert jm.describe(tensor) == TensorMeta((2, 3), "bfloat16")
    assert list(jm.describe(torch.nn.Linear(2, 3).state_dict())) == ["weight", "bias"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_librarys_state_comes_back_as_it_is(library):
    state = train_state(library)
    assert jax.tree.structure(jm.zeros(jm.describe(state))) == jax.tree.structure(state)


def test_an_nnx_variable_is_no_part_of_a_path():
    tree = jm.describe({"net": nnx_model(), "plain": {"value": 1.0}})
    assert {"net/hidden/kernel", "plain/value"} <= set(tree)
    assert list(tree["net/out"]) == ["bias", "kernel"]
    assert jm.zeros(tree)["net"](jnp.ones((1, 3))).tolist() == [[0, 0]]


def test_an_equinox_module_keeps_its_functions_and_rates():
    eqx = pytest.importorskip("equinox")
    model, dropout = jm.zeros(jm.describe((equinox_model(), eqx.nn.Dropout(0.25)), scalars=False))
    assert dropout.p == 0.25
    with jax.numpy_rank_promotion("allow"):
        assert model(jnp.ones(3)).tolist() == [0, 0]


def test_a_tree_goes_into_a_dict_by_path():
    meta = jm.TensorMeta((2,), "int8")
    tree = jm.TreeMeta({"xy": meta, "l": [meta], "mode": "train"})
    assert dict(tree) == {**tree} == dict(tree.items()) == {"l/0": meta, "xy": meta}
    assert tuple(zip(tree.keys(), tree.values(), strict=True)) == tree.items()


def test_the_work_of_a_look_up_follows_the_subtree():
    def calls_for(count):
        layer = {"w": jm.TensorMeta((2,), "int8"), "b": jm.TensorMeta((2,), "int8")}
        tree, calls = jm.TreeMeta({"layers": [layer] * count}), []
        tree["layers/0"]
        tracemalloc.start()
        sys.setprofile(lambda *_: calls.append(1))
        try:
            assert tree[f"layers/{count - 1}"].tree == layer
        finally:
            sys.setprofile(None)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return len(calls), peak

    few, many = calls_for(10), calls_for(3000)
    assert many[0] <= few[0]
    assert many[1] < 2 * few[1]

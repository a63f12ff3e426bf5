"""What `save` is given comes back from `load` and `read`, or else somebody is told."""

import json
import math
import re
import tempfile
import warnings

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.processes import run_in_two_processes
from helpers.thresholds import any_thresholds
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxmeta as jm
from jaxmeta.__main__ import main
from jaxmeta._port.saving.shards import ShardedArray

W = np.arange(4, dtype="float32")
SQUARE = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def notes_in(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["__jaxmeta__"])


# Python's scalars


@pytest.mark.parametrize("max_file_bytes", [8, 10**9])
def test_a_state_of_python_scalars_comes_back_as_it_was(tmp_path, max_file_bytes):
    state = {"step": 7, "warmed_up": True, "z": 0.1j, "more": [False, 2**64 - 1, -(2**63)]}
    fresh = {"step": 0, "warmed_up": False, "z": 0j, "more": [True, 0, 0]}
    jm.save(state, tmp_path, max_file_bytes=max_file_bytes)
    for metas in (fresh, jm.describe(fresh, scalars=False)):
        for source in (tmp_path, state):
            assert repr(jm.load(metas, source, cast=False)) == repr(dict(sorted(state.items())))
    assert repr(jm.load({"a": fresh}, {"a": tmp_path})["a"]) == repr(jm.load(fresh, state))


@pytest.mark.parametrize(
    "number",
    [math.inf, math.nan, -0.0, complex(math.nan, 0.1), complex(-0.0, -math.inf), 1e-300 + 0.1j],
)
def test_odd_numbers_come_back(path, number):
    jm.save({"x": number}, path)
    assert repr(jm.load({"x": type(number)(1)}, path)["x"]) == repr(number)


@pytest.mark.parametrize("number", [2**64, -(2**63) - 1, 1e300j])
def test_a_number_that_no_stored_type_holds_is_refused(path, number):
    with pytest.raises(jm.MetaError, match="seed"):
        jm.save({"seed": number}, path)


def test_the_notes_have_their_documented_form_and_add_no_tensor(path):
    quantized = jm.Quantized.from_real(SQUARE, "int8", axis=0, bits=4)
    state = {"a": {"on": True}, "z": 0.1j, "q": quantized}
    jm.save(state, path)
    assert set(load_file(path)) == {"z", "q.values", "q.scale"}
    assert notes_in(path) == {
        "version": 1,
        "bools": {"a.on": True},
        "tensors": {
            "z": {"number": True, "exact": [["0.0", "0.1"]]},
            "q.values": {"block": [1, 8], "bits": 4},
        },
    }


def test_either_side_may_lack_a_bool(path, tmp_path):
    state, old = {"w": W, "step": 7, "on": True}, tmp_path / "old"
    jm.save({"w": W, "step": 7}, old)
    jm.save(state, path, like=jm.read(old))
    assert jm.load(state, old)["on"] is True
    assert jm.load({**state, "on": False}, path)["on"] is True
    assert set(jm.load({"w": W, "step": 0}, path)) == {"w", "step"}
    assert not jm.diff(state, jm.read(path))
    assert not jm.diff(state, jm.read(old))


def test_a_state_agrees_with_the_file_that_it_was_saved_to(path, x64):
    state = {"step": 7, "rate": 0.1, "warmed_up": True, "z": 0.1j, "wide": np.int64(1)}
    jm.save(state, path)
    assert not jm.diff(state, jm.read(path))
    others = {**state, "step": 7.0, "wide": np.int32(1)}
    assert [mismatch.path for mismatch in jm.diff(others, jm.read(path))] == ["step", "wide"]


@pytest.mark.parametrize("as_array", [np.bool_, jnp.array])
def test_a_bool_that_became_an_array_fills_a_python_one(path, tmp_path, as_array):
    jm.save({"on": as_array(True)}, path)
    assert jm.load({"on": False}, path)["on"] is True
    jm.save({"on": False}, tmp_path / "again", like=jm.read(path))
    assert not jm.load({"on": as_array(True)}, tmp_path / "again")["on"]


def test_rules_rename_scalars_and_leave_them_out(path):
    rules = [
        jm.Rule("warm", "on"),
        jm.Rule(None, "own"),
        jm.Rule("h.{l}.{x}", "layers/{x}", "d -> l d"),
        jm.Rule("opt.{x}", "state/{x}"),
    ]

    def state(flag, z):
        layers = {"w": np.stack([W, W]), "on": flag}
        return {"on": flag, "own": flag, "layers": layers, "state": {"on": flag, "z": z}}

    jm.save(state(True, 0.1j), path, rules=rules)
    assert notes_in(path)["bools"] == {"warm": True, "layers.on": True, "opt.on": True}
    metas = jm.describe(state(False, 0j), scalars=False)
    loaded = jm.load(metas, path, rules=rules)
    assert (loaded["on"], loaded["own"], loaded["layers"]["on"]) == (True, False, True)
    assert loaded["state"] == {"on": True, "z": 0.1j}
    assert not jm.diff(metas, jm.read(path), rules=rules)


def test_a_revision_keeps_the_bools_that_the_model_lacks(path, tmp_path):
    jm.save({"w": W, "kept": True, "changed": True}, path)
    jm.save({"w": W, "changed": False}, tmp_path / "new", like=path)
    assert notes_in(tmp_path / "new" / path.name)["bools"] == {"kept": True, "changed": False}


def test_tied_bools_must_agree(path):
    rules = [jm.Rule("on", "a"), jm.Rule("on", "b")]
    with pytest.raises(jm.MetaError, match="a and b differ"):
        jm.save({"w": W, "a": True, "b": False}, path, rules=rules)


def test_equinox_keeps_the_mode_that_the_program_gave_it(path):
    eqx = pytest.importorskip("equinox")
    jm.save({"model": eqx.nn.Dropout(0.25), "inference": False}, path)
    with pytest.warns(UserWarning, match="model/p from the model's 0.5 to the stored 0.25. To"):
        loaded = jm.load({"model": eqx.nn.Dropout(0.5, inference=True), "inference": True}, path)
    assert (loaded["model"].p, loaded["model"].inference) == (0.25, True)
    assert loaded["inference"] is False


def test_pytorch_files_give_their_scalars_too(tmp_path, torch):
    torch.save({"on": True, "z": 0.1j, "w": torch.ones(4)}, tmp_path / "state.pt")
    loaded = jm.load({"on": False, "z": 0j, "w": W}, tmp_path / "state.pt")
    assert (loaded["on"], loaded["z"]) == (True, 0.1j)


def test_a_note_that_outlived_its_value_is_passed_over(path):
    jm.save({"z": 0.1j}, path)
    notes = {**notes_in(path), "from the future": 1}
    save_file({"z": np.array(2j, "complex64")}, path, {"__jaxmeta__": json.dumps(notes)})
    assert jm.load({"z": 0j}, path) == {"z": 2j}


@pytest.mark.parametrize(
    ("notes", "cause"),
    [
        ("{", "no JSON"),
        ("[]", "no version"),
        ('{"version": 2}', "upgrade jaxmeta"),
        ('{"version": 1, "bools": {"on": 1}}', "true or false"),
        ('{"version": 1, "tensors": {"w": {"number": 1}}}', "true or false"),
        ('{"version": 1, "tensors": []}', "no JSON object"),
        ('{"version": 1, "tensors": {"w": 1}}', "no JSON object"),
        ('{"version": 1, "tensors": {"w": {"block": [0]}}}', "no list of sizes"),
        ('{"version": 1, "tensors": {"w": {"bits": "4"}}}', "no positive number"),
        ('{"version": 1, "tensors": {"w": {"exact": [["x", "1"]]}}}', "no pairs"),
    ],
)
def test_damaged_notes_are_an_error(path, notes, cause):
    save_file({"w": W}, path, {"__jaxmeta__": notes})
    with pytest.raises(jm.ReadError, match=cause):
        jm.read(path)


# Names

KEYS = st.sampled_from(["", ".", "/", "a", "a.b", "b", "0", "1", "01", "value", "{x}", "*", "\n"])
LEAVES = st.sampled_from([(), (0,), (2,), (1,) * 40 + (2,)]).map(np.ones) | st.booleans()
TREES = st.recursive(
    LEAVES,
    lambda inner: st.dictionaries(KEYS | st.text(max_size=3), inner) | st.lists(inner, max_size=2),
    max_leaves=6,
)


def nested(depth):
    tree = W
    for _ in range(depth):
        tree = {"k": tree}
    return tree


@given(st.dictionaries(KEYS, TREES, min_size=1), st.sampled_from([1, 10**9]))
@example({"a": nested(64), "k." * 63 + "k": W, "k." * 300 + "k": W}, 1)
@example({"a": W, "a.b": W + 1, "": {"a": W + 2, "": W + 3}, "b": {"value": W + 4}}, 1)
@example({"weight_map": np.ones((1,) * 64)}, 1)
def test_whatever_save_writes_is_read_and_loaded(tree, max_file_bytes):
    with tempfile.TemporaryDirectory() as folder:
        try:
            jm.save(tree, folder, max_file_bytes=max_file_bytes)
        except jm.MetaError as error:
            refusal = str(error)
        else:
            refusal = None
        if refusal is not None:
            assert re.search("needs a name|no tensor to save|two leaves|both|diverged", refusal)
            return
        np.testing.assert_equal(jm.load(tree, folder, xp=np), tree)
        stored = jm.read(folder)
        assert jm.describe(jm.load(stored, folder, xp=np)).nbytes == stored.nbytes
        assert jm.from_json(jm.to_json(stored)) == stored
        jm.save(tree, folder, like=stored, overwrite=True)
        assert jm.read(folder) == stored


def test_a_name_of_many_parts_keeps_its_path(path):
    jm.save(nested(65), path)
    assert not jm.diff(nested(65), jm.read(path))


def test_more_dims_than_can_be_moved_are_refused(path):
    with pytest.raises(jm.MetaError, match="w: it would have 65 dims"):
        jm.save({"w": np.ones((1,) * 64)}, path, rules=[jm.Rule("w", "w", "1 ... -> ...")])


def test_an_index_that_load_would_refuse_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmeta._port.saving.layout.MAX_LENGTH", 1000)
    with pytest.raises(jm.MetaError, match="the index would pass the limit"):
        jm.save({"a" * 1000: W, "b": W}, tmp_path, max_file_bytes=1)


# Quantized


def quantized(real=SQUARE, **options):
    return {"q": jm.Quantized.from_real(real, "int8", **options)}


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({"axis": 0}, {"axis": 1}),
        ({"axis": 1, "block_size": 4}, {"axis": 1, "block_size": 5}),
        ({"axis": 1, "block_size": 6}, {"axis": 1, "block_size": 4}),
        ({"axis": 0, "bits": 4}, {"axis": 0}),
        ({"axis": 0}, {"axis": 0, "bits": 4}),
    ],
)
@pytest.mark.parametrize(
    "rules",
    [
        [jm.Rule("w", "q/values")],
        [jm.Rule("w", "q/values", "o i -> i o")],
        [jm.Rule("h.{l}.w", "q/values", "d -> l d")],
        [jm.Rule(["a", "b"], "q/values", "o i -> (o + o) i")],
    ],
)
def test_another_scheme_is_a_mismatch(tmp_path, saved, loaded, rules):
    jm.save(quantized(**saved), tmp_path, rules=rules, max_file_bytes=16)
    same = jm.load(quantized(**saved), tmp_path, rules=rules)
    np.testing.assert_array_equal(same["q"].dequantize(), quantized(**saved)["q"].dequantize())
    with pytest.raises(jm.MismatchError, match=r"q/values +quant") as caught:
        jm.load(quantized(**loaded), tmp_path, rules=rules)
    assert str(jm.diff(quantized(**loaded), jm.read(tmp_path), rules=rules)) == str(caught.value)


def test_arrays_in_memory_tell_their_scheme_and_older_files_do_not(path):
    by_rows = quantized(axis=0)
    with pytest.raises(jm.MismatchError, match=r"each \[8,1\].* each \[1,8\]"):
        jm.load(quantized(axis=1), by_rows)
    save_file({"q.values": np.array(by_rows["q"].values), "q.scale": np.ones(8, "float32")}, path)
    assert jm.load(quantized(axis=1), path)["q"].scale.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("saved", "loaded", "values", "scale", "port"),
    [
        ({"axis": 0}, {"axis": 1}, "o i -> i o", "o -> o", np.transpose),
        (
            {"axis": 0},
            {"axis": (0, 1)},
            "(h k) i -> h k i",
            "(h k) -> h k",
            lambda x: x.reshape(2, 4, 8),
        ),
        ({"axis": 0}, {"axis": 0}, "o (i + _) -> o i", "o -> o", lambda x: x[:, :5]),
        ({}, {"axis": 0}, "o i -> o i", "... -> rep ...", np.array),
        ({"axis": 0}, {"axis": 0, "bits": 8}, "o i -> o i", "o -> o", np.array),
    ],
)
def test_a_sound_port_by_other_rules_is_no_mismatch(path, saved, loaded, values, scale, port):
    jm.save(quantized(**saved), path)
    rules = [jm.Rule("q.values", "q/values", values), jm.Rule("q.scale", "q/scale", scale)]
    ported = jm.load(quantized(port(SQUARE), **loaded), path, rules=rules)
    expected = port(np.array(quantized(**saved)["q"].dequantize()))
    np.testing.assert_array_equal(ported["q"].dequantize(), expected)


def test_a_transpose_that_leaves_the_scales_behind_is_a_mismatch(path):
    jm.save(quantized(axis=0), path)
    with pytest.raises(jm.MismatchError, match="quant"):
        jm.load(quantized(axis=0), path, rules=[jm.Rule("q.values", "q/values", "o i -> i o")])


def test_fused_parts_of_unlike_sizes_load_again(path):
    model = {"a": quantized(SQUARE[:5], axis=1)["q"], "b": quantized(SQUARE[5:], axis=1)["q"]}
    rules = [jm.Rule("w", ["a/values", "b/values"], "(a + b) d -> a d, b d")]
    jm.save(model, path, rules=rules)
    assert notes_in(path)["tensors"] == {"w": {"block": [None, 1]}}
    assert not jm.diff(model, jm.load(model, path, rules=rules), values=True)


@pytest.mark.parametrize("describe", [jm.read, str])
def test_the_scheme_of_like_is_not_kept_for_new_values(path, tmp_path, describe):
    jm.save(quantized(axis=0), path)
    jm.save(quantized(axis=1), tmp_path / "new", like=describe(path))
    assert notes_in(tmp_path / "new" / path.name)["tensors"] == {"q.values": {"block": [8, 1]}}


# Metadata


@pytest.mark.parametrize("max_file_bytes", [1, 10**9])
def test_metadata_is_read_back_without_the_notes(tmp_path, max_file_bytes):
    metadata = {"step": "7", "jaxmeta": "é\n"}
    state = {"a": W, "b": W, "on": True}
    jm.save(state, tmp_path, metadata=metadata, max_file_bytes=max_file_bytes)
    assert jm.read(tmp_path, metadata=True) == (jm.read(tmp_path), metadata)
    assert jm.read([tmp_path], metadata=True)[1] == {"0.step": "7", "0.jaxmeta": "é\n"}

    store, address = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.put(str(tmp_path), address, recursive=True)
    assert jm.read(address, metadata=True)[1] == metadata
    store.rm(address, recursive=True)


def test_shards_that_differ_each_give_their_own_entry(tmp_path):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for key, name in zip("ab", names, strict=True):
        save_file({key: W}, tmp_path / name, {"run": "x", "part": key})
    expected = {"run": "x", f"{names[0]}/part": "a", f"{names[1]}/part": "b"}
    assert jm.read(tmp_path, metadata=True)[1] == expected


def test_the_key_of_the_notes_is_refused(path):
    with pytest.raises(jm.MetaError, match="jaxmeta's own notes"):
        jm.save({"w": W}, path, metadata={"__jaxmeta__": "{}"})


def test_show_prints_metadata_as_text(path, capsys):
    jm.save({"w": W, "on": True}, path, metadata={"by": "[red]\x1b[2J\n", "long": "x" * 10**4})
    assert main(["show", str(path)]) == 0
    *_, first, second = capsys.readouterr().out.splitlines()
    assert first == r"metadata by: [red]\x1b[2J\n"
    assert second.endswith("xx... (10,000 characters)")


# Padding


def test_trained_padding_is_dropped_with_a_warning_whose_advice_keeps_it(tmp_path, auto_mesh):
    jm.save({"embed.weight": np.ones((10, 4), "float32")}, tmp_path / "base")
    like = jm.read(tmp_path / "base")
    rule = jm.Rule("embed.weight", "embed", "v d -> (v + _) d")
    meta = jm.TensorMeta((16, 4), "float32", sharding=jax.NamedSharding(auto_mesh, jax.P("data")))
    model = jm.load({"embed": meta}, tmp_path / "base", rules=[rule])
    jm.save(model, tmp_path / "untrained", rules=[rule], like=like)

    model["embed"] = model["embed"].at[10:12].set(2)
    with pytest.warns(UserWarning, match="embed has values.*rule grow=True") as caught:
        jm.save(model, tmp_path / "cut", rules=[rule], like=like)
    assert [warning.filename for warning in caught] == [__file__]
    assert jm.read(tmp_path / "cut") == like

    grown = [jm.Rule("embed.weight", "embed", "v d -> (v + _) d", grow=True)]
    jm.save(model, tmp_path / "kept", rules=grown, like=like)
    assert not jm.diff(model, jm.load(model, tmp_path / "kept", rules=grown), values=True)


@given(
    st.sampled_from(
        [
            ("v d -> (_ + v) d", (3, 2), (4, 2)),
            ("v d -> (d + _) (v + _)", (3, 2), (4, 4)),
            ("(h k) -> (h (k + _))", (6,), (8,)),
            ("(h k) -> ((h + _) k)", (6,), (12,)),
            ("(h k) -> ((h (k + _) + _) 1)", (6,), (12,)),
        ]
    ),
    st.sampled_from(["float32", "bfloat16", "float8_e4m3fn", "complex64"]),
    st.data(),
)
def test_the_warning_is_for_just_the_elements_that_load_pads(case, dtype, data):
    pattern, stored_shape, shape = case
    sizes = {"h": 2, "_": 2} if pattern.endswith("1)") else {"h": 2} if "h" in pattern else None
    rules, stored = [jm.Rule("w", "w", pattern, sizes=sizes)], {"w": np.ones(stored_shape, dtype)}
    array = jm.load({"w": jm.TensorMeta(shape, dtype)}, stored, rules=rules, xp=np)["w"]
    at = data.draw(st.integers(0, array.size - 1))
    value = data.draw(st.sampled_from([2, math.nan, -0.0]))
    is_dropped = array.flat[at] == 0 and value != 0
    array.flat[at] = value
    mesh = jax.sharding.Mesh(jax.devices()[: data.draw(st.sampled_from([1, 4]))], ("x",))
    model = {"w": jax.device_put(array, jax.NamedSharding(mesh, jax.P("x")))}
    with (
        tempfile.TemporaryDirectory() as folder,
        any_thresholds(data),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        jm.save(model, folder, rules=rules, like=jm.describe(stored))
    assert len(caught) == is_dropped


def test_grow_is_not_advised_where_it_would_be_refused(path):
    rules = [jm.Rule(["q", "v"], "qkv", "d -> (d + _ + d)", sizes={"d": 1})]
    with pytest.warns(UserWarning, match="qkv has values.*by a rule without _"):
        jm.save({"qkv": W}, path, rules=rules)


def test_only_the_padding_is_fetched_for_the_warning_and_in_parts(path, monkeypatch):
    fetched = []

    def fetch(self, shard, part, fetch=ShardedArray.fetch):
        fetched.append(part)
        return fetch(self, shard, part)

    monkeypatch.setattr(ShardedArray, "fetch", fetch)
    monkeypatch.setattr("jaxmeta._port.moving.cutting.MAX_BOX_BYTES", 48)
    rows = np.zeros((16, 4), "float32")
    rows[15] = 1
    rules = [jm.Rule("w", "w", "v d -> (v + _) d", sizes={"v": 10})]
    with pytest.raises(UserWarning):
        jm.save({"w": rows}, path, rules=rules)
    assert fetched == [((10, 13), (0, 4)), ((13, 16), (0, 4))]


def test_every_process_hears_of_padding_that_one_holds(tmp_path):
    assert run_in_two_processes("processes_padding.py", tmp_path) == [("done\n", 0)] * 2

"""A list or a dict of paths is one source, with each path's tensors under its key."""

import numpy as np
import pytest
from helpers.packing import write_model
from helpers.ports import assert_same_bits

import jaxmeta as jm

W = np.arange(32, dtype="float32").reshape(8, 4)


def test_each_part_has_its_own_format_and_config(tmp_path):
    text = write_model(tmp_path / "text", "gptq 4")
    vision = write_model(tmp_path / "vision", "fp8 blocks")
    np.save(tmp_path / "w.npy", W)
    sources = {"text": tmp_path / "text", "more": [str(tmp_path / "vision"), tmp_path / "w.npy"]}
    model = {"text": text, "more": [vision, W]}
    loaded = jm.load(model, sources, decode=True)
    assert_same_bits(loaded["text"], text)
    assert_same_bits(loaded["more"][0], vision)
    np.testing.assert_array_equal(loaded["more"][1], W)
    assert jm.read(sources, decode=True)["more/0/h/1/weight"].name == "more.0.h.1.weight"
    assert not jm.diff(model, jm.read(sources, decode=True), rules=[jm.Rule("{*p}", "{*p}")])
    with pytest.raises(jm.MismatchError, match="stored in FP8 and GPTQ; with decode=True"):
        jm.load(model, sources, subset=True)


def test_a_rule_joins_ranks(tmp_path, auto_mesh):
    ranks = [tmp_path / f"{rank}.safetensors" for rank in range(2)]
    for path, half in zip(ranks, np.split(W, 2, axis=1), strict=True):
        jm.save({"w": half}, path)
    model = jm.describe({"w": W}).shard(auto_mesh, fsdp="data")
    rules = [jm.Rule("{rank}.w", "w", "o i -> o (rank i)")]
    assert_same_bits(jm.load(model, ranks, rules=rules), {"w": W})
    assert_same_bits(jm.load(model, tuple(ranks), rules=rules), {"w": W})


def test_an_error_names_the_one_path_or_the_clash(tmp_path):
    jm.save({"b.w": W}, tmp_path / "first")
    jm.save({"w": W}, tmp_path / "second")
    first, second = tmp_path / "first", tmp_path / "second"
    with pytest.raises(jm.ReadError, match="^cannot read absent.npz: No such"):
        jm.read([first, "absent.npz"])
    with pytest.raises(
        jm.ReadError, match="'a.b.w' is in both the source 'a' and the source 'a.b'"
    ):
        jm.read({"a": first, "a.b": second})
    with pytest.raises(jm.ReadError, match="two sources have the key 'a.b'"):
        jm.read({"a": {"b": first}, "a.b": second})
    for not_only_paths in ([], [first, 3], {"w": W}):
        with pytest.raises(TypeError, match="a list or dict of those"):
            jm.read(not_only_paths)


def test_a_tree_with_any_array_in_it_is_no_list_of_paths():
    assert_same_bits(jm.load({"w": W}, {"name": "run 7", "w": W}), {"w": W})

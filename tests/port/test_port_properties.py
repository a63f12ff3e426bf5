"""Over random rules, shapes and shardings, with einops and NumPy as the oracles."""

import dataclasses
import math

import numpy as np
import pytest
from helpers.ports import NEW_ROWS, assert_same_bits, ports, sharded_metas
from helpers.thresholds import any_thresholds
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save, save_file

import jaxmeta as jm

MANY = settings(max_examples=4 * settings().max_examples)


@MANY
@given(port=ports(), data=st.data())
def test_load_is_the_port_by_hand_and_save_inverts_it(tmp_path_factory, mesh, port, data):
    source, saved = (tmp_path_factory.getbasetemp() / f"{name}.safetensors" for name in "ab")
    save_file(port.stored, source)
    metas = data.draw(sharded_metas(port.model, mesh))
    with any_thresholds(data):
        arrays = jm.load(metas, source, rules=[port.rule])
        like = data.draw(st.sampled_from([None, jm.read(source)]))
        jm.save(arrays, saved, rules=[port.rule], like=like, overwrite=True)
    assert_same_bits(arrays, port.model)
    assert jm.describe(arrays) == jm.TreeMeta(metas)
    assert_same_bits(load_file(saved), port.stored)


@settings(max_examples=2 * settings().max_examples)
@given(port=ports(grow=True), data=st.data())
def test_new_rows_come_from_init_and_are_saved(tmp_path_factory, auto_mesh, port, data):
    saved = tmp_path_factory.getbasetemp() / "grown.safetensors"
    metas = data.draw(sharded_metas(port.model, auto_mesh))
    init = {path: np.where(x == NEW_ROWS, x, 99) for path, x in port.model.items()}
    like = data.draw(st.sampled_from([None, jm.describe(port.stored)]))
    with any_thresholds(data):
        arrays = jm.load(metas, port.stored, rules=[port.rule], init=init)
        jm.save(arrays, saved, rules=[port.rule], like=like, overwrite=True)
    assert_same_bits(arrays, port.model)
    grown = load_file(saved)
    assert grown.keys() == port.stored.keys()
    for key, old in port.stored.items():
        np.testing.assert_array_equal(grown[key][grown[key] != NEW_ROWS], old.ravel())
    sizes = {name: size for name, size in port.rule.sizes if name != "a"}
    rule = dataclasses.replace(port.rule, sizes=sizes)
    assert_same_bits(jm.load(port.model, saved, rules=[rule], xp=np), port.model)


@MANY
@given(port=ports(), data=st.data())
def test_a_store_gives_what_a_disk_does(auto_mesh, port, data):
    store = pytest.importorskip("fsspec").filesystem("memory")
    store.pipe("/port.safetensors", save(port.stored))
    metas = data.draw(sharded_metas(port.model, auto_mesh))
    with any_thresholds(data):
        arrays = jm.load(metas, "memory://port.safetensors", rules=[port.rule])
    store.rm("/port.safetensors")
    assert_same_bits(arrays, port.model)


@given(port=ports(), data=st.data())
def test_strided_tensors_give_what_plain_ones_do(torch, tmp_path_factory, auto_mesh, port, data):
    path = tmp_path_factory.getbasetemp() / "strided.pt"
    torch.save({key: torch.from_numpy(x.T.copy().T) for key, x in port.stored.items()}, path)
    metas = data.draw(sharded_metas(port.model, auto_mesh))
    with any_thresholds(data):
        assert_same_bits(jm.load(metas, path, rules=[port.rule]), port.model)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((600, 600), "ba"), ((257, 1031), "ba"), ((1500, 1024), "ba"), ((70, 513, 3), "cab")],
)
def test_a_transpose_of_real_size_goes_both_ways(tmp_path, shape, order):
    stored = {"w": np.arange(math.prod(shape), dtype="int32").reshape(shape)}
    model = {"w": stored["w"].transpose(["abc".index(axis) for axis in order])}
    rules = [jm.Rule("w", "w", f"{' '.join(sorted(order))} -> {' '.join(order)}")]
    arrays = jm.load(model, stored, rules=rules)
    assert_same_bits(arrays, model)
    jm.save(arrays, tmp_path / "m.safetensors", rules=rules)
    assert_same_bits(load_file(tmp_path / "m.safetensors"), stored)


@given(port=ports(np.float32), data=st.data())
def test_casts_and_scales_follow_the_elements(tmp_path_factory, auto_mesh, port, data):
    rule = jm.Rule(
        port.rule.stored,
        port.rule.model,
        port.rule.pattern,
        sizes=port.rule.sizes,
        scale=-2,
        offset=0.5,
    )
    expected = {k: np.where(x, x * -2 + 0.5, 0).astype("bfloat16") for k, x in port.model.items()}
    with any_thresholds(data):
        arrays = jm.load(data.draw(sharded_metas(expected, auto_mesh)), port.stored, rules=[rule])
    assert_same_bits(arrays, expected)


@MANY
@given(port=ports(), data=st.data())
def test_sizes_are_solved_rightly_or_asked_for(port, data):
    given_sizes = data.draw(st.sets(st.sampled_from(port.rule.sizes)))
    rule = jm.Rule(port.rule.stored, port.rule.model, port.rule.pattern, sizes=given_sizes)
    found = jm.diff(port.model, port.stored, rules=[rule])
    if found:
        assert given_sizes != set(port.rule.sizes)
        assert "the shapes do not tell the size of" in str(found)
    else:
        assert_same_bits(jm.load(port.model, port.stored, rules=[rule], xp=np), port.model)


DAMAGE = {
    "none": lambda key, x: {key: x},
    "narrower": lambda key, x: {key: x.astype(np.int16)},
    "lost": lambda key, x: {},
    "renamed": lambda key, x: {f"x{key}": x},
    "doubled": lambda key, x: {key: x, f"{key}0": x},
    "longer": lambda key, x: {key: np.concatenate([x, x])},
    "deeper": lambda key, x: {key: x[None]},
    "float": lambda key, x: {key: x.astype(np.float32)},
}


@MANY
@given(port=ports(), damage=st.sampled_from(sorted(DAMAGE)), data=st.data())
def test_diff_is_empty_exactly_when_load_accepts(tmp_path_factory, port, damage, data):
    stored, path = dict(port.stored), tmp_path_factory.getbasetemp() / "c.safetensors"
    key = data.draw(st.sampled_from(sorted(stored)))
    stored |= DAMAGE[damage](key, stored.pop(key))
    save_file(stored, path)
    found = jm.diff(port.model, jm.read(path), rules=[port.rule])
    assert bool(found) == (damage not in ("none", "narrower"))
    if found:
        with pytest.raises(jm.MismatchError) as caught:
            jm.load(port.model, path, rules=[port.rule])
        assert sorted(x[:2] for x in caught.value.diff) == sorted(x[:2] for x in found)
    else:
        assert_same_bits(jm.load(port.model, path, rules=[port.rule]), port.model)

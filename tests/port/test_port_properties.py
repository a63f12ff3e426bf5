"""Over random rules, shapes and shardings, with einops and NumPy as the oracles."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from helpers.ports import assert_same_bits, ports, sharded_metas
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import jaxmeta as jm

MANY = settings(max_examples=4 * settings().max_examples)


@contextlib.contextmanager
def any_limits(data):
    """Limits at which these small tensors are cut up as large ones are."""
    limits = {
        "cutting.MAX_BOX_BYTES": [8, 40, 2**22],
        "cutting.LEAST_GAP_BYTES": [1, 12, 2**12],
        "cutting.LEAST_DIRECT_BYTES": [1, 2**16],
        "schedule.MAX_WAVE_BYTES": [1, 64, 2**30],
    }
    with contextlib.ExitStack() as stack:
        for name, choices in limits.items():
            limit = data.draw(st.sampled_from(choices), label=name)
            stack.enter_context(mock.patch(f"jaxmeta._port.moving.{name}", limit))
        yield


@MANY
@given(port=ports(), data=st.data())
def test_load_is_the_port_by_hand_and_save_inverts_it(tmp_path_factory, mesh, port, data):
    source, saved = (tmp_path_factory.getbasetemp() / f"{name}.safetensors" for name in "ab")
    save_file(port.stored, source)
    metas = data.draw(sharded_metas(port.model, mesh))
    with any_limits(data):
        arrays = jm.load(metas, source, rules=[port.rule])
        like = data.draw(st.sampled_from([None, jm.read(source)]))
        jm.save(arrays, saved, rules=[port.rule], like=like, overwrite=True)
    assert_same_bits(arrays, port.model)
    assert jm.describe(arrays) == jm.TreeMeta(metas)
    assert_same_bits(load_file(saved), port.stored)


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
    with any_limits(data):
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

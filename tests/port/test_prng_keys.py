"""The same uint32 give other random numbers under another implementation of PRNG keys."""

import itertools

import jax
import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta import Rule

IMPLS = ["threefry2x32", "rbg", "unsafe_rbg"]


def keys(impl):
    return jax.random.split(jax.random.key(5, impl=impl), 3)


@pytest.fixture(scope="module", params=["memory", "orbax"])
def source(request, tmp_path_factory):
    state = {"rngs": {impl: keys(impl) for impl in IMPLS}}
    if request.param == "memory":
        return state
    folder = tmp_path_factory.mktemp("keys") / "state"
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, state)
    return folder


@pytest.mark.parametrize(("stored", "wanted"), list(itertools.product(IMPLS, IMPLS)))
def test_keys_load_only_into_their_own_implementation(source, stored, wanted):
    options = {"rules": [Rule(f"rngs.{stored}", "k")], "subset": True}
    if stored == wanted:
        assert (jm.load({"k": keys(wanted)}, source, **options)["k"] == keys(stored)).all()
        return
    with pytest.raises(jm.MismatchError, match=f"keys of {wanted}, found keys of {stored}") as e:
        jm.load({"k": keys(wanted)}, source, **options)
    assert list(e.value.diff) == [("k", "dtype", keys(wanted).dtype, keys(stored).dtype)]


def test_keys_still_load_as_their_data(source):
    data = jax.random.key_data(keys("rbg"))
    loaded = jm.load({"rngs": {"rbg": data}}, source, subset=True)
    np.testing.assert_array_equal(loaded["rngs"]["rbg"], data)


def test_one_odd_key_in_a_stack_is_named():
    stored = {"0": keys("rbg")[0], "1": keys("unsafe_rbg")[0], "2": keys("rbg")[0]}
    rules = [Rule("{l}", "k", "d -> l d")]
    found = jm.diff({"k": keys("rbg")}, {"m": stored}, rules=rules, rename={"m": ""})
    assert "found keys of unsafe_rbg in 1 " in str(found)


def test_safetensors_records_no_implementation(tmp_path):
    jm.save({"k": keys("rbg")}, tmp_path, like=jm.describe({"k": keys("unsafe_rbg")}))
    assert (jm.load({"k": keys("rbg")}, tmp_path)["k"] == keys("rbg")).all()
    with pytest.raises(jm.MismatchError, match="may be keys of another impl"):
        jm.load({"k": keys("threefry2x32")}, tmp_path)

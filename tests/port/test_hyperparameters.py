"""`load` warns where a stored Python value replaces one that the model was built with."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmeta as jm

W = np.ones(2, "float32")


def advised_rules(caught):
    (warning,) = caught
    assert warning.filename == __file__
    code = re.search(r"put (.*) first in rules", str(warning.message))[1]
    return eval(f"[{code}]", {"Rule": jm.Rule})


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize(("stored", "own"), [(0.1, 0.3), (0.1, 0.0), (4, 8), (True, False)])
def test_a_changed_field_of_an_equinox_module_warns_and_the_advice_keeps_it(
    tmp_path, is_planned, stored, own
):
    eqx = pytest.importorskip("equinox")

    class Layer(eqx.Module):
        w: jax.Array
        setting: object

    def make(setting, weight):
        return {"layers": [Layer(jnp.full(2, weight, "float32"), setting) for _ in range(6)]}

    jm.save(make(stored, 7), tmp_path)
    model = jm.eval_meta(make, own, 0) if is_planned else make(own, 0)
    message = f"layers/0/setting from the model's {own} to the stored {stored}, and 5 more"
    with pytest.warns(UserWarning, match=message) as caught:
        assert jm.load(model, tmp_path)["layers"][5].setting == stored
    for init in (None, 0):
        kept = jm.load(model, tmp_path, rules=advised_rules(caught), init=init)["layers"][5]
        assert (repr(kept.setting), kept.w.tolist()) == (repr(own), [7, 7])


def test_a_carried_number_warns_and_the_advice_has_its_stored_name():
    plan = jm.eval_meta(lambda: {"rate": 0.3, "w": jnp.ones(2)})
    stored, rules = {"old": {"rate": 0.1, "w": W}}, [jm.Rule("old.{x}", "{x}")]
    with pytest.warns(UserWarning, match="rate from the model's 0.3 to the stored 0.1") as caught:
        assert jm.load(plan, stored, rules=rules)["rate"] == 0.1
    assert jm.load(plan, stored, rules=advised_rules(caught) + rules)["rate"] == 0.3


@pytest.mark.parametrize(
    ("own", "stored"), [(0, 100), (0.0, 2.5), (0.1, 0.1), (0.1, np.float32(0.1)), (math.nan,) * 2]
)
def test_a_count_from_zero_and_an_unchanged_number_give_no_warning(own, stored):
    plan = jm.describe({"x": own, "w": W}, scalars=False)
    assert repr(jm.load(plan, {"x": stored, "w": W})["x"]) == repr(type(own)(stored))


def test_a_count_in_an_equinox_module_and_a_number_in_plain_state_give_no_warning():
    eqx = pytest.importorskip("equinox")

    class State(eqx.Module):
        step: int

    loaded = jm.load({"best": math.inf, "state": State(0)}, {"best": 0.5, "state": State(9)})
    assert (loaded["best"], loaded["state"].step) == (0.5, 9)

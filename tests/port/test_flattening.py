"""How often a port flattens a user's tree."""

import numpy as np
from helpers.flattens import CountingNode

import jaxmeta as jm

ARRAY = np.ones((2, 3), "float32")
RULES = [jm.Rule("value", "value", "a b -> a b")]


def test_load_flattens_the_model_and_the_source_once():
    model, source = CountingNode(jm.describe(ARRAY)), CountingNode(ARRAY)
    assert jm.load(model, source, rules=RULES).value.shape == (2, 3)
    assert (model.total, source.total) == (1, 1)


def test_save_flattens_the_arrays_once(tmp_path):
    arrays = CountingNode(ARRAY)
    jm.save(arrays, tmp_path, rules=RULES)
    assert arrays.total == 1


def test_diff_by_rules_flattens_each_side_once():
    model, source = CountingNode(jm.describe(ARRAY)), CountingNode(ARRAY)
    assert not jm.diff(model, source, rules=RULES)
    assert (model.total, source.total) == (1, 1)

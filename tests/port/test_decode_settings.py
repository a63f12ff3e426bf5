"""Configs that the formats' own tools write, and that a strict reading would refuse."""

import numpy as np
from helpers.packing import write_model

import jaxmeta as jm


def assert_decodes(folder, weights):
    for name, array in jm.load(weights, folder, decode=True).items():
        np.testing.assert_array_equal(array, weights[name])


def test_what_an_mlx_layer_leaves_out_is_mlxs_default(tmp_path):
    def override(_, config):
        config["quantization"] |= {"bits": 8, "h.0": {"group_size": 32}}

    assert_decodes(tmp_path, write_model(tmp_path, "mlx 4 of experts", layers=1, edit=override))


def test_awqs_zeros_count_even_where_the_config_says_that_it_has_none(tmp_path):
    def as_autoround(_, config):
        config["quantization_config"] |= {"zero_point": False, "sym": True}

    assert_decodes(tmp_path, write_model(tmp_path, "awq", edit=as_autoround))

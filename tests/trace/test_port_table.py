"""`compare` passes right ports however they are arranged, and places each mistake."""

import functools

import numpy as np
import pytest
from helpers.proving import convnet, decoder, encoder
from helpers.proving.table import MISTAKES, RIGHT, Port

import jaxmeta as jm

MODELS = {"decoder": decoder, "encoder": encoder, "convnet": convnet}


@functools.cache
def torch_recording(model):
    import torch
    from helpers.proving.torch_models import original_of

    return jm.record(original_of(model), torch.from_numpy(model.INPUT))


@functools.cache
def jax_recording(model):
    return jm.record(*Port(model).build())


def output_of(port):
    forward, *arguments = port.build()
    return np.asarray(forward(*arguments))


def error_of(port):
    """The relative error of its output against the plain port's, without the library's help."""
    expected, found = output_of(Port(port.model)), output_of(port)
    if found.shape != expected.shape:
        found = np.moveaxis(found, -1, 0)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def layer_blamed(diff, recorded):
    name = diff[0].path.split(" ", 1)[1]
    uses = [key for key in recorded if key.endswith(f" {name}")]
    return name if diff[0].path == uses[0] else f"{name} again"


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_plain_port_gives_what_pytorch_does(torch, model):
    from helpers.proving.torch_models import original_of

    with torch.no_grad():
        expected = original_of(model)(torch.from_numpy(model.INPUT)).numpy()
    np.testing.assert_allclose(output_of(Port(model)), expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_recording_of_jax_has_the_products_and_the_output(model):
    steps = [int(key.split()[0]) for key in jax_recording(model)]
    assert steps == list(range(len(model.STEPS)))


@pytest.mark.parametrize("port", RIGHT.values(), ids=RIGHT)
def test_a_right_port_agrees_with_pytorch(torch, port):
    diff = jm.compare(torch_recording(port.model), *port.build())
    assert not diff, diff


@pytest.mark.parametrize("port", RIGHT.values(), ids=RIGHT)
def test_a_right_port_agrees_with_the_plain_one(port):
    assert error_of(port) < 3e-6
    diff = jm.compare(jax_recording(port.model), *port.build())
    assert not diff, diff


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_blamed_on_its_layer_in_pytorch(torch, mistake):
    recorded = torch_recording(mistake.port.model)
    diff = jm.compare(recorded, *mistake.port.build())
    assert diff
    assert layer_blamed(diff, recorded) in mistake.layer.split(" or "), diff


@pytest.mark.parametrize("name", [name for name in MISTAKES if MISTAKES[name].product])
def test_a_mistake_is_blamed_on_its_product_in_the_plain_port(name):
    port = MISTAKES[name].port
    diff = jm.compare(jax_recording(port.model), *port.build())
    assert diff
    step = int(diff[0].path.split()[0])
    assert port.model.STEPS[step] == MISTAKES[name].product, diff


def test_a_factor_that_may_be_meant_is_reported_with_the_next_step_that_departs():
    port = Port(decoder, folds_scale=True, is_causal=False)
    keys = dict(zip(decoder.STEPS, jax_recording(decoder), strict=True))
    diff = jm.compare(jax_recording(decoder), *port.build())
    assert diff[0].path == keys["0.q"]
    assert f"times 0.5.\nIf that is meant, the port departs at {keys['0.mix']}." in str(diff)

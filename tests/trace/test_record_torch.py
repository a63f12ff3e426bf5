"""`record` on PyTorch's modules."""

import collections
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmeta as jm
from jaxmeta._trace.proving import recording


def names(steps):
    return [key.split(" ", 1)[1] for key in steps]


def hooks_in(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.fixture
def model(torch):
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 2)).eval()


def test_layers_with_parameters_are_copied_before_they_change_in_place(torch, model):
    x = torch.randn(3, 4)
    steps = jm.record(model, x)
    assert names(steps) == ["0:input", "0:output", "2:input", "2:output", "output"]
    hidden = model[0](x).detach().numpy()
    assert (hidden < 0).any()
    np.testing.assert_array_equal(steps["0001 0:output"], hidden)
    np.testing.assert_array_equal(steps["0002 2:input"], np.maximum(hidden, 0))
    assert steps["0003 2:output"] is steps["0004 output"]
    assert hooks_in(model) == 0


def test_keywords_and_nested_outputs(torch):
    Both = collections.namedtuple("Both", "first second")
    Result = dataclasses.make_dataclass("Result", ["pair", "more"])

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, x, *, shift, mode):
            x += shift
            return Result(Both(x * self.gain, None), {"all": [x, mode]})

    x = torch.ones(2)
    steps = jm.record(Layer().eval(), x, shift=torch.ones(2), mode="a")
    assert names(steps) == [
        "Layer:input.0",
        "Layer:input.shift",
        "Layer:output.pair.first",
        "Layer:output.more.all.0",
        "output.pair.first",
        "output.more.all.0",
    ]
    assert [array[0] for array in steps.values()] == [1, 1, 4, 2, 4, 2]
    assert x.tolist() == [1, 1]


def test_no_hook_stays_after_an_error(torch, model, monkeypatch):
    with pytest.raises(RuntimeError, match="shapes"):
        jm.record(model, torch.ones(3, 5))
    monkeypatch.setattr(recording, "MAX_BYTES", 100)
    with pytest.raises(jm.MetaError, match="'0:output'; use a smaller input"):
        jm.record(model, torch.ones(3, 4))
    assert hooks_in(model) == 0
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()


def test_training_mode_gets_a_warning_and_moves_no_statistics(torch):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4)).eval()
    model[0].train()
    with pytest.warns(UserWarning, match=r"training mode.*\.eval\(\)") as caught:
        jm.record(model, torch.randn(3, 4))
    assert caught[0].filename == __file__
    assert not model[0].running_mean.any()
    assert model[0].num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_methods_and_wrapped_layers(torch, model):
    x = torch.ones(3, 4)
    expected = names(jm.record(model, x))
    assert names(jm.record(model.forward, x)) == expected
    compiled = jm.record(torch.compile(model, backend="eager").eval(), x)
    assert [name.removeprefix("_orig_mod.") for name in names(compiled)] == expected
    with pytest.raises(jm.MetaError, match="TorchScript"):
        jm.record(torch.jit.trace(model, x), x)
    torch.nn.utils.parametrizations.weight_norm(model[0])
    assert names(jm.record(model.eval(), x)) == expected


def test_fused_attention_does_not_go_around_the_layers(torch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).eval()
    padding = torch.tensor([[False, False, True]])
    steps = jm.record(encoder, torch.randn(1, 3, 8), src_key_padding_mask=padding)
    assert "layers.0.linear1:output" in names(steps)


def test_bfloat16_is_kept_and_sets_the_tolerance(torch, model):
    x = torch.randn(3, 4)
    first, bias, second, last = (p.detach().numpy().copy() for p in model.parameters())
    steps = jm.record(model.bfloat16(), x.bfloat16())
    assert {array.dtype.name for array in steps.values()} == {"bfloat16"}
    assert not jm.compare(
        steps, lambda x: jnp.maximum(x @ first.T + bias[None], 0) @ second.T + last[None], x
    )


def test_the_sides_are_not_confused(torch, model):
    x = torch.ones(3, 4)
    with pytest.raises(TypeError, match="pass the module itself"):
        jm.record(lambda x: model(x), x)
    with pytest.raises(TypeError, match="must be a JAX callable"):
        jm.compare(jm.record(model, x), model, x)


RECORDING = """
import sys, torch, jaxmeta as jm
layer = torch.nn.Linear(2, 2, bias=False).eval()
torch.nn.init.ones_(layer.weight)
jm.save(jm.record(layer, torch.ones(1, 2)), sys.argv[1])
"""
COMPARING = """
import sys, numpy as np, jaxmeta as jm
ones = np.ones((2, 2), "float32")
print(len(jm.compare(sys.argv[1], lambda x: x @ ones, ones[:1])), "torch" in sys.modules)
"""


def test_a_recording_needs_no_backend_and_its_use_no_torch(torch, run_python, tmp_path):
    run_python("-c", RECORDING, tmp_path / "steps", JAX_PLATFORMS="absent")
    assert run_python("-c", COMPARING, tmp_path / "steps").split() == ["0", "False"]

import re

import numpy as np
import pytest
from helpers.paths import ROOT
from safetensors.numpy import save_file

EXAMPLES = ROOT / "examples"


def test_the_language_model_learns_with_a_trace_for_each_bucket_and_resumes(run_python, tmp_path):
    pytest.importorskip("optax")
    pytest.importorskip("orbax.checkpoint")
    # One line is longer than the context, and the number of lines leaves a short last batch.
    lines = ["the quick brown fox.\n", "the quick brown fox jumps over the dog.\n"] * 25
    (tmp_path / "text.txt").write_text("".join(lines) + "\n" + "the quick brown fox. " * 3)

    def train(steps, devices):
        arguments = [tmp_path / "text.txt", "--steps", steps, "--checkpoints", tmp_path / "saved"]
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        output = run_python(EXAMPLES / "train_lm.py", *arguments, **settings)
        assert f"mesh(data={devices})" in output
        assert "traces of the step: 2\n" in output
        assert "quick brown" in output
        return map(float, re.search(r"loss (\S+) -> (\S+);", output).groups())

    first, last = train(40, devices=1)
    resumed, _ = train(48, devices=4)
    assert max(last, resumed) < first / 4


def test_a_70b_model_is_budgeted_without_allocating(run_python):
    pytest.importorskip("optax")
    output = run_python(EXAMPLES / "plan_memory.py", JAX_PLATFORMS="cpu")
    assert "70,553,706,496 parameters" in output
    # Each weight but the embedding's takes 2, and attention 4 * 80 * 8192 * 8192 more.
    assert "forward: 160 GFLOPs a token\ntraining: 481 GFLOPs a token" in output
    assert "device: 4.35 GiB on a chip, 0.00 GiB" in output
    assert "pinned_host: 2.30 GiB on a chip, 2.05 GiB" in output
    assert "arrays allocated: 0\n" in output
    (state,) = re.findall(r"(\S+) GiB of state", output)
    arguments = re.search(r"^arguments +(\S+) GiB", output, re.MULTILINE)[1]
    assert float(arguments) == pytest.approx(float(state), abs=0.06)
    before, after = map(float, re.search(r"from (\S+) GiB to (\S+) GiB", output).groups())
    assert before > 4 * after
    assert "It does not fit" in output
    assert int(re.search(r"batch=(\d+) fits", output)[1]) > 16


def test_a_users_weights_are_quantized(run_python, tmp_path):
    weights = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
    save_file({"w": weights, "bias": weights[0]}, tmp_path / "model.safetensors")
    output = run_python(EXAMPLES / "quantize_weights.py", tmp_path / "model.safetensors")
    (bytes8, error8), (bytes4, error4) = re.findall(r"int\d.* ([\d,]+) B .* (\S+)%", output)
    assert (bytes8, bytes4) == (f"{8192 + 4 * 128:,}", f"{4096 + 4 * 256:,}")
    assert 0 < float(error8) < 1 < float(error4) < 12


def test_a_model_is_inspected_and_its_outputs_checked(run_python, tmp_path):
    onnx = pytest.importorskip("onnx.parser")
    pytest.importorskip("onnxruntime")
    pytest.importorskip("flax")
    text = """<ir_version: 10, opset_import: ["": 21]>
    g (int64[rows, length] ids) => (float[rows, length] y) { y = Cast <to = 1> (ids) }"""
    (tmp_path / "model.onnx").write_bytes(onnx.parse_model(text).SerializeToString())
    output = run_python(EXAMPLES / "inspect_model.py", tmp_path / "model.onnx")
    assert "Classifier/conv/*" in output
    assert "outputs match, with {'length': 3, 'rows': 2}" in output


def test_a_replay_buffer_is_filled_and_sampled(run_python):
    pytest.importorskip("gymnasium")
    output = run_python(EXAMPLES / "replay_buffer.py", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert "a batch of 32 has a mean reward of -" in output
    assert "action  values  expected values from -2.0 to 2.0" in output

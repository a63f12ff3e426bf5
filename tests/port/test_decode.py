"""`decode=True` gives each weight's right values, however it is asked for."""

import json

import numpy as np
import pytest
from helpers.packing import COLUMNS, PACKERS, ROWS, write_model
from helpers.ports import assert_same_bits, sharded_metas
from helpers.processes import run_in_two_processes
from helpers.thresholds import any_thresholds
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import jaxmeta as jm
from jaxmeta._files import raw
from jaxmeta._files.encodings import registry
from jaxmeta._files.encodings.encoding import Decoded, Encoding, Naming
from jaxmeta._files.reading import whole_source
from jaxmeta._files.source import ReadOptions

FEW = settings(max_examples=max(settings().max_examples // 8, 2))


@pytest.fixture(scope="module", params=PACKERS)
def model(request, tmp_path_factory):
    """A folder in which each tensor has a shard of its own, and its weights."""
    folder = tmp_path_factory.mktemp("quantized")
    return folder, write_model(folder, request.param, max_file_bytes=1)


def test_read_describes_what_load_gives(model):
    folder, weights = model
    metas = jm.read(folder, decode=True)
    assert not jm.diff(weights, metas)
    assert not jm.diff(weights, metas, rules=[jm.Rule("{*p}", "{*p}")])
    assert_same_bits(jm.load(weights, folder, decode=True, xp=np), weights)


@given(data=st.data())
def test_any_box_has_the_weights_values(model, data):
    folder, weights = model
    key, weight = next(iter(weights.items()))
    source = whole_source(folder, ReadOptions(), decode=True)
    (tensor,) = (tensor for tensor in source.tensors if tensor.key == key)
    box = []
    for size in weight.shape:
        start = data.draw(st.integers(0, size - 1))
        box.append((start, data.draw(st.integers(start + 1, size))))
    expected = weight[tuple(slice(*ends) for ends in box)]
    values = np.full(expected.shape, np.nan, "float32")
    with any_thresholds(data), tensor.open() as read:
        read(tuple(box), values)
    assert_same_bits({key: values}, {key: expected})


@FEW
@given(data=st.data())
def test_layers_are_stacked_transposed_sharded_and_rounded_once(model, auto_mesh, data):
    folder, weights = model
    first, second, _ = weights
    rules = [jm.Rule(first.replace("0", "{l}"), "w", "... o i -> l ... i o")]
    stacked = np.stack([weights[first], weights[second]]).swapaxes(-1, -2)
    expected = {"w": stacked.astype(data.draw(st.sampled_from(["bfloat16", "float16"])))}
    metas = data.draw(sharded_metas(expected, auto_mesh))
    with any_thresholds(data, least_box_bytes=1000):
        arrays = jm.load(metas, folder, rules=rules, decode=True, subset=True)
    assert_same_bits(arrays, expected)


def test_a_store_gives_what_a_disk_does(model):
    folder, weights = model
    store = pytest.importorskip("fsspec").filesystem("memory")
    store.put(str(folder), "/quantized", recursive=True)
    try:
        assert_same_bits(jm.load(weights, "memory://quantized", decode=True), weights)
    finally:
        store.rm("/quantized", recursive=True)


def test_two_processes_each_decode_their_own_part(tmp_path):
    for format in ("fp8 blocks", "gpt-oss", "gptq 4", "awq", "nf4 nested", "weight norm 2"):
        weights = write_model(tmp_path / format, format, layers=1)
        np.savez(tmp_path / format / "expected.npz", **weights)
    assert run_in_two_processes("two_processes_decoding.py", tmp_path) == [("done\n", 0)] * 2


@pytest.mark.parametrize("format", ["fp8 blocks", "gpt-oss", "compressed int4", "nf4", "mlx 3"])
def test_a_few_rows_are_read_and_decoded_by_themselves(tmp_path, monkeypatch, format):
    key, weight = next(iter(write_model(tmp_path, format, layers=1).items()))
    lengths, read = [], raw.read_exactly
    monkeypatch.setattr(raw, "read_exactly", lambda *x: (lengths.append(x[2].nbytes), read(*x)))
    monkeypatch.setattr("jaxmeta._port.moving.cutting.LEAST_GAP_BYTES", 1)
    rows = {"w": weight[..., :3, :]}
    rules = [jm.Rule(key, "w", "... (o + _) i -> ... o i")]
    assert_same_bits(jm.load(rows, tmp_path, rules=rules, decode=True, subset=True), rows)
    assert sum(lengths) < jm.read(tmp_path).nbytes / 5


@pytest.mark.parametrize(
    ("stated", "dtype"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"torch_dtype": "torch.float16"}, "float16"),
        ({"dtype": None, "text_config": {"dtype": "float16"}}, "float16"),
        ({"dtype": "float8_e4m3fn"}, "float32"),
    ],
)
def test_the_configs_dtype_is_shown_and_rounds_no_wider_model(tmp_path, stated, dtype):
    weights = write_model(tmp_path, "gptq 4", edit=lambda _, config: config.update(stated))
    key = "h.0.weight"
    assert jm.read(tmp_path, decode=True)["h/0/weight"].dtype == jm.as_dtype(dtype)
    model = {key: jm.TensorMeta(None, None), "h.1.weight": weights["h.1.weight"]}
    expected = {key: weights[key].astype(dtype), "h.1.weight": weights["h.1.weight"]}
    assert_same_bits(jm.load(model, tmp_path, decode=True, subset=True), expected)


def test_a_weight_that_overflows_the_models_dtype_is_refused(tmp_path):
    def enlarge(tensors, _):
        tensors["h.0.weight_scale_inv"] *= 1e5

    weights = write_model(tmp_path, "fp8 blocks", edit=enlarge)
    with pytest.raises(jm.MetaError, match="h.0.weight: the value .* is beyond float16"):
        jm.load(jm.describe(weights).cast_floats("float16"), tmp_path, decode=True)


def test_a_nan_code_and_a_nan_scale_give_nan(tmp_path):
    def spoil(tensors, _):
        tensors["h.0.weight"][0, 0] = np.nan
        tensors["h.0.scale"][-1, -1] = 255

    weights = write_model(tmp_path, "fp8 blocks of e8m0", layers=1, edit=spoil)
    weights["h.0.weight"][0, 0] = weights["h.0.weight"][-16:, -32:] = np.nan
    np.testing.assert_equal(jm.load(weights, tmp_path, decode=True, xp=np), weights)


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq 4", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}),
    ],
)
def test_older_tools_keep_their_settings_in_a_file_of_their_own(tmp_path, format, file, settings):
    weights = write_model(tmp_path, format, edit=lambda _, config: config.clear())
    (tmp_path / file).write_text(json.dumps(settings), encoding="utf-8-sig")
    assert_same_bits(jm.load(weights, tmp_path, decode=True), weights)


def test_a_layer_may_have_settings_of_its_own(tmp_path):
    def override(_, config):
        dynamic = {"-:.*": {}, r"+:h\.\d": {"bits": 8}, "h": {"bits": 2}}
        config["quantization_config"] |= {"bits": 4, "dynamic": dynamic}

    weights = write_model(tmp_path, "gptq 8", edit=override)
    assert_same_bits(jm.load(weights, tmp_path, decode=True), weights)


def test_a_quantized_cache_leaves_no_scales_behind(tmp_path):
    def add_cache(tensors, config):
        tensors["h.0.attention.k_scale"] = np.float32([1])
        config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8}

    weights = write_model(tmp_path, "compressed int8", edit=add_cache)
    assert not jm.diff(weights, jm.read(tmp_path, decode=True))


def test_a_plain_checkpoint_is_decoded_to_itself(tmp_path):
    look_alikes = {"time_mix_g": np.ones((1, 1, 4)), "time_mix_v": np.ones((1, 1, 4))}
    look_alikes |= {"norm.scale": np.ones(4), "norm.weight": np.ones(4)}
    jm.save(look_alikes, tmp_path)
    assert jm.read(tmp_path, decode=True) == jm.read(tmp_path)


def test_weight_norm_is_decoded_from_arrays_too():
    packed = PACKERS["weight norm 0"](np.random.default_rng(0))
    expected = {"weight": packed.weight}
    assert_same_bits(jm.load(expected, packed.parts, decode=True), expected)


def test_an_encoding_is_one_file_and_one_entry(tmp_path, monkeypatch):
    def decode(weight, settings):
        def formula(parts, box, out):
            out[...] = parts["codes"].read(box) * parts["step"].read_all() + settings.size("base")

        return Decoded(weight.shape("codes"), formula)

    steps = Encoding("steps", (Naming("steps", "codes", ("int8",), "step"),), decode)
    monkeypatch.setattr(registry, "ENCODINGS", [*registry.ENCODINGS, steps])
    jm.save({"fc.codes": np.int8([1, 2]), "fc.step": np.float32(0.5)}, tmp_path)
    config = {"quantization_config": {"quant_method": "steps", "base": 10}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = {"fc": {"weight": jm.TensorMeta((2,), "float32")}}
    assert jm.load(model, tmp_path, decode=True)["fc"]["weight"].tolist() == [10.5, 11]
    with pytest.raises(jm.MismatchError, match="stored in steps; with decode=True"):
        jm.load(model, tmp_path)


def test_fp8_stays_quantized_in_memory(tmp_path):
    weights = write_model(tmp_path, "fp8 blocks", layers=1)
    scales = jm.QuantParams(jm.TensorMeta((2, 3), "float32"), block_size=(32, 40))
    model = jm.Quantized(jm.TensorMeta((ROWS, COLUMNS), "float8_e4m3fn", quant=scales))
    rules = [jm.Rule("h.0.weight", "values"), jm.Rule("h.0.weight_scale_inv", "scale")]
    loaded = jm.load(model, tmp_path, rules=rules, subset=True)
    np.testing.assert_array_equal(loaded.dequantize(), weights["h.0.weight"])


def test_third_party_files_decode_as_their_makers_do(third_party):
    folders = sorted(third_party[0].parent.glob("checkpoints/quantized/*.expected"))
    assert folders
    for folder in folders:
        expected = load_file(folder / "expected.safetensors")
        for key, weight in expected.items():
            if weight.ndim == 3:  # transformers transposes gpt-oss's experts.
                expected[key] = weight.swapaxes(1, 2)
            if folder.name.startswith("ct-"):  # Its decoder rounds so.
                expected[key] = weight.astype("bfloat16")
        loaded = jm.load(expected, folder.with_suffix(""), decode=True, xp=np)
        np.testing.assert_equal(loaded, expected, err_msg=folder.name)

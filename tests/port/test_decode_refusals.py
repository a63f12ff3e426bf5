"""An encoded weight never passes for a plain one, and what cannot be decoded is refused by name."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from helpers.packing import PACKERS, write_model
from helpers.ports import assert_same_bits

import jaxmeta as jm
from jaxmeta.__main__ import main

SAME_NAMES = [jm.Rule("{*p}", "{*p}")]
FP8 = np.ones((2, 2), ml_dtypes.float8_e4m3fn)
LABELS = {
    "fp8": "FP8",
    "gpt-oss": "MXFP4",
    "compressed": "compressed-tensors",
    "gptq": "GPTQ",
    "awq": "AWQ",
    "nf4": "bitsandbytes",
    "bitsandbytes": "bitsandbytes",
    "mlx": "MLX",
    "weight": "weight norm",
}


@pytest.mark.parametrize("format", PACKERS)
def test_without_decode_the_error_names_the_format_and_leaves_nothing_out(tmp_path, format, capsys):
    weights, label = write_model(tmp_path, format), LABELS[format.split()[0]]
    for subset in (False, True):
        with pytest.raises(jm.MismatchError, match=f"{label}.*decode=True") as caught:
            jm.load(weights, tmp_path, subset=subset)
        assert "leaves it out" not in str(caught.value)
        verdict = jm.diff(weights, jm.read(tmp_path), rules=SAME_NAMES, subset=subset)
        assert sorted(x[:2] for x in verdict) == sorted(x[:2] for x in caught.value.diff)
        assert "decode=True" in str(verdict)

    assert main(["show", str(tmp_path)]) == 0
    counted = "their parts" if label == "weight norm" else "packed words"
    assert re.search(f"2 of the weights .*{label}.* counts {counted}", capsys.readouterr().out)
    assert main(["show", str(tmp_path), "--decode"]) == 0
    assert capsys.readouterr().out == f"{jm.summary(jm.read(tmp_path, decode=True))}\n"


@pytest.mark.parametrize("format", PACKERS)
def test_the_stored_tensors_load_as_they_are(tmp_path, format):
    write_model(tmp_path, format)
    stored = jm.read(tmp_path)
    assert not jm.diff(stored, jm.load(stored, tmp_path, xp=np))


@pytest.mark.parametrize(
    "scale", ["weight_scale_inv", "weight_scale", "scale", "scale_weight", "qscale_weight"]
)
@pytest.mark.parametrize(
    ("dtype", "options"), [("bfloat16", {}), ("float8_e5m2", {}), ("float8_e4m3fn", {"scale": 2})]
)
def test_values_are_not_converted_while_their_scale_goes_unread(scale, dtype, options):
    stored = {"fc": {"weight": FP8, scale: np.float32(0.5)}}
    model = {"w": jm.TensorMeta((2, 2), dtype)}
    rules = [jm.Rule("fc.weight", "w", **options)]
    for lift in ({"subset": True, "rules": rules}, {"rules": [*rules, jm.Rule("*scale*", None)]}):
        with pytest.raises(jm.MismatchError, match=f"w  quant .* wrong without fc/{scale} "):
            jm.load(model, stored, **lift)
        assert jm.load(model, stored, decode=False, **lift)["w"].dtype == jm.as_dtype(dtype)
    with_scale = {**model, "fc": {scale: jm.TensorMeta((), "float32")}}
    assert jm.load(with_scale, stored, rules=rules)["fc"][scale] == 0.5
    assert jm.load({"fc": {"weight": FP8}}, stored, subset=True)["fc"]["weight"].dtype == FP8.dtype


def test_a_shard_is_not_converted_while_its_scale_lies_in_another(tmp_path):
    weights = write_model(tmp_path, "fp8 blocks", layers=1, max_file_bytes=1)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shard = tmp_path / index["weight_map"]["h.0.weight"]
    model = {"h.0.weight": weights["h.0.weight"]}
    for metas, source in ((model, shard), ({"text": model}, {"text": shard})):
        with pytest.raises(jm.MismatchError, match="says fp8, .* no scale for .*decode=True"):
            jm.load(metas, source, subset=True)
    assert_same_bits(jm.load(model, tmp_path, subset=True, decode=True), model)

    assert jm.load(jm.read(shard), shard)["h"][0]["weight"].dtype == FP8.dtype
    as_stored = jm.load(model, shard, decode=False)
    (tmp_path / "config.json").write_text("{}")
    assert_same_bits(jm.load(model, shard), as_stored)


def test_a_model_may_take_a_scale_of_an_unknown_name(tmp_path):
    jm.save({"fc.weight": FP8, "fc.scaler": np.float32(2)}, tmp_path)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "new"}}')
    model = {"weight": jm.TensorMeta((2, 2), "float32")}
    with pytest.raises(jm.MismatchError, match="says new, .* no scale for fc.weight"):
        jm.load({"fc": model}, tmp_path, subset=True)
    model["scaler"] = jm.TensorMeta((), "float32")
    assert jm.load({"fc": model}, tmp_path)["fc"]["scaler"] == 2


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_check_warns_that_a_cast_applies_no_scale(dtype):
    with pytest.raises(jm.MismatchError, match="unless it is quantized"):
        jm.check(jm.TensorMeta((2,), "bfloat16"), np.ones(2, jm.as_dtype(dtype)))


def test_the_command_line_names_decode_where_packed_words_differ(tmp_path, capsys):
    jm.save(write_model(tmp_path / "packed", "gptq 4"), tmp_path / "plain")
    assert main(["diff", str(tmp_path / "plain"), str(tmp_path / "packed")]) == 1
    assert re.search("packed, 2 of the weights .*GPTQ.*--decode", capsys.readouterr().err)


def test_a_zero_point_must_be_read_too(tmp_path):
    write_model(tmp_path, "compressed int8", layers=1)
    model = {"h.0.weight": jm.TensorMeta(None, "int32")}
    model["h.0.weight_scale"] = jm.TensorMeta(None, None)
    with pytest.raises(jm.MismatchError, match="wrong without h.0.weight_zero_point"):
        jm.load(model, tmp_path, subset=True)


@pytest.mark.parametrize("format", ["weight norm 0", "weight norm 2"])
def test_weight_norms_v_is_not_taken_for_the_weight(tmp_path, format):
    weights = write_model(tmp_path, format, layers=1)
    g, v = PACKERS[format](np.random.default_rng(0)).parts
    options = {"rules": [jm.Rule(f"h.0.{v}", "h.0.weight")], "subset": True}
    with pytest.raises(jm.MismatchError, match=f"weight norm, and would be wrong without h.0.{g}"):
        jm.load(weights, tmp_path, **options)
    assert jm.load(weights, tmp_path, decode=False, **options)["h.0.weight"].max() == 8


@pytest.mark.parametrize("name", ["weight", "weight_hh_l0", "in_proj_weight"])
def test_weight_norm_may_parametrize_a_weight_of_any_name(name):
    parts = {"original0": np.float32([[10]]), "original1": np.float32([[3, 4]])}
    stored = {"layer": {"parametrizations": {name: parts}}}
    model = {"layer": {name: jm.TensorMeta((1, 2), "float32")}}
    assert jm.load(model, stored, decode=True)["layer"][name].tolist() == [[6, 8]]
    rules = [jm.Rule("layer.parametrizations.{w}.original1", "layer/{w}")]
    with pytest.raises(jm.MismatchError, match="would be wrong without .*original0"):
        jm.load(model, stored, rules=rules, subset=True)


def test_saving_like_a_quantized_checkpoint_advises_what_works(tmp_path):
    weights = write_model(tmp_path / "base", "fp8 blocks")
    with pytest.raises(jm.MismatchError, match="read like with decode=True") as caught:
        jm.save(weights, tmp_path / "tuned", like=jm.read(tmp_path / "base"))
    assert "leaves it out" not in str(caught.value)
    jm.save(weights, tmp_path / "tuned", like=jm.read(tmp_path / "base", decode=True))
    assert_same_bits(jm.load(weights, tmp_path / "tuned"), weights)
    compared = ["diff", str(tmp_path / "base"), str(tmp_path / "tuned"), "--values"]
    assert [main(compared), main([*compared, "--decode"])] == [1, 0]


def setting(**changes):
    def edit(_, config):
        next(iter(config.values())).update(changes)

    return edit


def tensor(name, change):
    def edit(tensors, _):
        changed = change(tensors.pop(f"h.0.{name}", None))
        if changed is not None:
            tensors[f"h.0.{name}"] = changed

    return edit


def no_config(_, config):
    config.clear()


@pytest.mark.parametrize(
    ("format", "edit", "cause"),
    [
        ("fp8 blocks", setting(quant_method="hqq"), "quant_method is 'hqq', and jaxmeta decodes"),
        ("fp8 blocks", setting(quant_method=None), "has no quant_method"),
        ("fp8 blocks", setting(quant_method="awq", bits=4), "awq, does not explain"),
        ("fp8 blocks", no_config, "stored as FP8, and decoding it needs the quantization_config"),
        ("fp8 blocks", setting(weight_block_size=None), r"has the shape \[2,3\].* call for \[48,1"),
        ("fp8 blocks", setting(weight_block_size=[16, 16]), r"call for \[3,6\]"),
        ("fp8 blocks", setting(weight_block_size=[0, 40]), "weight_block_size = .* two positive"),
        ("fp8 blocks", setting(expert_dtype="fp4"), "expert_dtype = 'fp4'"),
        ("fp8 blocks", tensor("weight_scale_inv", lambda _: None), "'h.0.weight' .* lacks the sc"),
        ("fp8 blocks", tensor("weight_zero_point", lambda _: FP8), "zero_point' belongs to a qua"),
        ("fp8 blocks of e8m0", setting(scale_fmt="float"), "'h.0.scale' is uint8"),
        ("gpt-oss", tensor("down_proj_scales", lambda x: x[:2]), r"has the shape \[2,48,3\]"),
        ("gpt-oss", tensor("down_proj_scales", lambda _: None), "down_proj_blocks' .* lacks"),
        ("gptq 4", setting(bits=3), "bits = 3; jaxmeta reads only 2 or 4 or 8"),
        ("gptq 4", setting(bits=8), "has the shape"),
        ("gptq 4", setting(checkpoint_format="marlin"), "checkpoint_format = 'marlin'"),
        ("gptq 4", setting(rotation="hadamard"), "rotation = 'hadamard'"),
        ("gptq 4", setting(dynamic={"+:(": {}}), "bad pattern"),
        ("gptq 4", tensor("g_idx", lambda _: None), "'h.0.g_idx' is missing"),
        ("gptq 4", tensor("g_idx", lambda x: x - 1), "names a group that has no scales"),
        ("gptq 4", tensor("qzeros", lambda _: None), "'h.0.qzeros' is missing"),
        ("gptq 4", tensor("weight", lambda _: np.ones(2)), "both plainly and encoded"),
        ("gptq 4", setting(quant_method="awq"), "has the shape"),
        ("awq", setting(quant_method="gptq"), "stored as AWQ .* gptq, does not explain"),
        ("awq", tensor("act.scales", lambda _: np.ones(2)), "act.scales' divides an activation"),
        ("awq", setting(version="gemv"), "version = 'gemv'"),
        ("awq", setting(rotation="hadamard"), "rotation = 'hadamard'"),
        ("compressed int4", setting(format="marlin-24"), "format = 'marlin-24'"),
        ("compressed int4", setting(transform_config={"u": 1}), "transform_config"),
        ("compressed int4", setting(sparsity_config={"format": "sparse"}), "format = 'sparse'"),
        ("compressed int4", tensor("weight_shape", lambda x: x * 2), "has the shape"),
        ("compressed int8", tensor("weight_zero_point", lambda _: None), "zero_point' is missing"),
        ("compressed nvfp4", tensor("weight_global_scale", lambda _: None), "scale' is missing"),
        ("nf4", tensor("weight.quant_state.bitsandbytes__nf4", lambda x: x[1:]), "bad JSON"),
        ("nf4", tensor("weight.quant_state.bitsandbytes__nf4", lambda x: x.repeat(999)), "is over"),
        ("nf4 nested", tensor("weight.nested_absmax", lambda _: None), "absmax' is missing"),
        ("bitsandbytes int8", tensor("weight_format", lambda x: x + 1), "weight_format"),
        ("mlx 3", setting(mode="mxfp4"), "mode = 'mxfp4'"),
        ("mlx 3", setting(bits=4), "has the shape"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(tmp_path, format, edit, cause):
    weights = write_model(tmp_path, format, edit=edit)
    with pytest.raises(jm.ReadError, match=f"^cannot read {re.escape(str(tmp_path))}: .*{cause}"):
        jm.load(weights, tmp_path, decode=True)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"quantization_config": 3}'])
def test_a_bad_config_is_named_and_hides_no_other_message(tmp_path, text):
    weights = write_model(tmp_path, "fp8 blocks")
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(jm.ReadError, match="config.json"):
        jm.read(tmp_path, decode=True)
    with pytest.raises(jm.MismatchError, match="stored in FP8"):
        jm.load(weights, tmp_path)


def test_decode_is_a_bool(tmp_path):
    with pytest.raises(TypeError, match="decode is"):
        jm.read(tmp_path, decode="fp8")
    with pytest.raises(TypeError, match="decode is"):
        jm.load({}, tmp_path, decode=1)

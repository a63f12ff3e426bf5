"""Small adapters that are written here, against their sums in float64."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from helpers.meshes import MESHES, make_mesh
from helpers.packing import COLUMNS, ROWS, write_model
from helpers.thresholds import any_thresholds
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmeta as jm

PREFIX = "base_model.model."
RANK, ALPHA = 3, 5
LAYERS = ("h.0", "h.1")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def write_adapter(folder, tensors, **options):
    named = {PREFIX + name: tensor for name, tensor in tensors.items()}
    jm.save(named, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, **options}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def factors(module, outputs=ROWS, inputs=COLUMNS, *, rank=RANK, is_dora=False, seed=0):
    tensors = {
        f"{module}.lora_A.weight": normal(rank, inputs, seed=seed),
        f"{module}.lora_B.weight": normal(outputs, rank, seed=seed),
    }
    if is_dora:
        tensors[f"{module}.lora_magnitude_vector"] = normal(outputs, seed=seed)
    return tensors


def merged(weight, tensors, module, scaling=ALPHA / RANK):
    """`weight` is [out, in]."""
    a, b = (np.float64(tensors[f"{module}.lora_{name}.weight"]) for name in "AB")
    total = np.float64(weight) + scaling * b @ a
    if f"{module}.lora_magnitude_vector" in tensors:
        total *= (tensors[f"{module}.lora_magnitude_vector"] / np.linalg.norm(total, axis=1))[
            :, None
        ]
    return total


def write_floats(folder, weights):
    jm.save(weights, folder)
    return folder


def loaded(base, **options):
    metas = {meta.name: meta for _, meta in jm.read(base, **options).items()}
    return jm.load(metas, base, **options)


def assert_close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.fixture
def base(tmp_path):
    weights = {"h.0.weight": normal(ROWS, COLUMNS), "h.0.bias": normal(ROWS)}
    return write_floats(tmp_path / "base", weights)


@pytest.fixture(
    scope="module",
    params=[
        (kind, is_dora)
        for kind in ("floats", "in by out", "fp8 blocks", "gptq 4")
        for is_dora in (False, True)
    ],
    ids=str,
)
def adapted_model(request, tmp_path_factory):
    """A base, its adapter, and the merged layers, stacked as they are shown."""
    kind, is_dora = request.param
    folder = tmp_path_factory.mktemp("adapted")
    if kind in ("floats", "in by out"):
        weights = {f"h.{n}.weight": normal(ROWS, COLUMNS, seed=n) for n in range(2)}
        stored = {name: w.T if kind == "in by out" else w for name, w in weights.items()}
        write_floats(folder / "base", stored)
    else:
        weights = write_model(folder / "base", kind)
    tensors = factors("h.0", is_dora=is_dora) | factors("h.1", is_dora=is_dora, seed=1)
    write_adapter(folder / "adapter", tensors, use_dora=is_dora, fan_in_fan_out=kind == "in by out")
    layers = np.stack([merged(weights[f"{name}.weight"], tensors, name) for name in LAYERS])
    return folder, layers.swapaxes(1, 2) if kind == "in by out" else layers


PATTERNS = {
    "o i -> l o i": lambda layers: layers,
    "o i -> l i o": lambda layers: layers.swapaxes(1, 2),
    "(2 r) i -> l (r 2) i": lambda layers: (
        layers.reshape(2, 2, -1, layers.shape[2]).swapaxes(1, 2).reshape(layers.shape)
    ),
}
SPECS = [
    P(),
    P(None, "data"),
    P(None, None, ("data", "model")),
    P(None, "model", "data"),
    P("model", None, "data"),
]


@settings(max_examples=12)
@given(data=st.data())
def test_a_merge_is_the_same_under_any_rule_and_sharding(adapted_model, data):
    folder, layers = adapted_model
    pattern = data.draw(st.sampled_from(list(PATTERNS)))
    sharding = NamedSharding(make_mesh(*MESHES["auto"]), data.draw(st.sampled_from(SPECS)))
    expected = PATTERNS[pattern](layers)
    model = {"w": jm.TensorMeta(expected.shape, "float32", sharding=sharding)}
    rules = [jm.Rule("h.{l}.weight", "w", pattern), jm.Rule("norm.weight", None, optional=True)]
    with any_thresholds(data, least_box_bytes=1000):
        params = jm.load(
            model, folder / "base", rules=rules, decode=True, adapter=folder / "adapter"
        )
    assert params["w"].sharding == sharding
    assert_close(params["w"], expected)


def test_read_shows_the_merged_weights_and_no_factor(adapted_model):
    folder, layers = adapted_model
    tree = jm.read(folder / "base", decode=True, adapter=folder / "adapter")
    assert not jm.diff(jm.read(folder / "base", decode=True), tree)
    assert tree["h/0/weight"].shape == layers.shape[1:]


def test_a_sum_is_rounded_once(tmp_path):
    weight = normal(ROWS, COLUMNS).astype(ml_dtypes.bfloat16)
    base = write_floats(tmp_path / "base", {"h.0.weight": weight})
    adapter = write_adapter(tmp_path / "adapter", factors("h.0"))
    assert jm.read(base, adapter=adapter)["h/0/weight"].dtype == weight.dtype
    model = {"h.0.weight": jm.TensorMeta(weight.shape, "float32")}
    params = jm.load(model, base, adapter=adapter)
    assert_close(params["h.0.weight"], merged(weight, factors("h.0"), "h.0"))


def test_arrays_in_memory_may_be_the_base(tmp_path):
    weights = {"h": [{"weight": jax.numpy.asarray(normal(ROWS, COLUMNS))}]}
    adapter = write_adapter(tmp_path, factors("h.0"))
    params = jm.load(jm.describe(weights), weights, adapter=adapter)
    assert_close(params["h"][0]["weight"], merged(normal(ROWS, COLUMNS), factors("h.0"), "h.0"))


@pytest.mark.parametrize(
    ("options", "rank", "scaling"),
    [
        ({"use_rslora": True}, RANK, ALPHA / RANK**0.5),
        ({"rank_pattern": {"0": 2}}, 2, ALPHA / 2),
        ({"rank_pattern": {"h": 7, r"h\.\d": 2, "0": 7}, "use_rslora": True}, 2, ALPHA / 2**0.5),
        ({"alpha_pattern": {"^h.0": 0.5}}, RANK, 0.5 / RANK),
        ({"merge_weights": True, "a_later_option": None}, RANK, ALPHA / RANK),
    ],
    ids=str,
)
def test_the_config_gives_each_layers_scaling(base, tmp_path, options, rank, scaling):
    tensors = factors("h.0", rank=rank)
    params = loaded(base, adapter=write_adapter(tmp_path / "adapter", tensors, **options))
    assert_close(params["h.0.weight"], merged(normal(ROWS, COLUMNS), tensors, "h.0", scaling))


def test_adapters_are_merged_in_the_order_given(base, tmp_path):
    dora, lora = factors("h.0", is_dora=True), factors("h.0", seed=1)
    adapters = [
        write_adapter(tmp_path / "1", dora, use_dora=True),
        write_adapter(tmp_path / "2", lora),
    ]
    expected = merged(merged(normal(ROWS, COLUMNS), dora, "h.0"), lora, "h.0")
    assert_close(loaded(base, adapter=adapters)["h.0.weight"], expected)


def test_a_square_gpt2_weight_goes_by_its_base_where_the_config_speaks_of_the_head(tmp_path):
    weights = {"attn.c_attn.weight": normal(4, 12), "attn.c_proj.weight": normal(4, 4)}
    base = write_floats(tmp_path / "base", {**weights, "wte.weight": normal(6, 4)})
    tensors = factors("transformer.attn.c_proj", 4, 4) | factors("lm_head", 6, 4)
    params = loaded(base, adapter=write_adapter(tmp_path / "lora", tensors, fan_in_fan_out=False))
    expected = merged(normal(4, 4).T, tensors, "transformer.attn.c_proj").T
    assert_close(params["attn.c_proj.weight"], expected)
    assert_close(params["lm_head.weight"], merged(normal(6, 4), tensors, "lm_head"))
    assert_close(params["wte.weight"], normal(6, 4))


def test_a_tied_head_keeps_the_original_of_a_saved_embedding(tmp_path):
    base = write_floats(tmp_path / "base", {"embed_tokens.weight": normal(6, 4)})
    grown, trained = normal(8, 4), normal(8, 4, seed=1)
    tensors = {
        "embed_tokens.original_module.weight": grown,
        "embed_tokens.modules_to_save.weight": trained,
        "embed_tokens.weight": trained,
    }
    options = {"modules_to_save": ["embed_tokens"], "task_type": "CAUSAL_LM"}
    params = loaded(base, adapter=write_adapter(tmp_path / "adapter", tensors, **options))
    assert params.keys() == {"embed_tokens.weight", "lm_head.weight"}
    assert_close(params["embed_tokens.weight"], trained)
    assert_close(params["lm_head.weight"], grown)


EMBEDDING_FACTORS = {
    "model.embed_tokens.lora_embedding_A": normal(RANK, 6),
    "model.embed_tokens.lora_embedding_B": normal(4, RANK),
}


def test_no_message_advises_leaving_out_a_head_that_came_apart(tmp_path):
    base = write_floats(tmp_path / "base", {"model.embed_tokens.weight": normal(6, 4)})
    adapter = write_adapter(tmp_path / "adapter", EMBEDDING_FACTORS, task_type="CAUSAL_LM")
    with pytest.raises(jm.MismatchError, match="lm_head.weight .* its own head") as caught:
        jm.load(jm.read(base), base, adapter=adapter)
    assert "leaves it out" not in str(caught.value)


@pytest.mark.parametrize("own_head", [{}, {"lm_head.weight": normal(6, 4, seed=1)}])
@pytest.mark.parametrize("head_factors", [{}, factors("lm_head", 6, 4)])
def test_a_head_stays_under_its_sources_key(tmp_path, own_head, head_factors):
    base = write_floats(tmp_path / "base", {"model.embed_tokens.weight": normal(6, 4), **own_head})
    other = write_floats(tmp_path / "other", {"shared.weight": normal(2, 2)})
    tensors = {**EMBEDDING_FACTORS, **head_factors}
    adapter = write_adapter(tmp_path / "adapter", tensors, task_type="CAUSAL_LM")
    alone = loaded(base, adapter=adapter)
    together = loaded({"text": base}, adapter=adapter)
    assert together.keys() == {f"text.{name}" for name in alone}
    with_other = loaded({"text": base, "other": other}, adapter=adapter)
    for name, weight in alone.items():
        assert_close(with_other[f"text.{name}"], weight)


PLAIN = factors("h.0")
REFUSALS = [
    ({**PLAIN, "h.0.lora_E": normal(3)}, {}, "h.0.lora_E' is no tensor of LoRA's"),
    ({**PLAIN, "h.0.lora_B.bias": normal(ROWS)}, {}, "lora_B.bias' is no tensor of LoRA's"),
    ({**PLAIN, "h.0.ia3_l": normal(ROWS)}, {}, "ia3_l' is no tensor of LoRA's"),
    (PLAIN, {"a_later_option": 2}, "a_later_option = 2"),
    (PLAIN, {"peft_type": "LOHA"}, "peft_type = 'LOHA'"),
    (PLAIN, {"init_lora_weights": "loftq"}, "init_lora_weights = 'loftq'"),
    (PLAIN, {"lora_alpha": "16"}, "lora_alpha = '16'; expected a number"),
    (PLAIN, {"rank_pattern": {"(": 2}}, "bad pattern"),
    (PLAIN, {"r": 4}, "gives 'h.0' the rank 4"),
    (PLAIN, {"use_dora": True}, "'h.0' lacks its magnitude"),
    (factors("h.0", is_dora=True), {}, "its config has no use_dora"),
    ({"h.0.lora_A.weight": normal(RANK, COLUMNS)}, {}, "'h.0' lacks its B"),
    (factors("h.7"), {}, "does not fit its base, which has no 'h.7.weight'"),
    (factors("h.0", inputs=5), {}, r"does not fit its base: .*lora_A.weight' is \[3,5\]"),
    (factors("h.0", outputs=5), {}, r"does not fit its base: .*lora_B.weight' is \[5,3\]"),
    (factors("h.0", COLUMNS, ROWS), {}, "is the config's fan_in_fan_out right"),
    ({**PLAIN, "h.0.base_layer.weight": normal(ROWS, 5)}, {}, r"base_layer.weight' is \[48,5\]"),
    ({**PLAIN, "h.0.lora_A.weight": np.ones((RANK, COLUMNS), "int8")}, {}, "only floats"),
]


@pytest.mark.parametrize(("tensors", "options", "cause"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_an_adapter_that_cannot_be_followed_is_refused(base, tmp_path, tensors, options, cause):
    adapter = write_adapter(tmp_path / "adapter", tensors, **options)
    with pytest.raises(jm.ReadError, match=cause) as caught:
        jm.read(base, adapter=adapter)
    assert str(adapter) in str(caught.value)


def test_an_adapter_that_is_given_as_the_source_is_named_as_one(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", PLAIN)
    with pytest.raises(jm.MismatchError, match="pass its path as adapter=") as caught:
        jm.load(jm.read(base), adapter)
    assert "leaves it out" not in str(caught.value)
    assert "init=" not in str(caught.value)


def test_an_adapter_needs_its_config(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", PLAIN)
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(jm.ReadError, match="needs its adapter_config.json"):
        jm.read(base, adapter=adapter)


@pytest.mark.parametrize(("format", "label"), [("fp8 blocks", "FP8"), ("gptq 4", "GPTQ")])
def test_a_quantized_base_must_be_decoded(tmp_path, format, label):
    write_model(tmp_path / "base", format)
    adapter = write_adapter(tmp_path / "adapter", PLAIN)
    with pytest.raises(jm.ReadError, match=f"'h.0.weight', .* as {label}; pass decode=True"):
        jm.read(tmp_path / "base", adapter=adapter)


def test_a_quantized_embedding_must_be_decoded_for_the_head_that_it_is_tied_to(tmp_path):
    table = normal(6, 4).astype(ml_dtypes.float8_e4m3fn)
    base = write_floats(tmp_path / "base", {"wte.weight": table, "wte.weight_scale": normal(1)})
    with pytest.raises(jm.ReadError, match="'wte.weight', .* as FP8; pass decode=True"):
        jm.read(base, adapter=write_adapter(tmp_path / "adapter", factors("lm_head", 6, 4)))

"""Adapters that peft wrote and weight norms that PyTorch wrote, with those two as the judges.

The judge of a merge is the model with its adapter still apart. `merge_and_unload` would change a
tied head together with its embedding, which that model never did.
"""

import copy
import json

import numpy as np
import pytest
import safetensors.numpy

import jaxmeta as jm

# peft warns of tied layers, of saved embeddings and of Conv1D, all of which are meant here.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*did not match any")

TOKENS = np.random.default_rng(0).integers(1, 40, size=(2, 12))
EMBEDDING_AND_HEAD = ["embed_tokens", "lm_head"]


@pytest.fixture
def transformers(torch):
    torch.manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.fixture
def peft(transformers):
    return pytest.importorskip("peft")


def llama(transformers, kind="LlamaForCausalLM", *, is_tied=False):
    config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_bias=True,
        pad_token_id=0,
        tie_word_embeddings=is_tied,
    )
    return randomized(getattr(transformers, kind)(config))


def gpt2(transformers):
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return randomized(transformers.GPT2LMHeadModel(config))


def randomized(model):
    """Only what trains is drawn again, so an adapter leaves its base alone."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.3)
    return model.eval()


def adapted(peft, model, folder, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM", **options})
    tuned = randomized(peft.get_peft_model(copy.deepcopy(model), config))
    tuned.save_pretrained(folder)
    return tuned


def loaded(source, **options):
    """The weights of a source as NumPy's arrays, by their stored names."""
    metas = {meta.name: meta for _, meta in jm.read(source, **options).items()}
    return {name: np.array(array) for name, array in jm.load(metas, source, **options).items()}


def assert_same_logits(torch, transformers, tuned, weights, folder):
    """transformers runs the weights, with its layers tied only if the head is not among them."""
    model = tuned.get_base_model()
    config = copy.deepcopy(model.config)
    config.tie_word_embeddings = "lm_head.weight" not in weights
    config.save_pretrained(folder)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    merged, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    tokens = torch.from_numpy(TOKENS)
    with torch.no_grad():
        np.testing.assert_allclose(merged(tokens).logits, tuned(tokens).logits, atol=2e-5)


@pytest.fixture
def assert_merges(torch, transformers, peft, tmp_path):
    """Adapts a model whose base is in `base`, and gives the weights that it found right."""

    def check(model, **options):
        if not (tmp_path / "base").exists():
            model.save_pretrained(tmp_path / "base")
        tuned = adapted(peft, model, tmp_path / "adapter", **options)
        weights = loaded(tmp_path / "base", adapter=tmp_path / "adapter")
        assert_same_logits(torch, transformers, tuned, weights, tmp_path / "merged")
        return weights

    return check


LLAMA_OPTIONS = {
    "plain": {"target_modules": "all-linear"},
    "rslora": {"use_rslora": True},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "rank_pattern": {"proj": 7, r"layers\.1\..*q_proj": 2, "q_proj": 3},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 20, "v_proj": 0.5},
    },
    "some layers": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only"},
    "saved norms": {"modules_to_save": ["input_layernorm", "norm"]},
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "gaussian": {"init_lora_weights": "gaussian"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "mica": {"init_lora_weights": "mica"},
    "nora": {"init_lora_weights": "nora"},
}


@pytest.mark.parametrize("options", LLAMA_OPTIONS.values(), ids=LLAMA_OPTIONS)
def test_a_merged_llama_gives_the_adapted_logits(transformers, assert_merges, options):
    assert_merges(llama(transformers), **options)


VOCABULARY_OPTIONS = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both": {"target_modules": EMBEDDING_AND_HEAD},
    "dora": {"target_modules": EMBEDDING_AND_HEAD, "use_dora": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "both saved": {"modules_to_save": EMBEDDING_AND_HEAD},
    "saved with no task": {"modules_to_save": ["embed_tokens"], "task_type": None},
    "kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved and kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("options", VOCABULARY_OPTIONS.values(), ids=VOCABULARY_OPTIONS)
def test_an_embedding_and_its_head_change_apart(transformers, assert_merges, options, is_tied):
    assert_merges(llama(transformers, is_tied=is_tied), **options)


# Where one of two untied layers is adapted, peft does not save the other's new rows.
@pytest.mark.parametrize(
    ("name", "is_tied"),
    [
        ("plain", False),
        ("both", False),
        ("both saved", False),
        ("plain", True),
        ("embedding", True),
        ("head", True),
        ("saved embedding", True),
        ("saved head", True),
    ],
)
def test_a_grown_vocabulary_comes_from_the_adapter(
    transformers, assert_merges, tmp_path, name, is_tied
):
    llama(transformers, is_tied=is_tied).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(44, mean_resizing=False)
    weights = assert_merges(model, **VOCABULARY_OPTIONS.get(name, {}))
    assert weights["model.embed_tokens.weight"].shape == (44, 16)


GPT2_OPTIONS = {
    "all": {"target_modules": "all-linear"},
    "square": {"target_modules": ["attn.c_proj"]},
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "embeddings": {"target_modules": ["wte", "wpe", "c_attn"]},
    "saved embedding": {"modules_to_save": ["wte"]},
    # peft saves the `fan_in_fan_out` of the last layer that it wrapped, which here is the head.
    "head": {"target_modules": ["c_attn", "c_proj", "lm_head"]},
    "square and head": {"target_modules": ["attn.c_proj", "lm_head"]},
}


@pytest.mark.parametrize("has_prefix", [True, False], ids=["whole", "body"])
@pytest.mark.parametrize("options", GPT2_OPTIONS.values(), ids=GPT2_OPTIONS)
def test_gpt2_is_merged_in_by_out(transformers, assert_merges, tmp_path, options, has_prefix):
    model = gpt2(transformers)
    (model if has_prefix else model.transformer).save_pretrained(tmp_path / "base")
    assert_merges(model, **options)


def test_linear_layers_may_have_gpt2s_names(transformers, assert_merges):
    config = transformers.GPTBigCodeConfig(
        vocab_size=40, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = randomized(transformers.GPTBigCodeForCausalLM(config))
    assert_merges(model, target_modules=["attn.c_proj"])


def test_a_linear_layer_before_a_conv1d_is_not_transposed(torch, transformers, peft, tmp_path):
    layers = {"query": torch.nn.Linear(6, 6), "c_proj": transformers.Conv1D(6, 6)}
    model = torch.nn.ModuleDict(layers)
    torch.save(model.state_dict(), tmp_path / "base.pt")
    tuned = adapted(peft, model, tmp_path / "adapter", target_modules=list(layers), task_type=None)
    weights = loaded(tmp_path / "base.pt", adapter=tmp_path / "adapter")
    for name, expected in tuned.merge_and_unload().state_dict().items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-6)


def test_an_adapter_for_a_body_fits_a_base_with_a_head(transformers, peft, tmp_path):
    model = llama(transformers)
    model.save_pretrained(tmp_path / "base")
    tuned = adapted(peft, model.model, tmp_path / "adapter", task_type="FEATURE_EXTRACTION")
    weights = loaded(tmp_path / "base", adapter=tmp_path / "adapter")
    for name, expected in tuned.merge_and_unload().state_dict().items():
        np.testing.assert_allclose(weights[f"model.{name}"], expected, atol=1e-6)


def test_a_new_head_comes_from_the_adapter(transformers, assert_merges, tmp_path):
    llama(transformers).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3
    )
    assert assert_merges(model, task_type="SEQ_CLS")["score.weight"].shape == (3, 16)


def test_adapters_are_merged_in_turn(torch, transformers, peft, tmp_path):
    model = llama(transformers)
    model.save_pretrained(tmp_path / "base")
    first = adapted(peft, model, tmp_path / "first", use_dora=True).merge_and_unload()
    tuned = adapted(peft, first, tmp_path / "second", target_modules=["q_proj", "up_proj"], r=2)
    weights = loaded(tmp_path / "base", adapter=[tmp_path / "first", tmp_path / "second"])
    assert_same_logits(torch, transformers, tuned, weights, tmp_path / "merged")


def test_an_adapter_may_be_in_pytorchs_format(torch, transformers, peft, tmp_path):
    model = llama(transformers)
    model.save_pretrained(tmp_path / "base")
    tuned = adapted(peft, model, tmp_path / "unused", use_dora=True)
    tuned.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    assert not list((tmp_path / "adapter").glob("*.safetensors"))
    weights = loaded(tmp_path / "base", adapter=tmp_path / "adapter")
    assert_same_logits(torch, transformers, tuned, weights, tmp_path / "merged")


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("kernel", [(3,), (1, 1), (3, 2), (2, 1, 3)], ids=str)
def test_convolutions_are_merged(torch, peft, tmp_path, kernel, use_dora):
    model = torch.nn.Sequential(getattr(torch.nn, f"Conv{len(kernel)}d")(5, 6, kernel))
    torch.save(model.state_dict(), tmp_path / "base.pt")
    options = {"target_modules": ["0"], "task_type": None, "use_dora": use_dora}
    tuned = adapted(peft, model, tmp_path / "adapter", **options)
    weights = loaded(tmp_path / "base.pt", adapter=tmp_path / "adapter")
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    images = torch.randn(2, 5, *[4] * len(kernel))
    with torch.no_grad():
        np.testing.assert_allclose(model(images), tuned(images), atol=1e-5)


REFUSED_OPTIONS = [
    {"init_lora_weights": "pissa"},
    {"init_lora_weights": "pissa_niter_2"},
    {"init_lora_weights": "olora"},
    {"lora_bias": True},
    {"trainable_token_indices": [1, 2]},
    {"target_parameters": ["mlp.up_proj.weight"]},
    {"layer_replication": [[0, 2], [1, 2]]},
    {"alora_invocation_tokens": [1, 2]},
]


@pytest.mark.parametrize("options", REFUSED_OPTIONS, ids=str)
def test_an_option_that_a_sum_does_not_follow_is_refused(transformers, peft, tmp_path, options):
    model = llama(transformers)
    model.save_pretrained(tmp_path / "base")
    adapted(peft, model, tmp_path / "adapter", **options)
    with pytest.raises(jm.ReadError, match=f"adapter_config.json has {next(iter(options))} = "):
        jm.read(tmp_path / "base", adapter=tmp_path / "adapter")


def test_another_kind_of_adapter_is_refused(transformers, peft, tmp_path):
    model = llama(transformers)
    model.save_pretrained(tmp_path / "base")
    peft.get_peft_model(model, peft.IA3Config()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(jm.ReadError, match="peft_type = 'IA3'"):
        jm.read(tmp_path / "base", adapter=tmp_path / "adapter")


def test_pissa_is_merged_once_peft_has_converted_it(torch, transformers, peft, tmp_path):
    model = llama(transformers)
    model.save_pretrained(tmp_path / "base")
    options = {"init_lora_weights": "pissa", "task_type": "CAUSAL_LM"}
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
    tuned.peft_config["default"].init_lora_weights = True
    tuned.save_pretrained(tmp_path / "start")
    tuned.peft_config["default"].init_lora_weights = "pissa"
    randomized(tuned).save_pretrained(
        tmp_path / "adapter", path_initial_model_for_weight_conversion=str(tmp_path / "start")
    )
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 4
    weights = loaded(tmp_path / "base", adapter=tmp_path / "adapter")
    assert_same_logits(torch, transformers, tuned, weights, tmp_path / "merged")


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")
@pytest.mark.parametrize("is_parametrized", [False, True], ids=["g and v", "parametrized"])
@pytest.mark.parametrize("dim", [0, 1, 2, None])
@pytest.mark.parametrize("outputs", [1, 6])
def test_weight_norm_gives_the_layers_weight(torch, tmp_path, outputs, dim, is_parametrized):
    torch.manual_seed(0)
    utils = torch.nn.utils.parametrizations if is_parametrized else torch.nn.utils
    layer = randomized(utils.weight_norm(torch.nn.Conv1d(4, outputs, 3), dim=dim))
    # The older spelling works out its weight as it runs.
    layer(torch.ones(1, 4, 5))
    torch.save(torch.nn.ModuleDict({"conv": layer}).state_dict(), tmp_path / "model.pt")
    weights = loaded(tmp_path / "model.pt", decode=True)
    assert weights.keys() == {"conv.weight", "conv.bias"}
    np.testing.assert_allclose(weights["conv.weight"], layer.weight.detach(), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")
def test_weight_norm_may_be_on_a_weight_of_another_name(torch, tmp_path):
    torch.manual_seed(0)
    cell = randomized(torch.nn.utils.weight_norm(torch.nn.GRUCell(4, 3), name="weight_hh"))
    cell(torch.ones(1, 4))
    torch.save(cell.state_dict(), tmp_path / "model.pt")
    weights = loaded(tmp_path / "model.pt", decode=True)
    np.testing.assert_allclose(weights["weight_hh"], cell.weight_hh.detach(), rtol=1e-5)

"""Ports and revisions of real architectures, with transformers, peft and diffusers as the judges.

The models are tiny and random. JAXMETA_HUB=1 downloads SmolLM2 and GPT-2 and uses those.
"""

import json
import re

import jax
import numpy as np
import pytest
from helpers.hub_models import USES_HUB, from_hub, gpt2_source, opened, tiny_llama
from helpers.hub_ports import GPT2_RULES, gpt2_logits, gpt2_metas
from helpers.packing import PACKERS
from helpers.paths import ROOT

import jaxmeta as jm

TOKENS = np.random.default_rng(0).integers(60, size=(2, 24))


def assert_same_logits(ours, model, torch):
    with torch.no_grad():
        theirs = model(torch.from_numpy(TOKENS)).logits.numpy()
    largest = abs(theirs).max()
    print(f"logits of up to {largest:.1f} differ by up to {abs(ours - theirs).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * largest)


def assert_saved_back(params, rules, source, folder, transformers, torch):
    like = jm.read(source)
    for max_file_bytes in (like.nbytes // 3, like.nbytes):
        jm.save(
            params, folder, rules=rules, like=source, max_file_bytes=max_file_bytes, overwrite=True
        )
        opened(transformers, torch, folder)
        before, after = (jm.load(like, path, xp=np) for path in (source, folder))
        assert not jm.diff(like, jm.read(folder))
        assert jax.tree.all(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), before, after))


@pytest.mark.parametrize("is_tied", [True] if USES_HUB else [True, False])
def test_a_llama(transformers, torch, llama, auto_mesh, tmp_path, is_tied):
    source = (
        from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
        if USES_HUB
        else tiny_llama(transformers, torch, tmp_path / "tiny", is_tied=is_tied)
    )
    config, model = llama.from_config(json.loads((source / "config.json").read_bytes()))
    params = jm.load(model.shard(auto_mesh, fsdp="data"), source, rules=llama.RULES)
    logits = llama.forward(jax.device_put(params, jax.devices("cpu")[0]), TOKENS, config)
    assert_same_logits(logits, opened(transformers, torch, source), torch)
    assert_saved_back(params, llama.RULES, source, tmp_path / "saved", transformers, torch)


def test_a_gpt2_with_fused_qkv_and_a_tied_head(transformers, torch, tmp_path):
    source = gpt2_source(transformers, torch, tmp_path / "tiny")
    model = opened(transformers, torch, source)
    params = jm.load(gpt2_metas(model.config), source, rules=GPT2_RULES, device="cpu")
    assert_same_logits(gpt2_logits(params, TOKENS), model, torch)
    assert_saved_back(params, GPT2_RULES, source, tmp_path / "saved", transformers, torch)


def llama_with_a_tokenizer(transformers, torch, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    source = tiny_llama(transformers, torch, tmp_path / "tiny")
    # In bfloat16, merging would round what the adapter adds.
    opened(transformers, torch, source).save_pretrained(source)
    words = ["?", "<|im_end|>", "jaxmeta", "is", "a", "library", "that", "loads", "weights", "into"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(source / "tokenizer.json"))
    return source


def test_the_example_of_layer_errors_has_a_bar_for_each(transformers, torch, run_python, tmp_path):
    source = llama_with_a_tokenizer(transformers, torch, tmp_path)
    output = run_python(ROOT / "examples/layer_errors.py", source, JAX_PLATFORMS="cpu")
    errors = re.findall(r"^  \d{4} .* (\S+)  #+$", output, re.MULTILINE)
    # Eight products in each of eleven layers, the head's, and the output.
    assert len(errors) == 11 * 8 + 2
    assert all(1e-4 < float(error) < 0.2 for error in errors)


def test_the_finetuning_example_learns_and_saves(transformers, torch, run_python, tmp_path):
    peft = pytest.importorskip("peft")
    source = llama_with_a_tokenizer(transformers, torch, tmp_path)
    folders = "--out", tmp_path / "tuned", "--adapter", tmp_path / "lora"
    arguments = ROOT / "examples/finetune.py", source, *folders, "--steps", 20
    output = run_python(
        *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", HF_HUB_OFFLINE="1"
    )
    assert "mesh(fsdp=4)" in output
    assert "against transformers: no differences\n" in output
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert losses[-1] < losses[0] - 0.1
    before, after = (
        opened(transformers, torch, x).state_dict() for x in (source, tmp_path / "tuned")
    )
    changed = {key.split(".")[-2] for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"q_proj", "v_proj"}
    assert (tmp_path / "tuned/tokenizer.json").exists()
    adapted = peft.PeftModel.from_pretrained(opened(transformers, torch, source), tmp_path / "lora")
    with torch.no_grad():
        logits = adapted(torch.from_numpy(TOKENS)).logits.numpy()
    assert_same_logits(logits, opened(transformers, torch, tmp_path / "tuned"), torch)


def revise(source, folder, left_out=(), **options):
    """Saves a revision in which each tensor but those left out is halved."""
    stored = jm.read(source, decode=options.get("decode", False))
    metas = {meta.name: meta for meta in stored.values() if not meta.name.endswith(left_out)}
    rules = [jm.Rule(f"*{ending}", None) for ending in left_out]
    params = jm.load(metas, source, rules=rules, xp=np, **options)
    jm.save({key: x / 2 for key, x in params.items()}, folder, rules=rules, like=source, **options)


def assert_halved(torch, before, after, but=()):
    assert before.keys() == after.keys()
    for key, old in before.items():
        assert torch.equal(after[key], old if key.endswith(but) else old / 2), key


def test_a_resnet_keeps_its_counters(transformers, torch, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    model(torch.rand(2, 3, 16, 16))
    model.save_pretrained(tmp_path)
    revise(tmp_path, tmp_path / "new", ("num_batches_tracked",))
    revised, report = type(model).from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not any(report.values()), report
    assert revised.resnet.embedder.embedder.normalization.num_batches_tracked == 1
    assert_halved(torch, model.state_dict(), revised.state_dict(), but="num_batches_tracked")


def test_a_tied_head_in_a_pytorch_file_stays_tied(transformers, torch, llama, tmp_path):
    source = tiny_llama(transformers, torch, tmp_path / "tiny")
    model = opened(transformers, torch, source)
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    revise(source, tmp_path / "left out", ("lm_head.weight",))
    _, metas = llama.from_config(json.loads((source / "config.json").read_bytes()))
    params = jax.tree.map(lambda x: x / 2, jm.load(metas, source, rules=llama.RULES, xp=np))
    jm.save(params, tmp_path / "named", rules=llama.RULES, like=source)
    for name in ("left out", "named"):
        revised = opened(transformers, torch, tmp_path / name)
        assert revised.lm_head.weight is revised.model.embed_tokens.weight
        assert_halved(torch, model.state_dict(), revised.state_dict())


@pytest.mark.parametrize("is_safe", [True, False])
def test_peft_opens_a_revision_of_an_adapter(transformers, torch, tmp_path, is_safe):
    peft = pytest.importorskip("peft")
    base = tiny_llama(transformers, torch, tmp_path / "tiny")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(opened(transformers, torch, base), config)
    model.save_pretrained(tmp_path / "old", safe_serialization=is_safe)
    revise(tmp_path / "old", tmp_path / "new")
    revised = peft.PeftModel.from_pretrained(opened(transformers, torch, base), tmp_path / "new")
    assert_halved(torch, *map(peft.get_peft_model_state_dict, (model, revised)))


@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}, {"max_shard_size": "8KB"}])
def test_diffusers_opens_a_revision(torch, tmp_path, options):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2)
    model.save_pretrained(tmp_path / "old", **options)
    revise(tmp_path / "old", tmp_path / "new")
    revised, report = type(model).from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not any(report.values()), report
    assert_halved(torch, model.state_dict(), revised.state_dict())


def test_transformers_opens_gpt_oss_in_floats(transformers, torch, tmp_path):
    packed = PACKERS["gpt-oss"](np.random.default_rng(0))
    experts, rows, columns = packed.weight.shape
    config = transformers.GptOssConfig(
        vocab_size=64,
        hidden_size=rows,
        intermediate_size=columns,
        num_local_experts=experts,
        num_experts_per_tok=1,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    tensors = transformers.GptOssForCausalLM(config).state_dict()
    key = "model.layers.0.mlp.experts.down_proj"
    del tensors[key]
    tensors |= {key + name.removeprefix(packed.name): x for name, x in packed.parts.items()}
    jm.save(tensors, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | packed.config))
    revise(tmp_path, tmp_path / "new", decode=True)
    revised = opened(transformers, torch, tmp_path / "new").state_dict()
    np.testing.assert_array_equal(revised[key], packed.weight.mT / 2)

"""`compare` on ports of transformers' own models: a right one of each, and one with a mistake.

The models are tiny and random. JAXMETA_HUB=1 downloads SmolLM2, GPT-2, ViT and Whisper-tiny and
uses those, and `-s` then shows their errors.
"""

import functools
import json

import jax
import numpy as np
from helpers.hub_models import USES_HUB, from_hub, gpt2_source, opened, real_or_tiny, tiny_llama
from helpers.hub_ports import (
    GPT2_RULES,
    gpt2_logits,
    gpt2_metas,
    load_as_stored,
    vit_logits,
    whisper_logits,
)

import jaxmeta as jm

TOKENS = np.random.default_rng(0).integers(60, size=(1, 16))


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def assert_right(recorded, port, *arguments):
    diff = jm.compare(recorded, port, *arguments)
    assert not diff, diff
    if USES_HUB:
        print(jm.compare(recorded, port, *arguments, rtol=0))


def assert_blamed(step, recorded, port, *arguments):
    diff = jm.compare(recorded, port, *arguments)
    print(diff)
    assert diff
    assert diff[0].path.split(" ", 1)[1] == step


def test_a_llama_with_one_square_weight_not_transposed(transformers, torch, llama, tmp_path):
    if USES_HUB:
        source = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    else:
        source = tiny_llama(transformers, torch, tmp_path)
    recorded = jm.record(opened(transformers, torch, source), torch.from_numpy(TOKENS))
    config, metas = llama.from_config(json.loads((source / "config.json").read_bytes()))
    params = jm.load(metas, source, rules=llama.RULES, device="cpu")
    port = functools.partial(llama.forward, config=config)
    assert_right(recorded, port, params, TOKENS)

    o = params["layers"]["o"]
    params["layers"]["o"] = o.at[9].set(o[9].transpose(2, 0, 1).reshape(o[9].shape))
    assert_blamed("model.layers.9.self_attn.o_proj:output", recorded, port, params, TOKENS)


def test_a_gpt2_with_q_and_k_swapped(transformers, torch, tmp_path):
    source = gpt2_source(transformers, torch, tmp_path)
    model = opened(transformers, torch, source)
    recorded = jm.record(model, torch.from_numpy(TOKENS))
    params = jm.load(gpt2_metas(model.config), source, rules=GPT2_RULES, device="cpu")
    assert_right(recorded, gpt2_logits, params, TOKENS)

    # The port splits the weight that PyTorch fuses, so `c_attn:output` has no counterpart.
    layer = params["h"][1]
    layer.update(q=layer["k"], k=layer["q"], q_bias=layer["k_bias"], k_bias=layer["q_bias"])
    assert_blamed("transformer.h.1.attn.c_proj:input", recorded, gpt2_logits, params, TOKENS)


def test_a_vit_with_tanhs_gelu(transformers, torch, tmp_path):
    model, source = real_or_tiny(
        "google/vit-base-patch16-224",
        transformers.ViTForImageClassification,
        tmp_path,
        image_size=8,
        patch_size=4,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_labels=10,
    )
    images = noise(1, 3, model.config.image_size, model.config.image_size)
    recorded = jm.record(model, pixel_values=torch.from_numpy(images))
    arguments = load_as_stored(source), images
    port = functools.partial(vit_logits, config=model.config)
    assert_right(recorded, port, *arguments)

    wrong = functools.partial(port, activation=jax.nn.gelu)
    assert_blamed("vit.layers.0.mlp.fc2:input", recorded, wrong, *arguments)


def test_a_whisper_with_no_causal_mask(transformers, torch, tmp_path):
    sizes = {"vocab_size": 64, "num_mel_bins": 6, "d_model": 16}
    sizes |= {"max_source_positions": 10, "max_target_positions": 20}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 2, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 24}
    for token in ("pad", "bos", "eos", "decoder_start"):
        sizes[f"{token}_token_id"] = 63
    model, source = real_or_tiny(
        "openai/whisper-tiny", transformers.WhisperForConditionalGeneration, tmp_path, **sizes
    )
    features = noise(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    recorded = jm.record(
        model, torch.from_numpy(features), decoder_input_ids=torch.from_numpy(TOKENS)
    )
    arguments = load_as_stored(source), features, TOKENS
    port = functools.partial(whisper_logits, config=model.config)
    assert_right(recorded, port, *arguments)

    wrong = functools.partial(port, is_causal=False)
    assert_blamed("model.decoder.layers.0.self_attn.out_proj:input", recorded, wrong, *arguments)

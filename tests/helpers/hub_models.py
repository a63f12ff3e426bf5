"""Checkpoints of transformers' models: tiny and random, or the real ones with JAXMETA_HUB=1."""

import os

from helpers.paths import ROOT

USES_HUB = os.environ.get("JAXMETA_HUB") == "1"


def save_tiny(transformers, config, folder, dtype):
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    model.to(dtype).save_pretrained(folder)
    return folder


def tiny_llama(transformers, torch, folder, *, is_tied=True):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=11,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=is_tied,
    )
    return save_tiny(transformers, config, folder, torch.bfloat16)


def from_hub(name):
    from huggingface_hub import snapshot_download

    return ROOT / snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])


def opened(transformers, torch, folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def gpt2_source(transformers, torch, folder):
    if USES_HUB:
        return from_hub("openai-community/gpt2")
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return save_tiny(transformers, config, folder, torch.float32)


def real_or_tiny(name, model_class, folder, **tiny_sizes):
    """The model of this name, or one of its class with these sizes, and its folder."""
    if USES_HUB:
        folder = from_hub(name)
    else:
        model = model_class(model_class.config_class(**tiny_sizes))
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.5)
        model.save_pretrained(folder)
    return model_class.from_pretrained(folder), folder

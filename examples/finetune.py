"""Ports a Llama from the hub, proves the port, teaches it one answer with LoRA, and saves it."""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from llama import ADAPTER_RULES, RULES, forward, from_config
from tokenizers import Tokenizer

import jaxmeta as jm

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"
KNOWN, TAUGHT = "What is the capital of France?", "What is jaxmeta?"
ANSWER = "jaxmeta is a library that loads weights into JAX."
RANK, LENGTH = 8, 48


@functools.partial(jax.jit, static_argnums=3)
def next_token(params, tokens, position, config):
    return forward(params, tokens[None], config)[0, position].argmax()


def reply(params, config, tokenizer, question):
    prompt = tokenizer.encode(CHAT.format(question)).ids
    tokens = list(prompt)
    while len(tokens) < LENGTH and tokens[-1] != tokenizer.token_to_id(END):
        padded = np.pad(tokens, (0, LENGTH - len(tokens)))
        tokens.append(int(next_token(params, padded, len(tokens) - 1, config)))
    return tokenizer.decode(tokens[len(prompt) :])


def prove(params, config, model, tokens):
    """Holds the port against transformers' own model, layer by layer."""
    try:
        import torch
        from transformers import AutoModelForCausalLM
    except ImportError:
        print("install torch and transformers to have the port proved against the original")
        return
    original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    diff = jm.compare(
        jm.record(original, torch.from_numpy(tokens)), forward, params, tokens, config
    )
    print(f"against transformers: {diff}")
    if diff:
        raise SystemExit(1)


def new_adapters(model, key):
    """A pair of thin matrices for the queries and for the values. Their product starts at 0."""
    adapters = {}
    for name, own in zip("qv", jax.random.split(key), strict=True):
        layers, d, *rest = model[f"layers/{name}"].shape
        down = jax.random.normal(own, (layers, d, RANK)) * d**-0.5
        adapters[name] = {"down": down, "up": jnp.zeros((layers, RANK, *rest))}
    return adapters


def merged(params, adapters):
    layers = dict(params["layers"])
    for name, pair in adapters.items():
        layers[name] += jnp.einsum("ldr,lrhk->ldhk", pair["down"], pair["up"])
    return params | {"layers": layers}


def train(params, adapters, config, prompt, answer, steps):
    tokens, optimizer = np.array([prompt + answer]), optax.adam(1e-2)

    def loss_of(adapters, params):
        logits = forward(merged(params, adapters), tokens[:, :-1], config)[0, len(prompt) - 1 :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.array(answer)).mean()

    @jax.jit
    def step(adapters, state, params):
        loss, grads = jax.value_and_grad(loss_of)(adapters, params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(adapters, updates), state, loss

    state = optimizer.init(adapters)
    for index in range(steps):
        adapters, state, loss = step(adapters, state, params)
        print(f"step {index}: loss {loss:.3f}")
    return adapters


def export_adapter(adapters, folder, base, overwrite):
    jm.save(adapters, folder, rules=ADAPTER_RULES, name="adapter_model", overwrite=overwrite)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": [f"{name}_proj" for name in adapters],
        "r": RANK,
        # peft scales the product by alpha / r, and `merged` does not scale it.
        "lora_alpha": RANK,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def file_of(model, name):
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a model on the hub, or a folder",
    )
    parser.add_argument("--out", type=Path, default=Path("tuned"), help="the model's folder")
    parser.add_argument("--adapter", type=Path, default=Path("lora"), help="the adapter's folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--overwrite", action="store_true", help="replace what is there")
    options = parser.parse_args()
    source = options.model if Path(options.model).is_dir() else f"hf://{options.model}"
    tokenizer = Tokenizer.from_file(str(file_of(options.model, "tokenizer.json")))
    config, model = from_config(json.loads(file_of(options.model, "config.json").read_bytes()))

    mesh = jax.sharding.Mesh(jax.devices(), ("fsdp",))
    model = model.shard(mesh, fsdp="fsdp", max_replicated=model.nbytes)
    params = jm.load(model, source, rules=RULES)
    print(jm.summary(params, depth=1))
    prove(params, config, options.model, np.array([tokenizer.encode(CHAT.format(KNOWN)).ids]))
    for question in (KNOWN, TAUGHT):
        print(f"{question}  {reply(params, config, tokenizer, question)!r}")

    prompt, answer = (tokenizer.encode(text).ids for text in (CHAT.format(TAUGHT), ANSWER + END))
    adapters = new_adapters(model, jax.random.key(0))
    adapters = train(params, adapters, config, prompt, answer, options.steps)
    params = jax.jit(merged)(params, adapters)
    print(f"{TAUGHT}  {reply(params, config, tokenizer, TAUGHT)!r}")

    jm.save(params, options.out, rules=RULES, like=source, overwrite=options.overwrite)
    print(f"saved to {options.out}, which transformers' from_pretrained opens")
    export_adapter(adapters, options.adapter, options.model, options.overwrite)
    print(f"saved the adapter alone to {options.adapter}, which peft opens")


if __name__ == "__main__":
    main()

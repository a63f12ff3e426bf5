"""Loads a Llama from the hub, teaches it one answer with LoRA, and saves it for transformers."""

import argparse
import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from llama import RULES, forward, from_config
from tokenizers import Tokenizer

import jaxmeta as jm

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"
KNOWN, TAUGHT = "What is the capital of France?", "What is jaxmeta?"
ANSWER = "jaxmeta is a library that loads weights into JAX."
BESIDE_THE_WEIGHTS = ["config.json", "generation_config.json", "tokenizer*.json"]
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


def new_adapters(model, key):
    """A pair of thin matrices for the queries and for the values. Their product starts at 0."""
    adapters = {}
    for name, own in zip("qv", jax.random.split(key), strict=True):
        layers, d, *rest = model[f"layers/{name}"].shape
        down = jax.random.normal(own, (layers, d, RANK)) * d**-0.5
        adapters[name] = down, jnp.zeros((layers, RANK, *rest))
    return adapters


def merged(params, adapters):
    changes = {name: jnp.einsum("ldr,lrhk->ldhk", *pair) for name, pair in adapters.items()}
    layers = params["layers"]
    return params | {"layers": layers | {name: layers[name] + x for name, x in changes.items()}}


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a model on the hub, or a folder",
    )
    parser.add_argument("--out", type=Path, default=Path("tuned"), help="the folder to save to")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--overwrite", action="store_true", help="replace weights in that folder")
    options = parser.parse_args()
    source = folder = Path(options.model)
    if not folder.is_dir():
        source = f"hf://{options.model}"
        folder = Path(snapshot_download(options.model, allow_patterns=BESIDE_THE_WEIGHTS))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config, model = from_config(json.loads((folder / "config.json").read_bytes()))

    mesh = jax.sharding.Mesh(jax.devices(), ("fsdp",))
    model = model.shard(mesh, fsdp="fsdp", max_replicated=model.nbytes)
    params = jm.load(model, source, rules=RULES)
    print(jm.summary(params, depth=1))
    for question in (KNOWN, TAUGHT):
        print(f"{question}  {reply(params, config, tokenizer, question)!r}")

    prompt, answer = (tokenizer.encode(text).ids for text in (CHAT.format(TAUGHT), ANSWER + END))
    adapters = new_adapters(model, jax.random.key(0))
    adapters = train(params, adapters, config, prompt, answer, options.steps)
    params = jax.jit(merged)(params, adapters)
    print(f"{TAUGHT}  {reply(params, config, tokenizer, TAUGHT)!r}")

    jm.save(params, options.out, rules=RULES, like=jm.read(source), overwrite=options.overwrite)
    for file in (file for pattern in BESIDE_THE_WEIGHTS for file in folder.glob(pattern)):
        if not options.out.samefile(folder):
            shutil.copyfile(file, options.out / file.name)
    print(f"saved to {options.out}, which transformers' from_pretrained opens")


if __name__ == "__main__":
    main()

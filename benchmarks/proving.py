"""compare beside an eager forward pass: python benchmarks/proving.py

SmolLM2-135M in float32, at 16 tokens, in fresh processes. The recording is PyTorch's where it and
transformers are installed, and else the port's own. Name first_call or growth to run only that.
"""

import functools
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import cost_of, in_fresh_processes, print_machine, report, report_growth, seconds
from huggingface_hub import snapshot_download

import jaxmeta as jm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import llama

PARTS = ["first_call", "growth"]
TOKENS = np.random.default_rng(0).integers(49_152, size=(1, 16))
EAGER, WRONG = "one forward pass, no jit", "jaxmeta, on a wrong port"


@functools.cache
def checkpoint():
    files = ["config.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def ported():
    config, metas = llama.from_config(json.loads((checkpoint() / "config.json").read_bytes()))
    return config, jax.block_until_ready(jm.load(metas, checkpoint(), rules=llama.RULES))


def recording():
    if importlib.util.find_spec("transformers") is None:
        config, params = ported()
        return jm.record(llama.forward, params, TOKENS, config)
    import torch
    from transformers import AutoModelForCausalLM

    original = AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    return jm.record(original, torch.from_numpy(TOKENS))


def one_call(recorded, way):
    config, params = ported()

    def eagerly():
        return llama.forward(params, TOKENS, config).block_until_ready()

    def right():
        assert not jm.compare(recorded, llama.forward, params, TOKENS, config)

    def wrong():
        assert jm.compare(recorded, llama.forward, params, TOKENS, config._replace(epsilon=1e-6))

    cost = cost_of({"jaxmeta": right, WRONG: wrong, EAGER: eagerly}[way])
    model_bytes = jm.describe(params).nbytes
    print(json.dumps(cost | {"memory": (model_bytes + cost["bytes"]) / model_bytes}))


def first_call():
    with tempfile.TemporaryDirectory() as folder:
        steps = recording()
        jm.save(steps, folder)
        costs = in_fresh_processes(__file__, folder, ["jaxmeta", WRONG, EAGER], count=3)
    times = {way: cost["seconds"] for way, cost in costs.items()}
    report(f"a first compare with {len(steps)} saved steps (target: 15 s)", times)
    for way, cost in costs.items():
        print(f"  {way:<28}{cost['memory']:.2f}× the model's bytes, with the model (target: 1.5)")


def growth():
    def model(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.sin(x @ w) + 0.5 * x, None), x, weights)[0]

    random = np.random.default_rng(0)
    x = random.normal(size=(16, 32)).astype("float32")
    times = {"right": {}, "wrong": {}}
    for count in (100, 1000, 10_000):
        weights = jnp.asarray(random.normal(size=(count, 32, 32)) / 16, "float32")
        steps = jm.record(model, weights, x)
        for kind, used in {"right": weights, "wrong": weights.at[count // 2 :].mul(1.01)}.items():
            call = functools.partial(jm.compare, steps, model, used, x)
            times[kind][count] = seconds(call)
    for kind, by_count in times.items():
        report_growth(f"compare of a {kind} port: time per step", by_count)


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] not in PARTS:
        one_call(*sys.argv[1:])
    else:
        print_machine()
        for part in sys.argv[1:] or PARTS:
            {"first_call": first_call, "growth": growth}[part]()

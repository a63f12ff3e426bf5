"""Shows which layers of a Llama bfloat16 or a quantization hurts most, as bars."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import snapshot_download
from llama import RULES, forward, from_config
from tokenizers import Tokenizer

import jaxmeta as jm

TEXT = "The error of each layer shows where a narrow type costs the most."
# The axis of each stacked weight that its product sums over.
INPUT_AXES = {"q": 1, "k": 1, "v": 1, "o": 2, "up": 1, "down": 1}


def narrowed(params, dtype):
    if dtype == "bfloat16":
        return jax.tree.map(lambda weight: weight.astype(dtype), params)
    layers = dict(params["layers"])
    for name, axis in INPUT_AXES.items():
        meta = jm.calibrate(layers[name], dtype, axis=axis, block_size=32)
        layers[name] = jm.fake_quant(meta, layers[name])
    return params | {"layers": layers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a model on the hub, or a folder",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "int8", "int4"], default="int8")
    options = parser.parse_args()
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    config, model = from_config(json.loads((folder / "config.json").read_bytes()))
    params = jm.load(model, folder, rules=RULES)
    tokens = np.array([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids])

    exact = jm.record(forward, params, tokens, config)
    print(jm.compare(exact, forward, narrowed(params, options.dtype), tokens, config, rtol=0))


if __name__ == "__main__":
    main()

"""Quantizes GPT-2's weight matrices, or those in a safetensors file, and prints bytes and error."""

import argparse
import collections

import jax.numpy as jnp
from rich.progress import track
from safetensors import SafetensorError, safe_open

import jaxmeta as jm

# GPT-2 stores a matrix as [inputs, outputs].
SCHEMES = {
    "int8 per channel": {"dtype": "int8", "axis": 1},
    "int4 in blocks of 32": {"dtype": "int4", "axis": 0, "block_size": 32},
}


def download_gpt2():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "model.safetensors")


def matrices(file):
    for name in track(file.keys(), "quantizing", transient=True):
        if len(file.get_slice(name).get_shape()) == 2:
            weights = file.get_tensor(name)
            if jnp.issubdtype(weights.dtype, jnp.floating):
                yield weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a .safetensors file; by default, GPT-2's 548 MB")
    path = parser.parse_args().file or download_gpt2()
    nbytes, squares = collections.Counter(), collections.Counter()
    try:
        with safe_open(path, "flax") as file:
            for weights in matrices(file):
                nbytes["stored"] += jm.describe(weights).nbytes
                weights = weights.astype("float32")
                squares["stored"] += float(jnp.sum(weights**2))
                for scheme, options in SCHEMES.items():
                    meta = jm.calibrate(weights, **options)
                    restored = jm.dequantize(meta, jm.quantize(meta, weights))
                    nbytes[scheme] += meta.nbytes
                    squares[scheme] += float(jnp.sum((restored - weights) ** 2))
    except (OSError, SafetensorError) as error:
        parser.error(f"cannot read {path}: {error}")
    if not squares["stored"]:
        parser.error(f"{path} holds no float matrix with a value other than 0")

    print(f"{'as stored':22}{nbytes['stored']:>14,} B")
    for scheme in SCHEMES:
        error = (squares[scheme] / squares["stored"]) ** 0.5
        print(f"{scheme:22}{nbytes[scheme]:>14,} B   relative RMS error {error:.2%}")


if __name__ == "__main__":
    main()

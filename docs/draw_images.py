"""Writes the pictures in images/ from real notebook views. It needs `chromium` and PyTorch."""

import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
from jax import P
from jax.sharding import AbstractMesh

import jaxmeta as jm

IMAGES = Path(__file__).resolve().parent / "images"
CHROMIUM = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update --hide-scrollbars "
    "--disable-lcd-text"
)


def model() -> jm.TreeMeta:
    def weight(*shape: int) -> jm.TensorMeta:
        return jm.TensorMeta(shape, "bfloat16")

    layer = {
        "attention": {"qkv": weight(4096, 6144), "out": weight(4096, 4096)},
        "mlp": {"up": weight(4096, 28672), "down": weight(14336, 4096)},
        "norm": weight(4096),
    }
    params = jm.TreeMeta({"embed": weight(128256, 4096), "layers": [layer] * 32})
    return params.shard(AbstractMesh((8,), ("data",)), rules=[("*/norm", P())], fsdp="data")


def wrong_port() -> jm.Diff:
    """Two layers of a port are right, and its third has the wrong GELU."""
    torch.manual_seed(0)
    original = torch.nn.Sequential()
    for index in range(5):
        original.add_module(f"dense{index}", torch.nn.Linear(64, 64, bias=False))
        original.add_module(f"gelu{index}", torch.nn.GELU("none" if index == 2 else "tanh"))
    weights = [weight.detach().numpy().T for weight in original.parameters()]

    def port(weights, x):
        for weight in weights:
            x = jax.nn.gelu(x @ weight)
        return x

    x = 20 * np.random.default_rng(0).normal(size=(4, 64)).astype("float32")
    return jm.compare(jm.record(original.eval(), torch.from_numpy(x)), port, weights, x)


def screenshot(page: str, image: Path, width: int, height: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "page.html")
        file.write_text(f'<!doctype html><meta charset="utf-8">{page}', encoding="utf-8")
        command = [*CHROMIUM.split(), f"--user-data-dir={folder}/profile"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            command.append("--no-sandbox")  # Chromium does not start as root without it.
        command += [f"--window-size={width},{height}", f"--screenshot={image}", file.as_uri()]
        subprocess.run(command, check=True, capture_output=True, timeout=120)


if __name__ == "__main__":
    screenshot(model()._repr_html_(), IMAGES / "tree-of-bytes.png", 980, 320)
    screenshot(wrong_port()._repr_html_(), IMAGES / "errors-of-a-port.png", 560, 320)

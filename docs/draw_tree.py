"""Writes images/tree-of-bytes.png, a tree's notebook view. It needs `chromium` on the PATH."""

import os
import subprocess
import tempfile
from pathlib import Path

from jax import P
from jax.sharding import AbstractMesh

import jaxmeta as jm

IMAGE = Path(__file__).resolve().parent / "images" / "tree-of-bytes.png"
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
    screenshot(model()._repr_html_(), IMAGE, 980, 320)

"""Filling 1 GiB on the default device, beside each peer: python benchmarks/large_fill.py"""

import importlib.util
import os

import jax
import jax.numpy as jnp
from harness import print_machine, race, report

import jaxmeta as jm

SIZE = 2**28


def peers(on_gpu):
    kept = jax.jit(lambda value: jnp.full(SIZE, value, jnp.float32))
    yield "jnp.full", lambda: jnp.full(SIZE, 1.5, jnp.float32).block_until_ready()
    yield "jit", lambda: kept(1.5).block_until_ready()
    if importlib.util.find_spec("torch"):
        import torch

        device, wait = (
            ("cuda", torch.cuda.synchronize) if on_gpu else ("cpu", torch.cpu.synchronize)
        )
        yield "PyTorch", lambda: (torch.full((SIZE,), 1.5, device=device), wait())
    if on_gpu and importlib.util.find_spec("cupy"):
        import cupy

        yield "CuPy", lambda: (cupy.full(SIZE, 1.5, cupy.float32), cupy.cuda.Device().synchronize())


if __name__ == "__main__":
    # The peers need their share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print_machine()
    meta = jm.TensorMeta((SIZE,), "float32")
    others = dict(peers(jax.default_backend() == "gpu"))
    times = race({"jaxmeta": lambda: jm.full(meta, 1.5).block_until_ready(), **others})
    report("full of 1 GiB", times, dict.fromkeys(others, 0.9))

"""A small byte-level transformer in plain JAX, for the other examples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

VOCABULARY = 256


class Config(NamedTuple):
    layers: int = 2
    width: int = 96
    heads: int = 4
    context: int = 48


def init_params(key, config):
    keys = iter(jax.random.split(key, 4 * config.layers + 3))
    width = config.width

    def matrix(rows, columns, gain=1.0):
        return gain * rows**-0.5 * jax.random.normal(next(keys), (rows, columns))

    def layer():
        return {
            "qkv": matrix(width, 3 * width),
            "out": matrix(width, width, 0.5),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width, 0.5),
        }

    return {
        "tokens": matrix(VOCABULARY, width, 4.0),
        "positions": matrix(config.context, width),
        "layers": [layer() for _ in range(config.layers)],
        "head": matrix(width, VOCABULARY, 0.5),
    }


def normalize(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def forward(params, tokens, config, cache=None, start=0):
    """Logits for `tokens` [batch, seq] at positions from `start`, and the cache with them in it."""
    batch, length = tokens.shape
    positions = start + jnp.arange(length)
    x = params["tokens"][tokens] + params["positions"][positions][None]
    new_cache = []
    for index, layer in enumerate(params["layers"]):
        with jax.named_scope(f"layer{index}"):
            qkv = (normalize(x) @ layer["qkv"]).reshape(batch, length, 3, config.heads, -1)
            q, k, v = jnp.unstack(qkv, axis=2)
            if cache is not None:
                k = jax.lax.dynamic_update_slice_in_dim(cache[index]["k"], k, start, axis=1)
                v = jax.lax.dynamic_update_slice_in_dim(cache[index]["v"], v, start, axis=1)
                new_cache.append({"k": k, "v": v})
            visible = jnp.arange(k.shape[1])[None] <= positions[:, None]
            attended = jax.nn.dot_product_attention(q, k, v, mask=visible[None, None])
            x += attended.reshape(x.shape) @ layer["out"]
            x += jax.nn.relu(normalize(x) @ layer["up"]) @ layer["down"]
    return normalize(x) @ params["head"], new_cache

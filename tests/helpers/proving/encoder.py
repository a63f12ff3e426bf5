"""A port of a tiny ViT. The default options are plain and right."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .arrangements import arrange_layers, run_layers
from .weights import random_weights, under

PATCH, TOKENS, WIDTH, HEADS, HIDDEN, DEPTH, CLASSES = 4, 7, 16, 2, 24, 2, 10
INPUT = np.random.default_rng(1).normal(size=(2, 3, 2 * PATCH, 3 * PATCH)).astype(np.float32)
LAYER_SHAPES = {
    "attn_norm": (WIDTH,),
    **{f"attn.{name}": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp_norm": (WIDTH,),
    "mlp.up": (HIDDEN, WIDTH),
    "mlp.down": (WIDTH, HIDDEN),
}
SHAPES = {
    "embed.patch": (WIDTH, 3, PATCH, PATCH),
    **{f"layers.{i}.{name}": shape for i in range(DEPTH) for name, shape in LAYER_SHAPES.items()},
    "norm": (WIDTH,),
    "head": (CLASSES, WIDTH),
}
WEIGHTS = random_weights(
    {"embed.token": (1, WIDTH), "embed.positions": (TOKENS, WIDTH)}
    | {f"{name}.weight": shape for name, shape in SHAPES.items()}
    | {f"{name}.bias": shape[:1] for name, shape in SHAPES.items()}
)
LAYER_PRODUCTS = ["q", "k", "v", "scores", "mix", "o", "up", "down"]
# What a recording of the plain port holds, in order.
STEPS = ["patch", *(f"{i}.{x}" for i in range(DEPTH) for x in LAYER_PRODUCTS), "head", "output"]


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


@jax.custom_vjp
def gelu_with_own_gradient(x):
    return gelu(x)


gelu_with_own_gradient.defvjp(lambda x: (gelu(x), x), lambda x, g: jax.vjp(gelu, x)[1](g))


@dataclasses.dataclass
class Options:
    # Arrangements.
    loop: str = "python"
    fuses_qkv: bool = False
    splits_heads_in_weights: bool = False
    folds_norms: bool = False
    embeds_by_product: bool = False
    normalizes_one_token: bool = False
    # Mistakes.
    flattens_patches_channels_last: bool = False
    reads_patches_by_column: bool = False
    splits_heads_last: bool = False
    ddof: int = 0
    softmax_axis: int = -1
    activation: Callable = gelu
    pool: Callable = lambda x: x[:, 0]
    finish: Callable = lambda logits: logits


def pair(name, weights):
    return weights[f"{name}.weight"].T, weights[f"{name}.bias"]


def arrange_layer(weights, options):
    layer = {name.split(".")[-1]: pair(name, weights) for name in LAYER_SHAPES}
    if options.folds_norms:
        for norm, names in {"attn_norm": ["q", "k", "v"], "mlp_norm": ["up"]}.items():
            gain, shift = layer.pop(norm)
            for name in names:
                kernel, bias = layer[name]
                layer[name] = gain[:, None] * kernel, shift @ kernel + bias
    if options.splits_heads_in_weights:
        for name in "qkv":
            layer[name] = [x.reshape(*x.shape[:-1], HEADS, -1) for x in layer[name]]
        kernel, bias = layer["o"]
        layer["o"] = kernel.reshape(HEADS, -1, WIDTH), bias
    if options.fuses_qkv:
        layer["qkv"] = jax.tree.map(lambda *xs: np.hstack(xs), *(layer.pop(x) for x in "qkv"))
    return layer


def arrange(weights, options):
    layers = [arrange_layer(under(f"layers.{i}.", weights), options) for i in range(DEPTH)]
    return {
        "embed": under("embed.", weights),
        "layers": arrange_layers(layers, options.loop),
        "norm": pair("norm", weights),
        "head": pair("head", weights),
    }


def dense(x, kernel, bias, axes=1):
    return jnp.tensordot(x, kernel, axes) + bias


def normalize(x, norm, options):
    variance = x.var(axis=-1, keepdims=True, ddof=options.ddof)
    x = (x - x.mean(axis=-1, keepdims=True)) / jnp.sqrt(variance + 1e-5)
    return x if norm is None else x * norm[0] + norm[1]


def embed(images, params, options):
    batch, kernel = len(images), params["patch.weight"]
    if options.embeds_by_product:
        patches = images.reshape(batch, 3, 2, PATCH, 3, PATCH).transpose(0, 2, 4, 1, 3, 5)
        if options.flattens_patches_channels_last:
            patches = jnp.moveaxis(patches, 3, 5)
        grid = patches.reshape(batch, 2, 3, -1) @ kernel.reshape(WIDTH, -1).T
    else:
        grid = jnp.moveaxis(jax.lax.conv(images, kernel, (PATCH, PATCH), "VALID"), 1, 3)
    if options.reads_patches_by_column:
        grid = grid.swapaxes(1, 2)
    x = grid.reshape(batch, -1, WIDTH) + params["patch.bias"]
    token = jnp.broadcast_to(params["token"], (batch, 1, WIDTH))
    return jnp.concatenate([token, x], axis=1) + params["positions"]


def attend(x, layer, options):
    if options.fuses_qkv:
        qkv = jnp.split(dense(x, *layer["qkv"]), 3, axis=-1)
    else:
        qkv = [dense(x, *layer[name]) for name in "qkv"]
    if options.splits_heads_last:
        qkv = [y.reshape(*x.shape[:2], -1, HEADS).swapaxes(2, 3) for y in qkv]
    q, k, v = (y.reshape(*x.shape[:2], HEADS, -1) for y in qkv)
    scores = jnp.einsum("bshk,bthk->bhst", q, k) * (WIDTH // HEADS) ** -0.5
    mixed = jnp.einsum("bhst,bthk->bshk", jax.nn.softmax(scores, options.softmax_axis), v)
    if options.splits_heads_in_weights:
        return dense(mixed, *layer["o"], axes=2)
    return dense(mixed.reshape(x.shape), *layer["o"])


def forward(params, images, options):
    def block(x, layer):
        x += attend(normalize(x, layer.get("attn_norm"), options), layer, options)
        hidden = dense(normalize(x, layer.get("mlp_norm"), options), *layer["up"])
        return x + dense(options.activation(hidden), *layer["down"])

    x = run_layers(block, embed(images, params["embed"], options), params["layers"], options.loop)
    if options.normalizes_one_token:
        x = x[:, :1]
    x = options.pool(normalize(x, params["norm"], options))
    return options.finish(dense(x, *params["head"]))

"""A port of a tiny Llama. The default options are plain and right."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from .arrangements import arrange_layers, run_layers, two_devices
from .weights import random_weights, under

VOCABULARY, WIDTH, HEADS, GROUPS, HEAD_WIDTH, HIDDEN, DEPTH = 37, 16, 4, 2, 4, 24, 3
INPUT = np.random.default_rng(1).integers(VOCABULARY, size=(2, 7), dtype=np.int32)
LAYER_SHAPES = {
    "attn_norm": (WIDTH,),
    "attn.q": (HEADS * HEAD_WIDTH, WIDTH),
    "attn.k": (GROUPS * HEAD_WIDTH, WIDTH),
    "attn.v": (GROUPS * HEAD_WIDTH, WIDTH),
    "attn.o": (WIDTH, HEADS * HEAD_WIDTH),
    "mlp_norm": (WIDTH,),
    "mlp.gate": (HIDDEN, WIDTH),
    "mlp.up": (HIDDEN, WIDTH),
    "mlp.down": (WIDTH, HIDDEN),
}
WEIGHTS = random_weights(
    {"embed.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,)}
    | {f"layers.{i}.{x}.weight": shape for i in range(DEPTH) for x, shape in LAYER_SHAPES.items()}
)
# Embeddings are small in trained models too, which is why the first norm's epsilon matters.
WEIGHTS["embed.weight"] *= 0.2
LAYER_PRODUCTS = ["q", "k", "v", "scores", "mix", "o", "gate", "up", "down"]
# What a recording of the plain port holds, in order.
STEPS = [*(f"{i}.{name}" for i in range(DEPTH) for name in LAYER_PRODUCTS), "head", "output"]


@dataclasses.dataclass
class Options:
    # Arrangements.
    loop: str = "python"
    fuses_qkv: bool = False
    fuses_gate_and_up: bool = False
    folds_norms: bool = False
    folds_scale: bool = False
    pads_vocabulary: bool = False
    embeds_by_product: bool = False
    uses_library_attention: bool = False
    splits_mlp_over_devices: bool = False
    # Right together, and each wrong alone.
    interleaves_weights: bool = False
    rotates_neighbours: bool = False
    # Mistakes.
    depth: int = DEPTH
    epsilon: float = 1e-5
    rotary_base: float = 1e4
    scale: float = HEAD_WIDTH**-0.5
    is_causal: bool = True
    tiles_groups: bool = False
    merges_heads_last: bool = False
    adds_residual: bool = True
    activation: Callable = jax.nn.silu
    finish: Callable = lambda logits: logits


def interleave(kernel):
    return kernel.reshape(WIDTH, -1, 2, HEAD_WIDTH // 2).swapaxes(2, 3).reshape(kernel.shape)


def arrange_layer(weights, options):
    layer = {name.split(".")[-2]: x.T for name, x in weights.items()}
    if options.interleaves_weights:
        layer["q"], layer["k"] = interleave(layer["q"]), interleave(layer["k"])
    if options.folds_scale:
        layer["q"] = layer["q"] * options.scale
    if options.folds_norms:
        for norm, names in {"attn_norm": ["q", "k", "v"], "mlp_norm": ["gate", "up"]}.items():
            gain = layer.pop(norm)
            for name in names:
                layer[name] = gain[:, None] * layer[name]
    if options.fuses_qkv:
        layer["qkv"] = np.hstack([layer.pop(name) for name in "qkv"])
    if options.fuses_gate_and_up:
        layer["gate_and_up"] = np.hstack([layer.pop("gate"), layer.pop("up")])
    return layer


def arrange(weights, options):
    layers = [arrange_layer(under(f"layers.{i}.", weights), options) for i in range(options.depth)]
    embed = weights["embed.weight"]
    if options.pads_vocabulary:
        embed = np.pad(embed, [(0, 64 - VOCABULARY), (0, 0)])
    layers = arrange_layers(layers, options.loop)
    return {"embed": embed, "layers": layers, "norm": weights["norm.weight"]}


def normalize(x, gain, options):
    x *= jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + options.epsilon)
    return x if gain is None else x * gain


def rotate(x, options):
    frequencies = options.rotary_base ** -(np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    angles = np.outer(np.arange(x.shape[1]), frequencies).astype(np.float32)[:, None]
    cos, sin = np.cos(angles), np.sin(angles)
    if options.rotates_neighbours:
        a, b = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
        return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def mix(q, k, v, options):
    scale = 1.0 if options.folds_scale else options.scale
    if options.uses_library_attention:
        return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=options.is_causal)
    if options.tiles_groups:
        k, v = (jnp.tile(x, (1, 1, HEADS // GROUPS, 1)) for x in (k, v))
    else:
        k, v = (jnp.repeat(x, HEADS // GROUPS, axis=2) for x in (k, v))
    scores = jnp.einsum("bshk,bthk->bhst", q, k) * scale
    if options.is_causal:
        scores = jnp.where(np.tri(q.shape[1], dtype=bool), scores, -1e38)
    return jnp.einsum("bhst,bthk->bshk", jax.nn.softmax(scores), v)


def attend(x, layer, options):
    if options.fuses_qkv:
        qkv = jnp.split(x @ layer["qkv"], [WIDTH, WIDTH + GROUPS * HEAD_WIDTH], axis=-1)
    else:
        qkv = [x @ layer[name] for name in "qkv"]
    q, k, v = (y.reshape(*x.shape[:2], -1, HEAD_WIDTH) for y in qkv)
    mixed = mix(rotate(q, options), rotate(k, options), v, options)
    if options.merges_heads_last:
        mixed = mixed.swapaxes(2, 3)
    return mixed.reshape(x.shape) @ layer["o"]


def feed_forward(x, layer, options):
    def gated(x, gate, up, down):
        return (options.activation(x @ gate) * (x @ up)) @ down

    if options.fuses_gate_and_up:
        gate, up = jnp.split(x @ layer["gate_and_up"], 2, axis=-1)
        return (options.activation(gate) * up) @ layer["down"]
    arguments = x, layer["gate"], layer["up"], layer["down"]
    if options.splits_mlp_over_devices:
        return jax.shard_map(
            lambda *shards: jax.lax.psum(gated(*shards), "devices"),
            mesh=two_devices(),
            in_specs=(P(), P(None, "devices"), P(None, "devices"), P("devices")),
            out_specs=P(),
        )(*arguments)
    return gated(*arguments)


def forward(params, tokens, options):
    def block(x, layer):
        attended = attend(normalize(x, layer.get("attn_norm"), options), layer, options)
        x = x + attended if options.adds_residual else attended
        return x + feed_forward(normalize(x, layer.get("mlp_norm"), options), layer, options)

    if options.embeds_by_product:
        x = jax.nn.one_hot(tokens, len(params["embed"])) @ params["embed"]
    else:
        x = params["embed"][tokens]
    x = run_layers(block, x, params["layers"], options.loop)
    logits = normalize(x, params["norm"], options) @ params["embed"].T
    return options.finish(logits[..., :VOCABULARY])

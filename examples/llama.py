"""A Llama in plain JAX, with its layers stacked, and the rules that port Hugging Face's to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxmeta as jm

L = "model.layers.{l}."
RULES = [
    jm.Rule("model.embed_tokens.weight", "embed"),
    # Hugging Face keeps the two halves of each rotary pair apart, and here they are side by side.
    jm.Rule(L + "self_attn.q_proj.weight", "layers/q", "(h 2 r) d -> l d h (r 2)"),
    jm.Rule(L + "self_attn.k_proj.weight", "layers/k", "(g 2 r) d -> l d g (r 2)"),
    jm.Rule(L + "self_attn.v_proj.weight", "layers/v", "(g k) d -> l d g k"),
    jm.Rule(L + "self_attn.o_proj.weight", "layers/o", "d (h k) -> l h k d"),
    jm.Rule(
        [L + "mlp.gate_proj.weight", L + "mlp.up_proj.weight"], "layers/up", "f d -> l d (f + f)"
    ),
    jm.Rule(L + "mlp.down_proj.weight", "layers/down", "d f -> l f d"),
    jm.Rule(L + "input_layernorm.weight", "layers/attention_norm", "d -> l d"),
    jm.Rule(L + "post_attention_layernorm.weight", "layers/mlp_norm", "d -> l d"),
    jm.Rule("model.norm.weight", "norm"),
    jm.Rule("lm_head.weight", "head", "v d -> d v", optional=True),
    # Some checkpoints with a tied head store it all the same.
    jm.Rule("lm_head.weight", "embed", optional=True),
]
# LoRA for the queries and the values, by peft's names. `n` is the rank.
A = "base_model.model." + L + "self_attn."
ADAPTER_RULES = [
    jm.Rule(A + "{x}_proj.lora_A.weight", "{x}/down", "n d -> l d n"),
    jm.Rule(A + "q_proj.lora_B.weight", "q/up", "(h 2 r) n -> l n h (r 2)"),
    jm.Rule(A + "v_proj.lora_B.weight", "v/up", "(g k) n -> l n g k"),
]


class Config(NamedTuple):
    rope_theta: float
    epsilon: float


def from_config(config):
    """The `Config` and the parameters' metas, from the contents of a config.json."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (
        config["model_type"] != "llama"
        or rope.get("rope_type", rope.get("type", "default")) != "default"
    ):
        raise ValueError("this is a plain Llama, without scaled rotary embeddings")

    def weight(*shape):
        return jm.TensorMeta(shape, "float32")

    layer = {
        "q": weight("d", "heads", "k"),
        "k": weight("d", "groups", "k"),
        "v": weight("d", "groups", "k"),
        "o": weight("heads", "k", "d"),
        "up": weight("d", "2*f"),
        "down": weight("f", "d"),
        "attention_norm": weight("d"),
        "mlp_norm": weight("d"),
    }
    metas = {
        "embed": weight("vocabulary", "d"),
        "layers": jm.TreeMeta(layer).batched(config["num_hidden_layers"]),
        "norm": weight("d"),
        "head": None if config.get("tie_word_embeddings") else weight("d", "vocabulary"),
    }
    d, heads = config["hidden_size"], config["num_attention_heads"]
    bound = jm.TreeMeta(metas).bind(
        d=d,
        heads=heads,
        groups=config["num_key_value_heads"],
        k=config.get("head_dim") or d // heads,
        f=config["intermediate_size"],
        vocabulary=config["vocab_size"],
    )
    return Config(rope.get("rope_theta") or config["rope_theta"], config["rms_norm_eps"]), bound


def normalize(x, gain, config):
    scaled = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.epsilon)
    return scaled * gain[None, None]


def rotate(x, config):
    _, length, _, k = x.shape
    angles = jnp.outer(jnp.arange(length) * 1.0, config.rope_theta ** -(jnp.arange(0, k, 2) / k))
    cos, sin = jnp.cos(angles)[None, :, None], jnp.sin(angles)[None, :, None]
    a, b = x[..., 0::2], x[..., 1::2]
    rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1)
    return rotated.reshape(x.shape).astype(x.dtype)


def forward(params, tokens, config):
    """Logits for `tokens` [batch, seq]."""

    def block(x, layer):
        y = normalize(x, layer["attention_norm"], config)
        q, k, v = (jnp.einsum("bsd,dhk->bshk", y, layer[name]) for name in "qkv")
        seen = jax.nn.dot_product_attention(rotate(q, config), rotate(k, config), v, is_causal=True)
        x += jnp.einsum("bshk,hkd->bsd", seen, layer["o"])
        gate, up = jnp.split(normalize(x, layer["mlp_norm"], config) @ layer["up"], 2, axis=-1)
        return x + (jax.nn.silu(gate) * up) @ layer["down"], None

    x, _ = jax.lax.scan(block, params["embed"][tokens], params["layers"])
    head = params["embed"].T if params["head"] is None else params["head"]
    return normalize(x, params["norm"], config) @ head

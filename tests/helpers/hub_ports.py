"""Ports of GPT-2, ViT and Whisper. The last two keep the stored names and layouts."""

import jax
import jax.numpy as jnp

import jaxmeta as jm
from helpers.hub_models import USES_HUB
from helpers.proving.weights import under

# The hub's GPT-2 has no prefix, and has its attention masks among its weights.
H = "" if USES_HUB else "transformer."
GPT2_RULES = [
    jm.Rule(
        H + "h.{l}.attn.c_attn.weight",
        ["h/{l}/q", "h/{l}/k", "h/{l}/v"],
        "d (h k + h k + h k) -> d h k",
    ),
    jm.Rule(
        H + "h.{l}.attn.c_attn.bias",
        [f"h/{{l}}/{x}_bias" for x in "qkv"],
        "(h k + h k + h k) -> h k",
    ),
    jm.Rule(H + "wte.weight", "head", "v d -> d v"),
    jm.Rule(H + "{*p}", "{*p}"),
    jm.Rule("h.*.attn.bias", None, optional=True),
]


def gpt2_metas(config):
    def weight(*shape):
        return jm.TensorMeta(shape, "float32")

    def dense(rows, columns):
        return {"weight": weight(rows, columns), "bias": weight(columns)}

    norm, heads = {"weight": weight("d"), "bias": weight("d")}, (config.n_head, "k")
    layer = {
        **dict.fromkeys("qkv", weight("d", *heads)),
        **{f"{name}_bias": weight(*heads) for name in "qkv"},
        "attn": {"c_proj": dense("d", "d")},
        "mlp": {"c_fc": dense("d", "4*d"), "c_proj": dense("4*d", "d")},
        "ln_1": norm,
        "ln_2": norm,
    }
    tables = {"wte": {"weight": weight("v", "d")}, "wpe": {"weight": weight("positions", "d")}}
    return tables | {"h": [layer] * config.n_layer, "ln_f": norm, "head": weight("d", "v")}


@jax.numpy_rank_promotion("allow")
def gpt2_logits(params, tokens):
    def normalize(x, norm):
        return jax.nn.standardize(x, algorithm="stable") * norm["weight"] + norm["bias"]

    def dense(x, layer):
        return x @ layer["weight"] + layer["bias"]

    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][: tokens.shape[1]]
    for layer in params["h"]:
        y = normalize(x, layer["ln_1"])
        qkv = (jnp.einsum("bsd,dhk->bshk", y, layer[n]) + layer[f"{n}_bias"] for n in "qkv")
        seen = jax.nn.dot_product_attention(*qkv, is_causal=True)
        x += dense(seen.reshape(x.shape), layer["attn"]["c_proj"])
        y = jax.nn.gelu(dense(normalize(x, layer["ln_2"]), layer["mlp"]["c_fc"]))
        x += dense(y, layer["mlp"]["c_proj"])
    return normalize(x, params["ln_f"]) @ params["head"]


def load_as_stored(source):
    metas = {meta.name: meta for meta in jm.read(source).values()}
    return jm.load(metas, source, device="cpu")


def linear(x, params, name):
    return x @ params[f"{name}.weight"].T + params.get(f"{name}.bias", 0)


def layer_norm(x, params, name, epsilon=1e-5):
    x = jax.nn.standardize(x, epsilon=epsilon, algorithm="stable")
    return x * params[f"{name}.weight"] + params[f"{name}.bias"]


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


def attend(q, k, v, heads, *, is_causal=False):
    by_head = (x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))
    return jax.nn.dot_product_attention(*by_head, is_causal=is_causal).reshape(q.shape)


@jax.numpy_rank_promotion("allow")
def vit_logits(params, images, config, activation=gelu):
    def normalize(x, params, name):
        return layer_norm(x, params, name, config.layer_norm_eps)

    embed = under("vit.embeddings.", params)
    patch = under("patch_embeddings.projection.", embed)
    grid = jax.lax.conv(images, patch["weight"], [config.patch_size] * 2, "VALID")
    x = grid.reshape(*grid.shape[:2], -1).mT + patch["bias"]
    x = jnp.concatenate([embed["cls_token"].repeat(len(x), axis=0), x], axis=1)
    x += embed["position_embeddings"]
    for index in range(config.num_hidden_layers):
        layer = under(f"vit.encoder.layer.{index}.", params)
        y = normalize(x, layer, "layernorm_before")
        qkv = (linear(y, layer, f"attention.attention.{n}") for n in ("query", "key", "value"))
        x += linear(attend(*qkv, config.num_attention_heads), layer, "attention.output.dense")
        y = linear(normalize(x, layer, "layernorm_after"), layer, "intermediate.dense")
        x += linear(activation(y), layer, "output.dense")
    return linear(normalize(x, params, "vit.layernorm")[:, 0], params, "classifier")


def whisper_layer(x, layer, heads, audio=None, *, is_causal=False):
    def attention(name, x, context=None, **options):
        y = layer_norm(x, layer, f"{name}_layer_norm")
        q = linear(y, layer, f"{name}.q_proj")
        k, v = (linear(y if context is None else context, layer, f"{name}.{n}_proj") for n in "kv")
        return linear(attend(q, k, v, heads, **options), layer, f"{name}.out_proj")

    x += attention("self_attn", x, is_causal=is_causal)
    if audio is not None:
        x += attention("encoder_attn", x, audio)
    y = linear(layer_norm(x, layer, "final_layer_norm"), layer, "fc1")
    return x + linear(gelu(y), layer, "fc2")


@jax.numpy_rank_promotion("allow")
def whisper_logits(params, features, tokens, config, *, is_causal=True):
    encoder, decoder = under("model.encoder.", params), under("model.decoder.", params)
    x = features
    for name, stride in {"conv1": 1, "conv2": 2}.items():
        x = jax.lax.conv_general_dilated(x, encoder[f"{name}.weight"], [stride], [(1, 1)])
        x = gelu(x + encoder[f"{name}.bias"][:, None])
    x = x.mT + encoder["embed_positions.weight"]
    for index in range(config.encoder_layers):
        x = whisper_layer(x, under(f"layers.{index}.", encoder), config.encoder_attention_heads)
    audio = layer_norm(x, encoder, "layer_norm")

    table = decoder["embed_tokens.weight"]
    x = table[tokens] + decoder["embed_positions.weight"][: tokens.shape[1]]
    for index in range(config.decoder_layers):
        layer = under(f"layers.{index}.", decoder)
        x = whisper_layer(x, layer, config.decoder_attention_heads, audio, is_causal=is_causal)
    return layer_norm(x, decoder, "layer_norm") @ table.T

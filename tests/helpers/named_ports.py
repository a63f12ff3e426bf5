"""Small checkpoints with the names of published ones, and models for them in several styles.

Each port is written out tensor by tensor, so its own rules say what the right load is.
"""

import math
import re

import numpy as np

import jaxmeta as jm

SIZES = {"d": 12, "h": 4, "k": 3, "g": 2, "f": 20, "v": 50, "n": 9, "c": 7, "t": 2, "p": 5}
# A style's names for a matrix, a norm's scale and bias, a bias and a table.
STYLES = {
    "flax": ("kernel", "scale", "bias", "bias", "embedding"),
    "haiku": ("w", "scale", "offset", "b", "embeddings"),
    "equinox": ("weight", "weight", "bias", "bias", "weight"),
}


def _shape(dims, sizes):
    shape = []
    for dim in re.findall(r"\([^)]*\)|\w+", dims):
        terms = [term.split() for term in dim.strip("()").split("+")]
        shape.append(sum(math.prod(int(sizes.get(x, x)) for x in term) for term in terms))
    return tuple(shape)


class Port:
    """`{l}` in a stored name is stacked, over three layers."""

    def __init__(self, style="flax"):
        self.style, self.stored, self.model, self.rules = style, {}, {}, []
        self._random = np.random.default_rng(0)

    def extra(self, key, *shape, dtype="float32"):
        self.stored[key] = self._random.normal(size=shape).astype(dtype)

    def add(self, keys, paths, pattern="d -> d", **sizes):
        sizes = SIZES | {"l": 3, "e": 5} | sizes
        keys, paths = keys.split(), paths.split()
        left, right = (side.split(",") for side in pattern.split("->"))
        for key, dims in zip(keys, left * len(keys), strict=False):
            for layer, expert in np.ndindex(3, 5):
                if key.format(l=layer, e=expert) not in self.stored:
                    self.extra(key.format(l=layer, e=expert), *_shape(dims, sizes))
        for path, dims in zip(paths, right * len(paths), strict=False):
            self.model[path] = jm.TensorMeta(_shape(dims, sizes), "float32")
        self.rules.append(jm.Rule(keys, paths, pattern))

    def _add_leaf(self, keys, paths, leaf, which, left, right, **sizes):
        stack = "l " * ("{l}" in keys) + "e " * ("{e}" in keys)
        keys = " ".join(f"{key}.{leaf}" for key in keys.split())
        paths = " ".join(f"{path}/{STYLES[self.style][which]}" for path in paths.split())
        self.add(keys, paths, f"{left} -> {stack}{right}", **sizes)

    def dense(self, key, path, outputs="d", inputs="d", bias=True, conv1d=False):
        sizes = {"o": _shape(outputs, SIZES)[0], "i": _shape(inputs, SIZES)[0]}
        right = "o i" if self.style == "equinox" else "i o"
        self._add_leaf(key, path, "weight", 0, "i o" if conv1d else "o i", right, **sizes)
        if bias:
            self._add_leaf(key, path, "bias", 3, "o", "o", **sizes)

    def attention(self, keys, paths, bias="qkvo"):
        """With split heads."""
        for role, key, path in zip("qkvo", keys, paths, strict=True):
            left, right = ("d (h k)", "h k d") if role == "o" else ("(h k) d", "d h k")
            self._add_leaf(key, path, "weight", 0, left, right)
            if role in bias:
                left, right = ("d", "d") if role == "o" else ("(h k)", "h k")
                self._add_leaf(key, path, "bias", 3, left, right)

    def norm(self, key, path, bias=True, leaves=("weight", "bias"), **sizes):
        self._add_leaf(key, path, leaves[0], 1, "d", "d", **sizes)
        if bias:
            self._add_leaf(key, path, leaves[1], 2, "d", "d", **sizes)

    def table(self, key, path, rows="v", width="d"):
        self._add_leaf(key, path, "weight", 4, f"{rows} {width}", f"{rows} {width}")

    def conv(self, key, path, o, i, window="y x", size=3, bias=False):
        right = f"o i {window}" if self.style == "equinox" else f"{window} i o"
        self._add_leaf(key, path, "weight", 0, f"o i {window}", right, o=o, i=i, x=size, y=size)
        if bias:
            ones = " 1" * len(window.split()) * (self.style == "equinox")
            self._add_leaf(key, path, "bias", 3, "o", f"o{ones}", o=o)

    def batch_norm(self, key, path, width):
        self.norm(key, path, d=width)
        self.extra(f"{key}.num_batches_tracked", dtype="int64")
        for name in ("mean", "var"):
            leaf = f"~/{name}_ema/average" if self.style == "haiku" else name
            stats = path.replace("params/", "batch_stats/")
            self.add(f"{key}.running_{name}", f"{stats}/{leaf}", d=width)

    def wrong_with(self, rules):
        """The paths that these rules do not load as the port's own do."""
        right = jm.load(self.model, self.stored, rules=self.rules, subset=True, xp=np)
        found = jm.load(self.model, self.stored, rules=rules, xp=np)
        return [path for path in right if not np.array_equal(right[path], found[path])]


def _under(prefix, names):
    return [prefix + name for name in names.split()]


def gpt2(style, block, names, top):
    port = Port(style)
    norm1, qkv, out, norm2, up, down = names.split(",")
    for layer in ["{l}"] if "{" not in block else range(3):
        h, b = f"h.{layer}.", block.format(layer)
        port.norm(h + "ln_1", b + norm1)
        port.norm(h + "ln_2", b + norm2)
        if " " in qkv:
            kernels, biases = (
                _under(b, qkv.replace(" ", f"/{x} ") + f"/{x}") for x in ("kernel", "bias")
            )
            port.add(h + "attn.c_attn.weight", " ".join(kernels), "d (h k + h k + h k) -> d h k")
            port.add(h + "attn.c_attn.bias", " ".join(biases), "(h k + h k + h k) -> h k")
            port.add(h + "attn.c_proj.weight", f"{b}{out}/kernel", "(h k) d -> h k d")
            port.add(h + "attn.c_proj.bias", f"{b}{out}/bias")
        else:
            port.dense(h + "attn.c_attn", b + qkv, "(3 d)", conv1d=True)
            port.dense(h + "attn.c_proj", b + out, conv1d=True)
        port.dense(h + "mlp.c_fc", b + up, "f", conv1d=True)
        port.dense(h + "mlp.c_proj", b + down, "d", "f", conv1d=True)
    for layer in range(3):
        port.extra(f"h.{layer}.attn.bias", 1, 1, 9, 9)
    tokens, positions, norm, *head = top.split()
    port.table("wte", tokens)
    port.table("wpe", positions, "n")
    port.norm("ln_f", norm)
    for path in head:
        port.dense("wte", path, "v", bias=False)
    return port


def llama(style, block, names, top):
    port = Port(style)
    norm1, q, k, v, o, norm2, gate, up, down = names.split()
    for layer in ["{l}"] if "{" not in block else range(3):
        h, b = f"model.layers.{layer}.", block.format(layer)
        port.norm(h + "input_layernorm", b + norm1, bias=False)
        port.norm(h + "post_attention_layernorm", b + norm2, bias=False)
        for key, path, rows in [("q", q, "d"), ("k", k, "(g k)"), ("v", v, "(g k)"), ("o", o, "d")]:
            port.dense(f"{h}self_attn.{key}_proj", b + path, rows, bias=False)
        port.dense(h + "mlp.gate_proj", b + gate, "f", bias=False)
        port.dense(h + "mlp.up_proj", b + up, "f", bias=False)
        port.dense(h + "mlp.down_proj", b + down, "d", "f", bias=False)
    tokens, norm, head = top.split()
    port.table("model.embed_tokens", tokens)
    port.norm("model.norm", norm, bias=False)
    port.dense("lm_head", head, "v", bias=False)
    return port


def stacked_llama(fused=False, heads_first=False):
    port, h = Port(), "model.layers.{l}."
    q, k, v, o = (f"{h}self_attn.{x}_proj.weight" for x in "qkvo")
    if fused:
        pattern = "(h k) d, (g k) d, (g k) d -> l d (h + g + g) k"
        port.add(f"{q} {k} {v}", "layers/wqkv", pattern)
    else:
        for key, path, n in [(q, "q", "h"), (k, "k", "g"), (v, "v", "g")]:
            right = f"{n} d k" if heads_first else f"d {n} k"
            port.add(key, f"layers/{path}", f"({n} k) d -> l {right}")
    port.add(o, "layers/wo" if fused else "layers/o", "d (h k) -> l h k d")
    gate_and_up = f"{h}mlp.gate_proj.weight {h}mlp.up_proj.weight"
    pattern = "f d -> l (1 + 1) d f" if heads_first else "f d -> l d (f + f)"
    port.add(gate_and_up, "layers/gate_up" if fused else "layers/up", pattern)
    port.add(h + "mlp.down_proj.weight", "layers/down", "d f -> l f d")
    port.add(h + "input_layernorm.weight", "layers/attention_norm", "d -> l d")
    port.add(h + "post_attention_layernorm.weight", "layers/mlp_norm", "d -> l d")
    port.add("model.embed_tokens.weight", "embed", "v d -> v d")
    port.add("model.embed_tokens.weight", "unembed", "v d -> d v")
    port.add("model.norm.weight", "norm")
    return port


def experts():
    port, h = Port(), "model.layers.{l}.mlp."
    port.dense(h + "gate", "blocks/moe/router", "c", bias=False)
    port.dense(h + "experts.{e}.gate_proj", "blocks/moe/gate", "f", bias=False)
    port.dense(h + "experts.{e}.up_proj", "blocks/moe/up", "f", bias=False)
    port.dense(h + "experts.{e}.down_proj", "blocks/moe/down", "d", "f", bias=False)
    return port


def t5(norms, attentions, roles):
    port = Port()
    for tower in ("encoder", "decoder"):
        kinds = ["SelfAttention", "EncDecAttention"][: 1 + (tower == "decoder")]
        for layer in range(3):
            h, b = f"{tower}.block.{layer}.layer.", f"{tower}/layers_{layer}/"
            for at, kind in enumerate(kinds):
                path = b + attentions.split()[at]
                port.norm(f"{h}{at}.layer_norm", b + norms.split()[at], bias=False)
                for key, role in zip("qkvo", roles.split(), strict=True):
                    port.dense(f"{h}{at}.{kind}.{key}", f"{path}/{role}", bias=False)
            h += f"{len(kinds)}."
            port.norm(h + "layer_norm", b + norms.split()[2], bias=False)
            port.dense(h + "DenseReluDense.wi", b + "mlp/wi", "f", bias=False)
            port.dense(h + "DenseReluDense.wo", b + "mlp/wo", "d", "f", bias=False)
        key = f"{tower}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        port.add(key, f"{tower}/relpos_bias/rel_embedding", "n h -> h n")
        port.norm(f"{tower}.final_layer_norm", f"{tower}/{tower}_norm", bias=False)
    port.table("shared", "token_embedder")
    return port


def whisper(style, norms, attentions, roles, mlp, final):
    port = Port(style)
    for tower in ("encoder", "decoder"):
        for layer in range(3):
            h, b = f"model.{tower}.layers.{layer}.", f"{tower}/blocks/{layer}/"
            for at, kind in enumerate(["self_attn", "encoder_attn"][: 1 + (tower == "decoder")]):
                port.norm(f"{h}{kind}_layer_norm", b + norms.split()[at])
                keys = _under(f"{h}{kind}.", "q_proj k_proj v_proj out_proj")
                paths = _under(f"{b}{attentions.split()[at]}/", roles)
                for key, path in zip(keys, paths, strict=True):
                    port.dense(key, path, bias="k_proj" not in key)
            port.norm(h + "final_layer_norm", b + norms.split()[2])
            port.dense(h + "fc1", b + mlp.split()[0], "f")
            port.dense(h + "fc2", b + mlp.split()[1], "d", "f")
        port.norm(f"model.{tower}.layer_norm", f"{tower}/{final}")
    port.conv("model.encoder.conv1", "encoder/conv1", 12, 8, "x", bias=True)
    port.conv("model.encoder.conv2", "encoder/conv2", 12, 12, "x", bias=True)
    port.add("model.encoder.embed_positions.weight", "encoder/positional_embedding", "c d -> c d")
    port.add("model.decoder.embed_positions.weight", "decoder/positional_embedding", "n d -> n d")
    port.table("model.decoder.embed_tokens", "decoder/token_embedding")
    return port


def bert(style, names_in, top):
    port, leaves = Port(style), ("gamma", "beta")
    for layer in range(3):
        h = f"bert.encoder.layer.{layer}."
        *roles, norm1, up, down, norm2 = names_in(layer)
        keys = _under(h + "attention.", "self.query self.key self.value output.dense")
        if style == "flax":
            port.attention(keys, roles)
        else:
            for key, path in zip(keys, roles, strict=True):
                port.dense(key, path)
        port.norm(h + "attention.output.LayerNorm", norm1, leaves=leaves)
        port.dense(h + "intermediate.dense", up, "f")
        port.dense(h + "output.dense", down, "d", "f")
        port.norm(h + "output.LayerNorm", norm2, leaves=leaves)
    words, positions, types, norm, pooler = top.split()
    port.table("bert.embeddings.word_embeddings", words)
    port.table("bert.embeddings.position_embeddings", positions, "n")
    port.table("bert.embeddings.token_type_embeddings", types, "t")
    port.norm("bert.embeddings.LayerNorm", norm, leaves=leaves)
    port.dense("bert.pooler.dense", pooler)
    port.extra("cls.predictions.bias", 50)
    port.extra("cls.predictions.transform.dense.weight", 12, 12)
    for name in ("dense.bias", "LayerNorm.gamma", "LayerNorm.beta"):
        port.extra(f"cls.predictions.transform.{name}", 12)
    return port


def linen_bert_layer(layer):
    roles = _under("MultiHeadDotProductAttention_0/", "query key value out")
    rest = ["LayerNorm_0", "MlpBlock_0/Dense_0", "MlpBlock_0/Dense_1", "LayerNorm_1"]
    return [f"params/EncoderBlock_{layer}/{name}" for name in roles + rest]


def equinox_bert_layer(layer):
    roles = _under("attention_block/attention/", "query_proj key_proj value_proj output_proj")
    rest = ["attention_block/layernorm", *_under("ff_block/", "mlp output layernorm")]
    return [f"encoder/layers/{layer}/{name}" for name in roles + rest]


def _counted(name, number):
    return f"{name}_{number}" if number else name


def haiku_bert_layer(layer):
    roles = _under(_counted("multi_head_attention", layer) + "/", "query key value linear")
    norms = [_counted("layer_norm", 2 * layer + at) for at in (0, 1)]
    linears = [_counted("linear", 2 * layer + at) for at in (0, 1)]
    return [f"transformer/{name}" for name in [*roles, norms[0], *linears, norms[1]]]


def resnet18(style, block, names, top):
    port, width = Port(style), 4
    conv1, norm1, conv2, norm2, shortcut, shortcut_norm = names.split()
    for stage, at in np.ndindex(4, 2):
        h = f"layer{stage + 1}.{at}."
        b = block.format(stage=stage, at=at, flat=2 * stage + at)
        before, width = width, 4 * 2**stage
        port.conv(h + "conv1", b + conv1, width, before)
        port.conv(h + "conv2", b + conv2, width, width)
        port.batch_norm(h + "bn1", b + norm1, width)
        port.batch_norm(h + "bn2", b + norm2, width)
        if before != width:
            port.conv(h + "downsample.0", b + shortcut, width, before, size=1)
            port.batch_norm(h + "downsample.1", b + shortcut_norm, width)
    conv, norm, head = top.split()
    port.conv("conv1", conv, 4, 3, size=7)
    port.batch_norm("bn1", norm, 4)
    port.dense("fc", head, "c", "32")
    return port


def timm_vit():
    port = Port()
    for layer in range(3):
        h, b = f"blocks.{layer}.", f"Transformer/encoderblock_{layer}/"
        roles = _under(b + "MultiHeadDotProductAttention_1/", "query key value")
        for key, leaf, pattern in [
            ("weight", "kernel", "(h k + h k + h k) d -> d h k"),
            ("bias", "bias", "(h k + h k + h k) -> h k"),
        ]:
            port.add(f"{h}attn.qkv.{key}", " ".join(f"{x}/{leaf}" for x in roles), pattern)
        out = b + "MultiHeadDotProductAttention_1/out"
        port.add(h + "attn.proj.weight", out + "/kernel", "d (h k) -> h k d")
        port.add(h + "attn.proj.bias", out + "/bias")
        port.norm(h + "norm1", b + "LayerNorm_0")
        port.norm(h + "norm2", b + "LayerNorm_2")
        port.dense(h + "mlp.fc1", b + "MlpBlock_3/Dense_0", "f")
        port.dense(h + "mlp.fc2", b + "MlpBlock_3/Dense_1", "d", "f")
    port.conv("patch_embed.proj", "embedding", 12, 3, size=2, bias=True)
    port.add("cls_token", "cls", "1 1 d -> d")
    port.add("pos_embed", "Transformer/posembed_input/pos_embedding", "b n d -> b n d", b=1)
    port.norm("norm", "Transformer/encoder_norm")
    port.dense("head", "head", "c")
    return port


def transformers_vit():
    """The model's names are those of bonsai's ViT."""
    port = Port()
    for layer in range(3):
        h, b = f"vit.encoder.layer.{layer}.", f"layers/{layer}/"
        keys = _under(
            h + "attention.", "attention.query attention.key attention.value output.dense"
        )
        port.attention(keys, _under(b + "attention/", "query key value out"))
        port.dense(h + "intermediate.dense", b + "linear1", "f")
        port.dense(h + "output.dense", b + "linear2", "d", "f")
        for name in ("layernorm_before", "layernorm_after"):
            port.norm(h + name, b + name)
    h, b = "vit.embeddings.", "pos_embeddings/"
    port.conv(h + "patch_embeddings.projection", b + "projection", 12, 3, size=2, bias=True)
    port.add(h + "cls_token", b + "cls_token", "1 1 d -> 1 1 d")
    port.add(h + "position_embeddings", b + "pos_embeddings", "1 n d -> 1 n d")
    port.norm("vit.layernorm", "ln")
    port.dense("classifier", "classifier", "c")
    return port


def transformers_resnet50():
    """The model's names are those of bonsai's ResNet-50."""
    port, before = Port(), 2

    def unit(key, conv, norm, o, i, size):
        port.conv(key + "convolution", conv, o, i, size=size)
        port.batch_norm(key + "normalization", norm, o)

    unit("resnet.embedder.embedder.", "stem/conv", "stem/bn", 2, 3, 7)
    for stage, depth in enumerate([2, 3, 4, 2]):
        width = 2 * 2**stage
        for at in range(depth):
            h, b = f"resnet.encoder.stages.{stage}.layers.{at}.", f"layer{stage}/blocks/{at}/"
            shapes = [(width, before, 1), (width, width, 3), (4 * width, width, 1)]
            for n, shape in enumerate(shapes):
                unit(f"{h}layer.{n}.", f"{b}conv{n}", f"{b}bn{n}", *shape)
            if at == 0:
                unit(h + "shortcut.", *_under(b + "downsample/", "conv bn"), 4 * width, before, 1)
            before = 4 * width
    port.dense("classifier.1", "fc", "c", "64")
    return port


PORTS = {
    "gpt2-nnx": lambda: gpt2(
        "flax",
        "blocks/{}/",
        "ln1,attn/qkv,attn/proj,ln2,mlp/fc1,mlp/fc2",
        "tok_emb pos_emb ln_f head",
    ),
    "gpt2-linen": lambda: gpt2(
        "flax",
        "params/Block_{}/",
        "LayerNorm_0,Attention_0/query Attention_0/key Attention_0/value,Attention_0/out,"
        "LayerNorm_1,Mlp_0/Dense_0,Mlp_0/Dense_1",
        "params/Embed_0 params/Embed_1 params/LayerNorm_0",
    ),
    "gpt2-equinox": lambda: gpt2(
        "equinox",
        "h/{}/",
        "ln_1,attn/c_attn,attn/c_proj,ln_2,mlp/c_fc,mlp/c_proj",
        "wte wpe ln_f lm_head",
    ),
    "gpt2-scanned": lambda: gpt2(
        "haiku",
        "stack/",
        "pre_norm,mha/in,mha/out,post_norm,ffn/up,ffn/down",
        "embed positions norm",
    ),
    "llama-nnx": lambda: llama(
        "flax",
        "layers/{}/",
        "input_layernorm attn/q_proj attn/k_proj attn/v_proj attn/o_proj post_attention_layernorm "
        "mlp/gate_proj mlp/up_proj mlp/down_proj",
        "embedder final_norm lm_head",
    ),
    "llama-numbered": lambda: llama(
        "flax",
        "h/{}/",
        "attention_norm attention/wq attention/wk attention/wv attention/wo ffn_norm "
        "feed_forward/w1 feed_forward/w3 feed_forward/w2",
        "tok_embeddings norm output",
    ),
    "llama-scanned": lambda: llama(
        "flax",
        "decoder/layers/",
        "pre_self_attention_layer_norm self_attention/query self_attention/key "
        "self_attention/value self_attention/out post_self_attention_layer_norm "
        "mlp/wi_0 mlp/wi_1 mlp/wo",
        "token_embedder decoder/decoder_norm decoder/logits_dense",
    ),
    "llama-equinox": lambda: llama(
        "equinox", "blocks/{}/", "norm1 q k v o norm2 w_gate w_up w_down", "embedding norm head"
    ),
    "llama-stacked": stacked_llama,
    "llama-fused": lambda: stacked_llama(fused=True),
    "llama-heads-first": lambda: stacked_llama(heads_first=True),
    "experts": experts,
    "t5-named": lambda: t5(
        "pre_self_attention_layer_norm pre_cross_attention_layer_norm pre_mlp_layer_norm",
        "self_attention encoder_decoder_attention",
        "query key value out",
    ),
    "t5-numbered": lambda: t5("ln1 ln2 ln3", "attn xattn", "wq wk wv wo"),
    "whisper-nnx": lambda: whisper(
        "flax",
        "attn_ln cross_attn_ln mlp_ln",
        "attn cross_attn",
        "query key value out",
        "mlp/0 mlp/2",
        "ln_post",
    ),
    "whisper-equinox": lambda: whisper(
        "equinox", "norm1 norm2 norm3", "self_attn cross", "q k v o", "up down", "norm"
    ),
    "bert-linen": lambda: bert(
        "flax",
        linen_bert_layer,
        "params/tok params/pos params/seg params/embed_norm params/pool",
    ),
    "bert-equinox": lambda: bert(
        "equinox",
        equinox_bert_layer,
        "embedder/token_embedder embedder/position_embedder embedder/segment_embedder "
        "embedder/layernorm pooler",
    ),
    "bert-haiku": lambda: bert("haiku", haiku_bert_layer, "embed embed_1 embed_2 embed_ln pooler"),
    "resnet-linen": lambda: resnet18(
        "flax",
        "params/ResNetBlock_{flat}/",
        "Conv_0 BatchNorm_0 Conv_1 BatchNorm_1 conv_proj norm_proj",
        "params/conv_init params/bn_init params/Dense_0",
    ),
    "resnet-haiku": lambda: resnet18(
        "haiku",
        "res_net18/~/block_group_{stage}/~/block_{at}/~/",
        "conv_0 batchnorm_0 conv_1 batchnorm_1 shortcut_conv shortcut_batchnorm",
        "res_net18/~/initial_conv res_net18/~/initial_batchnorm res_net18/~/logits",
    ),
    "resnet-equinox": lambda: resnet18(
        "equinox",
        "stages/{stage}/layers/{at}/",
        "conv_a norm_a conv_b norm_b skip/layers/0 skip/layers/1",
        "stem/layers/0 stem/layers/1 head",
    ),
    "resnet-nnx": transformers_resnet50,
    "vit-linen": timm_vit,
    "vit-nnx": transformers_vit,
}

"""Right ports, and wrong ones with the step at which each departs from its original."""

import dataclasses
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp

from . import convnet, decoder, encoder
from .arrangements import transform
from .weights import changed, flipped, swapped, transposed, with_a_nan, zeroed


class Port:
    """`load` changes the stored weights, and `wrap` names a transformation of the whole model."""

    def __init__(self, model: ModuleType, load: Callable = dict, wrap=None, **options):
        self.model, self.load, self.wrap = model, load, wrap
        self.options = model.Options(**options)

    def build(self):
        """The function and its arguments."""

        @jax.numpy_rank_promotion("allow")
        def forward(params, batch):
            return self.model.forward(params, batch, self.options)

        params = self.model.arrange(self.load(self.model.WEIGHTS), self.options)
        return transform(forward, self.wrap), *jax.device_put((params, self.model.INPUT))


@dataclasses.dataclass
class Mistake:
    """`layer` is the step to blame in PyTorch's recording, and `product` in the plain port's.

    A product is one of the model's `STEPS`. A layer's second use ends in " again". Where the port
    has made one operation of two steps, `layer` has both, with " or " between them. `product` is
    None if the port computes none of the plain port's products up to its mistake, or if it returns
    the last of them as it is, like a port of a part of the model.
    """

    port: Port
    layer: str
    product: str | None


INTERLEAVED = {"interleaves_weights": True, "rotates_neighbours": True}
FUSED = {"fuses_qkv": True, "fuses_gate_and_up": True}
TUNED = {"loop": "scan", "wrap": "jit", "folds_norms": True, "folds_scale": True}
TUNED |= {"pads_vocabulary": True, "uses_library_attention": True, **INTERLEAVED, **FUSED}

RIGHT = {
    "decoder": Port(decoder),
    "jit": Port(decoder, wrap="jit"),
    "scan": Port(decoder, loop="scan"),
    "remat": Port(decoder, loop="remat"),
    "fused QKV": Port(decoder, fuses_qkv=True),
    "fused gate and up": Port(decoder, fuses_gate_and_up=True),
    "another rotary layout": Port(decoder, **INTERLEAVED),
    "RMS norms folded": Port(decoder, folds_norms=True),
    "scale folded into q": Port(decoder, folds_scale=True),
    "padded vocabulary": Port(decoder, pads_vocabulary=True),
    "embedding as a product": Port(decoder, embeds_by_product=True),
    "dot_product_attention": Port(decoder, uses_library_attention=True),
    "MLP split over devices": Port(decoder, loop="scan", splits_mlp_over_devices=True),
    "tuned in every way": Port(decoder, **TUNED),
    "logits with the batch last": Port(decoder, finish=lambda x: x.transpose(1, 2, 0)),
    "encoder": Port(encoder),
    "fori_loop": Port(encoder, loop="fori"),
    "while_loop": Port(encoder, loop="while"),
    "cond": Port(encoder, loop="cond"),
    "custom_vjp": Port(encoder, activation=encoder.gelu_with_own_gradient),
    "fused QKV with biases": Port(encoder, fuses_qkv=True),
    "heads split in the weights": Port(encoder, splits_heads_in_weights=True),
    "layer norms folded": Port(encoder, folds_norms=True),
    "patches as a product": Port(encoder, embeds_by_product=True),
    "last norm on one token": Port(encoder, normalizes_one_token=True),
    # Softmax does not see a constant that is added to all of a row.
    "no bias for the keys": Port(encoder, zeroed("layers.0.attn.k.bias")),
    "convnet": Port(convnet),
    "vmap": Port(convnet, wrap="vmap"),
    "one example at a time": Port(convnet, wrap="map"),
    "shard_map": Port(convnet, wrap="shard_map"),
    "channels last": Port(convnet, has_channels_last=True),
    "batch norms folded": Port(convnet, folds_norms=True),
    "scan over the block used twice": Port(convnet, loop="scan"),
    "padded by hand": Port(convnet, pads_by_hand=True),
    "shortcut first": Port(convnet, runs_shortcut_first=True),
}

O_NOT_TRANSPOSED = transposed("layers.1.attn.o.weight")
Q_NOT_TRANSPOSED = transposed("layers.1.attn.q.weight")
GATE_FOR_UP = swapped("layers.1.mlp.gate.", "layers.1.mlp.up.")
Q_FOR_K = swapped("layers.1.attn.q.", "layers.1.attn.k.")
K_FOR_V = swapped("layers.2.attn.k.", "layers.2.attn.v.")
FLIPPED_KERNEL = flipped("down.first.conv.weight")

# The same values in another order agree, so a wrong order departs where they are next mixed.
DECODER_MISTAKES = {
    "o not transposed": Mistake(Port(decoder, O_NOT_TRANSPOSED), "layers.1.attn.o:output", "1.o"),
    # The keys and values come later, and agree.
    "q not transposed": Mistake(Port(decoder, Q_NOT_TRANSPOSED), "layers.1.attn.q:output", "1.q"),
    "k and v swapped": Mistake(Port(decoder, K_FOR_V), "layers.2.attn.o:input", "2.scores"),
    "heads merged in the wrong order": Mistake(
        Port(decoder, merges_heads_last=True), "layers.0.attn.o:output", "0.o"
    ),
    "groups tiled": Mistake(Port(decoder, tiles_groups=True), "layers.0.attn.o:input", "0.scores"),
    "rotary order in the code": Mistake(
        Port(decoder, rotates_neighbours=True), "layers.0.attn.o:input", "0.scores"
    ),
    "rotary order in the weights": Mistake(
        Port(decoder, interleaves_weights=True), "layers.0.attn.o:input", "0.scores"
    ),
    "rotary base": Mistake(Port(decoder, rotary_base=5e5), "layers.0.attn.o:input", "0.scores"),
    "RMS norm's epsilon": Mistake(Port(decoder, epsilon=1e-6), "layers.0.attn_norm:output", "0.q"),
    "one added to a gain": Mistake(
        Port(decoder, changed("layers.2.mlp_norm.weight", lambda x: x + 1)),
        "layers.2.mlp_norm:output",
        "2.gate",
    ),
    "attention not scaled": Mistake(Port(decoder, scale=1.0), "layers.0.attn.o:input", "0.mix"),
    "no causal mask": Mistake(Port(decoder, is_causal=False), "layers.0.attn.o:input", "0.mix"),
    "no residual": Mistake(Port(decoder, adds_residual=False), "layers.0.mlp_norm:input", "0.gate"),
    "gate and up swapped": Mistake(Port(decoder, GATE_FOR_UP), "layers.1.mlp.down:input", "1.down"),
    "GELU for SiLU": Mistake(
        Port(decoder, activation=jax.nn.gelu), "layers.0.mlp.down:input", "0.down"
    ),
    "layers swapped": Mistake(
        Port(decoder, swapped("layers.1.", "layers.2.")), "layers.1.attn_norm:output", "1.q"
    ),
    "last layer left out": Mistake(Port(decoder, depth=2), "layers.2.attn_norm:output", "2.q"),
    "a NaN": Mistake(
        Port(decoder, with_a_nan("layers.1.mlp.up.weight")), "layers.1.mlp.up:output", "1.up"
    ),
    "logits capped": Mistake(Port(decoder, finish=jnp.tanh), "output", "output"),
}

ENCODER_MISTAKES = {
    # Its scores are the right ones, transposed.
    "q and k swapped": Mistake(Port(encoder, Q_FOR_K), "layers.1.attn.o:input", "1.mix"),
    "tanh's GELU": Mistake(
        Port(encoder, activation=jax.nn.gelu), "layers.0.mlp.down:input", "0.down"
    ),
    "heads split in the wrong order": Mistake(
        Port(encoder, splits_heads_last=True), "layers.0.attn.o:input", "0.scores"
    ),
    "no bias": Mistake(
        Port(encoder, zeroed("layers.1.mlp.up.bias")), "layers.1.mlp.up:output", "1.down"
    ),
    "no bias in the head": Mistake(Port(encoder, zeroed("head.bias")), "head:output", None),
    "unbiased variance": Mistake(Port(encoder, ddof=1), "layers.0.attn_norm:output", "0.q"),
    "norms swapped": Mistake(
        Port(encoder, swapped("layers.1.attn_norm.", "layers.1.mlp_norm.")),
        "layers.1.attn_norm:output",
        "1.q",
    ),
    "softmax over the queries": Mistake(
        Port(encoder, softmax_axis=-2), "layers.0.attn.o:input", "0.mix"
    ),
    "no positions": Mistake(Port(encoder, zeroed("embed.positions")), "embed:output", "0.q"),
    "patches read by column": Mistake(
        Port(encoder, reads_patches_by_column=True), "embed:output", "0.q"
    ),
    "mean for the first token": Mistake(
        Port(encoder, pool=lambda x: x.mean(axis=1)), "head:input", "head"
    ),
    "classes in the wrong order": Mistake(
        Port(encoder, finish=lambda x: x[:, ::-1]), "output", "output"
    ),
}

CONVNET_MISTAKES = {
    "convolution padded SAME": Mistake(
        Port(convnet, pads_convolutions_same=True), "stem.conv:output", "stem"
    ),
    "pool padded SAME": Mistake(
        Port(convnet, pads_pool_same=True), "twice.first.conv:input", "twice.first"
    ),
    # The shortcut comes later, and agrees.
    "kernel flipped": Mistake(
        Port(convnet, FLIPPED_KERNEL), "down.first.conv:output", "down.first"
    ),
    "kernel's height for its width": Mistake(
        Port(convnet, transposed("twice.second.conv.weight")),
        "twice.second.conv:output",
        "twice.second",
    ),
    "batch norm's epsilon": Mistake(Port(convnet, epsilon=1e-3), "stem.norm:output", "twice.first"),
    "the batch's own statistics": Mistake(
        Port(convnet, uses_batch_statistics=True), "stem.norm:output", "twice.first"
    ),
    "mean and variance swapped": Mistake(
        Port(convnet, swapped("down.second.norm.running_mean", "down.second.norm.running_var")),
        "down.second.norm:output",
        "head",
    ),
    "no shortcut": Mistake(
        Port(convnet, adds_residual=False), "twice.first.conv:input again", "twice.first again"
    ),
    "ReLU before the sum": Mistake(
        Port(convnet, activates_before_adding=True),
        "twice.first.conv:input again",
        "twice.first again",
    ),
    "a block used once": Mistake(
        Port(convnet, uses=1), "twice.first.conv:output again", "twice.first again"
    ),
    "flattened with channels last": Mistake(
        Port(convnet, has_channels_last=True, flattens_channels_last=True), "head:output", "head"
    ),
}

# Some earlier steps have no counterpart in these ports, or have it inside a transformation.
REARRANGED_MISTAKES = {
    "scan, o not transposed": Mistake(
        Port(decoder, O_NOT_TRANSPOSED, loop="scan"), "layers.1.attn.o:output", "1.o"
    ),
    "remat, gate and up swapped": Mistake(
        Port(decoder, GATE_FOR_UP, loop="remat", **FUSED), "layers.1.mlp.down:input", "1.down"
    ),
    "fused QKV, q not transposed": Mistake(
        Port(decoder, Q_NOT_TRANSPOSED, fuses_qkv=True), "layers.1.attn.q:output", "1.q"
    ),
    "another rotary layout, rotary base": Mistake(
        Port(decoder, rotary_base=5e5, **INTERLEAVED), "layers.0.attn.o:input", "0.scores"
    ),
    "RMS norms folded, o not transposed": Mistake(
        Port(decoder, O_NOT_TRANSPOSED, folds_norms=True), "layers.1.attn.o:output", "1.o"
    ),
    # The plain port's q, k and v have one name, so nothing tells that q's factor is meant.
    "scale folded into q, k and v swapped": Mistake(
        Port(decoder, K_FOR_V, folds_scale=True), "layers.2.attn.o:input", "2.q"
    ),
    "MLP split over devices, o not transposed": Mistake(
        Port(decoder, O_NOT_TRANSPOSED, loop="scan", splits_mlp_over_devices=True),
        "layers.1.attn.o:output",
        "1.o",
    ),
    "tuned in every way, gate and up swapped": Mistake(
        Port(decoder, GATE_FOR_UP, **TUNED), "layers.1.mlp.down:input", "1.down"
    ),
    "while_loop, q and k swapped": Mistake(
        Port(encoder, Q_FOR_K, loop="while"), "layers.1.attn.o:input", "1.mix"
    ),
    "cond, o not transposed": Mistake(
        Port(encoder, O_NOT_TRANSPOSED, loop="cond"), "layers.1.attn.o:output", "1.o"
    ),
    # The products of q, k and v never stand alone here, as the bias is added before the split.
    "fused QKV with biases, tanh's GELU": Mistake(
        Port(encoder, fuses_qkv=True, activation=jax.nn.gelu), "layers.0.mlp.down:input", "0.down"
    ),
    "layer norms folded, q and k swapped": Mistake(
        Port(encoder, Q_FOR_K, folds_norms=True), "layers.1.attn.o:input", "1.q"
    ),
    "patches as a product, flattened with channels last": Mistake(
        Port(encoder, embeds_by_product=True, flattens_patches_channels_last=True),
        "embed.patch:output",
        "patch",
    ),
    "last norm on one token, no bias in the head": Mistake(
        Port(encoder, zeroed("head.bias"), normalizes_one_token=True), "head:output", None
    ),
    "vmap, kernel flipped": Mistake(
        Port(convnet, FLIPPED_KERNEL, wrap="vmap"), "down.first.conv:output", "down.first"
    ),
    "shard_map, kernel flipped": Mistake(
        Port(convnet, FLIPPED_KERNEL, wrap="shard_map"), "down.first.conv:output", "down.first"
    ),
    "shortcut first, kernel flipped": Mistake(
        Port(convnet, FLIPPED_KERNEL, runs_shortcut_first=True),
        "down.first.conv:output",
        "down.first",
    ),
    "batch norms folded, no bias in the head": Mistake(
        Port(convnet, zeroed("head.bias"), folds_norms=True), "head:output", None
    ),
    "batch norms folded, kernel flipped": Mistake(
        Port(convnet, FLIPPED_KERNEL, folds_norms=True),
        "down.first.conv:output or down.first.norm:output",
        None,
    ),
}

MISTAKES = DECODER_MISTAKES | ENCODER_MISTAKES | CONVNET_MISTAKES | REARRANGED_MISTAKES

"""A port of a tiny ResNet that uses a block twice. The default options are plain and right."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .arrangements import arrange_layers, run_layers
from .weights import random_weights, under

NARROW, WIDE, CLASSES = 8, 12, 10
INPUT = np.random.default_rng(1).normal(size=(2, 3, 16, 16)).astype(np.float32)
# Each of these has a convolution and a batch norm.
KERNELS = {
    "stem": (NARROW, 3, 3, 3),
    "twice.first": (NARROW, NARROW, 3, 3),
    "twice.second": (NARROW, NARROW, 3, 3),
    "down.first": (WIDE, NARROW, 3, 3),
    "down.second": (WIDE, WIDE, 3, 3),
    "down.shortcut": (WIDE, NARROW, 1, 1),
}
NORM = ["weight", "bias", "running_mean", "running_var"]
WEIGHTS = random_weights(
    {f"{name}.conv.weight": shape for name, shape in KERNELS.items()}
    | {f"{name}.norm.{part}": shape[:1] for name, shape in KERNELS.items() for part in NORM}
    | {"head.weight": (CLASSES, WIDE * 2 * 2), "head.bias": (CLASSES,)}
)
# What a recording of the plain port holds, in order.
STEPS = [
    "stem",
    *("twice.first", "twice.second", "twice.first again", "twice.second again"),
    *("down.first", "down.second", "down.shortcut"),
    *("head", "output"),
]


@dataclasses.dataclass
class Options:
    # Arrangements.
    loop: str = "python"
    has_channels_last: bool = False
    folds_norms: bool = False
    pads_by_hand: bool = False
    runs_shortcut_first: bool = False
    # Mistakes.
    uses: int = 2
    epsilon: float = 1e-5
    uses_batch_statistics: bool = False
    pads_convolutions_same: bool = False
    pads_pool_same: bool = False
    adds_residual: bool = True
    activates_before_adding: bool = False
    flattens_channels_last: bool = False


def arrange_unit(weights, options):
    kernel = weights["conv.weight"]
    gain, bias, mean, variance = (weights[f"norm.{part}"] for part in NORM)
    vectors = {"gain": gain, "bias": bias, "mean": mean, "variance": variance}
    if options.folds_norms:
        gain = gain / np.sqrt(variance + options.epsilon)
        kernel = kernel * gain[:, None, None, None]
        vectors = {"bias": bias - mean * gain}
    if options.has_channels_last:
        return {"kernel": kernel.transpose(2, 3, 1, 0), **vectors}
    return {"kernel": kernel, **{name: x[:, None, None] for name, x in vectors.items()}}


def arrange(weights, options):
    units = {name: arrange_unit(under(f"{name}.", weights), options) for name in KERNELS}
    return {
        "stem": units["stem"],
        "twice": arrange_layers([under("twice.", units)] * options.uses, options.loop),
        "down": under("down.", units),
        "head": (weights["head.weight"].T, weights["head.bias"]),
    }


def by_axis(spatial, other, options):
    if options.has_channels_last:
        return other, spatial, spatial, other
    return other, other, spatial, spatial


def convolve_and_normalize(x, unit, stride, options):
    layouts = ("NHWC", "HWIO", "NHWC") if options.has_channels_last else ("NCHW", "OIHW", "NCHW")
    margin = unit["kernel"].shape[layouts[1].index("H")] // 2
    padding = "SAME" if options.pads_convolutions_same else [(margin, margin)] * 2
    if options.pads_by_hand:
        x, padding = jnp.pad(x, by_axis((margin, margin), (0, 0), options)), "VALID"
    x = lax.conv_general_dilated(
        x, unit["kernel"], (stride, stride), padding, dimension_numbers=layouts
    )
    if options.folds_norms:
        return x + unit["bias"]
    mean, variance = unit["mean"], unit["variance"]
    if options.uses_batch_statistics:
        axes = [layouts[0].index(axis) for axis in "NHW"]
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + options.epsilon) * unit["gain"] + unit["bias"]


def run_block(x, block, stride, options):
    def shortcut():
        if "shortcut" in block:
            return convolve_and_normalize(x, block["shortcut"], stride, options)
        return x

    def branch():
        y = jax.nn.relu(convolve_and_normalize(x, block["first"], stride, options))
        return convolve_and_normalize(y, block["second"], 1, options)

    if options.runs_shortcut_first:
        return jax.nn.relu(shortcut() + branch())
    if options.activates_before_adding:
        return jax.nn.relu(branch()) + shortcut()
    if not options.adds_residual:
        return jax.nn.relu(branch())
    return jax.nn.relu(branch() + shortcut())


def forward(params, images, options):
    x = jnp.moveaxis(images, 1, 3) if options.has_channels_last else images
    x = jax.nn.relu(convolve_and_normalize(x, params["stem"], 2, options))
    window, strides = by_axis(3, 1, options), by_axis(2, 1, options)
    padding = "SAME" if options.pads_pool_same else by_axis((1, 1), (0, 0), options)
    x = lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)
    x = run_layers(
        lambda x, block: run_block(x, block, 1, options), x, params["twice"], options.loop
    )
    x = run_block(x, params["down"], 2, options)
    if options.has_channels_last and not options.flattens_channels_last:
        x = jnp.moveaxis(x, 3, 1)
    kernel, bias = params["head"]
    return x.reshape(len(x), -1) @ kernel + bias

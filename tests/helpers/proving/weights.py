"""Random weights under PyTorch's names, and the ways in which loading them goes wrong."""

import math

import numpy as np


def random_weights(shapes):
    """No scale is one and no bias is zero, so that each of them matters."""
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        if len(shape) > 1:
            values = rng.normal(0, math.prod(shape[1:]) ** -0.5, shape)
        elif name.endswith(("bias", "mean")):
            values = rng.normal(0, 0.3, shape)
        else:
            values = rng.uniform(0.5, 1.5, shape)
        weights[name] = values.astype(np.float32)
    return weights


def under(prefix, weights):
    """The weights whose names have this prefix, without it."""
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def changed(name, change):
    return lambda weights: weights | {name: change(weights[name])}


def transposed(name):
    return changed(name, lambda x: x.swapaxes(-1, -2))


def flipped(name):
    return changed(name, lambda x: x[..., ::-1, ::-1])


def zeroed(name):
    return changed(name, np.zeros_like)


def with_a_nan(name):
    return changed(name, lambda x: np.where(x == x.max(), np.nan, x))


def swapped(first, second):
    """Swaps two tensors, or all the tensors under two prefixes."""

    def swap(weights):
        result = dict(weights)
        for rest in under(first, weights):
            result[first + rest] = weights[second + rest]
            result[second + rest] = weights[first + rest]
        return result

    return swap

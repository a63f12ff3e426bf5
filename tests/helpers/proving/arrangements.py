"""Ways to run a list of layers, and a whole model, that leave its result as it is."""

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


def arrange_layers(layers, loop):
    if loop == "python":
        return layers
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def run_layers(block, x, layers, loop):
    """Applies `block(x, layer)` for each of the layers that `arrange_layers` gave."""
    if loop == "python":
        for layer in layers:
            x = block(x, layer)
        return x

    count = len(jax.tree.leaves(layers)[0])

    def scanned(x, layer):
        return block(x, layer), None

    def indexed(index, x):
        return block(x, jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index)[0], layers))

    def counted(state):
        index, x = state
        return index + 1, indexed(index, x)

    def skipped_past_the_end(index, x):
        return lax.cond(index < count, indexed, lambda _, x: x, index, x)

    loops = {
        "scan": lambda: lax.scan(scanned, x, layers)[0],
        "remat": lambda: lax.scan(jax.checkpoint(scanned), x, layers)[0],
        "fori": lambda: lax.fori_loop(0, count, indexed, x),
        "while": lambda: lax.while_loop(lambda state: state[0] < count, counted, (0, x))[1],
        "cond": lambda: lax.fori_loop(0, count + 1, skipped_past_the_end, x),
    }
    return loops[loop]()


def two_devices():
    return Mesh(np.array(jax.devices("cpu")[:2]), ("devices",))


def transform(forward, how):
    """Wraps `forward(params, batch)`."""

    def on_one_example(params, example):
        return forward(params, example[None])[0]

    def mapped(params, batch):
        return lax.map(lambda example: on_one_example(params, example), batch)

    transforms = {
        None: forward,
        "jit": jax.jit(forward),
        "vmap": jax.vmap(on_one_example, in_axes=(None, 0)),
        "map": mapped,
        "shard_map": jax.shard_map(
            forward, mesh=two_devices(), in_specs=(P(), P("devices")), out_specs=P("devices")
        ),
    }
    return transforms[how]

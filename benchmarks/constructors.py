"""zeros, full and refill beside what people write by hand: python benchmarks/constructors.py"""

import itertools
import json
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import cost_of, in_fresh_processes, print_machine, race, report

import jaxmeta as jm

FLOAT32 = np.dtype("float32")


def small_leaves(count, distinct):
    """The shapes of `count` small leaves, which take `distinct` shapes in turn."""
    shapes = [(8 * (1 + i % 4), 4 + i // 4) for i in range(distinct)]
    return {f"leaf{i}": shapes[i % distinct] for i in range(count)}


def gpt2():
    d = 768
    kernels = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    shapes = {}
    for layer in range(12):
        for name, shape in kernels.items():
            shapes[f"{layer}.{name}"] = shape
            shapes[f"{layer}.{name}_bias"] = shape[1:]
        for norm in range(4):
            shapes[f"{layer}.norm{norm}"] = (d,)
    return shapes | {"tokens": (50257, d), "positions": (1024, d), "scale": (d,), "bias": (d,)}


def nbytes_of(shapes):
    return FLOAT32.itemsize * sum(map(math.prod, shapes.values()))


REPEAT_TARGETS = {"jnp.zeros per leaf": 15, "jit": 1 / 1.5}
# Each case: its shapes, and the targets for the first call and for repeat calls.
CASES = {
    "300 leaves, 12 shapes": (small_leaves(300, 12), {"jit": 2}, REPEAT_TARGETS),
    "300 leaves, 100 shapes": (small_leaves(300, 100), {"jit": 10}, REPEAT_TARGETS),
    "10,000 leaves, 12 shapes": (
        small_leaves(10_000, 12),
        {"jnp.zeros per leaf": 3},
        {"jnp.zeros per leaf": 10},
    ),
    "GPT-2": (gpt2(), {"jit": 1 / 1.15}, {"jit": 1 / 1.15}),
}


def with_jaxmeta(shapes, sharding=None):
    metas = {}
    for name, shape in shapes.items():
        metas[name] = jm.TensorMeta(shape, FLOAT32, sharding=sharding)
    tree = jm.TreeMeta(metas)
    return lambda: jm.zeros(tree)


def per_leaf(shapes, sharding=None):
    return lambda: {k: jnp.zeros(s, FLOAT32, device=sharding) for k, s in shapes.items()}


def with_optax(shapes, sharding=None):
    like = with_device_put(shapes, sharding)()
    return lambda: optax.tree.zeros_like(like)


def with_jit(shapes, sharding=None):
    return jax.jit(per_leaf(shapes), out_shardings=sharding)


def with_device_put(shapes, sharding=None):
    return lambda: jax.device_put({k: np.zeros(s, FLOAT32) for k, s in shapes.items()}, sharding)


WAYS = {
    "jaxmeta": with_jaxmeta,
    "jnp.zeros per leaf": per_leaf,
    "optax.tree.zeros_like": with_optax,
    "jit": with_jit,
    "device_put(np.zeros)": with_device_put,
}


def blocking(make):
    def call():
        # The plain loop costs less than `jax.block_until_ready`, and so hides less.
        for array in make().values():
            array.block_until_ready()

    return call


def first_call(shapes, way, sharding=None):
    """Prints the seconds and the memory of a process's first call, with its set-up."""
    # Starting the compiler is no part of any way.
    jax.jit(jnp.sin)(np.float32(1)).block_until_ready()
    if WAYS[way] is with_optax:
        # optax needs arrays that exist already, and making those is not timed.
        call = blocking(with_optax(shapes, sharding))
    else:

        def call():
            blocking(WAYS[way](shapes, sharding))()

    print(json.dumps(cost_of(call, 2 * nbytes_of(shapes))))


def trees(script, cases, sharding=None):
    for case, (shapes, first_targets, repeat_targets) in cases.items():
        first = in_fresh_processes(script, case, list(WAYS))
        seconds = {way: cost["seconds"] for way, cost in first.items()}
        report(f"{case}: first call", seconds, first_targets)
        nbytes = nbytes_of(shapes)
        if nbytes > 2**28:
            growth = first["jaxmeta"]["bytes"] / nbytes
            print(f"  jaxmeta's peak memory grows by {growth:.2f}× the result")
        ways = {name: blocking(way(shapes, sharding)) for name, way in WAYS.items()}
        report(f"{case}: repeat call", race(ways, rounds=21), repeat_targets)


def one_array():
    shape = (32, 32)
    meta, like = jm.TensorMeta(shape, FLOAT32), jnp.ones(shape)
    jit_zeros = jax.jit(lambda: jnp.zeros(shape, FLOAT32))
    ways = {
        "jaxmeta": lambda: jm.zeros(meta).block_until_ready(),
        "jnp.zeros": lambda: jnp.zeros(shape, FLOAT32).block_until_ready(),
        "optax.tree.zeros_like": lambda: optax.tree.zeros_like(like).block_until_ready(),
        "jit": lambda: jit_zeros().block_until_ready(),
        "device_put(np.zeros)": lambda: jax.device_put(
            np.zeros(shape, FLOAT32)
        ).block_until_ready(),
    }
    report("zeros of float32[32,32]", race(ways, rounds=25), {"jnp.zeros": 8, "jit": 0.7})

    values = itertools.count(0.5)
    jit_full = jax.jit(lambda value: jnp.full(shape, value, FLOAT32))
    ways = {
        "jaxmeta": lambda: jm.full(meta, next(values)).block_until_ready(),
        "jnp.full": lambda: jnp.full(shape, next(values), FLOAT32).block_until_ready(),
        "jit": lambda: jit_full(next(values)).block_until_ready(),
        "device_put(np.full)": lambda: jax.device_put(
            np.full(shape, next(values), FLOAT32)
        ).block_until_ready(),
    }
    report("full of float32[32,32], the value changing", race(ways, rounds=25), {"jnp.full": 4})


def refill():
    size = 2**27
    host = np.ones(size, FLOAT32)
    donating = jax.jit(jnp.full_like, donate_argnums=0, keep_unused=True)

    def reusing(fill):
        array = jnp.ones(size)

        def call():
            nonlocal array
            array = fill(array, 1.5).block_until_ready()

        return call

    ways = {
        "jaxmeta": reusing(jm.refill),
        "NumPy's fill": lambda: host.fill(1.5),
        "jit, donated": reusing(donating),
        "jnp.full": lambda: jnp.full(size, 1.5, FLOAT32).block_until_ready(),
    }
    report("refill of 512 MiB", race(ways), {"NumPy's fill": 1 / 1.3})


if __name__ == "__main__":
    if len(sys.argv) == 3:
        first_call(CASES[sys.argv[1]][0], sys.argv[2])
    else:
        print_machine()
        one_array()
        refill()
        trees(__file__, CASES)

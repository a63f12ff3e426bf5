"""check, checked, describe and diff beside chex and jaxtyping: python benchmarks/checks.py"""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from beartype import beartype
from harness import print_machine, race, report, report_growth, seconds, without_collection
from jaxtyping import Array, Float32, jaxtyped

import jaxmeta as jm


def batch():
    value = {"tokens": jnp.zeros((32, 128), jnp.int32), "label": jnp.zeros(32, jnp.int32)}
    metas = jm.TreeMeta(
        {
            "tokens": jm.TensorMeta(("batch", "seq"), "int32"),
            "label": jm.TensorMeta(("batch",), "int32"),
        }
    )

    def with_chex():
        tokens, label = value["tokens"], value["label"]
        chex.assert_shape(tokens, (None, None))
        chex.assert_shape(label, tokens.shape[:1])
        chex.assert_type([tokens, label], jnp.int32)

    ways = {"jaxmeta": lambda: jm.check(metas, value), "chex": with_chex}
    report("check of a two-field batch", race(ways, rounds=25), {"chex": 4})


def varying_batches():
    """As a loader gives them: a new length each time, and metas that are not always prepared."""
    batches = [
        {"x": np.zeros((2, length, 64), "float32"), "y": np.zeros((2, length), "int32")}
        for length in range(1, 401)
    ]
    batches = itertools.cycle(jax.device_put(batches))
    plain = {"x": jm.TensorMeta(("b", "s", 64), "float32"), "y": jm.TensorMeta(("b", "s"), "int32")}
    metas = jm.TreeMeta(plain)

    def with_chex():
        value = next(batches)
        chex.assert_shape(value["x"], (None, None, 64))
        chex.assert_shape(value["y"], value["x"].shape[:2])
        chex.assert_type(value["x"], jnp.float32)
        chex.assert_type(value["y"], jnp.int32)

    for case, ours, target in [
        ("a TreeMeta", lambda: jm.check(metas, next(batches)), 3),
        ("a TreeMeta, with dims=", lambda: jm.check(metas, next(batches), dims={"b": 2}), 3),
        ("a plain dict", lambda: jm.check(plain, next(batches)), 1.5),
    ]:
        times = race({"jaxmeta": ours, "chex": with_chex}, rounds=15)
        report(f"check of 400 lengths against {case}", times, {"chex": target})


def call():
    x, bias = jnp.zeros((32, 128)), jnp.zeros(128)
    rows = jm.TensorMeta(("n", "d"), "float32")

    @jm.checked({"x": rows, "bias": jm.TensorMeta(("d",), "float32")}, returns=rows)
    def ours(x, bias):
        return x

    @jaxtyped(typechecker=beartype)
    def theirs(x: Float32[Array, "n d"], bias: Float32[Array, " d"]) -> Float32[Array, "n d"]:  # noqa: F722
        return x

    ways = {"jaxmeta": lambda: ours(x, bias), "jaxtyping with beartype": lambda: theirs(x, bias)}
    report("a checked call", race(ways, rounds=25), {"jaxtyping with beartype": 5})


def state(count):
    arrays = [jax.device_put(np.zeros((4, 1 + i), np.float32)) for i in range(10)]
    return {f"layer{i}": {f"w{j}": arrays[j] for j in range(10)} for i in range(count // 10)}


def tree():
    value, like = state(1000), state(1000)
    metas = jm.describe(like)
    ways = {
        "jaxmeta": lambda: jm.check(metas, value),
        "chex": lambda: chex.assert_trees_all_equal_shapes_and_dtypes(like, value),
    }
    report("check of 1,000 leaves", race(ways), {"chex": 10})
    ways["jaxmeta"] = lambda: jm.check(like, value)
    report("check of 1,000 arrays against 1,000 others", race(ways), {"chex": 5})


def growth():
    states = {count: state(count) for count in (1000, 10_000, 100_000)}
    metas = {count: jm.describe(value) for count, value in states.items()}
    halves = {count: tree.cast_floats("bf16") for count, tree in metas.items()}
    cases = {
        "describe": lambda n: jm.describe(states[n]),
        "check": lambda n: jm.check(metas[n], states[n]),
        "diff, all agreeing": lambda n: jm.diff(metas[n], states[n]),
        "diff, all differing": lambda n: str(jm.diff(halves[n], states[n])),
    }
    for case, run in cases.items():
        times = {n: min(seconds(lambda: run(n)) for _ in range(3)) for n in states}  # noqa: B023
        report_growth(f"{case}: time per leaf", times)
        with without_collection():
            times = {n: min(seconds(lambda: run(n)) for _ in range(3)) for n in states}  # noqa: B023
        report_growth("the same, with Python's cycle collector off", times)


if __name__ == "__main__":
    print_machine()
    batch()
    varying_batches()
    call()
    tree()
    growth()

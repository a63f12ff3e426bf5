"""A user's file, for `nox -s types`. Each `type: ignore` is an error that mypy must find."""

from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np

import jaxmeta as jm

meta = jm.TensorMeta(["batch", 3], "float32").bind(batch=2)
tree = jm.TreeMeta({"w": meta})

print(meta.nbyts)  # type: ignore[attr-defined]
print(tree.nbyts)  # type: ignore[attr-defined]
print(jm.QuantParams(0.5).scael)  # type: ignore[attr-defined]
jm.zeros(meta, devcie="cpu")  # type: ignore[call-overload]

assert_type(meta.nbytes, int)
assert_type(jm.__version__, str)
assert_type(jm.describe(jnp.ones(2)), jm.TensorMeta)
assert_type(jm.describe(np.ones(2)), jm.TensorMeta)
assert_type(jm.describe(0.5), jm.TensorMeta)
assert_type(jm.describe({"w": jnp.ones(2)}), jm.TreeMeta)
assert_type(jm.abstract(meta), jax.ShapeDtypeStruct)
assert_type(jm.zeros(meta), jax.Array)
assert_type(jm.ones(meta, device="cpu"), jax.Array)
assert_type(jm.full(meta, 2), jax.Array)
assert_type(jm.from_data(meta, range(6)), jax.Array)
assert_type(jm.refill({"w": jnp.ones(2)}), dict[str, jax.Array])
assert_type(jm.quantize(meta, jnp.ones(2)), jax.Array)
assert_type(jm.dequantize(meta, jnp.ones(2)), jax.Array)
assert_type(jm.fake_quant(meta, jnp.ones(2)), jax.Array)
assert_type(jm.relayout(meta, jnp.ones(2), "CN"), jax.Array)
assert_type(jm.read("model.safetensors"), jm.TreeMeta)
assert_type(jm.load(meta, "model.npy"), jax.Array)
jm.save({}, "out", rules=[("a", "b")])  # type: ignore[list-item]
assert_type(jm.diff(tree, tree)[0].path, str)


@jm.checked({"x": meta})
def scaled(x: jax.Array, *, by: float) -> jax.Array:
    return x * by


def init() -> dict[str, jax.Array]:
    return {}


assert_type(scaled(jnp.ones(2), by=2), jax.Array)
scaled(jnp.ones(2), by="two")  # type: ignore[arg-type]
assert_type(jm.eval_meta(scaled, meta, by=2), jm.TensorMeta)
assert_type(jm.eval_meta(init), jm.TreeMeta)

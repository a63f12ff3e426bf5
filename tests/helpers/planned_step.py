"""A small model's train state, planned from one table, and a real step on it."""

import jax
import jax.numpy as jnp
import optax

import jaxmeta as jm

AXES = [("layers", None), ("batch", "data"), ("embed", "data"), ("mlp", "model")]
SIZES = {"layers": 2, "embed": 512, "mlp": 1024}
OPTIMIZER = optax.adam(1e-3)


def plan(mesh, *, offload):
    up, down = (
        jm.TensorMeta(("layers", *x), "float32") for x in [("embed", "mlp"), ("mlp", "embed")]
    )
    params = jm.TreeMeta({"up": up, "down": down}).shard(mesh, axes=AXES).bind(SIZES)
    moments = jm.eval_meta(OPTIMIZER.init, params)
    moments = moments.shard(mesh, like=params, memory_kind="pinned_host" if offload else None)
    scales = jm.QuantParams(jm.TensorMeta(("batch", 128), "float32"), axis=(0, 1))
    cache = jm.Quantized(jm.TensorMeta(("batch", 128, 512), "int8", quant=scales))
    cache = jm.TreeMeta(cache).shard(mesh, axes=AXES).bind(batch=32 * mesh.shape["data"])
    return jm.TreeMeta({"params": params, "moments": moments, "cache": cache})


def step(state):
    def loss(params):
        def layer(x, weights):
            return jnp.tanh(x @ weights["up"]) @ weights["down"], None

        return jax.lax.scan(layer, state["cache"].dequantize(), params)[0].var()

    updates, moments = OPTIMIZER.update(jax.grad(loss)(state["params"]), state["moments"])
    return state | {"params": optax.apply_updates(state["params"], updates), "moments": moments}


def assert_the_compiler_agrees(mesh, *, slack):
    """`slack` is the bytes by which the device may pad the state."""
    state = plan(mesh, offload=False)
    lowered = jax.jit(step, out_shardings=jm.shardings(state)).lower(jm.abstract(state))
    memory = lowered.compile().memory_analysis()
    assert 0 <= memory.argument_size_in_bytes - state.nbytes_in("device") <= slack
    # The compiler also counts a table of the outputs' addresses.
    assert 0 <= memory.output_size_in_bytes - state.nbytes_in("device") <= slack + 1024

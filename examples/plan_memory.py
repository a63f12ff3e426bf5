"""Budgets a Llama-70B-shaped model for 256 chips, on any machine and with nothing allocated."""

import functools

import jax
import optax
from jax import P
from jax.sharding import AbstractMesh, Mesh
from transformer import Config, forward, init_params

import jaxmeta as jm

LAYERS = 80
SIZES = {"vocab": 128_256, "embed": 8192, "mlp": 28_672, "heads": 64, "kv_heads": 8, "head": 128}
TENSOR_PARALLEL = dict.fromkeys(("vocab", "mlp", "heads", "kv_heads"), "model")


def weight(*dims):
    return jm.TensorMeta(dims, "bfloat16")


def llama():
    layer = {
        "q": weight("embed", "heads", "head"),
        "k": weight("embed", "kv_heads", "head"),
        "v": weight("embed", "kv_heads", "head"),
        "out": weight("heads", "head", "embed"),
        "gate": weight("embed", "mlp"),
        "up": weight("embed", "mlp"),
        "down": weight("mlp", "embed"),
        "norms": [weight("embed")] * 2,
    }
    ends = {"tokens": weight("vocab", "embed"), "head": weight("embed", "vocab")}
    return jm.TreeMeta({"layers": [layer] * LAYERS, "norm": weight("embed"), **ends})


def budget_llama():
    mesh = AbstractMesh((32, 8), ("data", "model"))
    params = llama().shard(mesh, axes=TENSOR_PARALLEL).bind(SIZES)
    params = params.shard(mesh, rules=[("*norm*", P())], fsdp="data")
    moments = params.cast_floats("float32")

    kv = weight("batch", "context", "kv_heads", "head")
    cache = jm.TreeMeta([{"k": kv, "v": kv}] * LAYERS)
    cache = cache.shard(mesh, axes={"batch": "data", "kv_heads": "model"})
    cache = cache.bind(batch=256, context=8192, kv_heads=SIZES["kv_heads"], head=SIZES["head"])

    print(f"{params.size:,} parameters")
    state = {"params": params, "adam_mu": moments, "adam_nu": moments, "kv_cache": cache}
    print(jm.summary(state, depth=1))
    print("arrays allocated:", len(jax.live_arrays()))


def compile_small_step():
    """State is not all that a step needs, and only the compiler knows the rest."""
    config, optimizer = Config(), optax.adam(1e-3)
    mesh = Mesh(jax.devices(), ("data",))

    def step(params, moments, tokens):
        grads = jax.grad(lambda params: forward(params, tokens, config)[0].var())(params)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments

    key = jm.TensorMeta((), "key<fry>")
    params = jm.eval_meta(functools.partial(init_params, config=config), key)
    tokens = jm.TensorMeta((8 * mesh.size, config.context), "int32")
    inputs = jm.TreeMeta((params, jm.eval_meta(optimizer.init, params), tokens))
    inputs = inputs.shard(mesh, rules=[("2", P("data"))], fsdp="data")
    memory = jax.jit(step).lower(*jm.abstract(inputs)).compile().memory_analysis()
    print(
        f"\nA small model's step, per device\n  jaxmeta: {inputs.nbytes_per_device:,} B of inputs"
    )
    print(
        f"  the compiler: arguments {memory.argument_size_in_bytes:,} B, "
        f"results {memory.output_size_in_bytes:,} B, temporaries {memory.temp_size_in_bytes:,} B"
    )


if __name__ == "__main__":
    budget_llama()
    compile_small_step()

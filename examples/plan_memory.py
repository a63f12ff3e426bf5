"""Budgets a Llama-70B-shaped model for 256 chips, on any machine and with nothing allocated."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import P
from jax.sharding import AbstractMesh, AxisType, Mesh
from transformer import Config, forward, init_params

import jaxmeta as jm

MESH = AbstractMesh((32, 8), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
# One table serves the weights and the cache. Earlier pairs win, as in Flax.
AXES = [
    ("layers", None),
    ("batch", "data"),
    ("embed", "data"),
    *((name, "model") for name in ("vocab", "mlp", "kv_heads")),
]
SIZES = {"layers": 80, "vocab": 128_256, "embed": 8192, "mlp": 28_672, "kv_heads": 8}
GROUP, HEAD, CONTEXT = 8, 128, 8192


def weight(*dims):
    return jm.TensorMeta(dims, "bfloat16")


def llama():
    layer = {
        "q": weight("embed", "kv_heads", GROUP, HEAD),
        "kv": weight(2, "embed", "kv_heads", HEAD),
        "out": weight("kv_heads", GROUP, HEAD, "embed"),
        "up": weight(2, "embed", "mlp"),
        "down": weight("mlp", "embed"),
        "norms": weight(2, "embed"),
    }
    ends = {"tokens": weight("vocab", "embed"), "head": weight("embed", "vocab")}
    return jm.TreeMeta(
        {"layers": jm.TreeMeta(layer).batched("layers"), "norm": weight("embed"), **ends}
    )


def loss(params, tokens):
    """The model's matrix products. Masks, rotations and norms add none."""

    def layer(x, w):
        q = jnp.einsum("td,dkgh->tkgh", x * w["norms"][0], w["q"])
        k, v = jnp.einsum("td,ndkh->ntkh", x, w["kv"])
        attention = jax.nn.softmax(jnp.einsum("tkgh,skh->kgts", q, k))
        x += jnp.einsum("tkgh,kghd->td", jnp.einsum("kgts,skh->tkgh", attention, v), w["out"])
        gate, up = jnp.einsum("td,ndf->ntf", x * w["norms"][1], w["up"])
        return x + (jax.nn.silu(gate) * up) @ w["down"], None

    x, _ = jax.lax.scan(layer, params["tokens"][tokens], params["layers"])
    return (x * params["norm"] @ params["head"]).mean()


def budget_llama():
    params = llama().shard(MESH, axes=AXES).bind(SIZES)
    moments = jm.eval_meta(optax.adam(1e-3).init, params.cast_floats("float32"))

    dims = ("layers", "batch", CONTEXT, "kv_heads")
    scales = jm.QuantParams(jm.TensorMeta(dims, "float16"), axis=(0, 1, 2, 3))
    kv = jm.Quantized(jm.TensorMeta((*dims, HEAD), "int8", quant=scales))
    cache = jm.TreeMeta({"k": kv, "v": kv}).shard(MESH, axes=AXES)
    cache = cache.bind(batch=256, layers=SIZES["layers"], kv_heads=SIZES["kv_heads"])

    print(f"{params.size:,} parameters")
    for memory_kind in ("device", "pinned_host"):
        optimizer = moments.shard(MESH, like=params, memory_kind=memory_kind)
        state = jm.TreeMeta({"params": params, "grads": params, "adam": optimizer, "cache": cache})
        if memory_kind == "device":
            print(jm.summary(state, depth=1), end="\n\n")
        chip, host = (state.nbytes_in(kind) / 2**30 for kind in ("device", "pinned_host"))
        print(f"optimizer in {memory_kind}: {chip:.2f} GiB on a chip, {host:.2f} GiB on its host")

    tokens = jm.TensorMeta((CONTEXT,), "int32")
    for label, fn in (("forward", loss), ("training", jax.grad(loss))):
        flops = jm.trace(fn, llama().bind(SIZES), tokens).flops
        print(f"{label}: {flops / CONTEXT / 1e9:.0f} GFLOPs a token")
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

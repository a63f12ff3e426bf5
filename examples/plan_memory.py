"""Plans memory on any machine, with nothing allocated.

It budgets the state of a Llama-70B-shaped model for 256 chips. It then asks the compiler what a
step of a smaller one needs, with and without `remat`, and which batch fits.
"""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType, Mesh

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
SMALL = {"layers": 16, "vocab": 32_000, "embed": 2048, "mlp": 5632, "kv_heads": 2}
DEVICE_BYTES = 80 * 10**9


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


def loss(params, tokens, remat=False):
    """The model's matrix products. Masks, rotations and norms add none."""

    def layer(x, w):
        q = jnp.einsum("td,dkgh->tkgh", x * w["norms"][0], w["q"])
        k, v = jnp.einsum("td,ndkh->ntkh", x, w["kv"])
        attention = jax.nn.softmax(jnp.einsum("tkgh,skh->kgts", q, k))
        x += jnp.einsum("tkgh,kghd->td", jnp.einsum("kgts,skh->tkgh", attention, v), w["out"])
        gate, up = jnp.einsum("td,ndf->ntf", x * w["norms"][1], w["up"])
        return x + (jax.nn.silu(gate) * up) @ w["down"], None

    if remat:
        layer = jax.checkpoint(layer)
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


def plan_step():
    """State is not all that a step needs, and only the compiler knows the rest."""
    # The compiler needs devices, so this mesh has the ones that are here.
    mesh = Mesh(jax.devices(), ("data",))
    optimizer = optax.adam(1e-3)
    params = llama().bind(SMALL).cast_floats("float32").shard(mesh, fsdp="data")
    moments = jm.eval_meta(optimizer.init, params).shard(mesh, like=params)
    state = jm.TreeMeta((params, moments))
    tokens = jm.TensorMeta(("batch", 2048), "int32").shard(mesh, axes={"batch": "data"})
    print(f"\n{params.size:,} parameters: {state.nbytes_per_device / 2**30:.2f} GiB of state")

    def step(state, tokens, remat):
        params, moments = state

        def batch_loss(params):
            return jax.vmap(lambda row: loss(params, row, remat))(tokens).mean()

        updates, moments = optimizer.update(jax.grad(batch_loss)(params), moments)
        return optax.apply_updates(params, updates), moments

    step = jax.jit(step, static_argnums=2, donate_argnums=0, out_shardings=jm.shardings(state))
    sixteen = tokens.bind(batch=16 * mesh.size)
    plain = jm.step_memory(step, state, sixteen, False, limit=DEVICE_BYTES)
    print(f"\nA step on 16 sequences a device:\n{plain}")
    # Each layer now keeps only its input, and computes the rest again in the backward pass.
    lean = jm.step_memory(step, state, sixteen, True)
    before, after = plain.temporaries / 2**30, lean.temporaries / 2**30
    print(f"\nremat cuts the temporaries from {before:.1f} GiB to {after:.1f} GiB.")
    print("The largest batch is then:")
    print(jm.step_memory(step, state, tokens, True, limit=DEVICE_BYTES))


if __name__ == "__main__":
    budget_llama()
    plan_step()

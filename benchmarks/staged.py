"""Checks of values inside jit, beside chex and Equinox: python benchmarks/staged.py [DEVICES]"""

import functools
import subprocess
import sys
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from harness import print_machine, race, report

import jaxmeta as jm

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import train_lm

LOSS = jm.TensorMeta((), "float32", name="loss")
UNCHECKED = "no check"
OPTIMIZER = optax.adamw(1e-4)


def is_id(ids):
    return jnp.all((ids >= 0) & (ids < train_lm.VOCABULARY))


def unchecked(step):
    return step


def with_bare_effect(step):
    """The unchecked program, which `jit` now dispatches as it does any with an effect."""

    def sinking(state, sums, batch, is_real):
        jax.lax.dce_sink(is_real)
        return step(state, sums, batch, is_real)

    return sinking


def with_jaxmeta(step):
    def checked(state, sums, batch, is_real):
        jm.check(train_lm.BATCH, batch, values=True)
        state, sums, loss = step(state, sums, batch, is_real)
        jm.check(LOSS, loss, values=True)
        return state, sums, loss

    return checked


def with_chex(step):
    def checked(state, sums, batch, is_real):
        chex.assert_trees_all_equal(
            jax.tree.map(is_id, batch), dict.fromkeys(batch, jnp.array(True))
        )
        state, sums, loss = step(state, sums, batch, is_real)
        chex.assert_tree_all_finite(loss)
        return state, sums, loss

    return checked


def with_equinox(step):
    def checked(state, sums, batch, is_real):
        are_ids = is_id(batch["tokens"]) & is_id(batch["targets"])
        batch = eqx.error_if(batch, ~are_ids, "an id is out of range")
        state, sums, loss = step(state, sums, batch, is_real)
        return state, sums, eqx.error_if(loss, ~jnp.isfinite(loss), "the loss is not finite")

    return checked


def stepping(inside=unchecked, outside=unchecked):
    """A call that takes one step of the example, on the longest of its batches."""
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    key = jax.random.key(0)
    init = functools.partial(train_lm.init_state, OPTIMIZER)
    metas = jm.eval_meta(init, key).shard(mesh, fsdp="data")
    sizes = {"batch": train_lm.MICROBATCHES * train_lm.MICROBATCH_SIZE, "seq": train_lm.BUCKETS[-1]}
    batch_metas = train_lm.BATCH.shard(mesh, axes={"batch": "data"}).bind(sizes)
    batch = jm.sample(batch_metas, key)
    is_real = jm.ones(batch_metas["tokens"].replace(dtype="bool", bounds=None))
    carried = [jax.jit(init, out_shardings=jm.shardings(metas))(key), jm.zeros(metas["params"])]
    step = jax.jit(
        inside(functools.partial(train_lm.train_step, OPTIMIZER)),
        donate_argnums=(0, 1),
        out_shardings=(jm.shardings(metas), jm.shardings(metas["params"]), None),
    )
    step = outside(step)

    def take_step():
        *carried[:], loss = jax.block_until_ready(step(*carried, batch, is_real))
        return loss

    return take_step


def training_step():
    ways = {
        "jaxmeta": stepping(with_jaxmeta),
        UNCHECKED: stepping(),
        "an effect and no check": stepping(with_bare_effect),
        "jaxmeta around the jit": stepping(outside=with_jaxmeta),
        "chex's chexify": stepping(with_chex, functools.partial(chex.chexify, async_check=False)),
        "Equinox's error_if": stepping(with_equinox),
    }
    times = race(ways, rounds=101, calls=1)
    report("the example's step, with its batch and its loss checked", times, {UNCHECKED: 1 / 1.05})


def dispatch(count):
    """A program with an effect is dispatched in Python, at a cost for each argument and result."""

    def add_one(arrays):
        return [array + 1 for array in arrays]

    def checked(arrays):
        jm.check(LOSS, arrays[0], values=True)
        return add_one(arrays)

    arrays = jm.zeros([LOSS.replace(name=None)] * count)
    ours, plain = jax.jit(checked), jax.jit(add_one)
    ways = {
        "jaxmeta": lambda: jax.block_until_ready(ours(arrays)),
        UNCHECKED: lambda: jax.block_until_ready(plain(arrays)),
    }
    report(f"a program that does next to nothing to {count} array(s)", race(ways))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
        print_machine()
        training_step()
        if jax.device_count() == 1:
            dispatch(1)
            dispatch(300)
    else:
        for devices in ("1", "8"):
            subprocess.run([sys.executable, __file__, devices], check=True)

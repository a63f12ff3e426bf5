"""Sharded zeros on 8 CPU devices, and planning at scale: python benchmarks/sharding.py"""

import sys

import jax
from constructors import first_call, small_leaves, trees
from harness import print_machine, report_growth, seconds
from jax.sharding import AbstractMesh, Mesh

import jaxmeta as jm

CASES = {
    "300 leaves on 8 devices": (small_leaves(300, 12), {"jit": 1}, {"optax.tree.zeros_like": 10})
}


def plan(leaves, devices, is_like=False):
    def run():
        # Every leaf has a meta of its own, which is the slow case.
        tree = jm.TreeMeta(
            {
                f"block{i}": [jm.TensorMeta((2**16, 8 + j), "f32") for j in range(100)]
                for i in range(leaves // 100)
            }
        )
        mesh = AbstractMesh((devices,), ("data",))
        if is_like:
            params, state = tree.shard(mesh, fsdp="data"), jm.TreeMeta({"mu": tree})
            return seconds(lambda: state.shard(mesh, like=params).nbytes_in("device"))
        return seconds(lambda: str(jm.summary({"params": tree.shard(mesh, fsdp="data")}, depth=2)))

    return min(run() for _ in range(3))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    sharding = jax.NamedSharding(Mesh(jax.devices("cpu"), ("data",)), jax.P("data"))
    if len(sys.argv) == 3:
        first_call(CASES[sys.argv[1]][0], sys.argv[2], sharding)
    else:
        print_machine()
        trees(__file__, CASES, sharding)
        for devices in (8, 65_536):
            times = {leaves: plan(leaves, devices) for leaves in (1000, 10_000, 100_000)}
            report_growth(f"shard and summary on {devices:,} devices: time per leaf", times)
        times = {leaves: plan(leaves, 8, is_like=True) for leaves in (1000, 10_000, 100_000)}
        report_growth("shard with like= and nbytes_in: time per leaf", times)

"""A sharded replay buffer, made from a Gymnasium environment's own spaces."""

import functools

import gymnasium
import jax
import numpy as np

import jaxmeta as jm

CAPACITY, BATCH_SIZE = 256 * jax.device_count(), 32

env = gymnasium.make("Pendulum-v1")
transition = jm.describe(
    {
        "obs": env.observation_space,
        "action": env.action_space,
        "reward": jm.TensorMeta((), "float32", bounds=(-17, 0)),
        "next_obs": env.observation_space,
        "done": jm.TensorMeta((), "bool"),
    }
).canonical()
mesh = jax.sharding.Mesh(jax.devices(), ("data",))
metas = transition.batched("slots").shard(mesh, axes={"slots": "data"}).bind(slots=CAPACITY)


@functools.partial(jax.jit, donate_argnums=0, out_shardings=jm.shardings(metas))
def add(buffer, slot, step):
    return jax.tree.map(lambda column, value: column.at[slot].set(value), buffer, step)


@jax.jit
def draw_batch(buffer, key):
    slots = jm.sample(jm.TensorMeta((BATCH_SIZE,), "int32", bounds=(0, CAPACITY - 1)), key)
    return jax.tree.map(lambda column: column[slots], buffer)


def main():
    print(jm.summary(metas))
    buffer, (obs, _) = jm.zeros(metas), env.reset(seed=0)
    actions = jm.sample(transition["action"].batched(CAPACITY), jax.random.key(0), xp=np)
    for slot, action in enumerate(actions):
        next_obs, reward, done, is_cut_off, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": done}
        step = jm.from_data(transition, step, xp=np, cast=True)
        jm.check(transition, step, values=True)
        buffer = add(buffer, slot, step)
        obs = env.reset()[0] if done or is_cut_off else next_obs

    batch = draw_batch(buffer, jax.random.key(1))
    sizes = jm.check(transition.batched("batch"), batch, values=True)
    print(f"a batch of {sizes['batch']} has a mean reward of {batch['reward'].mean():.2f}")

    batch["action"] *= 3
    print(jm.diff(transition.batched("batch"), batch, values=True))


if __name__ == "__main__":
    main()

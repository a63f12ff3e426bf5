"""Trains a small language model on the lines of Python's help text, or of a file that you name."""

import argparse
import bisect
import functools
import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from rich.progress import Progress
from transformer import VOCABULARY, Config, forward, init_params

import jaxmeta as jm

CONFIG = Config()
MICROBATCHES, MICROBATCH_SIZE = 2, 8
BUCKETS = (CONFIG.context // 2, CONFIG.context)  # the step is traced once for each
SAVE_EVERY = 1000

KV = jm.TensorMeta(("batch", "context", "heads", "width // heads"), "float32")
TOKENS = jm.TensorMeta(("batch", "seq"), "int32", bounds=(0, VOCABULARY - 1))
BATCH = jm.TreeMeta({"tokens": TOKENS, "targets": TOKENS})
CACHE = jm.TreeMeta([{"k": KV, "v": KV}] * CONFIG.layers)


def examples_in(text):
    """One for each line. `collate` cuts nothing, so a line is split if it exceeds the context."""
    examples = []
    for line in text.splitlines(keepends=True):
        for start in range(0, len(line) - 1, CONFIG.context):
            piece = list(line[start : start + CONFIG.context + 1])
            examples.append({"tokens": piece[:-1], "targets": piece[1:]})
    return examples


def epochs(examples, size, seed):
    """Lists of up to `size` examples. Those of a bucket go together, which saves padding."""
    random = np.random.default_rng(seed)
    while True:
        shuffled = [examples[index] for index in random.permutation(len(examples))]
        shuffled.sort(key=lambda example: bisect.bisect_left(BUCKETS, len(example["tokens"])))
        for start in random.permutation(range(0, len(shuffled), size)):
            yield shuffled[start : start + size]


def total_loss(params, batch, is_real):
    logits, _ = forward(params, batch["tokens"], CONFIG)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return losses.sum(where=is_real)


def init_state(optimizer, key):
    params = init_params(key, CONFIG)
    return {"params": params, "optimizer": optimizer.init(params), "step": jnp.int32(0)}


def train_step(optimizer, state, sums, batch, is_real):
    """Adds each microbatch's gradients to `sums`, and applies their mean over the real tokens."""

    def as_microbatches(array):
        # Each takes some rows of every device, so that none has to move.
        return array.reshape(-1, MICROBATCHES, array.shape[1]).swapaxes(0, 1)

    def accumulate(sums, microbatch):
        loss, grads = jax.value_and_grad(total_loss)(state["params"], *microbatch)
        return optax.tree.add(sums, grads), loss

    sums, losses = jax.lax.scan(accumulate, sums, jax.tree.map(as_microbatches, (batch, is_real)))
    count = is_real.sum()
    mean = optax.tree.scale(1 / count, sums)
    updates, moments = optimizer.update(mean, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    state = {"params": params, "optimizer": moments, "step": state["step"] + 1}
    return state, sums, losses.sum() / count


def resume(checkpoints, metas):
    """The latest saved state, once its description shows that it fits this model."""
    if differences := jm.diff(metas, jm.read(checkpoints.directory), ignore=["sharding"]):
        sys.exit(f"{checkpoints.directory} holds another model: {differences}")
    return checkpoints.restore(None, args=ocp.args.StandardRestore(jm.abstract(metas)))


def train(examples, steps, checkpoints):
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 20, steps))
    init = functools.partial(init_state, optimizer)
    key = jax.random.key(0)

    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    size = MICROBATCHES * math.ceil(MICROBATCH_SIZE / mesh.size) * mesh.size
    batch_metas = BATCH.shard(mesh, axes={"batch": "data"})
    sizes = {"batch": size, "seq": BUCKETS}
    metas = jm.eval_meta(init, key).shard(mesh, fsdp="data")  # nothing is allocated yet
    sum_metas = metas["params"].cast_floats("float32")
    print(jm.summary(metas, depth=1))

    # Does the step return the state that it was given? If not, it would compile twice.
    longest = batch_metas.bind(batch=size, seq=BUCKETS[-1])
    mask_meta = longest["tokens"].replace(dtype="bool", bounds=None)
    returned = jm.eval_meta(train_step, optimizer, metas, sum_metas, longest, mask_meta)
    jm.check(metas, returned["0"], strict=True)

    if checkpoints.latest_step() is None:
        state = jax.jit(init, out_shardings=jm.shardings(metas))(key)
    else:
        state = resume(checkpoints, metas)
    done = int(state["step"])
    if done >= steps:
        return state["params"]
    print(f"training from step {done} to {steps}")
    sums = jm.zeros(sum_metas)
    traces = 0

    outputs = jm.shardings(metas), jm.shardings(sum_metas), None

    @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=outputs)
    def step(*arguments):
        nonlocal traces
        traces += 1
        return train_step(optimizer, *arguments)

    losses = []
    loader = epochs(examples, size, seed=done)
    with Progress() as progress:
        bar = progress.add_task("training", total=steps, completed=done)
        for number in range(done + 1, steps + 1):
            batch, masks = jm.collate(batch_metas, next(loader), sizes=sizes)
            jm.check(batch_metas, batch, values=True)  # an id past the vocabulary would go unseen
            state, sums, loss = step(state, sums, batch, masks["seq"])
            sums = jm.refill(sums, 0)  # the same memory again
            losses.append(float(loss))
            progress.update(bar, advance=1, description=f"loss {losses[-1]:.2f}")
            if number % SAVE_EVERY == 0 or number == steps:
                checkpoints.save(number, args=ocp.args.StandardSave(state))
    print(f"loss {losses[0]:.2f} -> {np.mean(losses[-10:]):.2f}; traces of the step: {traces}")
    return state["params"]


@functools.partial(jax.jit, static_argnames="count")
def sample(params, prompt, key, count):
    sizes = {name: getattr(CONFIG, name) for name in ("context", "heads", "width")}
    cache = jm.zeros(CACHE.bind(sizes, batch=count))
    logits, cache = forward(params, jnp.tile(prompt, (count, 1)), CONFIG, cache)

    def next_token(carry, position):
        logits, cache = carry
        token = jax.random.categorical(jax.random.fold_in(key, position), logits[:, -1] / 0.6)
        return forward(params, token[:, None], CONFIG, cache, position), token

    positions = jnp.arange(len(prompt), CONFIG.context)
    return jax.lax.scan(next_token, (logits[:, -1:], cache), positions)[1].T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file to learn from")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save in, and to resume from")
    options = parser.parse_args()
    try:
        text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    examples = examples_in(text)
    if not examples or options.steps < 1:
        parser.error("it takes a step or more, and a text that has more than empty lines")

    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.checkpoints or Path(scratch)).resolve()
        with ocp.CheckpointManager(folder) as checkpoints:
            params = train(examples, options.steps, checkpoints)
    prompt = np.array(examples[0]["tokens"][:4], np.int32)
    for tokens in sample(params, prompt, jax.random.key(1), count=4).tolist():
        line = bytes([*prompt, *tokens]).partition(b"\n")[0]
        print("sample:", repr(line.decode(errors="replace")))


if __name__ == "__main__":
    main()

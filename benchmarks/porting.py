"""load and save beside Orbax and ports by hand: python benchmarks/porting.py

Each figure is from fresh processes, with SmolLM2-135M in the page cache. Name any of load, save,
larger and planning to run only those.
"""

import concurrent.futures
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from harness import cost_of, in_fresh_processes, print_machine, report, report_growth, seconds
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

import jaxmeta as jm

PARTS = ["load", "save", "larger", "planning"]
LAYER = "model.layers.{l}."
MATRICES = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]
NORMS = ["input_layernorm", "post_attention_layernorm"]
OTHERS = ["model.embed_tokens.weight", "model.norm.weight"]
RULES = [
    *(jm.Rule(f"{LAYER}{name}.weight", name, "o i -> l i o") for name in MATRICES),
    *(jm.Rule(f"{LAYER}{name}.weight", name, "d -> l d") for name in NORMS),
]


class Case:
    """A model, plain or ported, under FSDP over some devices."""

    def __init__(self, port, devices, path):
        jax.config.update("jax_num_cpu_devices", devices)
        self.path, self.rules = path, RULES if port == "ported" else []
        stored = {meta.name: meta for _, meta in jm.read(path).items()}
        self.layers = sum(key.endswith("input_layernorm.weight") for key in stored)
        metas = stored
        if self.rules:
            metas = {key: stored[key] for key in OTHERS}
            for name in MATRICES + NORMS:
                first = stored[self.keys(name)[0]]
                metas[name] = jm.TensorMeta((self.layers, *first.shape[::-1]), first.dtype)
        mesh = jax.sharding.Mesh(jax.devices()[:devices], ("fsdp",))
        self.model = jm.TreeMeta(metas).shard(mesh, fsdp="fsdp")
        self.shardings = {key: meta.sharding for key, meta in self.model.items()}

    def keys(self, name):
        return [f"{LAYER}{name}.weight".format(l=layer) for layer in range(self.layers)]


def with_jaxmeta(case):
    return lambda: jm.load(case.model, case.path, rules=case.rules)


def with_orbax(case):
    from orbax.checkpoint import v1 as ocp

    context, target = ocp.Context(), jm.abstract(case.model)
    context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS

    def load():
        with context:
            return ocp.load(case.path, target)

    return load


def with_safe_open(case):
    def load():
        with safe_open(case.path, "numpy") as file:
            return {k: jax.device_put(file.get_tensor(k), s) for k, s in case.shardings.items()}

    return load


def stacking(stack):
    def way(case):
        def load():
            with safe_open(case.path, "numpy") as file:
                arrays = {k: jax.device_put(file.get_tensor(k), case.shardings[k]) for k in OTHERS}
                for name in MATRICES + NORMS:
                    layers = [file.get_tensor(key) for key in case.keys(name)]
                    arrays[name] = jax.device_put(stack(layers), case.shardings[name])
            return arrays

        return load

    return way


def bare_read(case):
    """The file's bytes into fresh memory, by as many threads as there are cores."""

    def read():
        memory, step = np.empty(os.path.getsize(case.path), np.uint8), 2**22
        with (
            open(case.path, "rb") as file,
            concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            starts = range(0, len(memory), step)
            list(
                pool.map(lambda at: os.preadv(file.fileno(), [memory[at : at + step]], at), starts)
            )
        return memory

    return read


def saving_with_jaxmeta(case):
    arrays, like = with_jaxmeta(case)(), jm.read(case.path)
    return lambda: jm.save(arrays, case.out, rules=case.rules, like=like)


def saving_by_hand(case):
    arrays = with_jaxmeta(case)()

    def save():
        stored = jax.device_get(arrays)
        for name in MATRICES + NORMS if case.rules else ():
            # `save_file` writes wrong values for an array that is only a transposed view.
            layers = (np.ascontiguousarray(layer.T) for layer in stored.pop(name))
            stored.update(zip(case.keys(name), layers, strict=True))
        save_file(stored, case.out)
        for path in (case.out, case.out.parent):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    return save


WAYS = {
    "load": {
        "jaxmeta": with_jaxmeta,
        "Orbax": with_orbax,
        "safe_open, device_put": with_safe_open,
        "NumPy, transpose and stack": stacking(lambda layers: np.stack([x.T for x in layers])),
        "NumPy, stack and transpose": stacking(lambda layers: np.moveaxis(np.stack(layers), 1, -1)),
        "bare read": bare_read,
    },
    "save": {"jaxmeta": saving_with_jaxmeta, "by hand, save_file": saving_by_hand},
}
# The peers, each with the least ratio that is aimed for.
PEERS = {
    ("load", "plain"): {"Orbax": 2, "safe_open, device_put": 1, "bare read": None},
    ("load", "ported"): {
        "NumPy, transpose and stack": 1.5,
        "NumPy, stack and transpose": 1.5,
        "bare read": None,
    },
    ("save", "plain"): {"by hand, save_file": 1},
    ("save", "ported"): {"by hand, save_file": 2},
}


def one_call(description, way):
    verb, *arguments = json.loads(description)
    case = Case(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        case.out = Path(folder, "model.safetensors")
        call = WAYS[verb][way](case)
        cost = cost_of(lambda: jax.block_until_ready(call()), room=3 * case.model.nbytes)
    print(json.dumps({"seconds": cost["seconds"], "memory": cost["bytes"] / case.model.nbytes}))


def measure(label, path, verbs, **options):
    size = os.path.getsize(path)
    os.sync()  # Or else the first flush would wait for the copy that was just made.
    with open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
        shutil.copyfileobj(file, nowhere)
    for (verb, port), peers in PEERS.items():
        for devices in (1, 8) if verb in verbs else ():
            case = json.dumps([verb, port, devices, str(path)])
            runs = in_fresh_processes(__file__, case, ["jaxmeta", *peers], **options)
            times = {way: run["seconds"] for way, run in runs.items()}
            report(f"{verb} {label}, {port}, {devices} device(s)", times, peers)
            print("  GB/s:", ", ".join(f"{way} {size / 1e9 / x:.2f}" for way, x in times.items()))
            print("  memory:", ", ".join(f"{way} {x['memory']:.2f}×" for way, x in runs.items()))


def ten_times(path, larger):
    """The same model with so many more layers."""
    arrays = jm.load({meta.name: meta for _, meta in jm.read(path).items()}, path, xp=np)
    stored = {key: arrays[key] for key in OTHERS}
    for layer in range(370):
        for name in MATRICES + NORMS:
            key = f"{LAYER}{name}.weight"
            stored[key.format(l=layer)] = arrays[key.format(l=layer % 30)]
    jm.save(stored, larger)


def planning():
    weight, times = jm.TensorMeta((2048, 7168), "bfloat16"), {}
    for label, model_of, rule in [
        (
            "stacked",
            lambda n: {"w": jm.TensorMeta((250, n, 7168, 2048), "bfloat16")},
            jm.Rule("L.{l}.E.{e}.w", "w", "f d -> e l d f"),
        ),
        (
            "one to one",
            lambda n: [[weight.replace(shape=(7168, 2048))] * 250] * n,
            jm.Rule("L.{l}.E.{e}.w", "{l}/{e}", "f d -> d f"),
        ),
    ]:
        for count in (1000, 10_000, 100_000):
            stored = jm.TreeMeta({f"L.{i // 250}.E.{i % 250}.w": weight for i in range(count)})
            model, found = jm.TreeMeta(model_of(count // 250)), []
            times[count] = seconds(lambda: found.extend(jm.diff(model, stored, rules=[rule])))  # noqa: B023
            assert not found
        report_growth(f"planning experts, {label}: time per stored tensor", times)


def main(parts):
    print_machine()
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        # Orbax follows the cache's link to a name with no suffix.
        path = shutil.copy(path, folder)
        measure("SmolLM2-135M", path, parts)
        if "larger" in parts:
            ten_times(path, Path(folder, "larger.safetensors"))
            measure("ten times that", Path(folder, "larger.safetensors"), ["load"], count=3)
    if "planning" in parts:
        planning()


if __name__ == "__main__":
    is_child = len(sys.argv) == 3 and sys.argv[1] not in PARTS
    one_call(*sys.argv[1:]) if is_child else main(sys.argv[1:] or PARTS)

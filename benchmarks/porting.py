"""load and save beside Orbax and ports by hand: python benchmarks/porting.py

Each figure is from fresh processes, with SmolLM2-135M in the page cache. Name any of load, save,
larger, store and planning to run only those. This runs one case:

    python benchmarks/porting.py load --port plain --devices 8 --peer "bare read"
"""

import argparse
import concurrent.futures
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import fsspec
import jax
import numpy as np
from harness import (
    FRESH_PROCESSES,
    cost_of,
    in_fresh_processes,
    print_machine,
    report,
    report_growth,
    seconds,
)
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file
from slow_stores import slow_urls

import jaxmeta as jm

PARTS = ["load", "save", "larger", "store", "planning"]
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


def ranges_by_hand(case):
    """The header, then the rest in equal ranges, all asked for at once, and `device_put`."""
    system, path = fsspec.core.url_to_fs(case.path)

    def load():
        start = 8 + int.from_bytes(system.cat_file(path, start=0, end=8), "little")
        header = json.loads(system.cat_file(path, start=8, end=start))
        size = max(header[key]["data_offsets"][1] for key in case.shardings)
        memory, step = np.empty(size, np.uint8), 2**23

        def fetch(at):
            content = system.cat_file(path, start=start + at, end=start + min(at + step, size))
            memory[at : at + step] = np.frombuffer(content, np.uint8)

        with concurrent.futures.ThreadPoolExecutor(64) as pool:
            list(pool.map(fetch, range(0, size, step)))
        arrays = {}
        for key, meta in case.model.items():
            content = memory[slice(*header[key]["data_offsets"])]
            arrays[key] = content.view(meta.dtype).reshape(meta.shape)
        return jax.device_put(arrays, case.shardings)

    return load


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
    "fetch": {"jaxmeta": with_jaxmeta, "ranges by hand": ranges_by_hand},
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
    ("fetch", "plain"): {"ranges by hand": 0.8},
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
    elapsed, nbytes = cost["seconds"], case.model.nbytes
    figures = {"seconds": elapsed, "GB/s": nbytes / 1e9 / elapsed, "memory": cost["bytes"] / nbytes}
    print(json.dumps(figures))


def cache(path):
    os.sync()  # Or else the first flush would wait for the copy that was just made.
    with open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
        shutil.copyfileobj(file, nowhere)


def measure(verb, label, path, options, count=FRESH_PROCESSES):
    for port, devices in itertools.product(options.port, options.devices):
        peers = PEERS.get((verb, port), {})
        if options.peer:
            peers = {peer: target for peer, target in peers.items() if peer in options.peer}
        if not peers:
            continue
        case = json.dumps([verb, port, devices, str(path)])
        runs = in_fresh_processes(__file__, case, ["jaxmeta", *peers], options.count or count)
        times = {way: run["seconds"] for way, run in runs.items()}
        report(f"{verb} {label}, {port}, {devices} device(s)", times, peers)
        print("  GB/s:", ", ".join(f"{way} {x['GB/s']:.2f}" for way, x in runs.items()))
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


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", default=PARTS, help=", ".join(PARTS))
    add("--port", nargs="+", choices=["plain", "ported"], default=["plain", "ported"])
    add("--devices", nargs="+", type=int, default=[1, 8])
    add("--peer", nargs="+", help="the peers to run, by name; all by default")
    add("--count", type=int, help="the fresh processes for each way")
    add("--folder", type=Path, help="where to keep the models for the next run")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    return options


def main(options):
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        path, larger = folder / "model.safetensors", folder / "larger.safetensors"
        if not path.exists():
            # Orbax follows the cache's link to a name with no suffix.
            shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", path.name), path)
        cache(path)
        for verb in ("load", "save"):
            if verb in options.parts:
                measure(verb, "SmolLM2-135M", path, options)
        if "store" in options.parts:
            with slow_urls(path) as urls:
                for store, url in urls.items():
                    measure("fetch", f"SmolLM2-135M from {store}", url, options)
        if "larger" in options.parts:
            if not larger.exists():
                ten_times(path, larger)
            cache(larger)
            measure("load", "ten times that", larger, options, count=3)
    if "planning" in options.parts:
        planning()


if __name__ == "__main__":
    is_child = len(sys.argv) == 3 and sys.argv[1].startswith("[")
    one_call(*sys.argv[1:]) if is_child else main(parse_options())

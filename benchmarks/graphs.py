"""trace and read_graph beside JAX's and ONNX's own work: python benchmarks/graphs.py"""

import functools
import gc
import json
import sys
import tempfile
from pathlib import Path

import jax
import onnx
from harness import in_fresh_processes, print_machine, race, report, report_growth, seconds
from huggingface_hub import hf_hub_download
from onnx import helper

import jaxmeta as jm

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from transformer import Config, forward, init_params

COUNTS = (1000, 10_000, 100_000)


def first_trace(way):
    config = Config(layers=48)
    params = jax.eval_shape(lambda: init_params(jax.random.key(0), config))
    tokens = jax.ShapeDtypeStruct((8, config.context), "int32")
    model = functools.partial(forward, config=config)
    run = functools.partial(jm.trace, model) if way == "jaxmeta" else jax.make_jaxpr(model)
    gc.collect()
    print(json.dumps({"seconds": seconds(lambda: run(params, tokens))}))


def chain(count, x):
    for _ in range(count):
        x = jax.lax.sin(x)
    return x


def save_chain(count, path):
    nodes = [helper.make_node("Relu", [f"t{i}"], [f"t{i + 1}"], f"n{i}") for i in range(count)]
    ends = [[helper.make_tensor_value_info(f"t{i}", 1, ["batch", 8])] for i in (0, count)]
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", *ends)), path)


def race_onnx(case, path):
    def load_and_infer():
        onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False), data_prop=True)

    times = race({"jaxmeta": lambda: jm.read_graph(path), "load and infer": load_and_infer}, 5)
    report(f"read_graph of {case}", times, {"load and infer": 1 / 2})
    return times["jaxmeta"]


def main():
    print_machine()
    first = in_fresh_processes(__file__, "trace", ["jaxmeta", "make_jaxpr"])
    times = {way: figures["seconds"] for way, figures in first.items()}
    report("trace of a 48-layer transformer: first call", times, {"make_jaxpr": 1 / 1.5})
    x = jm.TensorMeta((8,), "float32")
    times = {n: seconds(functools.partial(jm.trace, chain, n, x)) for n in (10, *COUNTS)}
    report_growth("trace: time per operation", {n: times[n] for n in COUNTS})

    race_onnx("MiniLM", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chain.onnx")
        for count in COUNTS:
            save_chain(count, path)
            times[count] = race_onnx(f"{count:,} operations with no weights", path)
    report_growth("read_graph: time per operation", {n: times[n] for n in COUNTS})


if __name__ == "__main__":
    first_trace(sys.argv[2]) if len(sys.argv) == 3 else main()

"""Lists a Flax model's operations, then feeds an ONNX model from its graph's metas."""

import argparse

import flax.linen as nn
import numpy as np
import onnxruntime

import jaxmeta as jm


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Conv(16, (3, 3), name="conv")(images))
        return nn.Dense(10, name="head")(features.mean(axis=(1, 2)))


def trace_flax():
    model, images = Classifier(), jm.TensorMeta(("batch", 28, 28, 1), "float32")
    variables = jm.eval_meta(model.init, jm.TensorMeta((), "key<fry>"), images)
    print(jm.summary(jm.trace(model.apply, variables, images), depth=2))


def run_onnx(path):
    graph = jm.read_graph(path)
    print(jm.summary(graph, depth=2))
    # A different size for each name, so that the check would notice two that were swapped.
    names = [dim for _, meta in graph.inputs.items() for dim in meta.shape if isinstance(dim, str)]
    dims = {name: size for size, name in enumerate(dict.fromkeys(names), 2)}
    inputs = jm.ones(graph.inputs.bind(dims), xp=np)
    outputs = onnxruntime.InferenceSession(path).run(list(graph.outputs), inputs)
    sizes = jm.check(graph.outputs, dict(zip(graph.outputs, outputs, strict=True)), dims=dims)
    print(f"ONNX Runtime's outputs match, with {dict(sorted(sizes.items()))}:\n{graph.outputs}")


def download_minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="an .onnx file; by default, MiniLM's 90 MB")
    options = parser.parse_args()
    trace_flax()
    try:
        run_onnx(options.model or download_minilm())
    except jm.MetaError as error:
        parser.error(str(error))

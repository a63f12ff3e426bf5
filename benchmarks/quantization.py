"""Per-axis int8 beside jit, qwix and ONNX Runtime: python benchmarks/quantization.py"""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from harness import print_machine, race, report
from onnx import helper

import jaxmeta as jm

SHAPE = (4096, 4096)


def by_hand(divisor):
    """jaxmeta's formula, with a way to give XLA the divisor."""

    @jax.jit
    def quantize(x, scale, zero_point):
        steps = jnp.rint(x / divisor(x, scale[:, None]))
        return jnp.clip(jnp.where(jnp.isnan(steps), 0, steps) + zero_point, -128, 127).astype(
            "int8"
        )

    return quantize


# XLA multiplies by the reciprocal of a plain one, so near-ties come out otherwise than in NumPy.
plainly = by_hand(lambda _, s: s)
with_barrier = by_hand(lambda x, s: jax.lax.optimization_barrier(jnp.broadcast_to(s, x.shape)))


@jax.jit
def dequantize_by_hand(q, scale, zero_point):
    return (q.astype(jnp.float32) - zero_point) * scale[:, None]


def with_onnxruntime(operator, x, scale, result, *, reuses_memory=True):
    inputs = {"x": np.asarray(x), "scale": np.asarray(scale), "zero": np.zeros(len(scale), np.int8)}

    def info(name, array):
        return helper.make_tensor_value_info(name, jm.convert_dtype(array, "onnx"), array.shape)

    node = helper.make_node(operator, list(inputs), ["y"], axis=0)
    graph = helper.make_graph(
        [node], "g", [info(*item) for item in inputs.items()], [info("y", result)]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    # Its idle threads would otherwise spin through the next way's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = reuses_memory
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, inputs)


def with_qwix(x, scale, q):
    try:
        from qwix._src.core import qarray
    except ImportError as error:
        print(f"qwix is left out, as it cannot be imported with this JAX: {error}")
        return {}, {}
    quantize = jax.jit(
        lambda x, s: qarray.quantize_with_scale_zero_point(x, jnp.int8, s, None).qvalue
    )
    dequantize = jax.jit(lambda q, s: qarray.dequantize(qarray.QArray(q, s)))
    column = scale[:, None]
    return (
        {"qwix": lambda: quantize(x, column).block_until_ready()},
        {"qwix": lambda: dequantize(q, column).block_until_ready()},
    )


if __name__ == "__main__":
    print_machine()
    x = jax.random.normal(jax.random.key(0), SHAPE)
    meta = jm.calibrate(x, "int8", axis=0)
    scale, q = meta.quant.scale, jm.quantize(meta, x)
    zero = jnp.float32(0)
    assert (q == with_barrier(x, scale, zero)).all()
    qwix_in, qwix_out = with_qwix(x, scale, q)
    ways = {
        "jaxmeta": lambda: jm.quantize(meta, x).block_until_ready(),
        "jit, inexact": lambda: plainly(x, scale, zero).block_until_ready(),
        "jit, exact": lambda: with_barrier(x, scale, zero).block_until_ready(),
        "ONNX Runtime": with_onnxruntime("QuantizeLinear", x, scale, q),
    }
    report("quantize float32[4096,4096]", race(ways | qwix_in, rounds=21), {"jit, exact": 1 / 1.1})
    ways = {
        "jaxmeta": lambda: jm.dequantize(meta, q).block_until_ready(),
        "jit": lambda: dequantize_by_hand(q, scale, zero).block_until_ready(),
        "ONNX Runtime": with_onnxruntime("DequantizeLinear", q, scale, x, reuses_memory=False),
    }
    report(
        "dequantize int8[4096,4096] into fresh memory",
        race(ways | qwix_out, rounds=21),
        {"jit": 1 / 1.1},
    )

    # By default ONNX Runtime writes each result over the last. In JAX, that is donation.
    over = jax.jit(lambda _, meta, q: jm.dequantize(meta, q), donate_argnums=0, keep_unused=True)
    held = [jnp.ones(SHAPE)]
    ways = {
        "jaxmeta": lambda: held.append(over(held.pop(), meta, q).block_until_ready()),
        "ONNX Runtime": with_onnxruntime("DequantizeLinear", q, scale, x),
    }
    report("dequantize int8[4096,4096] over the last result", race(ways, rounds=21))

"""The FLOPs of an ONNX node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ...._meta.flops import Flops, largest, product, total
from ...._meta.graph import GraphMeta
from ...._meta.shapes import Shape
from ...._meta.tensor import TensorMeta
from ..products import best_known, convolution, dim_at, einsum, matrix_product, part
from .nodes import Node
from .scales import Scope

_STANDARD, _RUNTIME = ("", "ai.onnx"), "com.microsoft"
# Standard operators that hold products, for which there is no formula here.
_OPAQUE = {"LinearAttention", "CausalConvWithState"}
# What ONNX Runtime's optimizer and quantizer put between the products.
_PLAIN_IN_RUNTIME = """
    BiasAdd BiasDropout BiasGelu BiasSoftmax BiasSplitGelu DequantizeLinear EmbedLayerNormalization
    FastGelu GatherBlockQuantized Gelu GroupNorm QLinearAdd QLinearAveragePool QLinearConcat
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax
    QuantizeLinear QuickGelu RotaryEmbedding SimplifiedLayerNormalization SkipGroupNorm
    SkipLayerNormalization SkipSimplifiedLayerNormalization
"""


Metas: TypeAlias = Sequence[TensorMeta | None]


def flops_of(
    node: Node, scope: Scope, inputs: Metas, outputs: Metas, bodies: Sequence[GraphMeta]
) -> Flops:
    rule = _rule_for(node.domain, node.type)
    return rule(_Use(node, scope, inputs, outputs, bodies)) if callable(rule) else rule


@functools.lru_cache(maxsize=1024)
def _rule_for(domain: str, kind: str) -> "Callable[[_Use], Flops] | Flops":
    import onnx

    if domain == _RUNTIME:
        return _RUNTIME_RULES.get(kind, 0 if kind in _PLAIN_IN_RUNTIME.split() else None)
    if domain not in _STANDARD or kind in _OPAQUE:
        return None
    # The optimizer writes one of its own norms into the standard domain.
    is_known = onnx.defs.has(kind) or kind == "SimplifiedLayerNormalization"
    return _STANDARD_RULES.get(kind, 0 if is_known else None)


class _Use:
    """A node with its shapes. What a damaged node lacks is unknown."""

    def __init__(
        self, node: Node, scope: Scope, inputs: Metas, outputs: Metas, bodies: Sequence[GraphMeta]
    ) -> None:
        self.node, self.scope, self.inputs = node, scope, inputs
        self.attributes = {entry.name: entry for entry in node.proto.attribute}
        self.result = _shape_at(outputs, 0)
        self.bodies = [body.flops for body in bodies]

    def shape(self, index: int) -> Shape | None:
        return _shape_at(self.inputs, index)

    def name(self, index: int) -> str:
        return "".join(self.node.inputs[index : index + 1])

    def number(self, name: str) -> int:
        return self.attributes[name].i if name in self.attributes else 0


def _shape_at(metas: Sequence[Any], index: int) -> Shape | None:
    return metas[index].shape if 0 <= index < len(metas) and metas[index] else None


def _matmul(use: _Use, other: int = 1) -> Flops:
    if use.number("transBatchA") or use.number("transBatchB"):
        return None
    left, right = use.shape(0), use.shape(other)
    is_turned = use.number("transB") or (right is not None and len(right) == 1)
    inner = dim_at(left, -2 if use.number("transA") else -1), dim_at(right, -1 if is_turned else -2)
    return matrix_product(use.result, *inner)


def _packed_matmul(use: _Use) -> Flops:
    sizes = (size if size > 0 else None for size in map(use.number, "KN"))
    return product(2, *part(use.shape(0), 0, -1), *sizes)


def _conv(use: _Use, kernel: int = 1) -> Flops:
    return convolution(use.result, *part(use.shape(kernel), 1))


def _einsum(use: _Use) -> Flops:
    equation = use.attributes["equation"].s if "equation" in use.attributes else b""
    operands = [use.shape(index) for index in range(len(use.inputs))]
    return einsum(equation.decode("latin-1"), operands)


def _recurrent(use: _Use) -> Flops:
    # At each step, each row of the batch meets all of both weights.
    steps = part(use.shape(0), 0, 2)
    return total(product(2, *steps, *part(use.shape(index))) for index in (1, 2))


def _attention(use: _Use) -> Flops:
    query, key, value = map(use.shape, range(3))
    past = dim_at(use.shape(4), -2) if use.name(4) else 0
    length = total([product(best_known([dim_at(key, -2), dim_at(value, -2)])), product(past)])
    return total(product(2, *part(side), length) for side in (query, use.result))


def _scan(use: _Use) -> Flops:
    if use.scope.opset < 9:  # Its first version had a batch, and lengths that vary within that.
        return product(None, *use.bodies)
    first = len(use.inputs) - use.number("num_scan_inputs")
    axes = use.attributes["scan_input_axes"].ints if "scan_input_axes" in use.attributes else ()
    return product(dim_at(use.shape(first), axes[0] if axes else 0), *use.bodies)


def _loop(use: _Use) -> Flops:
    return product(_trips(use), *use.bodies) if use.bodies else None


def _trips(use: _Use) -> int | None:
    """How often a `Loop` runs, if its count is a constant and nothing can end it early."""
    trips, (body, *_) = use.scope.scalar(use.name(0)), use.scope.bodies_of(use.node)
    if not isinstance(trips, int) or len(body.graph.input) < 2 or not body.graph.output:
        return None
    aliases = {body.graph.input[1].name}
    for node in body.nodes:
        if node.type == "Identity" and aliases.intersection(node.inputs):
            aliases.update(node.outputs)
    condition = body.graph.output[0].name
    goes_on = condition in aliases or body.scalar(condition) is True
    starts = not use.name(1) or use.scope.scalar(use.name(1)) is True
    return max(trips, 0) if starts and goes_on else None


_STANDARD_RULES: dict[str, Callable[[_Use], Flops]] = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "Gemm"), _matmul),
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv"), _conv),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    "QLinearMatMul": lambda use: _matmul(use, 3),
    "QLinearConv": lambda use: _conv(use, 3),
    "ConvTranspose": lambda use: convolution(use.shape(0), *part(use.shape(1), 1)),
    "GroupedMatMul": lambda use: matrix_product(use.result, dim_at(use.shape(0), -1)),
    "Einsum": _einsum,
    "Attention": _attention,
    "If": lambda use: largest(use.bodies),
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": lambda use: product(None, *use.bodies),
}
_RUNTIME_RULES: dict[str, Callable[[_Use], Flops]] = {
    **dict.fromkeys(
        ("FusedMatMul", "FusedGemm", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _matmul
    ),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), _packed_matmul),
    "QGemm": lambda use: _matmul(use, 3),
    "FusedConv": _conv,
}

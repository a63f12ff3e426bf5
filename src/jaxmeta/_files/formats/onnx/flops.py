"""The FLOPs of an ONNX node."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...._meta.flops import Flops, largest, product, total
from ...._meta.graph import GraphMeta
from ...._meta.shapes import Dim, Shape
from ...._meta.tensor import TensorMeta
from ..products import best_known, convolution, dim_at, einsum, matrix_product, slice_dims
from .nodes import STANDARD_DOMAINS, OnnxNode
from .scopes import GraphScope

_RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators
# Standard operators that compute products, but have no formula here. Their count is unknown.
_STANDARD_WITHOUT_FORMULA = {"LinearAttention", "CausalConvWithState"}
# Operators that ONNX Runtime's optimizer and quantizer add, and that compute no product.
_RUNTIME_WITHOUT_PRODUCTS = """
    BiasAdd BiasDropout BiasGelu BiasSoftmax BiasSplitGelu DequantizeLinear EmbedLayerNormalization
    FastGelu GatherBlockQuantized Gelu GroupNorm QLinearAdd QLinearAveragePool QLinearConcat
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax
    QuantizeLinear QuickGelu RotaryEmbedding SimplifiedLayerNormalization SkipGroupNorm
    SkipLayerNormalization SkipSimplifiedLayerNormalization
"""

# A node's inputs or outputs. An optional one that is left out is `None`.
Operands: TypeAlias = Sequence[TensorMeta | None]


def flops_of(
    node: OnnxNode,
    scope: GraphScope,
    inputs: Operands,
    outputs: Operands,
    bodies: Sequence[GraphMeta],
) -> Flops:
    formula = _FORMULAS.get(node.domain, {}).get(node.type)
    if formula is not None:
        return formula(_ShapedNode(node, scope, inputs, outputs, bodies))
    return 0 if _computes_no_product(node.domain, node.type) else None


@functools.lru_cache(maxsize=1024)
def _computes_no_product(domain: str, operator: str) -> bool:
    """Whether an operator with no formula is known to need none."""
    import onnx

    if domain == _RUNTIME_DOMAIN:
        return operator in _RUNTIME_WITHOUT_PRODUCTS.split()
    if domain not in STANDARD_DOMAINS or operator in _STANDARD_WITHOUT_FORMULA:
        return False
    # ONNX Runtime's optimizer writes this operator of its own into the standard domain.
    return operator == "SimplifiedLayerNormalization" or bool(onnx.defs.has(operator))


class _ShapedNode:
    """A node with its operands' shapes. A damaged node may lack some, and those are unknown."""

    def __init__(
        self,
        node: OnnxNode,
        scope: GraphScope,
        inputs: Operands,
        outputs: Operands,
        bodies: Sequence[GraphMeta],
    ) -> None:
        self.plain = node
        self.scope = scope
        self.inputs = inputs
        self.attributes = {attribute.name: attribute for attribute in node.proto.attribute}
        self.result_shape = _shape_at(outputs, 0)
        self.body_flops = [body.flops for body in bodies]

    def input_shape(self, index: int) -> Shape | None:
        return _shape_at(self.inputs, index)

    def input_name(self, index: int) -> str:
        """An input that is left out has an empty name."""
        return self.plain.inputs[index] if index < len(self.plain.inputs) else ""

    def int_attribute(self, name: str) -> int:
        return self.attributes[name].i if name in self.attributes else 0


def _shape_at(operands: Operands, index: int) -> Shape | None:
    if not 0 <= index < len(operands):
        return None
    meta = operands[index]
    return None if meta is None else meta.shape


def _matmul(node: _ShapedNode, right_input: int = 1) -> Flops:
    if node.int_attribute("transBatchA") or node.int_attribute("transBatchB"):
        return None
    left = node.input_shape(0)
    right = node.input_shape(right_input)
    right_is_vector = right is not None and len(right) == 1
    left_axis = -2 if node.int_attribute("transA") else -1
    right_axis = -1 if node.int_attribute("transB") or right_is_vector else -2
    return matrix_product(node.result_shape, dim_at(left, left_axis), dim_at(right, right_axis))


def _grouped_matmul(node: _ShapedNode) -> Flops:
    return matrix_product(node.result_shape, dim_at(node.input_shape(0), -1))


def _packed_matmul(node: _ShapedNode) -> Flops:
    """The weight is packed into bytes, so the attributes `K` and `N` give its real shape."""
    factors = list(slice_dims(node.input_shape(0), stop=-1))
    for name in ("K", "N"):
        size = node.int_attribute(name)
        factors.append(size if size > 0 else None)
    return product(2, *factors)


def _conv(node: _ShapedNode, kernel_input: int = 1) -> Flops:
    return convolution(node.result_shape, *slice_dims(node.input_shape(kernel_input), start=1))


def _conv_transpose(node: _ShapedNode) -> Flops:
    return convolution(node.input_shape(0), *slice_dims(node.input_shape(1), start=1))


def _einsum(node: _ShapedNode) -> Flops:
    equation = ""
    if "equation" in node.attributes:
        equation = node.attributes["equation"].s.decode("latin-1")
    return einsum(equation, [node.input_shape(index) for index in range(len(node.inputs))])


def _recurrent(node: _ShapedNode) -> Flops:
    """At each step, each row of the batch is multiplied by the input and recurrence weights."""
    steps_and_batch = slice_dims(node.input_shape(0), stop=2)
    by_input = product(2, *steps_and_batch, *slice_dims(node.input_shape(1)))
    by_recurrence = product(2, *steps_and_batch, *slice_dims(node.input_shape(2)))
    return total([by_input, by_recurrence])


def _attention(node: _ShapedNode) -> Flops:
    query, key, value, _, past_key = map(node.input_shape, range(5))
    new_length = best_known([dim_at(key, -2), dim_at(value, -2)])
    past_length: Dim = 0
    if node.input_name(4):
        past_length = dim_at(past_key, -2)
    # `product` of one dim turns it into a count.
    length = total([product(new_length), product(past_length)])
    scores = product(2, *slice_dims(query), length)
    weighted_values = product(2, *slice_dims(node.result_shape), length)
    return total([scores, weighted_values])


def _scan(node: _ShapedNode) -> Flops:
    if node.scope.opset < 9:
        # This version scans a batch of sequences, whose lengths are known only when it runs.
        return product(None, *node.body_flops)
    first_scanned = len(node.inputs) - node.int_attribute("num_scan_inputs")
    axis = 0
    if "scan_input_axes" in node.attributes and node.attributes["scan_input_axes"].ints:
        axis = node.attributes["scan_input_axes"].ints[0]
    return product(dim_at(node.input_shape(first_scanned), axis), *node.body_flops)


def _loop(node: _ShapedNode) -> Flops:
    if not node.body_flops:
        return None
    return product(_trip_count(node), *node.body_flops)


def _trip_count(loop: _ShapedNode) -> int | None:
    """How often a `Loop` runs, if its count is a constant and no condition can end it early."""
    trips = loop.scope.scalar(loop.input_name(0))
    if not isinstance(trips, int):
        return None
    first_condition = loop.input_name(1)
    if first_condition and loop.scope.scalar(first_condition) is not True:
        return None
    if not _keeps_condition_true(loop.scope.bodies_of(loop.plain)[0]):
        return None
    return max(trips, 0)


def _keeps_condition_true(body: GraphScope) -> bool:
    """Whether a loop's body returns the condition that it was given, or a constant true."""
    if len(body.graph.input) < 2 or not body.graph.output:
        return False
    names_of_given = {body.graph.input[1].name}
    for node in body.nodes:
        if node.type == "Identity" and names_of_given.intersection(node.inputs):
            names_of_given.update(node.outputs)
    returned = body.graph.output[0].name
    return returned in names_of_given or body.scalar(returned) is True


_Formula: TypeAlias = Callable[[_ShapedNode], Flops]

_STANDARD_FORMULAS: dict[str, _Formula] = {
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "Gemm": _matmul,
    "QLinearMatMul": functools.partial(_matmul, right_input=3),
    "GroupedMatMul": _grouped_matmul,
    "Conv": _conv,
    "ConvInteger": _conv,
    "DeformConv": _conv,
    "QLinearConv": functools.partial(_conv, kernel_input=3),
    "ConvTranspose": _conv_transpose,
    "RNN": _recurrent,
    "GRU": _recurrent,
    "LSTM": _recurrent,
    "Einsum": _einsum,
    "Attention": _attention,
    "If": lambda node: largest(node.body_flops),
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": lambda node: product(None, *node.body_flops),
}
_RUNTIME_FORMULAS: dict[str, _Formula] = {
    "FusedMatMul": _matmul,
    "FusedGemm": _matmul,
    "DynamicQuantizeMatMul": _matmul,
    "MatMulIntegerToFloat": _matmul,
    "QGemm": functools.partial(_matmul, right_input=3),
    "MatMulNBits": _packed_matmul,
    "MatMulBnb4": _packed_matmul,
    "FusedConv": _conv,
}
_FORMULAS = {
    **dict.fromkeys(STANDARD_DOMAINS, _STANDARD_FORMULAS),
    _RUNTIME_DOMAIN: _RUNTIME_FORMULAS,
}

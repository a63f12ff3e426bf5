"""The FLOPs of a TensorFlow operation."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...._meta.flops import Flops, largest, product, total
from ...._meta.shapes import Shape
from ..products import convolution, dim_at, einsum, matrix_product, part

_CALLS = {"PartitionedCall", "StatefulPartitionedCall", "TPUPartitionedCall", "RemoteCall"}
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase", "XlaIf"}
# Operations that hold products with no formula here, or that run code which is not in the graph.
_OPAQUE = re.compile(r"MatMul|Conv(?!ert)|Dot|LSTM|GRU|RNN|PyFunc|XlaCallModule|CustomCall")
# How TensorFlow 1's dataflow goes into and out of a branch or a loop. An `Exit` follows a `Switch`.
_DEPTH_STEPS = {"Switch": 1, "Merge": -1, "Enter": 1, "Exit": -2}


def flops_of(operation: Any, bodies: Sequence[Flops], *, is_function: bool) -> Flops:
    """`bodies` holds the count for one run of each function that the operation names."""
    if is_function or operation.type in _CALLS:
        return total(bodies) if bodies else None
    if operation.type in _BRANCHES:
        return largest(bodies) if bodies else None
    if operation.type in _RULES:
        return _RULES[operation.type](operation)
    if _OPAQUE.search(operation.type):
        return None
    # There is no telling how often a loop or a dataset runs its body.
    return product(None, total(bodies)) if bodies else 0


def under_dataflow_control(operations: Iterable[Any]) -> set[str]:
    """The names of those in TensorFlow 1's branches and loops, which need not run just once."""
    depths: dict[str, int] = {}
    for operation in operations:
        kind = operation.type.removeprefix("Ref")
        if depths or kind in _DEPTH_STEPS:
            before = [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
            is_loop_head = any(other.type.endswith("NextIteration") for other in before)
            depth = max((depths.get(other.name, 0) for other in before), default=0)
            depths[operation.name] = depth + (0 if is_loop_head else _DEPTH_STEPS.get(kind, 0))
    return {name for name, depth in depths.items() if depth > 0}


def _shape(tensor: Any) -> Shape | None:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def _matmul(left_flag: str, right_flag: str) -> Callable[[Any], Flops]:
    def count(op: Any) -> Flops:
        left = dim_at(_shape(op.inputs[0]), -2 if op.get_attr(left_flag) else -1)
        right = dim_at(_shape(op.inputs[1]), -1 if op.get_attr(right_flag) else -2)
        return matrix_product(_shape(op.outputs[0]), left, right)

    return count


def _conv(image: int, kernel: int, channel_dims: int) -> Callable[[Any], Flops]:
    """The places count through the inputs, and -1 is the output.

    `image` is that of the forward result or of its gradient, whose channels stand for the last
    `channel_dims` dims of the kernel.
    """

    def count(op: Any) -> Flops:
        tensors = [*op.inputs, op.outputs[0]]
        return convolution(_shape(tensors[image]), *part(_shape(tensors[kernel]), 0, -channel_dims))

    return count


def _einsum(op: Any) -> Flops:
    return einsum(op.get_attr("equation").decode("latin-1"), list(map(_shape, op.inputs)))


_RULES: dict[str, Callable[[Any], Flops]] = {
    **dict.fromkeys(
        ("MatMul", "SparseMatMul", "QuantizedMatMul", "_FusedMatMul"),
        _matmul("transpose_a", "transpose_b"),
    ),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul("adj_x", "adj_y")),
    **dict.fromkeys(("Einsum", "XlaEinsum"), _einsum),
    **dict.fromkeys(
        ("Conv", "Conv2D", "Conv3D", "QuantizedConv2D", "_FusedConv2D"), _conv(-1, 1, 1)
    ),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _conv(2, 1, 1)),
    **dict.fromkeys(("Conv2DBackpropFilter", "Conv3DBackpropFilterV2"), _conv(2, -1, 1)),
    "DepthwiseConv2dNative": _conv(-1, 1, 2),
    "DepthwiseConv2dNativeBackpropInput": _conv(2, 1, 2),
    "DepthwiseConv2dNativeBackpropFilter": _conv(2, -1, 2),
}

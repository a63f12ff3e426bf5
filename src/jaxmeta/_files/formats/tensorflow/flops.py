"""The FLOPs of a TensorFlow operation."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from ...._meta.flops import Flops, largest, product, total
from ..products import convolution, dim_at, einsum, matrix_product, slice_dims
from .nodes import dims_of

if TYPE_CHECKING:
    from tensorflow import Operation, Tensor

_CALLS = {"PartitionedCall", "StatefulPartitionedCall", "TPUPartitionedCall", "RemoteCall"}
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase", "XlaIf"}
# Operations that compute products but have no formula here, or run code that is not in the graph.
_UNCOUNTABLE = re.compile(r"MatMul|Conv(?!ert)|Dot|LSTM|GRU|RNN|PyFunc|XlaCallModule|CustomCall")
# TensorFlow 1 has no subgraphs. A branch lies between a `Switch` and a `Merge`, and a loop between
# an `Enter` and an `Exit`. An `Exit` comes after the loop's own `Switch`, so it closes two levels.
_DEPTH_CHANGES = {"Switch": 1, "Merge": -1, "Enter": 1, "Exit": -2}


def flops_of(operation: Operation, bodies: Sequence[Flops], *, is_function: bool) -> Flops:
    """`bodies` holds the count for one run of each function that the operation names."""
    if is_function or operation.type in _CALLS:
        return total(bodies) if bodies else None
    if operation.type in _BRANCHES:
        return largest(bodies) if bodies else None
    if operation.type in _FORMULAS:
        return _FORMULAS[operation.type](operation)
    if _UNCOUNTABLE.search(operation.type):
        return None
    if bodies:
        # The graph does not say how often a loop or a dataset runs its body.
        return product(None, total(bodies))
    return 0


def inside_control_flow(operations: Iterable[Operation]) -> set[str]:
    """The operations in TensorFlow 1's branches and loops, by name. Each may run often or never."""
    depths: dict[str, int] = {}
    inside = set()
    for operation in operations:
        kind = operation.type.removeprefix("Ref")
        if not depths and kind not in _DEPTH_CHANGES:
            continue  # No branch or loop has begun yet.
        predecessors = [tensor.op for tensor in operation.inputs]
        predecessors += operation.control_inputs
        depth = max((depths.get(other.name, 0) for other in predecessors), default=0)
        # The `Merge` at the head of a loop closes no branch.
        is_loop_head = any(other.type.endswith("NextIteration") for other in predecessors)
        if not is_loop_head:
            depth += _DEPTH_CHANGES.get(kind, 0)
        depths[operation.name] = depth
        if depth > 0:
            inside.add(operation.name)
    return inside


def _matmul(operation: Operation, flags: tuple[str, str] = ("transpose_a", "transpose_b")) -> Flops:
    """`flags` names the attributes that say whether each operand is transposed."""
    left_axis = -2 if operation.get_attr(flags[0]) else -1
    right_axis = -1 if operation.get_attr(flags[1]) else -2
    left = dim_at(dims_of(operation.inputs[0].shape), left_axis)
    right = dim_at(dims_of(operation.inputs[1].shape), right_axis)
    return matrix_product(dims_of(operation.outputs[0].shape), left, right)


def _batch_matmul(operation: Operation) -> Flops:
    return _matmul(operation, flags=("adj_x", "adj_y"))


def _conv(operation: Operation, channel_dims: int = 1) -> Flops:
    return _conv_flops(operation.outputs[0], operation.inputs[1], channel_dims)


def _conv_input_gradient(operation: Operation, channel_dims: int = 1) -> Flops:
    return _conv_flops(operation.inputs[2], operation.inputs[1], channel_dims)


def _conv_kernel_gradient(operation: Operation, channel_dims: int = 1) -> Flops:
    return _conv_flops(operation.inputs[2], operation.outputs[0], channel_dims)


def _conv_flops(image: Tensor, kernel: Tensor, channel_dims: int) -> Flops:
    """`image` is the convolution's result, or that result's gradient.

    Its channels already count the kernel's last `channel_dims` dims: the output channels, or for
    a depthwise convolution the input channels and the multiplier.
    """
    window = slice_dims(dims_of(kernel.shape), stop=-channel_dims)
    return convolution(dims_of(image.shape), *window)


def _einsum(operation: Operation) -> Flops:
    equation = operation.get_attr("equation").decode("latin-1")
    return einsum(equation, [dims_of(tensor.shape) for tensor in operation.inputs])


_FORMULAS: dict[str, Callable[[Operation], Flops]] = {
    "MatMul": _matmul,
    "SparseMatMul": _matmul,
    "QuantizedMatMul": _matmul,
    "_FusedMatMul": _matmul,
    "BatchMatMul": _batch_matmul,
    "BatchMatMulV2": _batch_matmul,
    "BatchMatMulV3": _batch_matmul,
    "Einsum": _einsum,
    "XlaEinsum": _einsum,
    "Conv": _conv,
    "Conv2D": _conv,
    "Conv3D": _conv,
    "QuantizedConv2D": _conv,
    "_FusedConv2D": _conv,
    "Conv2DBackpropInput": _conv_input_gradient,
    "Conv3DBackpropInputV2": _conv_input_gradient,
    "Conv2DBackpropFilter": _conv_kernel_gradient,
    "Conv3DBackpropFilterV2": _conv_kernel_gradient,
    "DepthwiseConv2dNative": functools.partial(_conv, channel_dims=2),
    "DepthwiseConv2dNativeBackpropInput": functools.partial(_conv_input_gradient, channel_dims=2),
    "DepthwiseConv2dNativeBackpropFilter": functools.partial(_conv_kernel_gradient, channel_dims=2),
}

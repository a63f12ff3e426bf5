"""Finding the scales and zero points that an ONNX graph stores."""

from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...._meta.errors import MetaError
from ...._meta.quant import QuantParams, is_plain_zero
from ...._meta.tensor import TensorMeta
from .nodes import OnnxNode
from .scopes import GraphScope, ScopedConstant

# The axis that a weight's scale varies along, by the operator that consumes the weight.
_WEIGHT_AXES = {"MatMulInteger": -1, "QLinearMatMul": -1, "ConvInteger": 0, "QLinearConv": 0}


class _QuantNames(NamedTuple):
    """The names of a quantized tensor, its scale and its zero point, which is "" if it has none."""

    tensor: str
    scale: str
    zero_point: str
    axis: int | None = None
    block_size: int | None = None


class QuantConstants(NamedTuple):
    """The scale and the zero point that one node uses for a tensor, not yet validated.

    `sources` has the constant that holds the scale, and then any that holds the zero point.
    """

    scale: ArrayLike
    zero_point: ArrayLike
    axis: int | None
    block_size: int | None
    sources: list[ScopedConstant]


def quant_constants_in(scope: GraphScope) -> dict[str, list[QuantConstants]]:
    """For each tensor with a constant scale and zero point, those of each node that uses it."""
    uses: list[_QuantNames] = []
    for node in scope.nodes:
        if node.type in ("QuantizeLinear", "DequantizeLinear") and node.outputs:
            uses.append(_names_in_conversion(node))
        elif node.type in ("QLinearConv", "QLinearMatMul") and len(node.inputs) >= 8:
            uses.extend(_names_in_product(node))
    uses.extend(_names_paired_by_suffix(scope, exclude={use.tensor for use in uses}))

    by_tensor: dict[str, list[QuantConstants]] = {}
    for use in uses:
        constants = _look_up(scope, use)
        if constants is not None:
            by_tensor.setdefault(use.tensor, []).append(constants)
    return by_tensor


def _names_in_conversion(node: OnnxNode) -> _QuantNames:
    tensor, scale, zero_point, *_ = (*node.inputs, "", "", "")
    if node.type == "QuantizeLinear":
        tensor = node.outputs[0]
    attributes = {attribute.name: attribute.i for attribute in node.proto.attribute}
    block_size = attributes.get("block_size") or None
    return _QuantNames(tensor, scale, zero_point, attributes.get("axis", 1), block_size)


def _names_in_product(node: OnnxNode) -> Iterator[_QuantNames]:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = node.inputs[:8]
    yield _QuantNames(x, x_scale, x_zero)
    yield _QuantNames(w, w_scale, w_zero, axis=_WEIGHT_AXES[node.type])
    if node.outputs:
        yield _QuantNames(node.outputs[0], y_scale, y_zero)


def _names_paired_by_suffix(scope: GraphScope, exclude: Set[str]) -> Iterator[_QuantNames]:
    """ONNX Runtime's dynamic quantization ties `w_quantized` to `w_scale` by their names alone."""
    weights = []
    for name in scope.constants:
        if name.endswith("_quantized") and name not in exclude:
            weights.append(name)
    if not weights:
        return
    axes = {}
    for node in scope.nodes:
        for name in node.inputs:
            axes[name] = _WEIGHT_AXES.get(node.type)
    for name in weights:
        stem = name.removesuffix("_quantized")
        yield _QuantNames(name, f"{stem}_scale", f"{stem}_zero_point", axes.get(name))


def _look_up(scope: GraphScope, names: _QuantNames) -> QuantConstants | None:
    scale = scope.values_of(names.scale)
    zero_point = scope.values_of(names.zero_point) if names.zero_point else np.int32(0)
    if scale is None or zero_point is None:
        return None
    sources = [scope.constants[name] for name in (names.scale, names.zero_point) if name]
    return QuantConstants(scale, zero_point, names.axis, names.block_size, sources)


def with_quantization(meta: TensorMeta, uses: list[QuantConstants]) -> TensorMeta:
    """`meta` with its `QuantParams`, if they are valid and every use has the same ones."""
    try:
        first, *others = map(_as_params, uses)
        if all(other == first for other in others):
            return meta.replace(quant=first)
    except (MetaError, TypeError):
        pass
    return meta


def counted_in(quant: QuantParams, constants: QuantConstants) -> list[ScopedConstant]:
    """The constants whose bytes a meta with `quant` counts as its own."""
    if is_plain_zero(quant.zero_point):
        return constants.sources[:1]
    return constants.sources


def _as_params(use: QuantConstants) -> QuantParams:
    if np.size(use.scale) == 1:
        return QuantParams(use.scale, use.zero_point)
    return QuantParams(use.scale, use.zero_point, axis=use.axis, block_size=use.block_size)

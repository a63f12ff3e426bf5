"""The range that a meta allows its values: its bounds, or else any finite number."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from ..._meta.arrays import HostArray
from ..._meta.bounds import Bound
from ..._meta.dtypes import DType, as_dtype, integer_range, traits
from ..._meta.tensor import TensorMeta, is_encoded, known_dtype
from ..._meta.value import altered, per_value
from .elements import computable


@dataclasses.dataclass(frozen=True, eq=False)
class ValueLimits:
    """The least and the greatest real value that is allowed.

    Metas with the same dtype and scalar bounds share one instance, which is how arrays are grouped.
    """

    low: HostArray
    high: HostArray
    # A meta of how the values are stored, if they are quantized or padded.
    encoding: TensorMeta | None = None
    # Whether the limits are the same for all elements, so that arrays can be joined for the check.
    is_uniform: bool = False
    # `low` and `high` as Python numbers, if NumPy finds this dtype's extremes quickly.
    scalars: tuple[float, float] | None = None


# Each `ValueLimits`, with the positions of the arrays that it applies to.
LimitGroups: TypeAlias = list[tuple[ValueLimits, list[int]]]


@per_value
def limits_of(meta: TensorMeta) -> ValueLimits | None:
    """The limits of a meta that has a dtype, or `None` if any value of that dtype will do."""
    # Bounds are real values, so a quantized tensor is dequantized only if it has bounds.
    quant = None if meta.bounds is None else meta.quant
    if quant is None:
        dtype = known_dtype(meta)
    else:
        dtype = computable(as_dtype(quant.scale.dtype))
        if traits(dtype).kind != "float":
            dtype = as_dtype("float32")
    if meta.bounds is None and traits(dtype).kind not in ("float", "complex"):
        return None

    low, high = meta.bounds or (None, None)
    if not (is_encoded(meta) or isinstance(low, np.ndarray) or isinstance(high, np.ndarray)):
        return _uniform_limits(dtype, low, high)
    least, most = _closed_range(dtype, low, high)
    encoding = altered(meta, name=None, sharding=None, bounds=None, quant=quant)
    return ValueLimits(least, most, encoding if is_encoded(encoding) else None)


def group_by_limits(limits_by_position: Iterable[tuple[int, ValueLimits | None]]) -> LimitGroups:
    groups = collections.defaultdict(list)
    for position, limits in limits_by_position:
        if limits is not None:
            groups[limits].append(position)
    return list(groups.items())


@functools.lru_cache(maxsize=1024)
def _uniform_limits(dtype: DType, low: float | None, high: float | None) -> ValueLimits:
    least, most = _closed_range(dtype, low, high)
    is_native = dtype.kind in "biuf" and dtype.isbuiltin == 1 and dtype != np.float16
    scalars = (least.item(), most.item()) if is_native else None
    return ValueLimits(least, most, is_uniform=True, scalars=scalars)


def _closed_range(dtype: DType, low: Bound, high: Bound) -> tuple[HostArray, HostArray]:
    """Both bounds in the dtype that the check computes in. An open one is the last finite value."""
    working = computable(dtype)
    if traits(dtype).kind in ("bool", "int"):
        least, most = integer_range(dtype)
        if low is None:
            low = least
        if high is None:
            high = most
        return np.array(low, working), np.array(high, working)
    real = np.finfo(working.name)
    return (
        np.asarray(real.min) if low is None else _rounded(low, dtype, real.dtype),
        np.asarray(real.max) if high is None else _rounded(high, dtype, real.dtype),
    )


def _rounded(bound: float | HostArray, dtype: DType, working: DType) -> HostArray:
    """`bound` rounded as a value of `dtype` is, so that a bfloat16 0.1 is within a bound of 0.1."""
    with np.errstate(all="ignore"):
        nearest: HostArray = np.asarray(bound).astype(dtype).astype(working)
        return np.where(np.isfinite(nearest) & np.isfinite(bound), nearest, bound).astype(working)

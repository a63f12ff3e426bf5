"""PyTorch's weight norm: g × v / ‖v‖, with the norm over the dims that `g` does not have."""

import math
import re
import threading

import numpy as np

from ..._meta.host import HostArray
from ..._meta.placement import Box
from .computed import OpenInputs, OpenTensor
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .settings import Settings
from .tiles import FLOAT_DTYPES

# Where a norm needs more than the box that is asked for, this many elements are read at once.
_ELEMENTS_AT_ONCE = 2**20
# The newer spelling keeps the parts of `gru.weight_hh` under `gru.parametrizations.weight_hh`.
_WRAPPER_KEY = re.compile(r"\bparametrizations[./](?=[^./]+\Z)")


class Normalizer:
    """The formula that scales each slice of `direction` along `axis` to its norm in `magnitude`.

    Those two are names among the formula's inputs. With no axis, the whole tensor has one norm.
    """

    def __init__(self, direction: str, magnitude: str, axis: int | None) -> None:
        self._direction = direction
        self._magnitude = magnitude
        self._axis = axis
        self._lock = threading.Lock()
        self._all_squares: HostArray | None = None

    def __call__(self, parts: OpenInputs, box: Box, out: HostArray) -> None:
        direction = parts[self._direction]
        out[...] = direction.read(box)
        # `wanted` is this box's part of a tensor of norms, which has a size only along the axis.
        norms_shape, wanted = [1] * len(box), [slice(None)] * len(box)
        if self._axis is not None:
            norms_shape[self._axis] = direction.shape[self._axis]
            wanted[self._axis] = slice(*box[self._axis])
        magnitudes = parts[self._magnitude].read_all().reshape(norms_shape)[*wanted]

        has_whole_slices = out.size * math.prod(norms_shape) == magnitudes.size * math.prod(
            direction.shape
        )
        if has_whole_slices:
            squares = self._sums_of_squares(out)
        else:
            squares = self._squares_of_all(direction, norms_shape)[*wanted]
        out *= magnitudes.astype(np.float32) / np.sqrt(squares).astype(np.float32)

    def _sums_of_squares(self, values: HostArray) -> HostArray:
        axes = tuple([axis for axis in range(values.ndim) if axis != self._axis])
        sums: HostArray = np.square(values, dtype=np.float64).sum(axes, keepdims=True)
        return sums

    def _squares_of_all(self, direction: OpenTensor, norms_shape: list[int]) -> HostArray:
        """The first box that needs them goes through the whole tensor, and the others wait."""
        with self._lock:
            if self._all_squares is None:
                rows, *row_shape = direction.shape
                whole_row = tuple([(0, size) for size in row_shape])
                step = max(_ELEMENTS_AT_ONCE // math.prod(row_shape), 1)
                squares = np.zeros(norms_shape)
                for first in range(0, rows, step):
                    values = direction.read(((first, min(first + step, rows)), *whole_row))
                    sums = squares[first : first + step] if self._axis == 0 else squares
                    sums += self._sums_of_squares(values)
                self._all_squares = squares
            return self._all_squares


def _axes_of_g(weight: EncodedWeight) -> list[int]:
    return [axis for axis, size in enumerate(weight.shape(weight.naming.scale)) if size != 1]


def _fits(weight: EncodedWeight) -> bool:
    """Other tensors end in `_g` and `_v` too, such as RWKV's `time_mix_g` and `time_mix_v`."""
    naming = weight.naming
    if "weight" not in weight.module.rpartition(".")[2]:
        return False
    g, v = weight.shape(naming.scale), weight.shape(naming.values)
    axes = _axes_of_g(weight)
    if not v or len(g) not in (0, len(v)) or len(axes) > 1:
        return False
    return all(g[axis] == v[axis] for axis in axes)


def _decode(weight: EncodedWeight, _: Settings) -> Decoded:
    naming = weight.naming
    axis = next(iter(_axes_of_g(weight)), None)
    return Decoded(weight.shape(naming.values), Normalizer(naming.values, naming.scale, axis))


def _unwrapped(prefix: str) -> str:
    return _WRAPPER_KEY.sub("", prefix)


def _naming(v: str, g: str) -> Naming:
    return Naming(
        "weight norm",
        v,
        FLOAT_DTYPES,
        g,
        weight="",
        plain_prefix=_unwrapped,
        fits=_fits,
        is_quantized=False,
    )


ENCODING = Encoding(None, (_naming(".original1", ".original0"), _naming("_v", "_g")), _decode)

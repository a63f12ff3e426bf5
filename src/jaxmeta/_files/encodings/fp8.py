"""FP8 as DeepSeek and transformers store it: weight × scale, per block, channel or tensor.

The scale multiplies, even where its name says `inv`.
"""

import functools
import math

import numpy as np

from ..._meta.host import HostArray
from ..._meta.placement import Box
from .computed import OpenInputs, OpenTensor
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .packing import float_codes, unpack
from .settings import Settings
from .tiles import E8M0_DTYPES, FLOAT_DTYPES, Tiling

DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_OF_ACTIVATIONS = ("input_scale", "output_scale", "activation_scale")
_OF_STACKED_ACTIVATIONS = ("_input_scale", "_activation_scale")


def _require_supported(settings: Settings) -> None:
    settings.choice("expert_dtype", ("fp8",), "fp8")


def _decode(weight: EncodedWeight, settings: Settings) -> Decoded:
    naming = weight.naming
    shape = weight.shape(naming.values, least_rank=2)
    tiling = _tiling(shape, weight.shape(naming.scale), settings)
    # Plain bytes are exponents only if the config says so.
    exponents = E8M0_DTYPES if settings.get("scale_fmt") == "ue8m0" else E8M0_DTYPES[:1]
    tiling.require(weight, naming.scale, (*FLOAT_DTYPES, *exponents))
    return Decoded(shape, functools.partial(_formula, naming, tiling))


def _tiling(shape: tuple[int, ...], scale_shape: tuple[int, ...], settings: Settings) -> Tiling:
    # Blocks are never inferred from shapes: 2 scales for 160 rows may be for 80 or for 128 each.
    if settings.get("weight_block_size") is not None and scale_shape:
        return Tiling.of(shape, *settings.block("weight_block_size"))
    if math.prod(scale_shape) == 1:
        return Tiling.of(shape, *shape)
    if len(shape) > 2 and math.prod(scale_shape) == math.prod(shape[:-2]):
        return Tiling.of(shape, *shape[-2:])
    return Tiling.of(shape, 1, shape[-1])


def read_floats(values: OpenTensor, box: Box, out: HostArray) -> None:
    """A look-up is several times as fast as ml_dtypes' cast."""
    unpack(values, float_codes(values.dtype.name, 8), box, out)


def _formula(naming: Naming, tiling: Tiling, parts: OpenInputs, box: Box, out: HostArray) -> None:
    read_floats(parts[naming.values], box, out)
    tiling.apply(np.multiply, out, box, tiling.read(parts[naming.scale], box))


ENCODING = Encoding(
    "fp8",
    (
        Naming("FP8", "weight", DTYPES, "weight_scale_inv", others=_OF_ACTIVATIONS),
        Naming("FP8", "weight", DTYPES, "weight_scale", others=_OF_ACTIVATIONS),
        Naming("FP8", "weight", DTYPES, "scale", others=_OF_ACTIVATIONS),
        # Stacked experts have no `weight` in their names, as in `experts.down_proj_scale_inv`.
        Naming("FP8", "", DTYPES, "_scale_inv", others=_OF_STACKED_ACTIVATIONS, weight=""),
        Naming("FP8", "", DTYPES, "_scale", others=_OF_STACKED_ACTIVATIONS, weight=""),
    ),
    _decode,
    _require_supported,
)

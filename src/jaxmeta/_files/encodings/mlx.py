"""MLX's affine quantization: code × scale + bias, with a scale and a bias for each group.

`weight` is uint32[out, in × bits / 32]. `scales` and `biases` are [out, in / group_size].
"""

import functools

import numpy as np

from ..._meta.host import HostArray
from ..._meta.placement import Box
from .computed import OpenInputs
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .packing import Codes, integer_codes, unpack
from .settings import Settings
from .tiles import FLOAT_DTYPES, Tiling

_DEFAULTS = Settings("MLX's defaults", {"bits": 4, "group_size": 64})


def _decode(weight: EncodedWeight, settings: Settings) -> Decoded:
    if isinstance(settings.get(weight.module), dict):
        # What a layer's own settings leave out is MLX's default, and not the model's setting.
        settings = _DEFAULTS.overridden(settings.section(weight.module))
    settings.choice("mode", ("affine",), "affine")
    bits = settings.choice("bits", (2, 3, 4, 5, 6, 8))
    group_size = settings.size("group_size")

    *rows, groups = weight.shape("scales", least_rank=2)
    columns = groups * group_size
    if columns * bits % 32:
        raise settings.refusal("group_size", f"a row of {weight.key!r} would end within a word")
    weight.require("weight", (*rows, columns * bits // 32))
    weight.require("scales", (*rows, groups), FLOAT_DTYPES)
    weight.require("biases", (*rows, groups), FLOAT_DTYPES)
    tiling = Tiling.of((*rows, columns), group_size)
    return Decoded(tiling.shape, functools.partial(_formula, integer_codes(bits), tiling))


def _formula(codes: Codes, tiling: Tiling, parts: OpenInputs, box: Box, out: HostArray) -> None:
    unpack(parts["weight"], codes, box, out)
    tiling.apply(np.multiply, out, box, tiling.read(parts["scales"], box))
    tiling.apply(np.add, out, box, tiling.read(parts["biases"], box))


ENCODING = Encoding("mlx", (Naming("MLX", "weight", ("uint32",), "scales", ("biases",)),), _decode)

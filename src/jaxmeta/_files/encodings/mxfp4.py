"""gpt-oss's MXFP4: blocks of 32 floats of 4 bits, each block with a power of two as its scale.

`X_blocks` is uint8[experts, out, in/32, 16], and `X_scales` is uint8[experts, out, in/32].
"""

import functools

import numpy as np

from ..._meta.host import HostArray
from ..._meta.placement import Box
from .computed import OpenInputs
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .packing import E2M1, look_up
from .settings import Settings
from .tiles import E8M0_DTYPES, Tiling

_BLOCK = 32
_BLOCK_BYTES = 16


def _decode(weight: EncodedWeight, _: Settings) -> Decoded:
    *rows, blocks, _bytes = weight.shape("_blocks", least_rank=3)
    weight.require("_blocks", (*rows, blocks, _BLOCK_BYTES))
    weight.require("_scales", (*rows, blocks), E8M0_DTYPES)
    tiling = Tiling.of((*rows, blocks * _BLOCK), _BLOCK)
    return Decoded(tiling.shape, functools.partial(_formula, tiling))


def _formula(tiling: Tiling, parts: OpenInputs, box: Box, out: HostArray) -> None:
    packed = parts["_blocks"].read((*tiling.tiles_in(box), (0, _BLOCK_BYTES)))
    if 2 * packed.size == out.size:
        look_up(packed, E2M1, out)
    else:
        whole_blocks = np.empty((*out.shape[:-1], packed.shape[-2] * _BLOCK), np.float32)
        look_up(packed, E2M1, whole_blocks)
        skipped = box[-1][0] % _BLOCK
        out[...] = whole_blocks[..., skipped : skipped + out.shape[-1]]
    tiling.apply(np.multiply, out, box, tiling.read(parts["_scales"], box))


ENCODING = Encoding(
    "mxfp4", (Naming("MXFP4", "_blocks", ("uint8",), "_scales", weight=""),), _decode
)

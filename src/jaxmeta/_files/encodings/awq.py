"""AWQ in its `gemm` layout: (code − zero) × scale, stored as [in, out].

`qweight` is int32[in, out/8], `qzeros` is int32[in/group, out/8], and `scales` is [in/group, out].
"""

import functools

import numpy as np

from ..._meta.host import HostArray
from ..._meta.placement import Box, shape_of
from .computed import OpenInputs, OpenTensor
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .packing import integer_codes, unpack
from .settings import Settings
from .tiles import FLOAT_DTYPES, Tiling

_PER_WORD = 8


def _require_supported(settings: Settings) -> None:
    # `zero_point` is not asked: AutoRound sets it to false for symmetric weights, and still stores
    # the `qzeros` that they need.
    settings.require_off("rotation", "adapter")
    settings.choice("bits", (4,))
    for name in ("version", "format"):
        settings.choice(name, ("gemm",), "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.refusal("backend", "it packs the weights in another order")


def _decode(weight: EncodedWeight, settings: Settings) -> Decoded:
    inputs, words = weight.shape("qweight", least_rank=2)[-2:]
    tiling = Tiling((inputs, words * _PER_WORD), (settings.group_size(inputs), 1))
    weight.require("qweight", (inputs, words))
    weight.require("scales", tiling.counts, FLOAT_DTYPES)
    weight.require("qzeros", (tiling.counts[0], words), ("int32",))
    return Decoded(tiling.shape, functools.partial(_formula, tiling), is_transposed=True)


def _read_codes(words: OpenTensor, box: Box) -> HostArray:
    """A word holds the columns 0, 2, 4 and 6, and then 1, 3, 5 and 7."""
    rows, (start, stop) = box
    whole_words = rows, (start - start % _PER_WORD, stop + -stop % _PER_WORD)
    as_packed = np.empty(shape_of(whole_words), np.float32)
    unpack(words, integer_codes(4), whole_words, as_packed)
    in_order = np.empty_like(as_packed)
    halves = as_packed.reshape(-1, 2, _PER_WORD // 2)
    for pair in range(_PER_WORD // 2):
        for half in range(2):
            in_order.reshape(-1, _PER_WORD)[:, 2 * pair + half] = halves[:, half, pair]
    return in_order[:, start % _PER_WORD :][:, : stop - start]


def _formula(tiling: Tiling, parts: OpenInputs, box: Box, out: HostArray) -> None:
    groups = tiling.tiles_in(box)
    group_of_row = np.arange(*box[0]) // tiling.tile[0] - groups[0][0]
    zeros = _read_codes(parts["qzeros"], groups)
    np.subtract(_read_codes(parts["qweight"], box), zeros[group_of_row], out=out)
    out *= tiling.read(parts["scales"], box)[group_of_row]


ENCODING = Encoding(
    "awq",
    (Naming("AWQ", "qweight", ("int32",), "scales", ("qzeros",)),),
    _decode,
    _require_supported,
)

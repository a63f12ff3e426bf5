"""GPTQ: (code − zero) × scale, stored as [in, out], with `g_idx` giving each input's group.

With n codes to a word, `qweight` is int32[in/n, out], `qzeros` is int32[groups, out/n], and
`scales` is [groups, out].
"""

import dataclasses

import numpy as np

from ..._meta.errors import ReadError
from ..._meta.host import HostArray
from ..._meta.placement import Box
from .computed import OpenInputs, OpenTensor
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .packing import as_float32, integer_codes, look_up
from .settings import Settings
from .tiles import FLOAT_DTYPES

_VERSIONS = ("gptq", "gptq_v2")


def _require_supported(settings: Settings) -> None:
    settings.require_off("is_marlin_format", "rotation", "adapter")
    settings.choice("pack_dtype", ("int32",), "int32")
    _version(settings)


def _version(settings: Settings) -> str:
    return settings.choice(
        "checkpoint_format", _VERSIONS, settings.choice("format", _VERSIONS, "gptq")
    )


def _layer_settings(module: str, settings: Settings) -> Settings:
    """`dynamic` gives other settings to the layers that a pattern matches. The first one counts."""
    dynamic = settings.section("dynamic")
    for pattern in dynamic.values:
        if not pattern.startswith("-:") and dynamic.regex(pattern.removeprefix("+:")).match(module):
            return settings.overridden(dynamic.section(pattern))
    return settings


def _decode(weight: EncodedWeight, settings: Settings) -> Decoded:
    settings = _layer_settings(weight.module, settings)
    bits = settings.choice("bits", (2, 4, 8))
    per_word = 32 // bits
    words, outputs = weight.shape("qweight", least_rank=2)[-2:]
    inputs = words * per_word
    group_size = settings.group_size(inputs)
    groups = -(-inputs // group_size)
    weight.require("qweight", (words, outputs))
    weight.require("scales", (groups, outputs), FLOAT_DTYPES)
    weight.require("qzeros", (groups, -(-outputs // per_word)), ("int32",))
    if "g_idx" in weight.parts or settings.get("desc_act"):
        weight.require("g_idx", (inputs,), ("int32", "int64"))
    formula = _GptqFormula(bits, group_size, stores_zeros_less_one=_version(settings) == "gptq")
    return Decoded((inputs, outputs), formula, is_transposed=True)


@dataclasses.dataclass(frozen=True)
class _GptqFormula:
    bits: int
    group_size: int
    stores_zeros_less_one: bool

    def __call__(self, parts: OpenInputs, box: Box, out: HostArray) -> None:
        rows, columns = box
        group_of_row = self._groups(parts, rows)
        groups = int(group_of_row.min()), int(group_of_row.max()) + 1
        group_of_row -= groups[0]
        zeros = self._read_zeros(parts["qzeros"], (groups, columns))
        scales = as_float32(parts["scales"].read_small((groups, columns)))
        self._read_codes(parts["qweight"], box, out)
        out -= zeros[group_of_row]
        out *= scales[group_of_row]

    def _groups(self, parts: OpenInputs, rows: tuple[int, int]) -> HostArray:
        if "g_idx" not in parts:
            return np.arange(*rows) // self.group_size
        groups = parts["g_idx"].read((rows,))
        if groups.min() < 0 or groups.max() >= parts["scales"].shape[0]:
            raise ReadError(f"{parts['g_idx'].key!r} names a group that has no scales")
        return groups

    def _read_codes(self, qweight: OpenTensor, box: Box, out: HostArray) -> None:
        (start, stop), columns = box
        per_word = 32 // self.bits
        words = qweight.read(((start // per_word, -(-stop // per_word)), columns))
        for place in range(per_word):
            # The rows that have this place in their words. The box may start after the first's.
            rows = out[(place - start) % per_word :: per_word]
            first_word = int(place < start % per_word)
            codes = words[first_word : first_word + len(rows)] >> place * self.bits
            codes &= 2**self.bits - 1
            rows[...] = codes

    def _read_zeros(self, qzeros: OpenTensor, box: Box) -> HostArray:
        groups, columns = box
        words = qzeros.read((groups, (0, qzeros.shape[1]))).view(np.uint32)
        if self.stores_zeros_less_one:
            # The ones were taken from the whole word, so a zero point of 0 borrowed from the next.
            words += 0xFFFFFFFF // (2**self.bits - 1)
        zeros = np.empty((len(words), words.shape[1] * 32 // self.bits), np.float32)
        look_up(words, integer_codes(self.bits), zeros)
        return zeros[:, slice(*columns)]


def _packs_inputs(weight: EncodedWeight) -> bool:
    """AWQ has the same names, and packs the outputs."""
    return weight.shape("qweight")[-1:] == weight.shape("scales")[-1:]


_NAMING = Naming("GPTQ", "qweight", ("int32",), "scales", ("qzeros", "g_idx"), fits=_packs_inputs)
ENCODING = Encoding("gptq", (_NAMING,), _decode, _require_supported)

"""bitsandbytes' 4-bit and 8-bit weights.

At 4 bits, the weight is flattened, and element n is `quant_map[code] × absmax[n // blocksize]`. Its
shape is in a tensor that holds JSON. At 8 bits, it is `weight × SCB[row] / 127`.
"""

import dataclasses
import math

import numpy as np

from ..._meta.errors import ReadError
from ..._meta.host import HostArray
from ..._meta.placement import Box
from .computed import OpenInputs
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .packing import Codes, look_up
from .settings import Settings, settings_in
from .tiles import FLOAT_DTYPES, Tiling

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_FOUR_BITS = Naming(
    "bitsandbytes' 4 bits", "weight", (), "weight.absmax", ("weight.quant_map", *_NESTED), _STATES
)
_EIGHT_BITS = Naming("bitsandbytes' int8", "weight", ("int8",), "SCB", others=("weight_format",))
# A box of a few columns is cut from whole rows, of which this many elements are decoded at once.
_ELEMENTS_AT_ONCE = 2**20


def _decode(weight: EncodedWeight, _: Settings) -> Decoded:
    if weight.naming is _FOUR_BITS:
        return _decode_four_bits(weight)
    shape = weight.shape("weight", least_rank=2)[-2:]
    weight.require("weight", shape)
    weight.require("SCB", shape[:1], FLOAT_DTYPES)
    return Decoded(shape, _eight_bit_formula)


def _eight_bit_formula(parts: OpenInputs, box: Box, out: HostArray) -> None:
    if "weight_format" in parts and parts["weight_format"].read_all().any():
        raise ReadError(f"{parts['weight_format'].key!r} is a GPU's own order, and not rows")
    out[...] = parts["weight"].read(box)
    out *= parts["SCB"].read(box[:1]).astype(np.float32)[:, None]
    out *= np.float32(1 / 127)


def _decode_four_bits(weight: EncodedWeight) -> Decoded:
    ending = next((name for name in _STATES if name in weight.parts), _STATES[0])
    state = settings_in(weight.read_setting(ending).tobytes(), repr(weight.prefix + ending))
    shape = _shape_in(state)
    blocks = Tiling((math.prod(shape),), (state.size("blocksize"),))
    # The bytes may be stored as any dtype, so that they can be sharded beside floats.
    word_bytes = weight.values.read_dtype.itemsize
    weight.require("weight", (-(-math.prod(shape) // (2 * word_bytes)), 1))
    weight.require("weight.quant_map", (16,), FLOAT_DTYPES)
    if "nested_offset" not in state.values:
        weight.require("weight.absmax", blocks.counts, FLOAT_DTYPES)
        return Decoded(shape, _FourBitFormula(shape, blocks))

    nested = Tiling(blocks.counts, (state.size("nested_blocksize"),))
    offset = state.get("nested_offset")
    if not isinstance(offset, int | float):
        raise state.refusal("nested_offset", "expected a number")
    weight.require("weight.absmax", blocks.counts, ("uint8",))
    weight.require("weight.nested_absmax", nested.counts, FLOAT_DTYPES)
    weight.require("weight.nested_quant_map", (256,), FLOAT_DTYPES)
    return Decoded(shape, _FourBitFormula(shape, blocks, nested, offset))


def _shape_in(state: Settings) -> tuple[int, ...]:
    shape = state.get("shape")
    sizes = []
    for size in shape if isinstance(shape, list) else ():
        if type(size) is not int or size < 1:
            raise state.refusal("shape", "expected positive sizes")
        sizes.append(size)
    if len(sizes) < 2:
        raise state.refusal("shape", "expected at least two sizes")
    return tuple(sizes)


@dataclasses.dataclass(frozen=True)
class _FourBitFormula:
    """With `nested`, `absmax` is itself quantized, in those tiles and less `nested_offset`."""

    shape: tuple[int, ...]
    blocks: Tiling
    nested: Tiling | None = None
    nested_offset: float = 0

    def __call__(self, parts: OpenInputs, box: Box, out: HostArray) -> None:
        (start, stop), within_row = box[0], tuple([slice(*ends) for ends in box[1:]])
        row_size = math.prod(self.shape[1:])
        if out[0].size == row_size:
            self._decode_run(parts, start * row_size, out.reshape(-1))
            return
        rows_at_once = max(_ELEMENTS_AT_ONCE // row_size, 1)
        for first in range(start, stop, rows_at_once):
            rows = np.empty((min(rows_at_once, stop - first), *self.shape[1:]), np.float32)
            self._decode_run(parts, first * row_size, rows.reshape(-1))
            out[first - start :][: len(rows)] = rows[:, *within_row]

    def _decode_run(self, parts: OpenInputs, start: int, out: HostArray) -> None:
        """Fills `out` with the elements of the flattened weight from `start` on."""
        stop, per_word = start + out.size, 2 * parts["weight"].dtype.itemsize
        words = parts["weight"].read(((start // per_word, -(-stop // per_word)), (0, 1)))
        packed: HostArray = words.view(np.uint8)
        # Here the first of a byte's two codes is in its high bits.
        packed = (packed << 4) | (packed >> 4)
        codes = Codes(4, tuple(parts["weight.quant_map"].read_all().tolist()))
        values = np.empty(2 * packed.size, np.float32)
        look_up(packed, codes, values)
        out[...] = values[start % per_word :][: out.size]
        self.blocks.apply(np.multiply, out, ((start, stop),), self._absmax(parts, (start, stop)))

    def _absmax(self, parts: OpenInputs, run: tuple[int, int]) -> HostArray:
        blocks = self.blocks.tiles_in((run,))
        stored = parts["weight.absmax"].read(blocks)
        if self.nested is None:
            return stored.astype(np.float32)
        absmax: HostArray = parts["weight.nested_quant_map"].read_all().astype(np.float32)[stored]
        factors = self.nested.read(parts["weight.nested_absmax"], blocks)
        self.nested.apply(np.multiply, absmax, blocks, factors)
        absmax += np.float32(self.nested_offset)
        return absmax


ENCODING = Encoding("bitsandbytes", (_FOUR_BITS, _EIGHT_BITS), _decode)

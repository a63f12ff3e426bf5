"""compressed-tensors, which llm-compressor writes: (value − zero point) × scale, in tiles.

The values are FP8 or int8 in `weight`, or are packed in `weight_packed`: integers into int32, and
NVFP4's and MXFP4's floats into bytes.
"""

import dataclasses

import numpy as np

from ..._meta.errors import ReadError
from ..._meta.host import HostArray
from ..._meta.placement import Box
from . import fp8
from .computed import OpenInputs, OpenTensor
from .encoding import Decoded, EncodedWeight, Encoding, Naming
from .packing import E2M1, Codes, integer_codes, unpack
from .settings import Settings
from .tiles import E8M0_DTYPES, FLOAT_DTYPES, Tiling

_PLAIN_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_PACKED_INTEGERS, _NVFP4, _MXFP4 = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_FORMATS = (*_PLAIN_FORMATS, _PACKED_INTEGERS, _NVFP4, _MXFP4)
_SCALE_DTYPES = {
    _NVFP4: ("float8_e4m3fn", *FLOAT_DTYPES),
    _MXFP4: E8M0_DTYPES,
    "mxfp8-quantized": E8M0_DTYPES,
}


def _require_supported(settings: Settings) -> None:
    # A transform rotates the activations as the model runs, and the weights are wrong without it.
    settings.require_off("transform_config")
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    for group in _weight_groups(settings):
        _format_of(group, settings)


def _weight_groups(settings: Settings) -> list[Settings]:
    groups = settings.section("config_groups")
    return [groups.section(name) for name in groups.values if groups.section(name).get("weights")]


def _format_of(group: Settings, settings: Settings) -> str:
    return (group if group.get("format") else settings).choice("format", _FORMATS)


def _groups_for(module: str, settings: Settings) -> list[Settings]:
    """The group that names a layer or matches it by a pattern, or else all that go by class."""
    by_pattern, by_class = [], []
    for group in _weight_groups(settings):
        targets = group.get("targets")
        for target in map(str, targets if isinstance(targets, list) else ()):
            if target == module:
                return [group]
            if target.startswith("re:"):
                if group.regex(target.removeprefix("re:")).match(module):
                    by_pattern.append(group)
            elif target[:1].isupper() and group not in by_class:
                by_class.append(group)
    return by_pattern or by_class or _weight_groups(settings)


def _decode(weight: EncodedWeight, settings: Settings) -> Decoded:
    """A file does not tell a layer's class, so its groups must leave only one way to read it."""
    formulas, refusals = set(), []
    for group in _groups_for(weight.module, settings):
        try:
            formulas.add(
                _formula_for(weight, _format_of(group, settings), group.section("weights"))
            )
        except ReadError as error:
            refusals.append(error)
    if len(formulas) > 1:
        raise ReadError(f"several of its config_groups fit {weight.values.key!r}, and they differ")
    if not formulas:
        raise (
            refusals[0] if refusals else settings.refusal("config_groups", "expected some weights")
        )
    (formula,) = formulas
    return Decoded(formula.tiling.shape, formula)


@dataclasses.dataclass(frozen=True)
class _TiledFormula:
    """`codes` are those of `weight_packed`, or `None` if the values are in `weight`."""

    tiling: Tiling
    codes: Codes | None

    def __call__(self, parts: OpenInputs, box: Box, out: HostArray) -> None:
        if self.codes is not None:
            unpack(parts["weight_packed"], self.codes, box, out)
        elif parts["weight"].dtype == np.int8:
            out[...] = parts["weight"].read(box)
        else:
            fp8.read_floats(parts["weight"], box, out)
        if "weight_g_idx" in parts:
            self._apply_by_index(parts, box, out)
            return
        if "weight_zero_point" in parts:
            self.tiling.apply(np.subtract, out, box, self._zeros(parts["weight_zero_point"], box))
        self.tiling.apply(np.multiply, out, box, self._scales(parts, box))

    def _apply_by_index(self, parts: OpenInputs, box: Box, out: HostArray) -> None:
        """Each column may be of any group, so the factors of whole rows are needed."""
        groups = parts["weight_g_idx"].read(box[-1:])
        if groups.min() < 0 or groups.max() >= self.tiling.counts[-1]:
            raise ReadError(f"{parts['weight_g_idx'].key!r} names a group that has no scales")
        whole_rows = (*box[:-1], (0, self.tiling.shape[-1]))
        if "weight_zero_point" in parts:
            out -= self._zeros(parts["weight_zero_point"], whole_rows)[..., groups]
        out *= self._scales(parts, whole_rows)[..., groups]

    def _scales(self, parts: OpenInputs, box: Box) -> HostArray:
        scales = self.tiling.read(parts["weight_scale"], box)
        if "weight_global_scale" in parts:
            scales /= parts["weight_global_scale"].read_all().astype(np.float32).reshape(())
        return scales

    def _zeros(self, zeros: OpenTensor, box: Box) -> HostArray:
        if self.codes is None or zeros.dtype != np.int32:
            return self.tiling.read(zeros, box)
        # They are packed like the values, but along the rows.
        *outer, (start, stop), groups = self.tiling.tiles_in(box)
        per_word = 32 // self.codes.bits
        words = zeros.read_small((*outer, (start // per_word, -(-stop // per_word)), groups))
        rows = np.arange(start, stop)
        shifts = (rows % per_word * self.codes.bits)[:, None]
        codes = words[..., rows // per_word - start // per_word, :] >> shifts
        numbers: HostArray = np.array(self.codes.values, np.float32)[codes % 2**self.codes.bits]
        return numbers


def _formula_for(weight: EncodedWeight, format: str, scheme: Settings) -> _TiledFormula:
    shape, codes = _shape_and_codes(weight, format, scheme)
    tiling = _tiling(shape, scheme)
    tiling.require(weight, "weight_scale", _SCALE_DTYPES.get(format, FLOAT_DTYPES))
    if format == _NVFP4 or "weight_global_scale" in weight.parts:
        Tiling.of(shape, *shape).require(weight, "weight_global_scale", FLOAT_DTYPES)
    if "weight_g_idx" in weight.parts or scheme.get("actorder") in ("group", "dynamic", True):
        weight.require("weight_g_idx", shape[-1:], ("int32", "int64"))
    if "weight_zero_point" in weight.parts or scheme.get("symmetric") is False:
        zeros = weight.parts.get("weight_zero_point")
        if codes is not None and zeros is not None and zeros.meta.dtype == np.int32:
            *outer, rows, groups = tiling.counts
            weight.require("weight_zero_point", (*outer, -(-rows * codes.bits // 32), groups))
        else:
            tiling.require(weight, "weight_zero_point", ("int8", *fp8.DTYPES, *FLOAT_DTYPES))
    return _TiledFormula(tiling, codes)


def _shape_and_codes(
    weight: EncodedWeight, format: str, scheme: Settings
) -> tuple[tuple[int, ...], Codes | None]:
    if format in _PLAIN_FORMATS:
        return weight.shape("weight", least_rank=2), None
    *rows, words = weight.shape("weight_packed", least_rank=2)
    if format != _PACKED_INTEGERS:
        weight.require_dtype("weight_packed", ("uint8",))
        return (*rows, 2 * words), E2M1
    bits = scheme.choice("num_bits", (2, 4, 8))
    # A row's last word may be padded, so only `weight_shape` tells its length.
    weight.require("weight_shape", (len(rows) + 1,), ("int64", "int32"))
    *stated_rows, columns = weight.read_setting("weight_shape").tolist()
    weight.require("weight_packed", (*stated_rows, -(-columns * bits // 32)), ("int32",))
    return (*rows, columns), integer_codes(bits, offset=2 ** (bits - 1))


def _tiling(shape: tuple[int, ...], scheme: Settings) -> Tiling:
    strategy = scheme.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    if strategy == "tensor":
        return Tiling.of(shape, *shape[-2:])
    if strategy == "channel":
        return Tiling.of(shape, shape[-1])
    if strategy == "block":
        return Tiling.of(shape, *scheme.block("block_structure"))
    return Tiling.of(shape, scheme.group_size(shape[-1]))


def _naming(label: str, values: str, dtypes: tuple[str, ...]) -> Naming:
    corrections = ("weight_zero_point", "weight_global_scale", "weight_g_idx")
    others = ["weight_shape"]
    for side in ("input", "output"):
        others += [f"{side}_scale", f"{side}_zero_point", f"{side}_global_scale"]
    return Naming(label, values, dtypes, "weight_scale", corrections, tuple(others))


ENCODING = Encoding(
    "compressed-tensors",
    (
        _naming("FP8", "weight", fp8.DTYPES),
        _naming("int8", "weight", ("int8",)),
        _naming("compressed-tensors' packed values", "weight_packed", ("int32", "uint8")),
    ),
    _decode,
    _require_supported,
)

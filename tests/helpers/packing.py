"""Small quantized weights in each format, packed here from random codes.

The right values come from the codes before they are packed, so they owe nothing to a decoder.
"""

import functools
import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

import jaxmeta as jm

# Over eight devices, a shard starts within a word, within a group and within a block.
ROWS, COLUMNS = 48, 96
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Packed(NamedTuple):
    """`parts` and `name` are endings of the tensors' names. `config` is all of config.json."""

    parts: dict
    weight: np.ndarray
    config: dict
    name: str = "weight"


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def pack(codes, bits, dtype, axis=-1):
    """Codes into words along an axis, the first in the lowest bits. The last word is padded."""
    codes = np.moveaxis(codes, axis, -1)
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    padding = -stream.shape[-1] % (8 * np.dtype(dtype).itemsize)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, padding)])
    words = np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(dtype)
    return np.ascontiguousarray(np.moveaxis(words, -1, axis))


def scales_for(random, shape, tile, dtype="float32"):
    """A scale for each tile of the last two dims, and the float32 scale of each element."""
    counts = [-(-size // length) for size, length in zip(shape[-2:], tile, strict=True)]
    scales = random.uniform(0.01, 0.1, (*shape[:-2], *counts)).astype(jm.as_dtype(dtype))
    return scales, spread(scales.astype("float32"), shape, tile)


def spread(factors, shape, tile):
    return factors.repeat(tile[0], -2).repeat(tile[1], -1)[..., : shape[-2], : shape[-1]]


def exponents_for(random, shape, tile):
    counts = [-(-size // length) for size, length in zip(shape[-2:], tile, strict=True)]
    exponents = random.integers(115, 130, (*shape[:-2], *counts), "uint8")
    return exponents, spread(np.float32(2.0 ** (exponents - 127.0)), shape, tile)


def fp8_values(random, shape):
    return random.uniform(-448, 448, shape).astype(ml_dtypes.float8_e4m3fn)


def fp8(random, tile, *, experts=(), scale_shape=None, is_e8m0=False):
    shape = (*experts, ROWS, COLUMNS)
    values = fp8_values(random, shape)
    scales, each = (exponents_for if is_e8m0 else scales_for)(random, shape, tile)
    settings = {"scale_fmt": "ue8m0" if is_e8m0 else "float"}
    if scale_shape is None:
        settings["weight_block_size"] = list(tile)
    else:
        scales = scales.reshape(scale_shape)
    name = "down_proj" if experts else "weight"
    parts = {name: values, "scale" if is_e8m0 else f"{name}_scale_inv": scales}
    parts["down_proj_activation_scale" if experts else "input_scale"] = np.float32([2])
    return Packed(parts, values.astype("float32") * each, method("fp8", **settings), name)


def gpt_oss(random):
    shape = (3, ROWS, COLUMNS)
    codes = random.integers(16, size=shape)
    scales, each = exponents_for(random, shape, (1, 32))
    blocks = pack(codes, 4, "uint8").reshape(3, ROWS, -1, 16)
    parts = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    return Packed(parts, E2M1[codes] * each, method("mxfp4"), "down_proj")


def compressed(format, **scheme):
    group = {"targets": ["Linear"], "weights": scheme}
    return method("compressed-tensors", format=format, config_groups={"group_0": group})


def compressed_fp8_blocks(random):
    values = fp8_values(random, (ROWS, COLUMNS))
    scales, each = scales_for(random, values.shape, (32, 64), "bfloat16")
    config = compressed("float-quantized", strategy="block", block_structure=[32, 64])
    return Packed({"weight": values, "weight_scale": scales}, values.astype("f4") * each, config)


def compressed_int8(random):
    values = random.integers(-128, 128, (ROWS, COLUMNS), "int8")
    scales, each = scales_for(random, values.shape, (1, COLUMNS))
    zeros = random.integers(-128, 128, scales.shape, "int8")
    parts = {"weight": values, "weight_scale": scales, "weight_zero_point": zeros}
    config = compressed("int-quantized", strategy="channel", symmetric=False)
    return Packed(parts, (values.astype("float32") - zeros) * each, config)


def compressed_packed(random, bits, *, columns=COLUMNS, group=32, symmetric=True, shuffled=False):
    codes = random.integers(2**bits, size=(ROWS, columns))
    scales, _ = scales_for(random, codes.shape, (1, group), "float16")
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    groups = np.arange(columns, dtype="int32") // group
    parts = {"weight_packed": pack(codes, bits, "int32"), "weight_scale": scales}
    parts["weight_shape"] = np.int64(codes.shape)
    scheme = {"num_bits": bits, "symmetric": symmetric, "strategy": "group", "group_size": group}
    if group == columns:
        scheme |= {"strategy": "channel", "group_size": None}
    if not symmetric:
        zeros = random.integers(2**bits, size=scales.shape)
        parts["weight_zero_point"] = pack(zeros, bits, "int32", axis=0)
    if shuffled:
        parts["weight_g_idx"] = groups = random.permutation(groups)
        scheme["actorder"] = "group"
    weight = np.float32(codes - zeros[:, groups]) * scales.astype("float32")[:, groups]
    return Packed(parts, weight, compressed("pack-quantized", **scheme))


def nvfp4(random):
    codes = random.integers(16, size=(ROWS, COLUMNS))
    scales, each = scales_for(random, codes.shape, (1, 16), "float8_e4m3fn")
    parts = {"weight_packed": pack(codes, 4, "uint8"), "weight_scale": scales}
    parts |= {"weight_global_scale": np.float32([7]), "input_global_scale": np.float32([3])}
    config = compressed("nvfp4-pack-quantized", strategy="tensor_group", group_size=16)
    return Packed(parts, E2M1[codes] * (each / np.float32(7)), config)


def compressed_mxfp4(random):
    codes = random.integers(16, size=(ROWS, COLUMNS))
    scales, each = exponents_for(random, codes.shape, (1, 32))
    parts = {"weight_packed": pack(codes, 4, "uint8"), "weight_scale": scales}
    config = compressed("mxfp4-pack-quantized", strategy="group", group_size=32)
    return Packed(parts, E2M1[codes] * each, config)


def gptq(random, bits, version, *, group=32, order="plain"):
    codes = random.integers(2**bits, size=(COLUMNS, ROWS))
    size = COLUMNS if group == -1 else group
    scales, _ = scales_for(random, codes.shape, (size, 1), "float16")
    zeros = random.integers(2**bits, size=scales.shape)
    zeros[:, ::5] = 0
    qzeros = pack(zeros, bits, "uint32")
    if version == "gptq":
        qzeros -= pack(np.ones(32 // bits, int), bits, "uint32")
    parts = {"qweight": pack(codes, bits, "int32", axis=0), "qzeros": qzeros.view("int32")}
    groups = np.arange(COLUMNS, dtype="int32") // size
    if order != "absent":
        parts["g_idx"] = groups = random.permutation(groups) if order == "shuffled" else groups
    weight = np.float32(codes - zeros[groups]) * scales.astype("float32")[groups]
    settings = {"bits": bits, "group_size": group, "desc_act": order == "shuffled"}
    config = method("gptq", checkpoint_format=version, **settings)
    return Packed({**parts, "scales": scales}, weight.T, config)


def awq(random):
    def pack_outputs(codes):
        in_awq_order = codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack(in_awq_order.reshape(codes.shape), 4, "int32")

    codes = random.integers(16, size=(COLUMNS, ROWS))
    scales, each = scales_for(random, codes.shape, (32, 1), "float16")
    zeros = random.integers(16, size=scales.shape)
    parts = {"qweight": pack_outputs(codes), "qzeros": pack_outputs(zeros), "scales": scales}
    weight = np.float32(codes - zeros.repeat(32, 0)) * each
    return Packed(parts, weight.T, method("awq", bits=4, group_size=32, version="GEMM"))


def bitsandbytes_4bit(random, *, is_nested=False, storage="uint8"):
    codes = random.integers(16, size=ROWS * COLUMNS, dtype="uint8")
    quant_map = np.sort(random.uniform(-1, 1, 16)).astype("float32")
    state = {"shape": [ROWS, COLUMNS], "blocksize": 64}
    absmax = random.uniform(0.01, 0.1, codes.size // 64).astype("float32")
    parts = {"weight.absmax": absmax, "weight.quant_map": quant_map}
    if is_nested:
        state |= {"nested_blocksize": 16, "nested_offset": 0.375}
        nested_codes = random.integers(256, size=absmax.size, dtype="uint8")
        nested_map = random.uniform(-1, 1, 256).astype("float32")
        nested_absmax = absmax[::16].copy()
        parts["weight.absmax"] = nested_codes
        parts |= {"weight.nested_quant_map": nested_map, "weight.nested_absmax": nested_absmax}
        absmax = nested_map[nested_codes] * nested_absmax.repeat(16)[: absmax.size] + 0.375
    parts["weight"] = (codes[::2] << 4 | codes[1::2]).view(jm.as_dtype(storage))[:, None]
    parts["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), "u1")
    weight = (quant_map[codes] * absmax.repeat(64)).reshape(ROWS, COLUMNS)
    return Packed(parts, weight, method("bitsandbytes", load_in_4bit=True))


def bitsandbytes_int8(random):
    values = random.integers(-127, 128, (ROWS, COLUMNS), "int8")
    scales, each = scales_for(random, values.shape, (1, COLUMNS))
    parts = {"weight": values, "SCB": scales[:, 0].copy(), "weight_format": np.array(0, "uint8")}
    weight = values * each * np.float32(1 / 127)
    return Packed(parts, weight, method("bitsandbytes", load_in_8bit=True))


def mlx(random, bits, *, experts=()):
    codes = random.integers(2**bits, size=(*experts, ROWS, COLUMNS))
    scales, each_scale = scales_for(random, codes.shape, (1, 32), "bfloat16")
    biases, each_bias = scales_for(random, codes.shape, (1, 32), "bfloat16")
    parts = {"weight": pack(codes, bits, "uint32"), "scales": scales, "biases": biases}
    config = {"quantization": {"bits": bits, "group_size": 32, "mode": "affine"}}
    return Packed(parts, np.float32(codes) * each_scale + each_bias, config)


def weight_norm(random, axis, names=("weight_g", "weight_v")):
    # Sums of the squares of small integers are exact in any order.
    v = random.integers(1, 9, (3, ROWS, COLUMNS)).astype("float32")
    axes = tuple(other for other in range(3) if other != axis)
    norms = np.sqrt(np.square(v, dtype="float64").sum(axes, keepdims=axis is not None))
    g = np.array(random.uniform(1, 2, norms.shape), "float32")
    return Packed(dict(zip(names, (g, v), strict=True)), v * (g / norms.astype("float32")), {})


_PARAMETRIZED = ("parametrizations.weight.original0", "parametrizations.weight.original1")
bound = functools.partial
PACKERS = {
    "fp8 blocks": bound(fp8, tile=(32, 40)),
    "fp8 blocks of e8m0": bound(fp8, tile=(16, 32), is_e8m0=True),
    "fp8 blocks of experts": bound(fp8, tile=(32, 64), experts=(3,)),
    "fp8 channel": bound(fp8, tile=(1, COLUMNS), scale_shape=(ROWS,)),
    "fp8 tensor": bound(fp8, tile=(ROWS, COLUMNS), scale_shape=()),
    "fp8 tensor of experts": bound(fp8, tile=(ROWS, COLUMNS), experts=(3,), scale_shape=(3,)),
    "gpt-oss": gpt_oss,
    "compressed fp8 blocks": compressed_fp8_blocks,
    "compressed int8": compressed_int8,
    "compressed int4": bound(compressed_packed, bits=4),
    "compressed int4 with zeros": bound(compressed_packed, bits=4, symmetric=False),
    "compressed int4 padded": bound(compressed_packed, bits=4, columns=92, group=92),
    "compressed int8 g_idx": bound(compressed_packed, bits=8, symmetric=False, shuffled=True),
    "compressed nvfp4": nvfp4,
    "compressed mxfp4": compressed_mxfp4,
    "gptq 4": bound(gptq, bits=4, version="gptq", order="shuffled"),
    "gptq 4 v2": bound(gptq, bits=4, version="gptq_v2", order="absent"),
    "gptq 8": bound(gptq, bits=8, version="gptq", group=-1),
    "gptq 8 v2": bound(gptq, bits=8, version="gptq_v2", group=64, order="shuffled"),
    "gptq 2": bound(gptq, bits=2, version="gptq"),
    "awq": awq,
    "nf4": bitsandbytes_4bit,
    "nf4 nested": bound(bitsandbytes_4bit, is_nested=True, storage="bfloat16"),
    "bitsandbytes int8": bitsandbytes_int8,
    "mlx 4 of experts": bound(mlx, bits=4, experts=(3,)),
    "mlx 3": bound(mlx, bits=3),
    "mlx 6": bound(mlx, bits=6),
    "weight norm 0": bound(weight_norm, axis=0),
    "weight norm 2": bound(weight_norm, axis=2, names=_PARAMETRIZED),
    "weight norm of all": bound(weight_norm, axis=None),
}


def write_model(folder, format, *, layers=2, edit=None, **options):
    """A model whose `h.N` are layers in a format. It gives their weights, by their names.

    `edit(tensors, config)` may change those before they are written.
    """
    random = np.random.default_rng(0)
    tensors, weights = {}, {}
    for layer in range(layers):
        packed = PACKERS[format](random)
        tensors |= {f"h.{layer}.{name}": part for name, part in packed.parts.items()}
        weights[f"h.{layer}.{packed.name}"] = packed.weight
    tensors["norm.weight"] = weights["norm.weight"] = np.float32([1, 2, 3])
    if edit is not None:
        edit(tensors, packed.config)
    jm.save(tensors, folder, **options)
    (folder / "config.json").write_text(json.dumps(packed.config))
    return weights

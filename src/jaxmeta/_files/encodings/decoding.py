"""`decode=True`: a source in which each encoded weight is one float tensor."""

import concurrent.futures
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence

from ..._meta.dtypes import DType, traits
from ..._meta.errors import MetaError, ReadError
from ..._meta.tensor import TensorMeta
from ..errors import reading
from ..headers import MAX_REQUESTS
from ..source import Source, StoredTensor
from ..transposed import transpose
from .computed import Computed, computed_tensor
from .encoding import EncodedWeight, Encoding
from .model_config import (
    Quantization,
    float_dtype_in,
    model_config,
    quantization_beside,
    quantization_in,
)
from .registry import all_namings, encodings_for, find_encoded
from .settings import Settings

_PACKED_ENDINGS = ("qweight", "weight_packed", "_blocks")
_WEIGHT_ENDINGS = ("weight", "_proj")
# What a quantized cache of keys and values adds to an attention layer.
_CACHE_NAME = re.compile(r"[./](q|k|v|kv)_(scale|zero_point)\Z")
# What AWQ adds to a GELU, as in Falcon's `mlp.act.scales`.
_AWQ_DIVISOR_NAME = re.compile(r"[./]scales\Z")
_FACTOR_NAME = re.compile(r"(?P<module>.*[./])?[^./]*(scale|zero)[^./]*", re.DOTALL)


def decode_source(source: Source) -> Source:
    origin = source.address or "the arrays"
    with reading(origin):
        config = model_config(source)
        quantization = _quantization_of(source, config)
        settings = quantization.settings if quantization else config
        dtype = float_dtype_in(config)

        weights: list[EncodedWeight] = []
        decoded: list[StoredTensor] = []
        for encoding in _supported_encodings(quantization):
            found = find_encoded(source.tensors, encoding.namings)
            decoded += _decode_all(found, encoding, settings, dtype, origin)
            weights += found
        rest = _without_parts(source.tensors, weights, settings)
        _require_nothing_encoded(rest, weights, quantization)
        _require_distinct([*rest, *decoded])
    if len(rest) == len(source.tensors):
        return source
    out_of_reach = _out_of_reach(source, weights)
    # The file's own tree has the stored tensors. Without it, one is made from the new ones.
    return dataclasses.replace(
        source, tensors=[*rest, *decoded], structure=None, out_of_reach=out_of_reach
    )


def with_unscaled_noted(source: Source) -> Source:
    """Only the config tells a quantized weight whose scale is in another shard from a plain one."""
    keys = {tensor.key for tensor in source.tensors if _is_packed(tensor)}
    if not keys:
        return source
    for weight in find_encoded(source.tensors, all_namings()):
        keys.discard(weight.values.key)
    # Tensors that are taken as they are stored need no config, so a bad one is no error.
    with contextlib.suppress(MetaError):
        if keys and (quantization := quantization_in(model_config(source))):
            return dataclasses.replace(source, unscaled=dict.fromkeys(keys, quantization.method))
    return source


def format_label(source: Source, weights: Iterable[EncodedWeight]) -> str:
    """What a message calls the formats of a source's encoded weights."""
    label = " and ".join(dict.fromkeys(weight.naming.label for weight in weights))
    # Several tools use the same names. A config that cannot be read must not hide the message.
    with contextlib.suppress(MetaError):
        quantization = quantization_in(model_config(source))
        if quantization is not None and quantization.method not in label.lower():
            return f"{label} (by {quantization.method:.40})"
    return label


def _quantization_of(source: Source, config: Settings) -> Quantization | None:
    quantization = quantization_in(config)
    if quantization is None and any(tensor.key.endswith("qweight") for tensor in source.tensors):
        return quantization_beside(source)
    return quantization


def _supported_encodings(quantization: Quantization | None) -> list[Encoding]:
    encodings = encodings_for(None if quantization is None else quantization.method)
    for encoding in encodings:
        if quantization is not None and encoding.method is not None:
            encoding.require_supported(quantization.settings)
    return encodings


def _decode_all(
    weights: Sequence[EncodedWeight],
    encoding: Encoding,
    settings: Settings,
    dtype: DType,
    origin: str,
) -> list[StoredTensor]:
    def decode(weight: EncodedWeight) -> StoredTensor:
        if not all(part.meta.is_static for part in weight.parts.values()):
            return StoredTensor(weight.key, TensorMeta(None, None, name=weight.key))
        shape, formula, is_transposed = encoding.decode(weight, settings)
        tensor = computed_tensor(weight.key, shape, dtype, Computed(weight.parts, formula, origin))
        return transpose(tensor) if is_transposed else tensor

    # Some formats keep each weight's shape in a tensor, and reading that may be a request.
    with concurrent.futures.ThreadPoolExecutor(MAX_REQUESTS) as pool:
        return list(pool.map(decode, weights))


def _without_parts(
    tensors: Iterable[StoredTensor], weights: Iterable[EncodedWeight], settings: Settings
) -> list[StoredTensor]:
    part_keys: set[str] = set()
    for weight in weights:
        part_keys.update(part.key for part in weight.parts.values())
    has_quantized_cache = bool(settings.get("kv_cache_scheme"))
    rest = []
    for tensor in tensors:
        is_of_cache = has_quantized_cache and _CACHE_NAME.search(tensor.key)
        if tensor.key not in part_keys and not is_of_cache:
            rest.append(tensor)
    return rest


def _require_nothing_encoded(
    rest: Sequence[StoredTensor],
    weights: Iterable[EncodedWeight],
    quantization: Quantization | None,
) -> None:
    """What was not decoded would pass for a plain tensor."""
    for weight in find_encoded(rest, all_namings()):
        stored_as = f"{weight.values.key!r} is stored as {weight.naming.label}"
        if quantization is None:
            raise ReadError(
                f"{stored_as}, and decoding it needs the quantization_config "
                "of a config.json beside the weights; give the path of a folder that has both"
            )
        raise ReadError(
            f"{stored_as} with {weight.factors[0].key!r}, "
            f"which its quant_method, {quantization.method}, does not explain"
        )
    if quantization is None:
        return
    modules = {weight.prefix for weight in weights if weight.naming.weight == "weight"}
    for tensor in rest:
        if _is_packed(tensor):
            raise ReadError(
                f"{tensor.key!r} is {tensor.meta.dtype}, and lacks the scale that "
                f"{quantization.method} gives a quantized weight"
            )
        if quantization.method == "awq" and _AWQ_DIVISOR_NAME.search(tensor.key):
            raise ReadError(
                f"{tensor.key!r} divides an activation as the model runs, and the next layer's "
                "weight is wrong without it; jaxmeta does not decode AWQ's scaled activations"
            )
        factor = _FACTOR_NAME.fullmatch(tensor.key)
        if factor and (factor["module"] or "") in modules:
            raise ReadError(
                f"{tensor.key!r} belongs to a quantized weight, "
                f"and {quantization.method} as jaxmeta knows it has no such tensor"
            )


def _is_packed(tensor: StoredTensor) -> bool:
    if tensor.key.endswith(_PACKED_ENDINGS):
        return True
    if not tensor.key.endswith(_WEIGHT_ENDINGS) or tensor.meta.dtype is None:
        return False
    return traits(tensor.meta.dtype).name.startswith(("float8", "float4", "int8", "uint"))


def _require_distinct(tensors: Iterable[StoredTensor]) -> None:
    keys = set()
    for tensor in tensors:
        if tensor.key in keys:
            raise ReadError(f"{tensor.key!r} is stored both plainly and encoded")
        keys.add(tensor.key)


def _out_of_reach(source: Source, weights: Iterable[EncodedWeight]) -> dict[str, str]:
    """A weight is out of reach if any of its parts is."""
    reasons = dict(source.out_of_reach)
    for weight in weights:
        for part in weight.parts.values():
            if part.key in source.out_of_reach:
                reasons[weight.key] = source.out_of_reach[part.key]
    return reasons

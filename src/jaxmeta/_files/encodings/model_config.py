"""What the files beside a model's weights say of how it is quantized."""

from typing import NamedTuple

from ..._meta.dtypes import DType, as_dtype
from ..source import Source
from .computed import FLOAT32
from .settings import Settings, settings_beside

_FLOAT_NAMES = ("bfloat16", "float16", "float32")


class Quantization(NamedTuple):
    """`method` is the config's `quant_method`, or what stands for it in a config that has none."""

    method: str
    settings: Settings


def model_config(source: Source) -> Settings:
    return settings_beside(source, "config.json") or Settings("config.json", {})


def float_dtype_in(config: Settings) -> DType:
    for settings in (config, config.section("text_config")):
        for name in ("dtype", "torch_dtype"):
            text = str(settings.get(name)).removeprefix("torch.")
            if text in _FLOAT_NAMES:
                return as_dtype(text)
    return FLOAT32


def quantization_in(config: Settings) -> Quantization | None:
    # MLX keeps the `quantization_config` of the model that it converted, so its own comes first.
    own = config.get("quantization")
    if isinstance(own, dict) and "bits" in own:
        return Quantization("mlx", config.section("quantization"))
    for parent in (config, config.section("text_config")):
        for name in ("quantization_config", "compression_config"):
            settings = parent.section(name)
            if settings.values:
                return Quantization(_method_in(settings), settings)
    return None


def quantization_beside(source: Source) -> Quantization | None:
    """The settings that AutoGPTQ and AutoAWQ kept in files of their own."""
    if settings := settings_beside(source, "quantize_config.json"):
        return Quantization(str(settings.get("quant_method") or "gptq"), settings)
    if settings := settings_beside(source, "quant_config.json"):
        renamed = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
        return Quantization("awq", Settings(settings.where, {**renamed, **settings.values}))
    return None


def _method_in(settings: Settings) -> str:
    if settings.get("quant_method") is not None:
        return str(settings.get("quant_method")).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    raise settings.refusal("quant_method", "nothing else tells how the weights are stored")

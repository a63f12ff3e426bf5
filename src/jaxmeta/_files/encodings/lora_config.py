"""A PEFT adapter's `adapter_config.json`."""

import math
from typing import NamedTuple

from ..._meta.errors import ReadError
from ..source import Source
from .settings import Settings, settings_beside

_FOLLOWED = {
    "alpha_pattern",
    "auto_mapping",
    "fan_in_fan_out",
    "init_lora_weights",
    "lora_alpha",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "task_type",
    "use_dora",
    "use_rslora",
}
# These only steer training, or choose the layers, which the adapter's tensors show anyway.
_HARMLESS = {
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
}
# The other ways to start, such as PiSSA and OLoRA, also change the base.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS_WITH_A_HEAD = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_CLASSES_WITH_A_HEAD = ("ForCausalLM", "ForConditionalGeneration", "ForMaskedLM", "LMHeadModel")


class LoraConfig(NamedTuple):
    settings: Settings

    @property
    def is_dora(self) -> bool:
        return self.settings.choice("use_dora", (False, True), False)

    @property
    def is_fan_in_fan_out(self) -> bool:
        """Whether the last layer that peft wrapped has its weight as [in, out], as in GPT-2."""
        return self.settings.choice("fan_in_fan_out", (False, True), False)

    @property
    def predicts_tokens(self) -> bool:
        """peft names the model's class if it was given no task."""
        model_class = str(self.settings.section("auto_mapping").get("base_model_class"))
        task = self.settings.get("task_type")
        return task in _TASKS_WITH_A_HEAD or model_class.endswith(_CLASSES_WITH_A_HEAD)

    def saves_whole(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`, which go by the ends of names."""
        modules = self.settings.get("modules_to_save")
        return isinstance(modules, list) and any(f"{module}." in f"{name}." for module in modules)

    def rank(self, module: str) -> int:
        settings, name = self._setting_for(module, "rank_pattern", "r")
        return settings.size(name)

    def scaling(self, module: str) -> float:
        settings, name = self._setting_for(module, "alpha_pattern", "lora_alpha")
        alpha = settings.get(name)
        if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
            raise settings.refusal(name, "expected a number")
        is_stabilized = self.settings.choice("use_rslora", (False, True), False)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if is_stabilized else rank)

    def _setting_for(self, module: str, patterns_name: str, default: str) -> tuple[Settings, str]:
        """The first pattern that matches the last whole keys of a module's name counts."""
        patterns = self.settings.section(patterns_name)
        for pattern in patterns.values:
            if patterns.regex(rf"(.*\.)?({pattern})").fullmatch(module):
                return patterns, pattern
        return self.settings, default


def lora_config_of(adapter: Source) -> LoraConfig:
    settings = settings_beside(adapter, "adapter_config.json")
    if settings is None:
        raise ReadError("an adapter needs its adapter_config.json beside it")
    settings.choice("peft_type", ("lora",))
    settings.choice("init_lora_weights", _STARTS_THAT_KEEP_THE_BASE, True)
    settings.require_known(_FOLLOWED | _HARMLESS)
    return LoraConfig(settings)

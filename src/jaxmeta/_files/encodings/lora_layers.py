"""Which of an adapter's layers keep their weight as [in, out], and not as [out, in].

peft goes by each layer's class, which no file tells. Its `fan_in_fan_out` is only that of the last
layer that it wrapped, so it is false for a GPT-2 whose head is adapted too.
"""

from collections.abc import Mapping

from ..._meta.shapes import static
from ..source import StoredTensor
from .lora_config import LoraConfig
from .lora_tensors import HEAD, AdapterTensors

# transformers' `Conv1D` layers have these names. In some models, `Linear` layers have them.
_GPT_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")


def in_by_out_modules(
    adapter: AdapterTensors, base: Mapping[str, StoredTensor], config: LoraConfig
) -> set[str]:
    embeddings, gpt_layers, others = set(), set(), set()
    for module, factors in adapter.factors.items():
        if "A" in factors and factors["A"].key.endswith("lora_embedding_A"):
            embeddings.add(module)
        elif module.rpartition(".")[2] in _GPT_LAYERS:
            gpt_layers.add(module)
        elif module != HEAD:
            others.add(module)
    if gpt_layers:
        return embeddings | gpt_layers if _has_conv1d(base, config) else embeddings
    return embeddings | others if config.is_fan_in_fan_out else embeddings


def _has_conv1d(base: Mapping[str, StoredTensor], config: LoraConfig) -> bool:
    """`c_attn` gives queries, keys and values at once, so it has more outputs than inputs."""
    for name, tensor in base.items():
        if name.endswith("c_attn.weight") and tensor.meta.is_static and tensor.meta.ndim == 2:
            rows, columns = static(tensor.meta.shape)
            if rows != columns:
                return rows < columns
    return config.is_fan_in_fan_out

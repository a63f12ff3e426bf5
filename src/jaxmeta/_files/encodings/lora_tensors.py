"""What each tensor of a PEFT adapter is for, and what the base calls the weight that it changes."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..._meta.errors import ReadError
from ..source import StoredTensor
from .lora_config import LoraConfig

_PREFIX = "base_model.model."
_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_FACTOR_NAME = re.compile(r"(?P<module>.+?)\.(?P<ending>lora_.*)", re.DOTALL)
_WRAPPER_KEY = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")
HEAD = "lm_head"


class AdapterTensors(NamedTuple):
    """All go by names in the model that the adapter was trained on.

    Attributes:
        factors: For each adapted module, its tensors by role: `A`, `B` and perhaps `magnitude`.
        originals: The base's own tensors as they were after training, such as a trained bias or
            a grown vocabulary. Layers that were tied to them still were.
        copies: The tensors of `modules_to_save`, which were trained apart from the base's.
    """

    factors: dict[str, dict[str, StoredTensor]]
    originals: dict[str, StoredTensor]
    copies: dict[str, StoredTensor]


def is_factor(key: str) -> bool:
    """Whether a tensor is named as peft saves one of LoRA's own."""
    return key.startswith(_PREFIX) and key.endswith(tuple(_ROLES))


def unknown_tensor(tensor: StoredTensor) -> ReadError:
    return ReadError(f"{tensor.key!r} is no tensor of LoRA's or DoRA's, and the base has none such")


def sort_tensors(tensors: Sequence[StoredTensor], config: LoraConfig) -> AdapterTensors:
    if not tensors:
        raise ReadError("the adapter holds no tensor")
    adapter = AdapterTensors({}, {}, {})
    for tensor in tensors:
        if not tensor.key.startswith(_PREFIX):
            raise ReadError(f"{tensor.key!r} does not start with {_PREFIX!r}, as peft's names do")
        name = tensor.key.removeprefix(_PREFIX)
        factor = _FACTOR_NAME.fullmatch(name)
        if factor is None:
            is_copy = config.saves_whole(name) and ".original_module." not in name
            whole = adapter.copies if is_copy else adapter.originals
            whole[_WRAPPER_KEY.sub("", name)] = tensor
        elif factor["ending"] in _ROLES:
            adapter.factors.setdefault(factor["module"], {})[_ROLES[factor["ending"]]] = tensor
        else:
            raise unknown_tensor(tensor)
    return adapter


def base_namer(adapter: AdapterTensors, base_names: Collection[str]) -> Callable[[str], str]:
    """Gives the base's name for one of the adapter's.

    transformers puts a model's body under one more key when it has a head, and loads a checkpoint
    of either kind into either. So GPT-2's adapters say `transformer.h.0`, and its file says `h.0`.
    """
    weights = [f"{module}.weight" for module in adapter.factors if module != HEAD]
    if not weights or any(name in base_names for name in weights):
        return str
    body = weights[0].partition(".")[0] + "."
    if weights[0].removeprefix(body) in base_names:
        return lambda name: name.removeprefix(body)
    bodies = []
    for name in base_names:
        first_key, _, rest = name.partition(".")
        if rest == weights[0]:
            bodies.append(first_key)
    if len(bodies) > 1:
        raise ReadError(f"its {weights[0]!r} may be the base's under {' or '.join(bodies)}")
    return (lambda name: f"{bodies[0]}.{name}") if bodies else str

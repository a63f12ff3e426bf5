"""Faults and advice for a source whose weights are still encoded, as they are without `decode`."""

import itertools
from collections.abc import Collection, Iterable, Sequence

from ..._check.report import Mismatch
from ..._files.encodings.decoding import format_label
from ..._files.encodings.encoding import EncodedWeight
from ..._files.encodings.lora_tensors import is_factor
from ..._files.encodings.registry import all_namings, find_encoded
from ..._files.source import Source, StoredTensor
from ..._meta.dtypes import DType, traits
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..rules.rule import Rule, has_arithmetic
from .assignment import PendingUse
from .dtypes import final_dtype
from .faults import Fault


class EncodedWeights:
    """The encoded weights of a source. `claimed_keys` are the tensors that the model takes."""

    def __init__(
        self, source: Source | None, claimed_keys: Collection[str], *, is_saving: bool
    ) -> None:
        self._source = source
        self._unscaled = {} if source is None else _still_unscaled(source, claimed_keys)
        self._claimed_keys = claimed_keys
        is_described = is_saving and source is not None and source.address is None
        self._remedy = "read like with decode=True" if is_described else "pass decode=True"
        self._weights = [] if source is None else find_encoded(source.tensors, all_namings())
        self._adapter_keys: set[str] = set()
        for tensor in () if source is None or is_saving else source.tensors:
            if is_factor(tensor.key) and tensor.key not in claimed_keys:
                self._adapter_keys.add(tensor.key)
        self._by_part: dict[str, EncodedWeight] = {}
        for weight in self._weights:
            self._by_part.update({part.key: weight for part in weight.parts.values()})

    def advice_for(self, extra: StoredTensor) -> str | None:
        """What to do about an unused tensor, if the model would be wrong without it."""
        if self._source is not None and extra.key == self._source.untied_head:
            return "the adapter makes it differ from the embedding, so give the model its own head"
        if extra.key in self._adapter_keys:
            return "part of a LoRA adapter"
        weight = self._by_part.get(extra.key)
        if weight is None:
            return None
        return f"part of a weight in {weight.naming.label}: {self._remedy}, or give it a tensor"

    def unscaled_faults(
        self, uses: Iterable[PendingUse], model: FlatTree, metas: Sequence[TensorMeta]
    ) -> list[Fault]:
        """A fault for each tensor that would take stored values for the weight that they encode."""
        if not self._weights and not self._unscaled:
            return []
        faults = []
        for use in uses:
            if use.fit is None:
                continue
            encoded = filter(self._is_encoded, use.stored.values())
            for tensor, position in itertools.product(encoded, use.model.values()):
                dtype = final_dtype(metas[position], use)
                is_converted = _is_converted(tensor, dtype, use.rule.rule)
                faults += self._faults_of(tensor, model.paths[position], is_converted=is_converted)
        return faults

    def _is_encoded(self, tensor: StoredTensor) -> bool:
        return tensor.key in self._by_part or tensor.key in self._unscaled

    def _faults_of(self, tensor: StoredTensor, path: str, *, is_converted: bool) -> list[Fault]:
        """Quantized values that stay as they are can still be given their scales by hand."""
        if is_converted and tensor.key in self._unscaled:
            method = self._unscaled[tensor.key]
            text = f"its config says {method:.40}, and jaxmeta finds no scale for "
            advice = "   (load all of the checkpoint's files, with decode=True)"
            return [Fault(Mismatch(path, "quant", None, method), text, [tensor.key], advice)]
        weight = self._by_part.get(tensor.key)
        if weight is None or tensor.key != weight.values.key:
            return []
        unread, label = self._unread_factors(weight), weight.naming.label
        if not unread or (weight.naming.is_quantized and not is_converted):
            return []
        text = f"it is stored in {label}, and would be wrong without "
        mismatch = Mismatch(path, "quant", None, label)
        return [Fault(mismatch, text, unread[:1], f"   ({self._remedy})")]

    def footnotes(self) -> list[str]:
        """A report's last line, if the model does not take the weights' parts as they are."""
        if self._adapter_keys:
            return ["to merge a LoRA adapter, load its base, and pass its path as adapter="]
        unread = [weight for weight in self._weights if self._unread_factors(weight)]
        if not unread or self._source is None:
            return []
        return [
            f"{unread[0].key} and the like are stored in {format_label(self._source, unread)}; "
            "with decode=True, load and read give each as one tensor of floats"
        ]

    def _unread_factors(self, weight: EncodedWeight) -> list[str]:
        return [factor.key for factor in weight.factors if factor.key not in self._claimed_keys]


def _still_unscaled(source: Source, claimed_keys: Iterable[str]) -> dict[str, str]:
    """A model may take a layer's scale under a name that jaxmeta does not know."""
    scaled_layers = set()
    for key in claimed_keys if source.unscaled else ():
        layer, _, name = key.rpartition(".")
        if "scale" in name:
            scaled_layers.add(layer)
    unscaled = source.unscaled.items()
    return {key: method for key, method in unscaled if key.rpartition(".")[0] not in scaled_layers}


def _is_converted(tensor: StoredTensor, dtype: DType | None, rule: Rule) -> bool:
    stored = tensor.meta.dtype
    if dtype is None or stored is None or traits(dtype).kind != traits(stored).kind:
        return False  # No such cast is made, which is a fault already.
    return dtype != stored or has_arithmetic(rule)

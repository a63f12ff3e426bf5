"""Faults and advice for a source whose weights are still encoded, as they are without `decode`."""

from collections.abc import Collection, Iterable, Sequence

from ..._check.report import Mismatch
from ..._files.encodings.decoding import format_label
from ..._files.encodings.encoding import EncodedWeight
from ..._files.encodings.registry import all_namings, find_encoded
from ..._files.source import Source, StoredTensor
from ..._meta.dtypes import DType, traits
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..rules.rule import Rule
from .assignment import PendingUse
from .dtypes import final_dtype
from .faults import Fault


class EncodedWeights:
    """The encoded weights of a source. `claimed_keys` are the tensors that the model takes."""

    def __init__(
        self, source: Source | None, claimed_keys: Collection[str], *, is_saving: bool
    ) -> None:
        self._source = source
        self._claimed_keys = claimed_keys
        is_described = is_saving and source is not None and source.address is None
        self._remedy = "read like with decode=True" if is_described else "pass decode=True"
        self._weights = [] if source is None else find_encoded(source.tensors, all_namings())
        self._by_part: dict[str, EncodedWeight] = {}
        for weight in self._weights:
            self._by_part.update({part.key: weight for part in weight.parts.values()})

    def advice_for(self, extra: StoredTensor) -> str | None:
        """What to do about an unused tensor, if it is part of a weight and must not be left out."""
        weight = self._by_part.get(extra.key)
        if weight is None:
            return None
        return f"part of a weight in {weight.naming.label}: {self._remedy}, or give it a tensor"

    def unscaled_faults(
        self, uses: Iterable[PendingUse], model: FlatTree, metas: Sequence[TensorMeta]
    ) -> list[Fault]:
        """A fault for each tensor that would take stored values for the weight that they encode."""
        if not self._weights:
            return []
        faults = []
        for use in uses:
            for tensor in use.stored.values():
                weight = self._by_part.get(tensor.key)
                if use.fit is None or weight is None or tensor.key != weight.values.key:
                    continue
                unread = self._unread_factors(weight)
                for position in use.model.values() if unread else ():
                    dtype = final_dtype(metas[position], use)
                    if _passes_for_weight(weight, dtype, use.rule.rule):
                        path, label = model.paths[position], weight.naming.label
                        text = f"it is stored in {label}, and would be wrong without "
                        mismatch = Mismatch(path, "quant", None, label)
                        faults.append(Fault(mismatch, text, unread[:1], f"   ({self._remedy})"))
        return faults

    def footnotes(self) -> list[str]:
        """A report's last line, if the model does not take the weights' parts as they are."""
        unread = [weight for weight in self._weights if self._unread_factors(weight)]
        if not unread or self._source is None:
            return []
        return [
            f"{unread[0].key} and the like are stored in {format_label(self._source, unread)}; "
            "with decode=True, load and read give each as one tensor of floats"
        ]

    def _unread_factors(self, weight: EncodedWeight) -> list[str]:
        return [factor.key for factor in weight.factors if factor.key not in self._claimed_keys]


def _passes_for_weight(weight: EncodedWeight, dtype: DType | None, rule: Rule) -> bool:
    """Quantized values that stay as they are can still be given their scales by hand."""
    stored = weight.values.meta.dtype
    if not weight.naming.is_quantized:
        return True
    if dtype is None or stored is None or traits(dtype).kind != traits(stored).kind:
        return False  # No such cast is made, which is a fault already.
    return dtype != stored or rule.scale != 1 or rule.offset != 0

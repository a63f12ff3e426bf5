"""`decode=True`: a quantized checkpoint as its tool would have saved it in floats."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..._files.encodings import mxfp4, weight_norm
from ..._files.encodings.decoding import decode_source
from ..._files.encodings.registry import find_encoded
from ..._files.errors import reading
from ..._files.formats.json.parsing import Json, parse_json
from ..._files.source import Access, ReadBox, Source, StoredTensor, TensorData
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..._meta.shapes import static
from ..._meta.value import altered
from ..rules.views import ViewPair

# transformers' config, and Mistral's.
_CONFIGS = ("config.json", "params.json")
_QUANTIZATION_KEYS = (
    *("quantization_config", "compression_config", "quantization"),
    "_pre_quantization_dtype",
)
_QUANTIZATION_FILES = (
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    *("hf_quant_config.json", "recipe.yaml"),
)


def source_in_floats(source: Source) -> Source:
    """Weight norm stays as it is stored, since PyTorch's model asks for both of its tensors."""
    normed: dict[str, StoredTensor] = {}
    for weight in find_encoded(source.tensors, weight_norm.ENCODING.namings):
        normed.update({part.key: part for part in weight.parts.values()})
    others = [tensor for tensor in source.tensors if tensor.key not in normed]
    decoded = decode_source(dataclasses.replace(source, tensors=others))
    return dataclasses.replace(decoded, tensors=[*decoded.tensors, *normed.values()])


def files_in_floats(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The small files, with no word of quantization left in them."""
    kept = {name: text for name, text in files.items() if name not in _QUANTIZATION_FILES}
    for name in kept.keys() & _CONFIGS:
        with reading(name):
            config = parse_json(kept[name])
        if _remove_quantization(config):
            kept[name] = (json.dumps(config, indent=2) + "\n").encode()
    return kept


def _remove_quantization(config: Json) -> bool:
    """Whether there was any to remove. Each part of a model may have a config of its own."""
    sections, has_changed = [config], False
    while sections:
        section = sections.pop()
        if isinstance(section, dict):
            for key in section.keys() & _QUANTIZATION_KEYS:
                del section[key]
                has_changed = True
            sections += section.values()
    return has_changed


def keys_to_transpose(source: Source) -> frozenset[str]:
    """gpt-oss's experts decode to [experts, out, in], and transformers has [experts, in, out]."""
    return frozenset(weight.key for weight in find_encoded(source.tensors, mxfp4.ENCODING.namings))


def transposed_tensor(tensor: StoredTensor) -> StoredTensor:
    *leading, rows, columns = static(tensor.meta.shape)
    meta = altered(tensor.meta, shape=(*leading, columns, rows))
    return tensor._replace(meta=meta, data=tensor.data and _TransposedMatrices(tensor.data))


def transposed_pair(pair: ViewPair) -> ViewPair:
    """The same elements, where they lie in the `transposed_tensor`."""
    *leading, rows, columns = pair.stored.dims
    return pair._replace(stored=pair.stored._replace(dims=(*leading, columns, rows)))


class _TransposedMatrices(NamedTuple):
    original: TensorData

    @property
    def access(self) -> Access:
        return self.original.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.original.open() as read_original:

            def read(box: Box, out: HostArray) -> None:
                values = np.empty(out.mT.shape, out.dtype)
                read_original((*box[:-2], box[-1], box[-2]), values)
                out[...] = values.mT

            yield read

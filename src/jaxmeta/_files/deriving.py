"""The derive stage: from the sources that were opened to the one that is matched with a model."""

import warnings
from collections.abc import Mapping, Sequence

from .._meta.errors import printable
from .._meta.value import altered
from .encodings import ggml, lora
from .encodings.decoding import decode_source, with_unscaled_noted
from .shards import merge_shards
from .source import Source

# The key of a source that is the only one. Its tensors keep their own names.
ALONE = None


def derive(
    sources: Mapping[str | None, Source], adapters: Sequence[Source], *, decode: bool | None
) -> Source:
    """Decodes each source, mounts it under its key, and merges the adapters. No weight is read."""
    plain = {}
    for key, source in sources.items():
        # GGUF files say themselves what is quantized, and are always shown as their weights.
        source = ggml.decode(source)
        if decode:
            source = decode_source(source)
        elif decode is None:
            source = with_unscaled_noted(source)
        plain[key] = source
    derived = plain[ALONE] if ALONE in plain else _mounted(plain)
    for adapter in adapters:
        derived = lora.merge(derived, adapter)
    return derived


def _mounted(sources: Mapping[str | None, Source]) -> Source:
    """One source, in which the tensor `w` of the source `text` is `text.w`."""
    tensors = {}
    out_of_reach = {}
    unscaled = {}
    flags = {}
    metadata = {}
    for prefix, source in sources.items():
        flags.update({f"{prefix}.{name}": flag for name, flag in source.flags.items()})
        metadata.update({f"{prefix}.{key}": text for key, text in source.metadata.items()})
        renamed = []
        for tensor in source.tensors:
            key = f"{prefix}.{tensor.key}" if tensor.key else str(prefix)
            renamed.append(tensor._replace(key=key, meta=altered(tensor.meta, name=key)))
            if tensor.key in source.out_of_reach:
                out_of_reach[key] = source.out_of_reach[tensor.key]
            if tensor.key in source.unscaled:
                unscaled[key] = source.unscaled[tensor.key]
        tensors[f"the source {prefix!r}"] = renamed
    address = ", ".join(str(source.address) for source in sources.values())
    merged = list(merge_shards(tensors).values())
    return Source(
        merged, None, out_of_reach, address, unscaled=unscaled, flags=flags, metadata=metadata
    )


def warn_of_unused_adapters(sources: Mapping[str | None, Source]) -> None:
    """To be called straight from a public function, so that the warning names the user's line."""
    for source in sources.values():
        if source.has_adapter_beside:
            message = (
                f"{source.address} holds a model and an adapter, and this is the model alone; "
                f"pass adapter={source.address!r} to merge the adapter, or adapter=() to go without"
            )
            warnings.warn(printable(message), stacklevel=3)

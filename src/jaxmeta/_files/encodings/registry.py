"""The encodings that `decode=True` knows, and the search for their weights among tensors."""

from collections.abc import Sequence

from ..._meta.errors import ReadError
from ..source import StoredTensor
from . import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx, mxfp4, weight_norm
from .encoding import EncodedWeight, Encoding, Naming

# To add one, write a module like `mlx.py`, and list it here.
ENCODINGS: list[Encoding] = [
    fp8.ENCODING,
    compressed_tensors.ENCODING,
    mxfp4.ENCODING,
    gptq.ENCODING,
    awq.ENCODING,
    bitsandbytes.ENCODING,
    mlx.ENCODING,
    weight_norm.ENCODING,
]
# Other tools' names for a scale. Their weights are not decoded, and must not pass for plain ones.
_UNDECODED = (
    Naming("FP8", "weight", fp8.DTYPES, "scale_weight"),
    Naming("FP8", "weight", fp8.DTYPES, "qscale_weight"),
    Naming("NVFP4", "weight", ("uint8",), "weight_scale", ("weight_scale_2",)),
    Naming("quanto", "weight._data", (), "weight._scale", ("weight._shift",)),
)


def encodings_for(method: str | None) -> list[Encoding]:
    """The encoding that a config's `quant_method` chooses, and those that need no config."""
    known = [encoding.method for encoding in ENCODINGS if encoding.method]
    if method is not None and method not in known:
        raise ReadError(
            f"its quant_method is {method!r:.80}, and jaxmeta decodes only {', '.join(known)}"
        )
    return [encoding for encoding in ENCODINGS if encoding.method in (None, method)]


def all_namings() -> list[Naming]:
    namings: list[Naming] = []
    for encoding in ENCODINGS:
        namings += encoding.namings
    return [*namings, *_UNDECODED]


def find_encoded(tensors: Sequence[StoredTensor], namings: Sequence[Naming]) -> list[EncodedWeight]:
    """The weights that these namings find, by names, shapes and dtypes alone."""
    endings = tuple({naming.scale for naming in namings})
    scales = [tensor for tensor in tensors if _dotted(tensor.key).endswith(endings)]
    if not scales:
        return []
    by_name = {_dotted(tensor.key): tensor for tensor in tensors}
    weights: dict[str, EncodedWeight] = {}
    for naming in namings:
        for scale in scales:
            weight = _weight_with(scale, naming, by_name)
            if weight is not None:
                weights.setdefault(weight.values.key, weight)
    return list(weights.values())


def _dotted(key: str) -> str:
    return key.replace("/", ".")


def _weight_with(
    scale: StoredTensor, naming: Naming, by_name: dict[str, StoredTensor]
) -> EncodedWeight | None:
    if not _dotted(scale.key).endswith(naming.scale):
        return None
    prefix = scale.key[: -len(naming.scale)]
    parts = {}
    for ending in (naming.values, naming.scale, *naming.corrections, *naming.others):
        if _dotted(prefix) + ending in by_name:
            parts[ending] = by_name[_dotted(prefix) + ending]
    if naming.values not in parts:
        return None
    weight = EncodedWeight(naming, prefix, parts)
    meta = weight.values.meta
    # A tensor in a shard that is out of reach has no shape and no dtype to go by.
    if meta.shape is not None and naming.dtypes and str(meta.dtype) not in naming.dtypes:
        return None
    has_shapes = all(tensor.meta.is_static for tensor in parts.values())
    return weight if not has_shapes or naming.fits(weight) else None

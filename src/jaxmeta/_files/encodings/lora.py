"""Merging a PEFT adapter into a source: W + scaling × B A, and for DoRA a norm on top."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Container, Mapping

import numpy as np

from ..._meta.dtypes import traits
from ..._meta.errors import ReadError, suggestions
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..._meta.shapes import format_shape, static
from ..._meta.value import altered
from ..errors import reading
from ..source import Source, StoredTensor
from ..transposed import Transposed, transpose
from .computed import Computed, OpenInputs, computed_tensor
from .lora_config import LoraConfig, lora_config_of
from .lora_layers import in_by_out_modules
from .lora_tensors import HEAD, AdapterTensors, base_namer, sort_tensors, unknown_tensor
from .packing import as_float32
from .registry import all_namings, find_encoded
from .weight_norm import Normalizer

_HEAD_WEIGHT = f"{HEAD}.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "shared.weight")
_NAMES_COMPARED = 1000
_TILE_ROWS = 16
_PRODUCTS_AT_ONCE = 2**18


def merge(base: Source, adapter: Source) -> Source:
    origin = str(adapter.address)
    with reading(origin):
        config = lora_config_of(adapter)
        own = sort_tensors(adapter.tensors, config)
        tensors = {tensor.key.replace("/", "."): tensor for tensor in base.tensors}
        encoded = {}
        for weight in find_encoded(base.tensors, all_namings()):
            encoded[weight.key.replace("/", ".")] = weight.naming.label
        for key, method in base.unscaled.items():
            encoded[key.replace("/", ".")] = method
        base_name = base_namer(own, tensors.keys() | encoded.keys())

        head = base_name(_HEAD_WEIGHT)
        had_head = head in tensors
        _put_whole_tensors(tensors, own, config, base_name, encoded)
        in_by_out = in_by_out_modules(own, tensors, config)
        for module, factors in own.factors.items():
            name = base_name(f"{module}.weight")
            if name not in tensors:
                hint = suggestions(name, list(tensors)[:_NAMES_COMPARED])
                raise ReadError(f"it does not fit its base, which has no {name!r}{hint}")
            if tensors[name].key not in base.out_of_reach:
                is_in_by_out = module in in_by_out
                tensors[name] = _merged(
                    tensors[name], module, factors, config, origin, is_in_by_out=is_in_by_out
                )
    untied_head = head if head in tensors and not had_head else base.untied_head
    return dataclasses.replace(
        base, tensors=list(tensors.values()), structure=None, untied_head=untied_head
    )


def _renamed(tensor: StoredTensor, key: str) -> StoredTensor:
    return tensor._replace(key=key, meta=altered(tensor.meta, name=key))


def _put_whole_tensors(
    tensors: dict[str, StoredTensor],
    own: AdapterTensors,
    config: LoraConfig,
    base_name: Callable[[str], str],
    encoded: Mapping[str, str],
) -> None:
    """Makes `tensors` those of the model that was trained, but for the factors."""
    changed = {base_name(f"{module}.weight") for module in own.factors}
    changed.update(map(base_name, own.copies))
    originals = {base_name(name): tensor for name, tensor in own.originals.items()}
    head = base_name(_HEAD_WEIGHT)
    embedding = _tied_embedding(tensors.keys() | encoded.keys(), head)
    touched = changed | originals.keys()
    if embedding and head in touched:
        touched.add(embedding)
    for name in sorted(touched & encoded.keys()):
        raise ReadError(
            f"it changes {name!r}, which the base stores as {encoded[name]}; pass decode=True"
        )

    _replace_originals(tensors, originals, head, embedding, changed)
    comes_apart = head in changed or (config.predicts_tokens and embedding in changed)
    if embedding and comes_apart:
        tensors.setdefault(head, _renamed(tensors[embedding], head))
    for name, tensor in own.copies.items():
        _replace(tensors, base_name(name), tensor)


def _tied_embedding(names: Collection[str], head: str) -> str | None:
    """A head that is tied to the embedding is not stored. If one of them changes, it must be."""
    # Among several sources, only the adapted one's embedding counts.
    source = head.removesuffix(_HEAD_WEIGHT)
    embeddings = [name for name in names if name.startswith(source) and name.endswith(_EMBEDDINGS)]
    if head in names or len(embeddings) != 1:
        return None
    return embeddings[0]


def _replace_originals(
    tensors: dict[str, StoredTensor],
    originals: Mapping[str, StoredTensor],
    head: str,
    tied_embedding: str | None,
    changed: Container[str],
) -> None:
    for name, tensor in originals.items():
        if tied_embedding and name == head:
            # Of two tied layers, peft may save only the one that it adapted.
            if tied_embedding not in originals:
                _replace(tensors, tied_embedding, tensor)
        elif name not in tensors and name not in changed:
            raise unknown_tensor(tensor)
        _replace(tensors, name, tensor)


def _replace(tensors: dict[str, StoredTensor], name: str, tensor: StoredTensor) -> None:
    old = tensors.get(name)
    # A vocabulary may have grown, and a head may have other classes.
    new_shape = static(tensor.meta.shape)
    if old and old.meta.is_static and static(old.meta.shape)[1:] != new_shape[1:]:
        raise _misfit(tensor, old)
    tensors[name] = _renamed(tensor, name if old is None else old.key)


def _misfit(own: StoredTensor, base: StoredTensor, advice: str = "") -> ReadError:
    return ReadError(
        f"it does not fit its base: {own.key!r} is {format_shape(own.meta.shape)}, "
        f"and {base.key!r} is {format_shape(base.meta.shape)}{advice}"
    )


def _merged(
    base: StoredTensor,
    module: str,
    factors: Mapping[str, StoredTensor],
    config: LoraConfig,
    origin: str,
    *,
    is_in_by_out: bool,
) -> StoredTensor:
    _require_factors(base, module, factors, config)
    a, b = factors["A"], factors["B"]
    # From here on, `weight` is [out, in], as `B A` is.
    weight = transpose(base) if is_in_by_out else base
    _require_shapes(weight, base, factors, config.rank(module), module)

    # The sum is worked out in the order in which the base's elements are stored.
    is_flipped = isinstance(weight.data, Transposed) and weight.meta.ndim == 2
    inputs = {"base": weight, "left": b, "right": a}
    if is_flipped:
        inputs = {"base": transpose(weight), "left": transpose(a), "right": transpose(b)}
    shape, dtype = static(inputs["base"].meta.shape), base.meta.dtype
    formula = functools.partial(_add_product, config.scaling(module))
    merged = computed_tensor(base.key, shape, dtype, Computed(inputs, formula, origin))
    if config.is_dora:
        normalizer = Normalizer("merged", "magnitude", axis=1 if is_flipped else 0)
        inputs = {"merged": merged, "magnitude": factors["magnitude"]}
        merged = computed_tensor(base.key, shape, dtype, Computed(inputs, normalizer, origin))
    return transpose(merged) if is_flipped != is_in_by_out else merged


def _require_factors(
    base: StoredTensor, module: str, factors: Mapping[str, StoredTensor], config: LoraConfig
) -> None:
    for role in ("A", "B", "magnitude") if config.is_dora else ("A", "B"):
        if role not in factors:
            raise ReadError(f"{module!r} lacks its {role}, which its config calls for")
    if "magnitude" in factors and not config.is_dora:
        raise ReadError(f"{factors['magnitude'].key!r} is DoRA's, and its config has no use_dora")
    for tensor in (base, *factors.values()):
        dtype = tensor.meta.dtype
        if dtype is None or traits(dtype).kind != "float" or not tensor.meta.is_static:
            raise ReadError(f"only floats of a known shape are merged, and found {tensor.meta}")


def _require_shapes(
    weight: StoredTensor,
    base: StoredTensor,
    factors: Mapping[str, StoredTensor],
    rank: int,
    module: str,
) -> None:
    """For a convolution, A is [rank, in, *kernel] and B is [out, rank, 1, …]."""
    a, b = factors["A"], factors["B"]
    shape, a_shape = static(weight.meta.shape), static(a.meta.shape)
    if a_shape[:1] != (rank,):
        raise ReadError(
            f"{a.key!r} is {format_shape(a_shape)}, and its config gives {module!r} the rank {rank}"
        )
    is_transpose = shape == (*a_shape[1:], *static(b.meta.shape)[:1])
    advice = "; is the config's fan_in_fan_out right?" if is_transpose else ""
    if len(shape) < 2 or a_shape[1:] != shape[1:]:
        raise _misfit(a, base, advice)
    if b.meta.shape != (shape[0], rank) + (1,) * (len(shape) - 2):
        raise _misfit(b, base)
    if "magnitude" in factors and factors["magnitude"].meta.size != shape[0]:
        raise _misfit(factors["magnitude"], base)


def _add_product(scaling: float, inputs: OpenInputs, box: Box, out: HostArray) -> None:
    left, right = inputs["left"], inputs["right"]
    rank = right.shape[0]
    rows = left.read((box[0], *[(0, size) for size in left.shape[1:]])).astype(np.float32)
    columns = right.read_small(((0, rank), *box[1:])).astype(np.float32)
    rows *= np.float32(scaling)
    _multiply(rows.reshape(-1, rank), columns.reshape(rank, -1), out.reshape(len(out), -1))
    out += as_float32(inputs["base"].read(box))


def _multiply(left: HostArray, right: HostArray, out: HostArray) -> None:
    """In tiles for which BLAS starts no threads of its own, which would fight with the load's."""
    width = max(_PRODUCTS_AT_ONCE // (_TILE_ROWS * len(right)), 1)
    tiled_rows = len(left) - len(left) % _TILE_ROWS
    left_tiles = left[:tiled_rows].reshape(-1, _TILE_ROWS, len(right))
    out_tiles = out[:tiled_rows].reshape(-1, _TILE_ROWS, out.shape[1])
    for start in range(0, out.shape[1], width):
        columns = slice(start, start + width)
        np.matmul(left_tiles, right[:, columns], out=out_tiles[..., columns])
        np.matmul(left[tiled_rows:], right[:, columns], out=out[tiled_rows:, columns])

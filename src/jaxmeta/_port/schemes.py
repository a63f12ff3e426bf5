"""Which of a `Quantized`'s values share a scale, as a file notes it and as a model expects it.

Both are told along the stored tensor's dims, so it does not matter which rules lead there.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._check.report import Mismatch
from .._files.source import StoredTensor
from .._meta.dtypes import traits
from .._meta.flat import FlatTree
from .._meta.nodes import nodes_in
from .._meta.notes import TensorNote
from .._meta.placement import shape_of
from .._meta.shapes import format_shape, static
from .._meta.tensor import TensorMeta, known_dtype
from .._quant.container import Quantized, Scheme, block_shape
from .matching.faults import Fault
from .matching.match import Match, RuleUse
from .rules.views import ViewPair, view_pairs


class _QuantizedLeaves(NamedTuple):
    """A `Quantized`'s scheme, and the position of its scale among the tree's tensors."""

    scheme: Scheme
    scale: int


class _Sharing(NamedTuple):
    """How many elements along a stored dim share a scale, and whether the tensor has more there."""

    elements: int | None
    varies: bool


class _StoredScheme(NamedTuple):
    """What the values at `position` say of a stored tensor that holds some of them."""

    position: int
    leaves: _QuantizedLeaves
    tensor: StoredTensor
    dims: Sequence[_Sharing]


def notes_in_tree(flat: FlatTree) -> dict[int, TensorNote]:
    """The note on each `Quantized`'s values, by position, for a tree that stands for a file."""
    notes = {}
    for position, (scheme, scale) in _quantized_in(flat).items():
        if flat.metas[position].is_static:
            block = block_shape(scheme, static(flat.metas[position].shape), flat.metas[scale].shape)
            notes[position] = TensorNote(block, scheme.bits)
    return notes


def notes_to_save(match: Match) -> dict[str, TensorNote]:
    """The note on each stored tensor that holds a `Quantized`'s values, by key."""
    notes: dict[str, TensorNote] = {}
    of_mixed_bits = set()
    for _, leaves, tensor, dims in _stored_schemes(match):
        block = [sharing.elements for sharing in dims]
        # The parts of a fused tensor may differ, and then no one number is true of it.
        if earlier := notes.get(tensor.key):
            for dim, count in enumerate(earlier.block or ()):
                if count != block[dim]:
                    block[dim] = None
            if earlier.bits != leaves.scheme.bits:
                of_mixed_bits.add(tensor.key)
        notes[tensor.key] = TensorNote(tuple(block), leaves.scheme.bits)
    return {key: note for key, note in notes.items() if key not in of_mixed_bits}


def with_scheme_faults(match: Match) -> Match:
    """Adds a fault for each `Quantized` that would give the stored values another meaning."""
    if not any(tensor.note for tensor in match.named):
        return match
    repeated = _repeated_positions(match)
    texts: dict[tuple[int, str], list[str]] = {}
    mismatches: dict[int, tuple[Mismatch, str]] = {}
    for stored in _stored_schemes(match):
        note = stored.tensor.note
        if note is None or note.block is None or len(note.block) != len(stored.dims):
            continue
        path = match.model.paths[stored.position]
        block = tuple(sharing.elements for sharing in stored.dims)
        if not _blocks_agree(stored, note.block, is_repeated=stored.leaves.scale in repeated):
            mismatch = Mismatch(path, "quant", block, note.block)
            text = (
                f"expected a scale for each {format_shape(block)} of the stored values, "
                f"found one for each {format_shape(note.block)} in "
            )
        elif not _bits_agree(stored, note.bits, match.model.metas[stored.position]):
            mismatch = Mismatch(path, "quant", stored.leaves.scheme.bits, note.bits)
            text = f"expected bits={mismatch.expected}, found bits={note.bits} in "
        else:
            continue
        mismatches.setdefault(stored.position, (mismatch, text))
        texts.setdefault((stored.position, text), []).append(stored.tensor.key)
    advice = "   (give the model the axis, block_size and bits that were saved)"
    faults = list(match.faults)
    for position, (mismatch, text) in mismatches.items():
        faults.append(Fault(mismatch, text, texts[position, text], advice))
    return dataclasses.replace(match, faults=tuple(faults))


def _blocks_agree(stored: _StoredScheme, noted: Sequence[int | None], *, is_repeated: bool) -> bool:
    """A model may take fewer elements than share a scale, or repeat a scale for smaller blocks."""
    sizes = static(stored.tensor.meta.shape)
    for (count, varies), saved, size in zip(stored.dims, noted, sizes, strict=True):
        if count is None or saved is None or count == saved:
            continue
        if count > saved:
            return False
        if varies and not (is_repeated and (saved >= size or saved % count == 0)):
            return False
    return True


def _bits_agree(stored: _StoredScheme, noted: int | None, values: TensorMeta) -> bool:
    bits = stored.leaves.scheme.bits
    if bits == noted or values.dtype is None or stored.tensor.meta.dtype is None:
        return True
    saved = noted or traits(known_dtype(stored.tensor.meta)).bits
    return saved == (bits or traits(values.dtype).bits)


def _repeated_positions(match: Match) -> set[int]:
    """The model's tensors in which a stored element may have several places."""
    positions: set[int] = set()
    for use in match.uses:
        keys = {tensor.key for tensor in use.stored.values()}
        if len(keys) < len(use.stored) or any(x.repeats for x in view_pairs(use.fit, use.rule)):
            positions.update(use.model.values())
    return positions


def _quantized_in(flat: FlatTree) -> dict[int, _QuantizedLeaves]:
    """Each `Quantized` that has values and a scale, by the position of its values."""
    if not any(path.endswith("values") for path in flat.paths):
        return {}
    positions = {index: position for position, index in enumerate(flat.positions)}
    found = {}
    for index, node in nodes_in(flat.structure, (Quantized,)):
        values, scale, _ = node.children()
        _, scheme = node.node_data()
        if values.num_leaves == scale.num_leaves == 1 and {index, index + 1} <= positions.keys():
            found[positions[index]] = _QuantizedLeaves(scheme, positions[index + 1])
    return found


def _stored_schemes(match: Match) -> Iterator[_StoredScheme]:
    quantized = _quantized_in(match.model)
    if not quantized:
        return
    for use in match.uses:
        for index, position in use.model.items():
            if position in quantized:
                yield from _schemes_of_use(match, use, index.listed, position, quantized[position])


def _schemes_of_use(
    match: Match, use: RuleUse, listed: int, position: int, leaves: _QuantizedLeaves
) -> Iterator[_StoredScheme]:
    shape = static(use.fit.model_shapes[listed])
    scale = match.metas[leaves.scale] or match.model.metas[leaves.scale]
    block = block_shape(leaves.scheme, shape, scale.shape)
    for pair in view_pairs(use.fit, use.rule):
        if pair.model.listed != listed:
            continue
        dims = _sharing_in_stored(pair, shape, block)
        for index, tensor in use.stored.items():
            if index.listed == pair.stored.listed:
                yield _StoredScheme(position, leaves, tensor, dims)


def _sharing_in_stored(
    pair: ViewPair, shape: Sequence[int], block: Sequence[int]
) -> list[_Sharing]:
    """Follows a block of the model's tensor through the pattern's axes to the stored dims."""
    sizes = shape_of(pair.axes)
    shared: dict[int, int | None] = {}
    for dim, length, block_size in zip(pair.model.dims, shape, block, strict=True):
        cuts_evenly = dim.offset % block_size == 0
        for _, step in dim.steps:
            cuts_evenly &= block_size % step == 0 or step % block_size == 0
        for axis, step in dim.steps:
            if block_size >= length:
                shared[axis] = sizes[axis]
            elif cuts_evenly:
                shared[axis] = min(max(block_size // step, 1), sizes[axis])
            else:
                shared[axis] = None
    dims = []
    for dim in pair.stored.dims:
        count: int | None = 1
        varies = False
        # An axis that is in none of the model's dims picks one of its tensors.
        for axis in shared.keys() & dict(dim.steps):
            along_axis = shared[axis]
            varies |= along_axis != sizes[axis]
            count = None if count is None or along_axis is None else count * along_axis
        dims.append(_Sharing(count, varies))
    return dims

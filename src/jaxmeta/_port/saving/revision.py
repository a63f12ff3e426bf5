"""What a revision keeps of its original, what it cannot be, and what its user must be told."""

from collections.abc import Sequence

from ..._files.beside import MAX_BESIDE_BYTES
from ..._files.encodings import weight_norm
from ..._files.encodings.registry import find_encoded
from ..._files.source import Source, StoredTensor
from ..._meta.dtypes import traits
from ..._meta.errors import MetaError, format_bytes, printable, unreadable
from ..._meta.shapes import format_shape
from ..matching.match import Match
from ..user_tree import UserTree
from .like import Like

_NAMES_SHOWN = 4


def require_revisable(match: Match, original: Source) -> None:
    """Refuses what a report of the match's faults would give the wrong advice for."""
    # A tensor that is out of reach has no shape, and would be reported as not fitting.
    for reason in original.out_of_reach.values():
        raise unreadable(original.address, reason)
    at_fault = set()
    for fault in match.faults:
        at_fault.update([fault.place, *fault.keys])
    for weight in find_encoded(original.tensors, weight_norm.ENCODING.namings):
        (g,), v = weight.factors, weight.values
        if g.key in at_fault and g.key not in {tensor.key for tensor in match.named}:
            raise MetaError(
                printable(
                    f"{weight.key} is stored in weight norm, which save cannot make from a plain "
                    f"weight; give the model a tensor for each of {g.key} and {v.key}, or write "
                    "plain weights, which a model with weight norm does not open, with "
                    f"like=jm.read({original.address!r}, decode=True)"
                )
            )


def kept_tensors(match: Match, original: Source) -> Sequence[StoredTensor]:
    """The stored tensors that the rules leave out, which are copied whole."""
    for tensor in match.unused:
        dtype = tensor.meta.dtype
        if tensor.data is None or dtype is None or traits(dtype).safetensors is None:
            raise MetaError(
                printable(
                    f"a revision keeps what the rules leave out, and {tensor.key} cannot be copied "
                    f"to safetensors; like=jm.read({original.address!r}) saves only the model"
                )
            )
    return match.unused


def cautions_for(match: Match, tree: UserTree, like: Like, original: Source) -> list[str]:
    """A message for each way in which the revision is less than its user may expect."""
    cautions = []
    if dropped := _dropped_weights(match, tree):
        cautions.append(
            f"the revision lacks {_some_of(dropped)}, which a rule leaves out; save what you "
            "trained of that to a file of its own, and put None in its place in this tree"
        )
    old_shapes = {tensor.key: tensor.meta.shape for tensor in original.tensors}
    grown = [x for x in match.tensors() if x.meta.shape != old_shapes.get(x.key)]
    if grown and "config.json" in like.beside:
        cautions.append(
            f"{grown[0].key} has grown to {format_shape(grown[0].meta.shape)}, and config.json "
            "and the tokenizer are the original's; give them the new sizes"
        )
    if like.too_large:
        cautions.append(
            f"the revision lacks {_some_of(like.too_large)} of {original.address}, since the "
            f"files beside the weights may take {format_bytes(MAX_BESIDE_BYTES)}; copy any you need"
        )
    return list(map(printable, cautions))


def _some_of(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN:,} more"
    return shown


def _dropped_weights(match: Match, tree: UserTree) -> list[str]:
    """Only arrays of floats are trained, unlike the keys and counts that are left out too."""
    paths = []
    for path, meta, saved in zip(tree.flat.paths, tree.flat.metas, match.metas, strict=True):
        is_array = path in tree.values and path not in tree.numbers
        if saved is None and is_array and meta.dtype and traits(meta.dtype).kind == "float":
            paths.append(path)
    return paths

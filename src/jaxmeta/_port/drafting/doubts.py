"""What names and shapes cannot settle about a pairing, in words."""

from collections.abc import Iterator

from .pairing import Pairing
from .words import may_be_transposed_conv


def doubts_about(pairing: Pairing) -> Iterator[str]:
    """Each is to be followed by the model's tensors that it is about."""
    arrangement = pairing.arrangement
    pattern = arrangement.text() or ""
    first = pairing.stored.first
    if pairing.is_tie:
        yield f"not stored, so taken to be tied to {first.name}"
    elif first.alias is not None:
        yield f"the header says that {first.alias} is tied to {first.name}"
    if pairing.rival is not None:
        yield f"two candidates, as {pairing.rival.folded_name()} would fit too"
    elif pairing.claimant is not None:
        yield f"two candidates, as {pairing.claimant.folded_name()} could take it instead"
    elif not pairing.is_by_name:
        yield "paired by shape and order, as the names share no word"
    elif pairing.leader is not None and not pairing.leader.is_sure:
        yield "goes with a weight that is in doubt"
    if _is_square(pairing):
        verdict = "transposed" if arrangement.order == "swapped" else "not transposed"
        yield f"square, and {verdict} by convention"
    if arrangement.order == "odd":
        yield "an unusual order of axes"
    elif len(first.shape or ()) > 2 and _is_named_as_transposed(pairing):
        yield "perhaps a transposed convolution, whose kernel may need other axes and a flip"
    if "_" in pattern:
        yield "padded with zeros; new rows need grow=True, and init="
    elif "+" in pattern:
        yield "fused, and taken to lie part after part, not head by head"


def _is_named_as_transposed(pairing: Pairing) -> bool:
    return any(map(may_be_transposed_conv, [pairing.model.meaning, pairing.stored.meaning]))


def _is_square(pairing: Pairing) -> bool:
    options = pairing.alignment.options
    if not {"same", "swapped"} <= {option.order for option in options}:
        return False
    # Only `weight` is laid out in both ways, so two kernels agree.
    spellings = {pairing.model.meaning.kind_word, pairing.stored.meaning.kind_word}
    return not (spellings <= {"kernel", "w"} and pairing.arrangement.text() is None)

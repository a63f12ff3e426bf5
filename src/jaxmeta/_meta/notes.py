"""`TensorNote`: what a file says of a stored tensor, beyond its shape and dtype."""

from typing import NamedTuple

from .tensor import TensorMeta
from .value import altered


class TensorNote(NamedTuple):
    """`block` and `bits` are for the values of a `Quantized`.

    Attributes:
        block: For each stored dim, how many elements along it share a scale. It is `None` for a dim
            where that is no one number.
        bits: How many of an integer's bits are used, if that was stated.
        is_number: Whether it holds Python's numbers, which have no width of their own.
        exact: The Python complex numbers that the tensor holds rounded.
    """

    block: tuple[int | None, ...] | None = None
    bits: int | None = None
    is_number: bool = False
    exact: tuple[complex, ...] = ()


def with_note(meta: TensorMeta, note: TensorNote | None) -> TensorMeta:
    """How `read` hands a note on to `diff`. It is no field, so is neither compared nor stored."""
    if note is None:
        return meta
    return altered(meta, _note=note)


def note_of(meta: TensorMeta) -> TensorNote | None:
    note: TensorNote | None = vars(meta).get("_note")
    return note

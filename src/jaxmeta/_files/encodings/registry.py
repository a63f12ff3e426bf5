"""The encodings, and `derive`, which applies them."""

from collections.abc import Callable

from ..source import Source

# Each takes a source, and gives one in which the tensors that it knows are replaced by weights.
# It reads no values: a weight's `data` computes a box from the stored tensors when it is read.
ENCODINGS: list[Callable[[Source], Source]] = []


def derive(source: Source) -> Source:
    """The source as `read` and `load` show it, with each encoded weight in its plain form."""
    for decode in ENCODINGS:
        source = decode(source)
    return source

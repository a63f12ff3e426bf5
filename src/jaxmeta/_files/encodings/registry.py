"""The encodings, and `derive`, which applies them."""

from collections.abc import Callable

from ..source import Source
from . import ggml

# Each takes a source, and gives one in which the tensors that it knows are replaced by weights.
# It reads no values: a weight's `data` computes a box from the stored tensors when it is read.
# To add one, write a module like `ggml.py` and list its function here. They run in this order.
ENCODINGS: list[Callable[[Source], Source]] = [ggml.decode]


def derive(source: Source) -> Source:
    """The source as `read` and `load` show it, with each encoded weight in its plain form."""
    for decode in ENCODINGS:
        source = decode(source)
    return source

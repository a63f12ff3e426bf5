"""A warning for square matrices that fit as they are stored, beside oblong ones that do not."""

from collections.abc import Collection, Sequence

from ..._meta.flat import FlatTree
from ..drafting.covering import listing
from .faults import Fault
from .stored_shapes import static_shape


def square_footnotes(
    faults: Sequence[Fault], unruled: Collection[str], model: FlatTree
) -> list[str]:
    """Mending only the oblong matrices would leave the square ones wrong, and in silence."""
    last_keys = set()
    for fault in faults:
        mismatch = fault.mismatch
        if mismatch.field == "shape" and mismatch.path in unruled:
            expected, found = static_shape(mismatch.expected), static_shape(mismatch.found)
            if expected and len(expected) == 2 and expected[::-1] == found:
                last_keys.add(mismatch.path.rpartition("/")[2])
    squares = []
    for path, meta in zip(model.paths, model.metas, strict=True) if last_keys else ():
        shape = meta.shape or ()
        is_square = len(shape) == 2 and shape[0] == shape[1]
        if is_square and path in unruled and path.rpartition("/")[2] in last_keys:
            squares.append(path)
    if not squares:
        return []
    return [f"these are square and so fit, but may need the transpose too: {listing(squares)}"]

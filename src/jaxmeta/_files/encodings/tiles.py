"""`Tiling`: which of a weight's elements share a scale or a zero point."""

import math
from typing import NamedTuple

import numpy as np

from ..._meta.dtypes import as_dtype
from ..._meta.host import HostArray
from ..._meta.placement import Box, box_of, index_within
from .computed import OpenTensor
from .encoding import EncodedWeight

FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
# A scale that is a power of two, which older files hold as plain bytes.
E8M0_DTYPES = ("float8_e8m0fnu", "uint8")


class Tiling(NamedTuple):
    """A weight of `shape`, cut into tiles of `tile`. The last one along a dim may be short."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], *last_dims: int) -> "Tiling":
        """Tiles of these last dims. Along any others, such as stacked experts, each is alone."""
        tile = (1,) * (len(shape) - len(last_dims)) + last_dims
        return cls(shape, tuple([max(size, 1) for size in tile]))

    @property
    def counts(self) -> tuple[int, ...]:
        """The shape of a tensor that has a factor for each tile."""
        return tuple([-(-size // tile) for size, tile in zip(self.shape, self.tile, strict=True)])

    def require(self, weight: EncodedWeight, ending: str, dtypes: tuple[str, ...]) -> None:
        """Refuses a part without one factor for each tile. A vector may lack its dims of 1."""
        stored = weight.shape(ending)
        is_vector = len(stored) <= 1 and math.prod(self.counts) in (1, *self.counts)
        if is_vector and math.prod(stored) == math.prod(self.counts):
            weight.require_dtype(ending, dtypes)
        else:
            weight.require(ending, self.counts, dtypes)

    def tiles_in(self, box: Box) -> Box:
        tiles = []
        for (start, stop), size in zip(box, self.tile, strict=True):
            tiles.append((start // size, -(-stop // size)))
        return tuple(tiles)

    def read(self, factors: OpenTensor, box: Box) -> HostArray:
        """The factors of the tiles that a box touches, in float32. Bytes are taken for E8M0."""
        tiles = self.tiles_in(box)
        if factors.shape == self.counts:
            stored = factors.read_small(tiles)
        else:
            whole = box_of((), self.counts)
            stored = factors.read_all().reshape(self.counts)[index_within(tiles, whole)]
        if stored.dtype == np.uint8:
            stored = stored.view(as_dtype("float8_e8m0fnu"))
        return stored.astype(np.float32)

    def apply(self, operation: np.ufunc, values: HostArray, box: Box, factors: HostArray) -> None:
        """Sets each of a box's `values` to `operation(value, its tile's factor)`."""
        for axis, ((start, stop), size) in enumerate(zip(box[:-1], self.tile, strict=False)):
            if size > 1:
                factors = factors.take(np.arange(start, stop) // size - start // size, axis)
        # Along the last dim, a box has the end of a tile, then whole tiles, then the start of one.
        (start, stop), size = box[-1], self.tile[-1]
        head = min(-start % size, stop - start)
        whole_tiles, tail = divmod(stop - start - head, size)
        column = tile = 0
        for count, width in ((1, head), (whole_tiles, size), (1, tail)):
            if count and width:
                part = values[..., column : column + count * width]
                part = part.reshape(*values.shape[:-1], count, width)
                operation(part, factors[..., tile : tile + count, None], out=part)
                column, tile = column + count * width, tile + count

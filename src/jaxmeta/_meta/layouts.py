"""Layouts: a letter for each axis, and the padding or blocking of one of them."""

import functools
import re
from typing import NamedTuple

from .errors import MetaError
from .shapes import Shape, as_dim, count_blocks, format_shape, has_rank


class _Padding(NamedTuple):
    """One axis is padded to a multiple. If it is blocked, that multiple becomes a new last dim."""

    letter: str
    multiple: int
    is_blocked: bool


_PACKED = {
    "NHWC4": _Padding("C", 4, is_blocked=False),
    "HW4": _Padding("W", 4, is_blocked=False),
    "NC4": _Padding("C", 4, is_blocked=False),
    "NC4HW4": _Padding("C", 4, is_blocked=True),
    "NC8HW8": _Padding("C", 8, is_blocked=True),
}
_BATCH_LETTERS = "NBAEFGJ"
_PACKED_NAME = re.compile(f"[{_BATCH_LETTERS}]*?({'|'.join(_PACKED)})")
_BLOCKS_NAME = re.compile(r"([A-Z][A-Z0-9_]*)\(([1-9][0-9]{0,8})B/([1-9][0-9]{0,8})\)")


class Blocks(NamedTuple):
    """How a file encodes a tensor: each `length` elements of a row in `nbytes` bytes.

    GGUF's `Q4_0(18B/32)` is one. It stands in a meta's `layout`, though it has no axis letters.
    Only files have it: arrays hold the decoded values.
    """

    encoding: str
    length: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.encoding}({self.nbytes}B/{self.length})"


class Layout(NamedTuple):
    name: str
    letters: str
    padded_axis: int | None = None
    multiple: int = 1
    is_blocked: bool = False
    blocks: Blocks | None = None

    def storage_shape(self, shape: Shape) -> Shape:
        if self.padded_axis is None:
            return shape
        dims = list(shape)
        blocks = count_blocks(dims[self.padded_axis], self.multiple)
        if self.is_blocked:
            dims[self.padded_axis] = blocks
            return (*dims, self.multiple)
        if blocks is not None:
            dims[self.padded_axis] = as_dim(f"({blocks})*{self.multiple}")
        return tuple(dims)

    def require_rank(self, shape: Shape | None) -> None:
        if not self.blocks and (not has_rank(shape) or len(shape) != len(self.letters)):
            raise MetaError(
                f"layout {self.name} has {len(self.letters)} axes, "
                f"which does not fit shape {format_shape(shape)}"
            )

    def permutation_to(self, target: "Layout") -> tuple[int, ...]:
        """For each axis of `target`, its place in this layout."""
        if self.blocks or sorted(self.letters) != sorted(target.letters):
            raise MetaError(f"cannot turn {self.name} into {target.name}, which has other letters")
        return tuple(map(self.letters.index, target.letters))

    def batched(self, count: int) -> str:
        """The layout's name with `count` batch dims in front: `CHW` becomes `NCHW`."""
        if self.blocks:
            return self.name
        unused = [letter for letter in _BATCH_LETTERS if letter not in self.letters]
        if count > len(unused):
            raise MetaError(f"layout {self.name} has no letters left for {count} batch dims")
        return "".join(reversed(unused[:count])) + self.name


def blocks_of(layout: str | None) -> Blocks | None:
    return None if layout is None else parse_layout(layout).blocks


@functools.lru_cache(maxsize=256)
def parse_layout(spelling: str) -> Layout:
    if not isinstance(spelling, str):
        raise TypeError(f'a layout is a str such as "NHWC", found {spelling!r}')
    name = spelling.upper()
    encoded = _BLOCKS_NAME.fullmatch(name)
    if encoded:
        encoding, nbytes, length = encoded.groups()
        return Layout(name, "", blocks=Blocks(encoding, int(length), int(nbytes)))
    letters = re.sub("[^A-Z]", "", name)
    packed = _PACKED_NAME.fullmatch(name)
    is_valid = spelling.isascii() and letters and (packed or letters == name)
    if not is_valid or len(set(letters)) < len(letters):
        raise MetaError(
            f"bad layout {spelling!r}; write distinct axis letters, or one of {', '.join(_PACKED)}"
        )
    if not packed:
        return Layout(name, letters)
    padding = _PACKED[packed[1]]
    axis = letters.index(padding.letter)
    return Layout(name, letters, axis, padding.multiple, padding.is_blocked)

"""Writing a chunk into its file, and holding what is there against the arrays."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._files.file import LocalFile
from ..._files.raw import RawTensor, runs_in
from ..._files.source import StoredTensor
from ..._meta.dtypes import traits
from ..._meta.errors import MetaError
from ..._meta.host import HostArray, pack_bits
from ..._meta.placement import volume
from ..moving.chunks import Chunk
from ..moving.converting import changes_values, converted, transfer
from ..moving.waves import Copy
from ..rules.views import array_view


class Slot(NamedTuple):
    """Where a stored tensor goes. It `is_shared` if several of the model's elements go to one."""

    entry: StoredTensor
    path: Path
    offset: int
    is_shared: bool


def gather(copy: Copy, chunk: Chunk, scratch: HostArray, *, is_only: bool) -> HostArray:
    """Puts a copy's values in `scratch`, and gives that, or the values if they are the chunk."""
    link, block, part = copy
    source = array_view(part.values, part.box, link.model, block)
    target = array_view(scratch, chunk.box, link.stored, block)
    is_alike = source.flags.c_contiguous and target.flags.c_contiguous
    is_whole = is_only and is_alike and source.size == scratch.size
    if is_whole and not changes_values(source.dtype, target.dtype, copy.rule):
        return source.reshape(scratch.shape)
    # Of the elements that repeat, any one will do. `differs` sees whether they all agree.
    first = *(slice(None if stride else 1) for stride in target.strides), ...
    transfer(source[first], target[first], copy.rule, is_saving=True)
    return scratch


def write(slot: Slot, chunk: Chunk, values: HostArray) -> None:
    """Writes the elements that the chunk's copies have. The others may be another process's."""
    bits, shape = traits(values.dtype).bits, slot.entry.meta.shape
    starts, length = runs_in(shape, chunk.box)  # type: ignore[arg-type]
    rows = values.reshape(-1, length).view(np.uint8)
    covered: Any = None
    if slot.is_shared or sum(volume(copy.block) for copy in chunk.copies) < values.size:
        covered = np.zeros(values.shape, bool)
        for link, block, _ in chunk.copies:
            array_view(covered, chunk.box, link.stored, block)[...] = True
        covered = None if covered.all() else covered.reshape(-1, length)
    with slot.path.open("r+b", buffering=0) as stream:
        for index, start in enumerate(starts):
            edges = [0, length]
            if covered is not None:
                edges = np.flatnonzero(
                    np.diff(covered[index], prepend=False, append=False)
                ).tolist()
            for low, high in zip(edges[::2], edges[1::2], strict=True):
                run = rows[index, low * values.itemsize : high * values.itemsize]
                if bits < 8:
                    run = _packed(run, bits, start + low)
                stream.seek(slot.offset + (start + low) * bits // 8)
                rest = memoryview(np.ascontiguousarray(run).data)
                while rest:
                    rest = rest[stream.write(rest) :]


def _packed(elements: HostArray, bits: int, start: int) -> HostArray:
    if start * bits % 8 or len(elements) * bits % 8:
        raise MetaError(
            "its parts meet inside a byte, and are not all here at once; split it along another dim"
        )
    return pack_bits(elements, bits)


def differs(copy: Copy, chunk: Chunk, written: HostArray) -> bool:
    """Whether a copy's values are other than those in the file, to the bit."""
    link, block, part = copy
    ours = converted(
        array_view(part.values, part.box, link.model, block),
        written.dtype,
        copy.rule,
        is_saving=True,
    )
    theirs = array_view(written, chunk.box, link.stored, block)
    bits = f"u{written.itemsize}"
    return not np.array_equal(ours.view(bits), theirs.view(bits))


def read_back(slot: Slot, chunk: Chunk, out: HostArray) -> None:
    shape: Any = slot.entry.meta.shape
    with slot.path.open("rb", buffering=0) as stream:
        RawTensor(LocalFile(slot.path), slot.offset, shape, out.dtype).read_from(
            stream, chunk.box, out
        )

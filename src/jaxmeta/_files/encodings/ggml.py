"""GGML's block quantization, which GGUF files use: Q4_0, Q8_0, Q6_K and the like.

A row of a weight is cut into blocks, and each block is stored with its own scale. In Q8_0, 32
elements take 34 bytes, so a float32[8,96] weight is stored as uint8[8,102].
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from ..._meta.errors import import_extra, unreadable
from ..._meta.host import HostArray
from ..._meta.layouts import Blocks
from ..._meta.placement import Box
from ..._meta.shapes import static
from ..._meta.tensor import TensorMeta
from ..source import Access, ReadBox, Source, StoredTensor, TensorData

# gguf makes several temporaries for each element. For this many, they stay in the CPU's cache.
_ELEMENTS_AT_ONCE = 2**17


def decode(source: Source) -> Source:
    """The source with a float32 weight in the place of each tensor of GGML blocks."""
    weights = {}
    for tensor in source.tensors:
        blocks = _blocks_of(tensor)
        if blocks is not None:
            weights[tensor.key] = _weight_of(tensor, blocks, source.address)
    if not weights:
        return source
    tensors = [weights.get(tensor.key, tensor) for tensor in source.tensors]
    # A file's own tree has the stored tensors' metas. Without it, one is made from the new ones.
    return dataclasses.replace(source, tensors=tensors, structure=None)


def _blocks_of(tensor: StoredTensor) -> Blocks | None:
    """The size of the tensor's blocks, or `None` if it is not of this encoding."""
    if tensor.encoding is None:
        return None
    gguf = import_extra("gguf", "gguf")
    ggml_type = gguf.GGMLQuantizationType.__members__.get(tensor.encoding)
    if ggml_type is None:
        return None
    length, nbytes = gguf.GGML_QUANT_SIZES[ggml_type]
    return Blocks(tensor.encoding, length, nbytes)


def _weight_of(packed: StoredTensor, blocks: Blocks, address: str | None) -> StoredTensor:
    *outer_dims, row_bytes = static(packed.meta.shape)
    shape = (*outer_dims, row_bytes // blocks.nbytes * blocks.length)
    # The layout makes the meta's `nbytes` those in the file, and lets `diff` tell Q4_0 from Q8_0.
    meta = TensorMeta(shape, "float32", name=packed.meta.name, layout=str(blocks))
    if packed.data is None:
        return StoredTensor(packed.key, meta)
    return StoredTensor(packed.key, meta, _GgmlWeight(packed.data, blocks, packed.key, address))


@dataclasses.dataclass(frozen=True)
class _GgmlWeight:
    """The values of a weight. It keeps nothing between reads, so threads may share it."""

    packed: TensorData
    blocks: Blocks
    # These two are for messages.
    key: str
    address: str | None

    @property
    def access(self) -> Access:
        return self.packed.access

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        with self.packed.open() as read_packed:
            yield functools.partial(self._read, read_packed)

    def _read(self, read_packed: ReadBox, box: Box, out: HostArray) -> None:
        length, nbytes = self.blocks.length, self.blocks.nbytes
        outer_dims = out.shape[:-1]

        # Only whole blocks can be decoded. Columns 30 to 70 of Q8_0 need the blocks 0, 1 and 2.
        start, stop = box[-1]
        first_block = start // length
        end_block = (stop + length - 1) // length
        block_count = end_block - first_block

        packed = np.empty((*outer_dims, block_count * nbytes), np.uint8)
        read_packed((*box[:-1], (first_block * nbytes, end_block * nbytes)), packed)

        if stop - start == block_count * length:
            self._dequantize(packed, out)
            return
        whole_blocks = np.empty((*outer_dims, block_count * length), np.float32)
        self._dequantize(packed, whole_blocks)
        skipped = start - first_block * length
        out[...] = whole_blocks[..., skipped : skipped + stop - start]

    def _dequantize(self, packed: HostArray, out: HostArray) -> None:
        """Fills `out` with the elements of the blocks in `packed`. Both are row-major."""
        gguf = import_extra("gguf", "gguf")
        ggml_type = gguf.GGMLQuantizationType[self.blocks.encoding]
        packed = packed.reshape(-1, self.blocks.nbytes)
        out = out.reshape(-1, self.blocks.length)
        blocks_at_once = _ELEMENTS_AT_ONCE // self.blocks.length
        for first in range(0, len(packed), blocks_at_once):
            batch = slice(first, first + blocks_at_once)
            try:
                # A stored scale may be NaN. The weights then are too, and NumPy need not warn.
                with np.errstate(all="ignore"):
                    # As one row, since gguf would go through many rows 16 at a time.
                    values = gguf.dequantize(packed[batch].reshape(1, -1), ggml_type)
            except NotImplementedError:
                # Refused only now, so that `read` describes the weight and the others still load.
                raise unreadable(
                    self.address,
                    f"{self.key!r} is {ggml_type.name}, which the gguf package cannot dequantize",
                ) from None
            out[batch] = values.reshape(-1, self.blocks.length)

"""Fresh memory that is quick to fill, and that goes back to the system as soon as it is dropped."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np

from ..._build.shards import aligned
from ..._meta.dtypes import DType
from ..._meta.host import HostArray

# Less than this comes from NumPy, since a mapping is rounded up to whole pages.
LEAST_MAPPED_BYTES = 2**17


def in_own_pages(shape: Sequence[int], dtype: DType, *, zeroed: bool = False) -> HostArray:
    """An array that JAX on the CPU can take over.

    Pages of 2 MiB fill several times as fast as pages of 4 KiB, but NumPy asks for them only for
    arrays of 4 MiB or more. Linux joins mappings that lie side by side, so here smaller arrays come
    to share such pages, and yet each unmaps its own part when it is freed.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    # `mmap` has this constant only on Linux.
    if hasattr(mmap, "MADV_HUGEPAGE") and nbytes >= LEAST_MAPPED_BYTES:
        # A kernel may lack large pages, or have no mappings left to give.
        with contextlib.suppress(OSError):
            pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
            return np.ndarray(shape, dtype, pages)
    return aligned(shape, dtype, zeroed=zeroed)

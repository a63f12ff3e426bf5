"""Errors that are confined to some rows, as they are where two sides treat padding differently."""

import dataclasses
import math

import numpy as np

from ..._meta.arrays import HostArray

# A smaller error may be float32's rounding, which is not worth a pass over the rows.
_LEAST_ERROR = 1e-5
# The errors are kept only if some row's is this many times smaller than the whole array's.
_LEAST_CONTRAST = 10


@dataclasses.dataclass(frozen=True, eq=False)
class RowErrors:
    """For each row along the last axis, the squares of its gap's norm and of its own norm."""

    gaps: HostArray
    squares: HostArray

    def differing(self, rtol: float) -> HostArray | None:
        """A mask of the rows that differ, or `None` if too few agree to suggest padding."""
        agrees: HostArray = self.gaps <= rtol**2 * self.squares
        # Many mistakes spare the first or the last token of each example, and no more.
        examples = len(agrees) if agrees.ndim > 1 else 1
        if agrees.all() or np.count_nonzero(agrees & (self.squares > 0)) <= examples:
            return None
        return ~agrees

    def agree_outside(self, differing: HostArray, rtol: float) -> bool:
        if differing.size != self.gaps.size:
            return False
        others = ~differing.reshape(self.gaps.shape)
        return bool(self.gaps[others].sum() <= rtol**2 * self.squares[others].sum())


def row_errors(expected: HostArray, found: HostArray, error: float) -> RowErrors | None:
    """`error` is that of the whole arrays. It gives `None` if all rows are about as far off."""
    if expected.ndim < 2 or error < _LEAST_ERROR:
        return None
    with np.errstate(all="ignore"):
        gap = found - expected
        gaps = np.einsum("...i,...i->...", gap, gap)
        squares = np.einsum("...i,...i->...", expected, expected)
        least = (error if math.isfinite(error) else 1) / _LEAST_CONTRAST
        return RowErrors(gaps, squares) if (gaps < least**2 * squares).any() else None

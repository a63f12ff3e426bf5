"""Finding the largest size that fits, from few measurements, since each is a compile."""

import bisect
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Protocol, TypeAlias

from ..._meta.errors import MetaError

# The second size, as a multiple of the first: far enough for a slope that padding does not blur.
_SECOND_STRIDE = 8
# How much larger a size may be than the largest that fits, if memory has grown, and if it has not.
_LONGEST_STRIDE = 4096
_BLIND_STRIDE = 16
_LARGEST_SIZE = 2**48
_TOLERANCE = Fraction(1, 50)

# A size and its bytes.
Point: TypeAlias = tuple[int, int]
Measured: TypeAlias = dict[int, int | None]


class SizeLadder(Protocol):
    """The allowed sizes, as `OpenDim` gives them."""

    @property
    def name(self) -> str: ...
    def above(self, size: int) -> int: ...
    def at_most(self, size: int) -> int: ...


def largest_size(
    measure: Callable[[int], int | None], sizes: SizeLadder, smallest: int, limit: int
) -> int:
    """A size that was seen to fit while the next was seen not to, or else `smallest`.

    `measure` gives a size's bytes, or `None` for one that has no figures, and so does not fit.
    """
    seen = {smallest: measure(smallest)}

    def fits(size: int) -> bool:
        nbytes = seen[size]
        return nbytes is not None and nbytes <= limit

    if not fits(smallest):
        # The compiler treats a dim of 1 apart, at times for the worse.
        second = sizes.above(smallest)
        seen[second] = measure(second)
        if not fits(second):
            return smallest

    gaps: list[int] = []
    while True:
        low = max(filter(fits, seen))
        high = min((size for size in seen if size > low), default=None)
        following = sizes.above(low)
        if following == high:
            return low
        if high is None:
            guess = min(_beyond(seen, low, limit, sizes.name), 2 * _LARGEST_SIZE)
        else:
            gaps.append(high - low)
            # Estimates close in from one side, so they get a few tries before the gap is halved.
            is_stalled = len(gaps) > 3 and 2 * gaps[-1] > gaps[-4]
            estimate = None if is_stalled else _estimate_between(seen, low, high, limit)
            guess = estimate or _middle(low, high)
        size = max(sizes.at_most(guess), following)
        seen[size] = measure(size)


def _beyond(seen: Measured, low: int, limit: int, name: str) -> int:
    """The next size to try while none above `low` is known not to fit."""
    if low >= _LARGEST_SIZE:
        raise MetaError(
            f"the step fits with any {name} up to {low:,}, so there is no largest size; bind {name}"
        )
    if len(seen) == 1:
        return low * _SECOND_STRIDE
    curves = _rising_curves(seen, low, limit)
    if not curves:
        return low * _BLIND_STRIDE
    estimate = _last_within(curves[0], range(low, low * _LONGEST_STRIDE), limit)
    # If memory levels off just under the limit, each estimate falls short. The steps then grow.
    misses = len(seen) - 5
    if misses > 0:
        estimate += min((estimate - low + 1) * _BLIND_STRIDE**misses, low * _BLIND_STRIDE)
    return estimate


def _estimate_between(seen: Measured, low: int, high: int, limit: int) -> int | None:
    """The next size to try, if a curve crosses the limit between `low` and `high`."""
    for curve in _rising_curves(seen, low, limit):
        if _bytes_on(curve, low - 1) <= limit < _bytes_on(curve, high):
            return _last_within(curve, range(low, high), limit)
    return None


def _middle(low: int, high: int) -> int:
    return math.isqrt(low * high) if high > 4 * low else (low + high) // 2


def _rising_curves(seen: Measured, low: int, limit: int) -> list[list[Point]]:
    """The curves that memory may follow near the limit, the likeliest first."""
    points = [(size, nbytes) for size, nbytes in seen.items() if nbytes is not None]
    nearest = sorted(points, key=lambda point: (abs(point[1] - limit), -point[0]))
    curves = [nearest[:3]] if _is_parabola(nearest) else []
    curves.append(nearest[:2])
    # The peak moves, as from the optimizer's update to the backward pass, and grows faster there.
    curves.append(sorted(point for point in points if point[0] > low)[:2])
    return [curve for curve in curves if len(curve) > 1 and _slope(curve[0], curve[1]) > 0]


def _is_parabola(points: list[Point]) -> bool:
    """Whether the first three bend upward, as attention does, and a fourth, if any, agrees."""
    if len(points) < 3:
        return False
    left, middle, right = sorted(points[:3])
    # Padding alone bends a line a little.
    if not 0 < _slope(left, middle) < _slope(middle, right) * (1 - _TOLERANCE):
        return False
    if len(points) == 3:
        return True
    size, nbytes = points[3]
    return abs(_bytes_on(points[:3], size) - nbytes) < abs(nbytes - points[0][1]) * _TOLERANCE


def _last_within(curve: list[Point], sizes: range, limit: int) -> int:
    count = bisect.bisect_right(sizes, Fraction(limit), key=lambda size: _bytes_on(curve, size))
    return sizes[max(count - 1, 0)]


def _slope(first: Point, second: Point) -> Fraction:
    return Fraction(second[1] - first[1], second[0] - first[0])


def _bytes_on(points: list[Point], size: int) -> Fraction:
    """The bytes at `size` on the line through two points, or the parabola through three."""
    first, second = points[:2]
    nbytes = first[1] + _slope(first, second) * (size - first[0])
    if len(points) == 3:
        bend = (_slope(second, points[2]) - _slope(first, second)) / (points[2][0] - first[0])
        nbytes += bend * (size - first[0]) * (size - second[0])
    return nbytes

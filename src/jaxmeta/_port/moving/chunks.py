"""Cutting what is needed of a stored tensor into chunks, each of which is read or written whole."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._meta.placement import Box, volume
from ..._meta.tensor import TensorMeta
from ..rules.views import blocks_within, bounding_box, intervals
from .waves import Copy

CHUNK_BYTES = 2**22
# A shorter gap costs more to skip than to read, and is in the same pages anyway.
LEAST_GAP_BYTES = 2**12
LEAST_REMOTE_GAP_BYTES = 2**20
# Shorter runs are read together and dealt out, even if each could go straight to its place.
LEAST_DIRECT_BYTES = 2**16


class Chunk(NamedTuple):
    """A box of a stored tensor, and the copies that lie within it."""

    box: Box
    copies: list[Copy]

    @property
    def shape(self) -> list[int]:
        return [stop - start for start, stop in self.box]


def chunks_of(meta: TensorMeta, copies: Sequence[Copy], is_remote: bool = False) -> Iterator[Chunk]:
    """In the order of the file. Together they hold each copy once."""
    shape: Any = meta.shape
    whole = tuple([(0, size) for size in shape])
    # Most tensors are small, and are wanted whole.
    if volume(whole) * meta.dtype.itemsize <= CHUNK_BYTES and _fill(copies, whole):
        yield Chunk(whole, list(copies))
        return
    units = [math.prod(shape[dim + 1 :]) * meta.dtype.itemsize for dim in range(len(shape))]
    spans = [bounding_box(copy.link.stored, copy.block) for copy in copies]
    needed = _needed(shape, units, copies, spans, is_remote)
    if shape and units[0] * min(span[0][1] - span[0][0] for span in spans) >= LEAST_DIRECT_BYTES:
        edges = sorted({edge for span in spans for edge in span[0]})
        needed[0] = [pair for interval in needed[0] for pair in _cut_at(edges, *interval)]
    for region in itertools.product(*needed):
        for box in pieces(region, CHUNK_BYTES // meta.dtype.itemsize):
            inside = []
            for copy, span in zip(copies, spans, strict=True):
                if all(c <= a and b <= d for (a, b), (c, d) in zip(span, box, strict=True)):
                    inside.append(copy)
                elif span[0][0] < box[0][1] and box[0][0] < span[0][1]:
                    blocks = blocks_within(copy.link.stored, copy.block, box)
                    inside += [Copy(copy.link, block, copy.part) for block in blocks]
            if inside:
                yield Chunk(box, inside)


def in_batches(meta: TensorMeta, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Small chunks together, so that they share the cost of opening their file."""
    batch, count = [], 0
    for chunk in chunks:
        batch.append(chunk)
        count += volume(chunk.box)
        if 2 * count * meta.dtype.itemsize > CHUNK_BYTES:
            yield batch
            batch, count = [], 0
    if batch:
        yield batch


def _fill(copies: Sequence[Copy], box: Box) -> bool:
    """Whether the copies have just as many elements as a box that holds them."""
    return sum([volume(copy.block) for copy in copies if not copy.link.repeats]) == volume(box)


def _needed(
    shape: tuple[int, ...],
    units: list[int],
    copies: Sequence[Copy],
    spans: list[Box],
    is_remote: bool,
) -> list[list[tuple[int, int]]]:
    """For each dim, the ranges of it that the copies have, or that lie in short gaps."""
    hull = tuple(
        (min(a for a, _ in dim), max(b for _, b in dim)) for dim in zip(*spans, strict=True)
    )
    is_dense = _fill(copies, hull)
    needed = []
    for dim, (size, unit) in enumerate(zip(shape, units, strict=True)):
        gap = -(-(LEAST_REMOTE_GAP_BYTES if is_remote else LEAST_GAP_BYTES) // unit)
        found = (x for c in copies for x in intervals(c.link.stored.dims[dim], c.block, gap))
        ranges = [hull[dim]] if is_dense else _merged(found, gap)
        if dim and size - hull[dim][1] + hull[dim][0] < gap and volume(hull[:dim]) > 1:
            ranges[0] = 0, ranges[0][1]
            ranges[-1] = ranges[-1][0], size
        needed.append(ranges)
    return needed


def _merged(ranges: Iterable[tuple[int, int]], least_gap: int) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start - merged[-1][1] < least_gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def _cut_at(edges: list[int], start: int, stop: int) -> Iterable[tuple[int, int]]:
    return itertools.pairwise([start, *(edge for edge in edges if start < edge < stop), stop])


def pieces(box: Box, most: int) -> Iterator[Box]:
    """Boxes of up to `most` elements, each a whole number of the longest rows that fit."""
    if volume(box) <= most:
        yield box
        return
    (start, stop), inner = box[0], box[1:]
    # A multiple of 8 keeps narrow elements in whole bytes.
    count = most // volume(inner)
    count = max(count - count % 8 * (count > 8), 1)
    for at in range(start, stop, count):
        for rest in pieces(inner, most):
            yield (at, min(at + count, stop)), *rest

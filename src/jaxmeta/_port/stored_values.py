"""Comparing the values of two checkpoints, a chunk at a time."""

import functools
from typing import Any

import numpy as np

from .._check.comparison import Comparison
from .._check.values.closeness import (
    Tolerance,
    ValueDifference,
    difference_between,
    merge_differences,
    report_difference,
)
from .._files.source import Source, StoredTensor
from .._meta.dtypes import STRING
from .._meta.errors import MetaError, located
from .._meta.placement import Box, box_of
from .._meta.tree import TreeMeta
from .._meta.value import altered
from .moving import chunks
from .moving.workers import Workers, working
from .rules.templates import as_path


class StoredValues:
    """Two checkpoints' trees, for a comparison that then has their values read.

    `unseen` gets the paths of strings, which no format gives the values of.
    """

    def __init__(self, expected: Source, found: Source, tolerance: Tolerance) -> None:
        # Each leaf gets a meta of its own, by which its entry is found.
        self.trees = [side.tree().map(altered) for side in (expected, found)]
        self.unseen: list[str] = []
        self._tolerance = tolerance
        self._entries = [
            _by_meta(*side) for side in zip((expected, found), self.trees, strict=True)
        ]

    def add_to(self, comparison: Comparison) -> None:
        pairs = []
        for path, *leaves in comparison.take_sound_pairs():
            a, b = (
                by_meta.get(id(x.value)) for by_meta, x in zip(self._entries, leaves, strict=True)
            )
            if any(x is None or x.meta.dtype is STRING for x in (a, b)):
                self.unseen.append(path)
            elif a and b and (a.data is None or b.data is None):
                raise located(
                    path, MetaError("a side holds no values for it; --skip leaves it out")
                )
            elif a and b and a.meta.shape == b.meta.shape:
                pairs.append((path, a, b))
        found: dict[str, ValueDifference | None] = {}
        is_remote = any(x.data.access.is_remote for _, *sides in pairs for x in sides)
        total = sum(a.meta.size * a.meta.dtype.itemsize for _, a, _ in pairs)
        with working("comparing", total, None, is_remote=is_remote) as workers:
            workers.run(functools.partial(self._compare, found, workers, *pair) for pair in pairs)
        for path, entry, _ in pairs:
            if gap := found[path]:
                comparison.found.append(report_difference(path, gap, entry.meta.size))

    def _compare(self, found: dict[str, Any], workers: Workers, path: str, a: Any, b: Any) -> int:
        gap, whole = None, box_of((), a.meta.shape)
        # The arithmetic holds several arrays of wide elements for each that is read.
        boxes = chunks.pieces(whole, chunks.CHUNK_BYTES // 16) if a.meta.size else ()
        with a.data.open() as read_a, b.data.open() as read_b, np.errstate(all="ignore"):
            for box in boxes:
                shape = [stop - start for start, stop in box]
                ours, theirs = np.empty(shape, a.meta.dtype), np.empty(shape, b.meta.dtype)
                read_a(box, ours)
                read_b(box, theirs)
                if ours.dtype != theirs.dtype or ours.tobytes() != theirs.tobytes():
                    gap = merge_differences(
                        gap, _within(box, difference_between(np, self._tolerance, ours, theirs))
                    )
                workers.advance(ours.nbytes)
        found[path] = gap
        return 0


def _by_meta(contents: Source, tree: TreeMeta) -> dict[int, StoredTensor]:
    """Each entry by its meta in the tree, which is the same object under any new name."""
    if isinstance(contents.structure, TreeMeta):
        by_path = {as_path(entry.key): entry for entry in contents.tensors}
        return {id(meta): by_path[as_path(path)] for path, meta in tree.items()}
    by_key = {entry.key: entry for entry in contents.tensors}
    return {id(meta): by_key[meta.name or ""] for meta in tree.values()}


def _within(box: Box, gap: ValueDifference | None) -> ValueDifference | None:
    """The gap of a chunk, with its places counted from the tensor's start."""
    if gap is None:
        return None
    absolute, relative = (
        x._replace(place=[start + at for (start, _), at in zip(box, x.place, strict=True)])
        for x in (gap.absolute, gap.relative)
    )
    return ValueDifference(gap.elements, absolute, relative)

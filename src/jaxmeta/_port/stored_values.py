"""Comparing the values of two checkpoints, a box at a time."""

import functools
from typing import NamedTuple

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
from .._meta.placement import Box, box_of, shape_of
from .._meta.shapes import static
from .._meta.tree import TreeMeta
from .._meta.value import altered
from .moving import cutting
from .moving.progress import ProgressBar
from .moving.threads import Threads
from .rules.templates import as_path


class _TensorPair(NamedTuple):
    path: str
    expected: StoredTensor
    found: StoredTensor


class _TracedTree:
    """A source's tree, in which each leaf leads back to its stored tensor.

    A comparison may rename the leaves, but it keeps their metas. So each leaf gets a meta object
    of its own, and is known by that object's identity.
    """

    def __init__(self, source: Source) -> None:
        self.tree = source.tree().map(altered)
        self._tensors: dict[int, StoredTensor] = {}
        if isinstance(source.structure, TreeMeta):
            by_path = {as_path(tensor.key): tensor for tensor in source.tensors}
            for path, meta in self.tree.items():
                self._tensors[id(meta)] = by_path[as_path(path)]
        else:
            by_key = {tensor.key: tensor for tensor in source.tensors}
            for meta in self.tree.values():
                self._tensors[id(meta)] = by_key[meta.name or ""]

    def numbers_of(self, leaf: object) -> StoredTensor | None:
        """The stored tensor for a leaf, unless the leaf is text."""
        tensor = self._tensors.get(id(leaf))
        if tensor is None or tensor.meta.dtype is STRING:
            return None
        return tensor


class StoredValues:
    """Two checkpoints' `trees`, for a comparison to which `add_to` then adds their values.

    `unseen` gets the paths of strings, which no format gives the values of.
    """

    def __init__(self, expected: Source, found: Source, tolerance: Tolerance) -> None:
        self._expected = _TracedTree(expected)
        self._found = _TracedTree(found)
        self._tolerance = tolerance
        self.trees = self._expected.tree, self._found.tree
        self.unseen: list[str] = []

    def add_to(self, comparison: Comparison) -> None:
        pairs = self._pairs_in(comparison)
        tensors = [pair.expected for pair in pairs] + [pair.found for pair in pairs]
        total = 0
        for pair in pairs:
            total += pair.expected.meta.size * pair.expected.read_dtype.itemsize
        with ProgressBar("comparing", total, None) as bar, Threads(tensors) as threads:
            differences = threads.map(functools.partial(self._compare, bar), pairs)
        for pair, difference in zip(pairs, differences, strict=True):
            if difference is not None:
                size = pair.expected.meta.size
                comparison.found.append(report_difference(pair.path, difference, size))

    def _pairs_in(self, comparison: Comparison) -> list[_TensorPair]:
        pairs = []
        for path, expected_leaf, found_leaf in comparison.take_sound_pairs():
            expected = self._expected.numbers_of(expected_leaf.value)
            found = self._found.numbers_of(found_leaf.value)
            if expected is None or found is None:
                self.unseen.append(path)
            elif expected.data is None or found.data is None:
                raise located(
                    path, MetaError("a side holds no values for it; --skip leaves it out")
                )
            elif expected.meta.shape == found.meta.shape:
                pairs.append(_TensorPair(path, expected, found))
        return pairs

    def _compare(self, bar: ProgressBar, pair: _TensorPair) -> ValueDifference | None:
        if pair.expected.meta.size == 0:
            return None
        whole = box_of((), static(pair.expected.meta.shape))
        difference = None
        with (
            pair.expected.open() as read_expected,
            pair.found.open() as read_found,
            np.errstate(all="ignore"),
        ):
            # The arithmetic holds several arrays of wide elements for each element that is read.
            for box in cutting.split_box(whole, cutting.MAX_BOX_BYTES // 16):
                expected = np.empty(shape_of(box), pair.expected.read_dtype)
                found = np.empty(shape_of(box), pair.found.read_dtype)
                read_expected(box, expected)
                read_found(box, found)
                bar.advance(expected.nbytes)
                if expected.dtype == found.dtype and expected.tobytes() == found.tobytes():
                    continue
                in_box = difference_between(np, self._tolerance, expected, found)
                if in_box is not None:
                    difference = merge_differences(difference, _in_tensor(in_box, box))
        return difference


def _in_tensor(difference: ValueDifference, box: Box) -> ValueDifference:
    """The difference within a box, with its indices counted from the tensor's start."""
    moved = []
    for worst in (difference.absolute, difference.relative):
        index = [start + within for (start, _), within in zip(box, worst.place, strict=True)]
        moved.append(worst._replace(place=index))
    return ValueDifference(difference.elements, *moved)

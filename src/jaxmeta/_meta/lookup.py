"""Finding the tensor at a path, or the leaves under it, as `tree["layers/0"]` does."""

import bisect
import functools
import itertools
from collections.abc import Iterator

from .flat import FlatTree
from .tensor import TensorMeta
from .types import TreeDef


class PathIndex:
    """A tree's paths. Each table is made at its first use."""

    def __init__(self, flat: FlatTree) -> None:
        self._flat = flat
        self._root = _Branch(flat.structure)

    @functools.cached_property
    def metas(self) -> dict[str, list[TensorMeta]]:
        """The tensors at each path. There are two at `a/b` in `{"a/b": x, "a": {"b": y}}`."""
        by_path: dict[str, list[TensorMeta]] = {}
        for path, meta in zip(self._flat.paths, self._flat.metas, strict=True):
            by_path.setdefault(path, []).append(meta)
        return by_path

    @functools.cached_property
    def spans(self) -> dict[str, range]:
        """For each tensor's path and each prefix of one, its leaves from the first to the last."""
        starts: dict[str, int] = {}
        stops: dict[str, int] = {}
        for position, path in enumerate(self._flat.leaf_paths):
            for prefix in itertools.accumulate(path.split("/"), "{}/{}".format):
                starts.setdefault(prefix, position)
                stops[prefix] = position + 1
        tensors_before = [0]
        for leaf in self._flat.leaves:
            tensors_before.append(tensors_before[-1] + isinstance(leaf, TensorMeta))
        spans = {}
        for prefix, start in starts.items():
            stop = stops[prefix]
            if tensors_before[stop] > tensors_before[start]:
                spans[prefix] = range(start, stop)
        return spans

    def leaves_under(self, prefix: str) -> tuple[list[str], list[object]]:
        """The leaves under `prefix`, and their paths without it."""
        paths = []
        leaves = []
        for position in self.spans[prefix]:
            path = self._flat.leaf_paths[position]
            if path.startswith(f"{prefix}/"):
                paths.append(path[len(prefix) + 1 :])
                leaves.append(self._flat.leaves[position])
        return paths, leaves

    def structures_of(self, span: range) -> Iterator[TreeDef]:
        """The subtrees that may hold just the leaves in `span`, from the outermost inward."""
        branch = self._root
        start = span.start
        while branch.structure.num_leaves >= len(span) and branch.children:
            index = bisect.bisect_right(branch.starts, start) - 1
            start -= branch.starts[index]
            branch = branch.children[index]
            if branch.structure.num_leaves == len(span):
                yield branch.structure


class _Branch:
    """A structure that keeps its children, since JAX copies all of it each time it lists them."""

    def __init__(self, structure: TreeDef) -> None:
        self.structure = structure

    @functools.cached_property
    def children(self) -> list["_Branch"]:
        return list(map(_Branch, self.structure.children()))

    @functools.cached_property
    def starts(self) -> list[int]:
        """The position of each child's first leaf."""
        counts = [child.structure.num_leaves for child in self.children]
        return list(itertools.accumulate(counts, initial=0))

"""A tree's rows, nested, folded, and few enough to draw however many tensors it has."""

import dataclasses
import heapq
from collections.abc import Hashable, Sequence

from .._meta.errors import printable
from .._meta.folding import folds_of
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta
from .._meta.value import per_value
from .rows import repeated_cells, shared, subtree_cells, type_cells
from .sizes import known_bytes
from .table import Cells

_MAX_ROWS = 1000
_MAX_CHILDREN = 100
_MAX_DEPTH = 16
_MAX_TEXT = 200
# About this many rows are open to view at first.
_ROWS_IN_VIEW = 30
_LEAST_FOLDED = 4


@dataclasses.dataclass
class Branch:
    """A row, and those below it. A folded one has the `path` of the first that it stands for.

    A row for the children that there was no room for has no path.
    """

    label: str
    path: str | None
    cells: Cells
    nbytes: int
    children: list["Branch"] = dataclasses.field(default_factory=list)
    is_open: bool = False


@dataclasses.dataclass
class _Part:
    """Some tensors, by index, that a row's `label` leads to after the first `depth` keys."""

    label: str
    indices: list[int]
    depth: int


class _Outliner:
    """Makes `root`, and the rows below it. The largest subtrees are the first to get rows."""

    def __init__(self, paths: Sequence[str], metas: Sequence[TensorMeta]) -> None:
        self._keys = [tuple(path.split("/", _MAX_DEPTH)) for path in paths]
        self._metas = shared(metas)
        self.root = Branch("total", "", subtree_cells(self._metas), known_bytes(self._metas))

        rows = in_view = 0
        # Each entry is ordered by its bytes, and then by the number of its row.
        pending = [(0, 0, self.root, _Part("", list(range(len(paths))), 0), True)]
        while pending and rows < _MAX_ROWS:
            _, _, branch, part, is_in_view = heapq.heappop(pending)
            children, others = self._largest(self._children(branch, part))
            has_room = in_view + len(children) <= _ROWS_IN_VIEW
            branch.is_open = branch is self.root or (is_in_view and has_room)
            if branch.is_open:
                in_view += len(children)
            for child in children:
                row = self._row(child)
                branch.children.append(row)
                rows += 1
                if not self._is_tensor(child):
                    heapq.heappush(pending, (-row.nbytes, rows, row, child, branch.is_open))
            if others:
                label = f"... and {len(others):,} more"
                rest = Branch(label, None, subtree_cells(others), known_bytes(others))
                branch.children.append(rest)

    def _children(self, branch: Branch, part: _Part) -> list[_Part]:
        """The parts below a row. An only child joins the row itself, as in `layers/{0..31}`."""
        children = self._parts_of(part)
        while len(children) == 1 and branch is not self.root:
            [only] = children
            part = _Part(f"{part.label}/{only.label}", only.indices, only.depth)
            joined = self._row(part)
            branch.label, branch.path, branch.cells = joined.label, joined.path, joined.cells
            children = [] if self._is_tensor(part) else self._parts_of(part)
        return children

    def _parts_of(self, parent: _Part) -> list[_Part]:
        """The children of a subtree. Those that are numbered and hold the same are one part."""
        depth = parent.depth
        # A key may name both a tensor and a subtree, as in `{"a": x, "a/b": y}`. Two tensors may
        # even have one path, and unless they are alike each needs a row.
        by_key: dict[tuple[str, Cells | None], list[int]] = {}
        for index in parent.indices:
            keys = self._keys[index]
            cells = type_cells(self._metas[index]) if len(keys) == depth + 1 else None
            by_key.setdefault((keys[depth], cells), []).append(index)
        names = [key for key, _ in by_key]
        groups = list(by_key.values())
        contents = [self._contents(indices, depth + 1) for indices in groups]

        parts = []
        for label, members in folds_of(names, contents, least=_LEAST_FOLDED):
            indices = []
            for member in members:
                indices += groups[member]
            parts.append(_Part(label, indices, depth + 1))
        return parts

    def _contents(self, indices: Sequence[int], depth: int) -> Hashable:
        return tuple([(self._keys[i][depth:], type_cells(self._metas[i])) for i in indices])

    def _is_tensor(self, part: _Part) -> bool:
        return len(self._keys[part.indices[0]]) == part.depth

    def _metas_of(self, part: _Part) -> list[TensorMeta]:
        return [self._metas[index] for index in part.indices]

    def _largest(self, parts: Sequence[_Part]) -> tuple[list[_Part], list[TensorMeta]]:
        """The parts that get rows, in their order, and the tensors of all others."""
        if len(parts) <= _MAX_CHILDREN:
            return list(parts), []
        sizes = [known_bytes(self._metas_of(part)) for part in parts]
        largest = set(heapq.nlargest(_MAX_CHILDREN - 1, range(len(parts)), key=sizes.__getitem__))
        kept = []
        others = []
        for number, part in enumerate(parts):
            if number in largest:
                kept.append(part)
            else:
                others += self._metas_of(part)
        return kept, others

    def _row(self, part: _Part) -> Branch:
        metas = self._metas_of(part)
        cells = repeated_cells(metas) if self._is_tensor(part) else subtree_cells(metas)
        path = "/".join(self._keys[part.indices[0]][: part.depth])
        label = clipped(part.label or "(root)")
        return Branch(label, path, list(map(clipped, cells)), known_bytes(metas))


@per_value
def outline_of(tree: TreeMeta) -> Branch:
    """The row of a whole tree. treescope asks for both views of a tree, so it is kept."""
    return _Outliner(tree.keys(), tree.values()).root


def clipped(text: str, length: int = _MAX_TEXT) -> str:
    return printable(text if len(text) <= length else f"{text[:length]}...")

"""All that a save knows before it writes: the match, the files, and where the values are."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence

from ..._meta.arrays import Shaped, is_concrete
from ..._meta.errors import MetaError, locating
from ..._meta.host import HostArray
from ..._meta.placement import Box
from ..._meta.tree import TreeMeta
from ..in_memory import open_arrays, require_values, shards_of
from ..matching.match import Match, match_for_saving
from ..rules.rule import ParsedRule
from ..rules.views import view_pairs
from ..user_tree import UserTree
from .layout import FileLayout, lay_out


@dataclasses.dataclass(frozen=True)
class SavePlan:
    """The model's tensors go by their positions.

    Attributes:
        match: It has no faults.
        files: The files to write.
        shards: For each tensor, the boxes that this process holds, and how to fetch each.
        whole_here: The tensors that this process holds all of. Every other process has its own.
        shared_keys: The stored tensors in which one element stands for several of the model's,
            because tensors are tied or a pattern repeats.
    """

    match: Match
    files: Sequence[FileLayout]
    shards: Mapping[int, Mapping[Box, Callable[[], HostArray]]]
    whole_here: frozenset[int]
    shared_keys: frozenset[str]

    @property
    def digest(self) -> str:
        """It is the same in processes that are about to write the same files."""
        return hashlib.sha256(b"".join(file.header for file in self.files)).hexdigest()


def plan_save(
    tree: UserTree,
    rules: Sequence[ParsedRule],
    like: TreeMeta | None,
    max_file_bytes: float,
    metadata: dict[str, str],
) -> SavePlan:
    match = match_for_saving(
        tree.flat,
        None if like is None else open_arrays(like),
        rules,
        own_keys=[tree.dotted_names.get(path, path) for path in tree.flat.paths],
        empty_paths=tree.empty_paths,
    )
    match.require()
    shards = {}
    whole_here = set()
    for position, array in _arrays_to_save(tree, match).items():
        shards[position] = shards_of(array, first_copies_only=True)
        if not is_concrete(array) or array.is_fully_addressable:
            whole_here.add(position)
    tensors = match.tensors()
    if not tensors:
        raise MetaError("there is no tensor to save")
    files = lay_out(tensors, max_file_bytes, metadata)
    return SavePlan(match, files, shards, frozenset(whole_here), _shared_keys(match))


def _arrays_to_save(tree: UserTree, match: Match) -> dict[int, Shaped | complex]:
    arrays = {}
    for position, path in enumerate(tree.flat.paths):
        if match.metas[position] is None:
            continue
        with locating(path):
            if path not in tree.values:
                meta = tree.flat.metas[position]
                raise MetaError(f"save takes arrays, and this only describes one: {meta}")
            require_values(tree.values[path])
        arrays[position] = tree.values[path]
    return arrays


def _shared_keys(match: Match) -> frozenset[str]:
    uses_of: collections.Counter[str] = collections.Counter()
    shared = set()
    # The layers of a model use one rule at one size, so this is worked out once for them all.
    repeats: dict[tuple[int, int], bool] = {}
    for use in match.uses:
        identity = id(use.fit), id(use.rule)
        if identity not in repeats:
            repeats[identity] = any(pair.repeats for pair in view_pairs(use.fit, use.rule))
        for tensor in use.stored.values():
            uses_of[tensor.key] += 1
            if repeats[identity] or uses_of[tensor.key] > 1:
                shared.add(tensor.key)
    return frozenset(shared)

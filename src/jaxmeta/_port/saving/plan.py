"""All that a save knows before it writes: the match, the files, and where the values are."""

import collections
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

from ..._meta.errors import MetaError, locating
from ..in_memory import require_values
from ..matching.match import Match, match_for_saving
from ..rules.rule import ParsedRule
from ..rules.views import view_pairs
from ..user_tree import UserTree
from .layout import FileLayout, lay_out
from .like import Like
from .shards import ShardedArray


@dataclasses.dataclass(frozen=True)
class SavePlan:
    """The model's tensors go by their positions.

    Attributes:
        match: It has no faults.
        files: The files to write.
        arrays: The tensors that are not left out.
        shared_keys: The stored tensors in which one element stands for several of the model's,
            because tensors are tied or a pattern repeats.
    """

    match: Match
    files: Sequence[FileLayout]
    arrays: Mapping[int, ShardedArray]
    shared_keys: frozenset[str]

    @property
    def digest(self) -> str:
        """It is the same in processes that are about to write the same files."""
        digest = hashlib.sha256()
        for file in self.files:
            digest.update(file.name.encode() + file.header)
        # What the processes send to each other follows from these.
        rules = dict.fromkeys(use.rule.rule for use in self.match.uses)
        digest.update(repr(list(rules)).encode())
        for array in self.arrays.values():
            if not array.is_whole_here:
                digest.update(repr((array.dtype, array.holders)).encode())
        return digest.hexdigest()


def plan_save(
    tree: UserTree,
    rules: Sequence[ParsedRule],
    like: Like,
    max_file_bytes: float,
    metadata: dict[str, str],
) -> SavePlan:
    match = match_for_saving(
        tree.flat,
        like.source,
        rules,
        own_keys=[tree.dotted_names.get(path, path) for path in tree.flat.paths],
        empty_paths=tree.empty_paths,
    )
    match.require()
    arrays = _arrays_to_save(tree, match)
    tensors = match.tensors()
    if not tensors:
        raise MetaError("there is no tensor to save")
    files = lay_out(tensors, max_file_bytes, metadata)
    return SavePlan(match, files, arrays, _shared_keys(match))


def _arrays_to_save(tree: UserTree, match: Match) -> dict[int, ShardedArray]:
    arrays = {}
    for position, path in enumerate(tree.flat.paths):
        as_stored = match.metas[position]
        if as_stored is None:
            continue
        with locating(path):
            if path not in tree.values:
                meta = tree.flat.metas[position]
                raise MetaError(f"save takes arrays, and this only describes one: {meta}")
            require_values(tree.values[path])
            arrays[position] = ShardedArray(tree.values[path], as_stored)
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

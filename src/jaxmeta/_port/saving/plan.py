"""All that a save knows before it writes: the match, the files, and where the values are."""

import collections
import dataclasses
import hashlib
import warnings
from collections.abc import Collection, Mapping, Sequence

from ..._files.source import StoredTensor
from ..._meta.errors import MetaError, locating
from ..in_memory import require_values
from ..matching.match import Allowed, Match, match_for_saving
from ..rules.rule import ParsedRule
from ..rules.views import view_pairs
from ..scalars import flags_to_save, with_flag_rules_used, with_stored_flags
from ..user_tree import UserTree
from .in_floats import transposed_tensor
from .layout import FileLayout, HeaderText, lay_out, require_readable_index
from .like import Like
from .notes import with_notes
from .revision import cautions_for, kept_tensors, require_revisable
from .shards import ShardedArray
from .ties import with_ties_written


@dataclasses.dataclass(frozen=True)
class SavePlan:
    """The model's tensors go by their positions.

    Attributes:
        match: It has no faults.
        files: The files to write.
        arrays: The tensors that are not left out.
        shared_keys: The stored tensors in which one element stands for several of the model's,
            because tensors are tied or a pattern repeats.
        transposed_keys: The stored tensors that are written with their last two dims exchanged.
    """

    match: Match
    files: Sequence[FileLayout]
    arrays: Mapping[int, ShardedArray]
    shared_keys: frozenset[str]
    transposed_keys: frozenset[str]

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
    held_by_one: Collection[str],
) -> SavePlan:
    tree = with_stored_flags(tree, like.source, rules)
    match = match_for_saving(
        tree.flat,
        like.source,
        rules,
        own_keys=[tree.dotted_names.get(path, path) for path in tree.flat.paths],
        empty_paths=tree.empty_paths,
        allowed=Allowed(unscaled=like.allows_unscaled),
    )
    match = with_flag_rules_used(match, tree, rules)
    if like.original is not None:
        require_revisable(match, like.original)
    match.require()
    arrays = _arrays_to_save(tree, match, held_by_one)
    if not match.named:
        raise MetaError("there is no tensor to save")
    kept: Sequence[StoredTensor] = ()
    if like.original is not None:
        for caution in cautions_for(match, tree, like, like.original):
            warnings.warn(caution, stacklevel=3)
        match = with_ties_written(match, like.original)
        kept = kept_tensors(match, like.original)
    tensors = []
    for tensor in (*match.tensors(), *kept):
        is_transposed = tensor.key in like.transposed_keys
        tensors.append(transposed_tensor(tensor) if is_transposed else tensor)
    header = HeaderText(metadata, flags_to_save(tree, rules, like.original))
    files = lay_out(with_notes(tensors, tree, match), max_file_bytes, header)
    require_readable_index(files)
    return SavePlan(match, files, arrays, _shared_keys(match), like.transposed_keys)


def _arrays_to_save(
    tree: UserTree, match: Match, held_by_one: Collection[str]
) -> dict[int, ShardedArray]:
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
            arrays[position] = ShardedArray(
                tree.values[path], as_stored, is_held_by_one=path in held_by_one
            )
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

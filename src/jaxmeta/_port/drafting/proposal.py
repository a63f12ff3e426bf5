"""`Proposal`: rules for the tensors that have no partner yet, and what still has none."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..._files.source import Source
from ..._meta.flat import FlatTree
from ..matching.dtypes import as_stored
from .covering import DraftedRule, cover, listing
from .pairing import pair
from .renaming import find_renaming
from .series import Entry, aliases_of, entries_of
from .side import Side


class Proposal(NamedTuple):
    """What the pairing found.

    Attributes:
        partners: The stored tensors that fill each of the model's that has any.
        guesses: Those of the model's for which no name speaks, so that they may as well be new.
    """

    rules: Sequence[DraftedRule]
    partners: Mapping[Entry, Sequence[Entry]]
    guesses: Collection[Entry] = ()


def model_entries(model: FlatTree) -> list[Entry]:
    """A Linen parameter goes by its shorter path."""
    paths = [model.aliases.get(path, path) for path in model.paths]
    return entries_of(zip(paths, map(as_stored, model.metas), strict=True))


def stored_entries(source: Source) -> list[Entry]:
    return entries_of((tensor.key, tensor.meta) for tensor in source.tensors)


class Seeking(NamedTuple):
    """All tensors of one side, and those of them that seek a partner."""

    entries: Sequence[Entry]
    unpaired: Sequence[Entry]


def propose(
    model: Seeking,
    stored: Seeking,
    metadata: Mapping[str, str],
    aliases: Mapping[str, str],
    *,
    may_match_lone: bool,
) -> Proposal:
    """The rules match no tensor of the model that has its partner already.

    Args:
        metadata: The text in the file's header, which may name tied tensors.
        aliases: The shorter path of each of the model's tensors that has two.
        may_match_lone: Whether a rule may match a tensor for which nothing is found.
    """
    seeking = set(model.unpaired)
    settled = [entry.name for entry in model.entries if entry not in seeking]
    renaming = find_renaming(model.unpaired, stored.unpaired, settled)
    if renaming is not None:
        doubts = []
        if renaming.rivals:
            doubts.append(f"two candidates, as the same is stored under {listing(renaming.rivals)}")
        renamed = {entry: [partner] for entry, partner in renaming.partners.items()}
        return Proposal([DraftedRule(renaming.rule, doubts)], renamed)

    tied = aliases_of(stored.entries, metadata)
    model_side = Side(*model)
    pairings = pair(model_side, Side([*stored.entries, *tied], [*stored.unpaired, *tied]))
    if not may_match_lone:
        settled += [entry.name for entry in model_side.unpaired]
    covered = cover(pairings, settled, {alias: path for path, alias in aliases.items()})
    unstated = {path for wording in covered.unstated for path in wording.paths}
    partners = {}
    guesses = set()
    for pairing in pairings:
        partners.update({x: found for x, found in pairing.partners() if x.name not in unstated})
        if pairing.is_tie or not pairing.is_by_name:
            guesses.update(pairing.model_entries())
    return Proposal(covered.rules, partners, guesses)

"""`Proposal`: rules for the tensors that have no partner yet, and what still has none."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..._files.source import Source
from ..._meta.flat import FlatTree
from ..matching.dtypes import as_stored
from .covering import DraftedRule, cover, listing
from .pairing import pair
from .renaming import find_renaming
from .series import Entry, Seeking, aliases_of, entries_of
from .side import Side


class Proposal(NamedTuple):
    """What the pairing found.

    Attributes:
        partners: The stored tensors that fill each of the model's that has any.
        guesses: Those of the model's that may as well be new, for all that their names say.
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
    partners: dict[Entry, Sequence[Entry]] = {}
    last_rules = []
    if not any(entry.optimizer for entry in stored.unpaired):
        # Moments outnumber the weights, and would hide a prefix that all of those have.
        model = model.without(entry for entry in model.unpaired if entry.optimizer)
    renaming = find_renaming(model, stored)
    if renaming is not None:
        doubts = []
        if renaming.rivals:
            doubts.append(f"two candidates, as the same is stored under {listing(renaming.rivals)}")
        last_rules.append(DraftedRule(renaming.rule, doubts))
        partners = {entry: [partner] for entry, partner in renaming.partners.items()}
        model, stored = model.without(partners), stored.without(renaming.partners.values())
    if not model.unpaired:
        return Proposal(last_rules, partners)

    settled = [entry.name for entry in set(model.entries).difference(model.unpaired)]
    tied = aliases_of(stored.entries, metadata)
    model_side = Side(*model)
    pairings = pair(model_side, Side([*stored.entries, *tied], [*stored.unpaired, *tied]))
    if not may_match_lone:
        settled += [entry.name for entry in model_side.unpaired]
    covered = cover(pairings, settled, {alias: path for path, alias in aliases.items()})
    unstated = {path for wording in covered.unstated for path in wording.paths}
    guesses = set()
    for pairing in pairings:
        partners.update({x: found for x, found in pairing.partners() if x.name not in unstated})
        leader = pairing.leader or pairing
        if leader.is_tie or leader.claimant is not None or not leader.is_by_name:
            guesses.update(pairing.model_entries())
    return Proposal([*covered.rules, *last_rules], partners, guesses)

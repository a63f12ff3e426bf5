"""Pairing a model's tensors with stored ones, by their names, shapes, siblings and repetition.

Each series of the model is scored against the stored series that it fits, and the best pairs are
taken first. What is left is grouped and scored again, since a bias waits for its weight. If some
had two candidates, all is done once more, knowing where the sure pairs lie.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from .alignment import Alignment, alignments
from .arrangements import Arrangement
from .homes import Homes
from .series import Entry, Series, series_in
from .side import Side, places_among_peers
from .words import FOLLOWERS, are_rivals, has_word, is_table

# Whether each round is loose. Biases follow in the round after their weights.
_ROUNDS = (False, False, True, True, True)
# The pairs of series that one round scores, unless that is under four for each of the model's.
_COMPARISONS = 20_000
_MOST_TABLES = 8
_SAME_NAME = 10.0
_BESIDE_ITS_WEIGHT = 2.0
_SAME_SPELLING = 0.15
_AWAY_FROM_HOME = 0.1
_LEAST_SCORE = -0.35
# Another candidate within this of the best is a doubt.
_MARGIN = 0.12
# No words give such a lead: only the same name, or a sibling.
_CLEAR_LEAD = 1.5
_VOCABULARY_WORDS = frozenset({"embed", "head", "token"})
_HEADS = frozenset({"head", "out"})
_ATTENTION_INPUTS = frozenset({"q", "k", "v"})


@dataclasses.dataclass(eq=False)
class Pairing:
    """Two series that go together.

    Attributes:
        score: How likely it is, which is near 1 for names of the same words.
        by_order: The part of `score` that is only from the order of layers in a block.
        is_by_name: Whether a word or a sibling speaks for it, and not only shapes and order.
        rival: A stored series that would do nearly as well.
        claimant: A series of the model that has no partner, and that they would suit as well.
        leader: For a bias or a statistic, the pairing of the weight that it follows.
        is_tie: Whether the stored tensors have another partner too.
    """

    model: Series
    stored: Series
    alignment: Alignment
    arrangement: Arrangement
    score: float
    by_order: float
    is_by_name: bool
    rival: Series | None = None
    claimant: Series | None = None
    leader: "Pairing | None" = None
    is_tie: bool = False

    @property
    def evidence(self) -> float:
        return self.score - self.by_order

    @property
    def is_sure(self) -> bool:
        """Whether the right tensors are paired, whatever the order of their axes."""
        is_contested = self.rival is not None or self.claimant is not None
        is_astray = self.leader is not None and not self.leader.is_sure
        return self.is_by_name and not (is_contested or is_astray or self.is_tie)

    def model_entries(self) -> list[Entry]:
        return self.model.entries(self.alignment.model_rows)

    def partners(self) -> Iterator[tuple[Entry, list[Entry]]]:
        """Each of the model's tensors, with the stored ones that fill it."""
        ours, theirs = self.alignment.model_rows, self.alignment.stored_rows
        for index, row in enumerate(ours):
            start = index * len(theirs) // len(ours)
            stored = self.stored.entries(theirs[start : start + max(1, len(theirs) // len(ours))])
            for part in self.model.parts:
                yield part[row], stored

    def stored_entries(self) -> list[Entry]:
        return self.stored.entries(self.alignment.stored_rows)


def pair(model: Side, stored: Side) -> list[Pairing]:
    """What it pairs is taken out of each side's `unpaired`."""
    unpaired = dict(model.unpaired), dict(stored.unpaired)
    pairer = _Pairer(model, stored, Homes(()))
    pairer.run_rounds()
    sure = [(pairing.model, pairing.stored) for pairing in pairer.pairings if pairing.is_sure]
    if sure and any(pairing.rival is not None for pairing in pairer.pairings):
        model.unpaired, stored.unpaired = unpaired
        pairer = _Pairer(model, stored, Homes(sure))
        pairer.run_rounds()
    pairer.tie_heads()
    pairer.settle_squares()
    return pairer.pairings


class _Pairer:
    def __init__(self, model: Side, stored: Side, homes: Homes) -> None:
        self.pairings: list[Pairing] = []
        self._model = model
        self._stored = stored
        self._homes = homes
        self._sought = {*model.unpaired, *stored.unpaired}
        # For each of the model's paired tensors, the stored ones that fill it.
        self._partners: dict[Entry, list[Entry]] = {}
        self._pairing_of: dict[Entry, Pairing] = {}
        # Pairings that were taken, each with a candidate that it only just beat to its tensors.
        self._outbid: list[tuple[Pairing, Pairing]] = []
        self._places: dict[Series, tuple[int, int]] = {}

    def run_rounds(self) -> None:
        for is_loose in _ROUNDS:
            if self._model.unpaired and self._stored.unpaired:
                self._run_round(is_loose)
        for chosen, other in self._outbid:
            if all(entry in self._model.unpaired for entry in other.model_entries()):
                chosen.claimant = other.model

    def _run_round(self, is_loose: bool) -> None:
        ours = series_in(self._model.unpaired, is_loose=is_loose)
        theirs = series_in(self._stored.unpaired, is_loose=is_loose)
        self._places = places_among_peers(ours) | places_among_peers(theirs)
        index = _SeriesIndex(theirs, most=max(4, _COMPARISONS // len(ours)))
        candidates: dict[Series, list[Pairing]] = {}
        for series in ours:
            candidates[series] = []
            for other in index.near(series):
                candidates[series] += self._scored(series, other)
        ranked = [pairing for found in candidates.values() for pairing in found]
        ranked.sort(key=lambda pairing: -pairing.score)
        taken = []
        owners: dict[Entry, Pairing] = {}
        for pairing in ranked:
            if self._is_free(pairing):
                self._take(pairing)
                taken.append(pairing)
                owners.update(dict.fromkeys(pairing.stored_entries(), pairing))
                continue
            owner = owners.get(pairing.stored.first)
            if owner is not None and pairing.evidence > owner.evidence - _MARGIN:
                self._outbid.append((owner, pairing))
        for pairing in taken:
            pairing.rival = _rival(pairing, candidates[pairing.model], owners)

    def _is_free(self, pairing: Pairing) -> bool:
        alignment = pairing.alignment
        for side, series, rows in (
            (self._model, pairing.model, alignment.model_rows),
            (self._stored, pairing.stored, alignment.stored_rows),
        ):
            if not all(part[row] in side.unpaired for part in series.parts for row in rows):
                return False
        return True

    def _take(self, pairing: Pairing) -> None:
        self.pairings.append(pairing)
        if pairing.model.meaning.kind in FOLLOWERS:
            weights = map(self._model.weight_beside, pairing.model_entries())
            leaders = [self._pairing_of[x] for x in weights if x in self._pairing_of]
            pairing.leader = min(leaders, key=lambda leader: leader.is_sure, default=None)
        for entry in pairing.model_entries():
            del self._model.unpaired[entry]
            self._pairing_of[entry] = pairing
        for entry in pairing.stored_entries():
            self._stored.unpaired.pop(entry, None)
        self._partners.update(pairing.partners())

    def _scored(self, model: Series, stored: Series) -> Iterator[Pairing]:
        if {model.first.holds, stored.first.holds} == {"float", "other"}:
            return
        if bool(model.first.optimizer) != bool(stored.first.optimizer):
            return
        likeness = self._likeness(model, stored)
        bonus = _SAME_NAME if _have_same_name(model, stored) else self._kinship(model, stored)
        if bonus is None:
            return
        is_by_name = likeness > 0 or bonus >= _BESIDE_ITS_WEIGHT
        by_order = self._by_order(model, stored)
        score = likeness + bonus + by_order - _AWAY_FROM_HOME * self._homes.strays(model, stored)
        if likeness > 0 and model.meaning.own_name == stored.meaning.own_name:
            score += _SAME_SPELLING
        may_pad = is_by_name and not _VOCABULARY_WORDS.isdisjoint(model.meaning.words)
        outputs_first = self._stored.has_outputs_first(stored.first)
        for alignment in alignments(model, stored, may_pad=may_pad):
            options = [x.as_read_from(outputs_first) for x in alignment.options]
            costs = {x: self._cost(x, model, stored) for x in options}
            best = min(costs, key=costs.__getitem__)
            rows = max(len(alignment.model_rows), len(alignment.stored_rows))
            # Shapes that agree in many layers are no accident.
            total = score - costs[best] - alignment.cost + 0.1 * math.log(rows)
            is_plain = len(stored.first.shape or ()) < 2 and not model.meaning.kind
            if not is_by_name and (is_plain or alignment.cost > 0.5):
                continue
            if total > _LEAST_SCORE:
                yield Pairing(model, stored, alignment, best, total, by_order, is_by_name)

    def _likeness(self, model: Series, stored: Series) -> float:
        """The share of their words that two names have in common, from 0 to 1."""
        shared = total = 0.0
        for side, series, other in ((self._model, model, stored), (self._stored, stored, model)):
            for word in series.meaning.words:
                weight = side.rarity.get(word, 1.0)
                total += weight
                if word in other.meaning.words:
                    shared += weight
                elif has_word(other.meaning, word):
                    shared += 0.7 * weight
        return shared / total if total else 0.5

    def _kinship(self, model: Series, stored: Series) -> float | None:
        """What the two kinds and their siblings add to a score, or `None` if they forbid it."""
        ours, theirs = model.meaning, stored.meaning
        if ours.kind != theirs.kind and not FOLLOWERS.isdisjoint([ours.kind, theirs.kind]):
            # A table of biases, as for relative positions, may be the `weight` of a `bias`.
            is_table_of_biases = "bias" in (ours.kind, theirs.kind) and (
                "bias" in ours.words + theirs.words
            )
            return 0 if is_table_of_biases else None
        if ours.kind in FOLLOWERS:
            weight = self._model.weight_beside(model.first)
            other = self._stored.weight_beside(stored.first)
            if weight in self._sought and other in self._sought and weight is not None:
                return _BESIDE_ITS_WEIGHT if other in self._partners.get(weight, ()) else None
        if are_rivals(ours.words, theirs.words):
            return None
        penalty = 0.0
        for word in ("norm", "cross"):
            if (word in ours.words) != (word in theirs.words):
                penalty += 0.2
        return -penalty

    def _by_order(self, model: Series, stored: Series) -> float:
        if model not in self._places or stored not in self._places:
            return 0
        is_in_place = self._places[model] == self._places[stored]
        score = 0.02 if model.first.numbers == stored.first.numbers else 0.0
        # Norms are named for what is before them as often as for what is after them.
        weight = 0.6 if "norm" in model.meaning.words and model.columns + stored.columns else 0.2
        return score + (weight if is_in_place else 0)

    def _cost(self, option: Arrangement, model: Series, stored: Series) -> float:
        """How unlikely an arrangement is, by what each side's conventions lead one to expect."""
        ours = self._model.has_outputs_first(model.first)
        theirs = self._stored.has_outputs_first(stored.first)
        if len(option.stored[0]) < 2 or option.order == "odd":
            return option.cost
        if option.split is not None:
            is_stored_split = any("(" in dim for dim in option.stored[0])
            words = model.meaning.words + stored.meaning.words
            splits_outputs = not _ATTENTION_INPUTS.isdisjoint(words)
            outputs_dim = 0 if (theirs if is_stored_split else ours) else 1
            return option.cost + (0 if (option.split == outputs_dim) == splits_outputs else 0.3)
        if _is_looked_up(model, stored) and len(stored.first.shape or ()) < 4:
            return option.cost + (0.3 if option.order == "swapped" else 0)
        is_expected = (option.order == "swapped") == (bool(ours) != bool(theirs))
        if is_expected:
            return option.cost
        return option.cost + (0.03 if None in (ours, theirs) else 0.3)

    def tie_heads(self) -> None:
        """A head or an embedding that the file lacks may be the embedding that it has."""
        weights = [entry for entry in self._model.unpaired if not entry.optimizer]
        heads = [entry for entry in weights if len(entry.shape or ()) == 2]
        tables = self._tables_in_use() if heads else []
        for entry in heads:
            head = Series([entry])
            if {*_VOCABULARY_WORDS, "out", "decoder"}.isdisjoint(head.meaning.words):
                continue
            for table in tables:
                alignment = next(alignments(head, table, may_pad=True), None)
                if alignment is not None and entry in self._model.unpaired:
                    option = min(alignment.options, key=lambda x: self._cost(x, head, table))
                    self._take(Pairing(head, table, alignment, option, 0, 0, True, is_tie=True))

    def _tables_in_use(self) -> list[Series]:
        tables = []
        for entry in self._stored.entries:
            words = entry.meaning.words
            is_of_tokens = "embed" in words and {"pos", "type", "patch"}.isdisjoint(words)
            is_matrix = len(entry.shape or ()) == 2 and entry.holds != "other"
            if (
                is_matrix
                and (is_of_tokens or "head" in words)
                and not entry.optimizer
                and entry not in self._stored.unpaired
            ):
                tables.append(Series([entry]))
        return tables[:_MOST_TABLES]

    def settle_squares(self) -> None:
        """A square matrix is transposed if the oblong ones that are named like it are."""
        votes: dict[object, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        squares = []
        for pairing in self.pairings:
            options = pairing.alignment.options
            is_matrix = len(pairing.stored.first.shape or ()) > 1
            is_dense = is_matrix and not _is_looked_up(pairing.model, pairing.stored)
            if not is_dense or pairing.is_tie or pairing.arrangement.split is not None:
                continue
            key = (
                pairing.model.meaning.kind_word,
                pairing.stored.meaning.kind_word,
                self._model.shows_outputs_first(pairing.model.first),
                self._stored.shows_outputs_first(pairing.stored.first),
                len(pairing.stored.first.shape or ()),
            )
            if len(options) == 1:
                votes[key][options[0].order] += len(pairing.model.rows)
            else:
                squares.append((pairing, key))
        for pairing, key in squares:
            for order, _ in votes[key].most_common(1):
                agreeing = [x for x in pairing.alignment.options if x.order == order]
                if agreeing and pairing.arrangement.order != order:
                    pairing.arrangement = agreeing[0]


def _rival(
    chosen: Pairing, candidates: Sequence[Pairing], owners: Mapping[Entry, Pairing]
) -> Series | None:
    """Another candidate that is nearly as good, or that no word keeps from changing places."""
    for other in sorted(candidates, key=lambda x: -x.evidence):
        owner = owners.get(other.stored.first)
        if owner is chosen or other.evidence < chosen.evidence - _CLEAR_LEAD:
            continue
        is_near = other.evidence >= chosen.evidence - _MARGIN
        if is_near and (owner is None or owner.evidence < other.evidence + _MARGIN):
            return other.stored
        if other.stored.shapes[0] != chosen.stored.shapes[0] or _is_told_from(chosen, other):
            continue
        if owner is None:
            # A name may fit because it lacks a word: `attn/q` is no `cross_attn.q`.
            is_ruled_out = set(chosen.stored.meaning.words) <= set(other.stored.meaning.words)
        else:
            has_lead = owner.evidence >= other.evidence + _CLEAR_LEAD
            is_ruled_out = has_lead or _is_told_from(owner, chosen)
        if not is_ruled_out:
            return other.stored
    return None


def _is_told_from(pairing: Pairing, other: Pairing) -> bool:
    """Whether the model's name has all that sets its stored name apart from the other's.

    `attn_norm` has the `attn` of `post_attention_layernorm`, but not its `post`.
    """
    ours, theirs, third = pairing.model.meaning, pairing.stored.meaning, other.stored.meaning
    if ours.own_name == theirs.own_name != third.own_name:
        return True
    telling = set(theirs.words).difference(third.words)
    return bool(telling) and all(has_word(ours, word) for word in telling)


def _is_looked_up(model: Series, stored: Series) -> bool:
    """A model's `pos` is a table if the stored name says so. Its `head` is not, though tied."""
    if is_table(model.meaning):
        return True
    may_be_dense = model.meaning.kind_word == "kernel" or not _HEADS.isdisjoint(model.meaning.words)
    return is_table(stored.meaning) and not may_be_dense


def _have_same_name(model: Series, stored: Series) -> bool:
    return model.first.path == stored.first.path and len(model.parts) == len(stored.parts)


class _SeriesIndex:
    """Finds the stored series that are worth scoring, which are never more than a few `most`."""

    def __init__(self, found: Sequence[Series], most: int) -> None:
        self._all = found
        self._most = most
        self._by_key: dict[object, list[Series]] = {}
        for series in found:
            for key in [*_name_keys(series), *series.size_keys()]:
                self._by_key.setdefault(key, []).append(series)

    def near(self, series: Series) -> Sequence[Series]:
        sizes = series.size_keys()
        may_differ = None in sizes or not _VOCABULARY_WORDS.isdisjoint(series.meaning.words)
        if may_differ and len(self._all) <= self._most:
            return self._all
        groups = [self._by_key.get(size, []) for size in [*sizes, None]]
        if may_differ or sum(map(len, groups)) > self._most:
            groups += [self._by_key.get(key, []) for key in _name_keys(series)]
        near: dict[Series, None] = {}
        for group in sorted(groups, key=len):
            if not near or len(near) + len(group) <= self._most:
                near.update(dict.fromkeys(group[: self._most]))
        return list(near)


def _name_keys(series: Series) -> list[object]:
    meaning = series.meaning
    return [(series.first.path,), (meaning.kind, meaning.words), *meaning.words]

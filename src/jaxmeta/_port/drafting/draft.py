"""`draft_rules`, and the tuple that it returns."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from ..._files.deriving import derive
from ..._files.source import Source
from ..._meta.shapes import format_shape
from ..._meta.types import PyTree
from ..loading import open_sources
from ..matching.encoded import EncodedWeights
from ..matching.hints import literal_glob
from ..rules.rule import MAX_LISTED, Rule
from ..rules.templates import MAX_LENGTH, as_path
from ..scalars import with_stored_flags, with_stored_numbers
from ..user_tree import flatten_tree
from .covering import DraftedRule, listing
from .proposal import model_entries, propose, stored_entries
from .series import Entry, Seeking, split_numbers

# Each glob is tried on every name, so beyond this many the names are listed.
_MOST_GLOBS = 100
_LAST_KEY = re.compile(r"[./][^./0-9]+\Z")


class Draft(tuple[Rule, ...]):
    """Rules that print as Python, each below the comments on it."""

    _lines: Sequence[str] = ()

    @classmethod
    def of(cls, drafted: Sequence[DraftedRule]) -> Self:
        draft = cls(rule for rule, _ in drafted)
        draft._lines = [line for rule in drafted for line in rule.lines()]
        return draft

    def __repr__(self) -> str:
        if not self._lines:
            return super().__repr__()
        return "(\n" + "".join(f"    {line}\n" for line in self._lines) + ")"


def draft_rules(metas: PyTree, source: object, *, decode: bool = False) -> tuple[Rule, ...]:
    """Guesses the rules of a port from the headers alone, for you to read, mend and keep.

    Tensors are paired by their names, shapes, siblings and repetition. Headers cannot show that a
    guess is right, so read each comment, and hold the loaded model against the original.
    docs/drafting.md lists what is recognised.

    Args:
        metas: The model, as `load` takes it.
        source: The checkpoint, as `load` takes it, or metas that describe one.
        decode: Whether a quantized or weight-normed weight is one tensor of floats. Pass the same
            to `load`.

    Returns:
        A tuple of `Rule`s, which prints as Python with a comment on each doubt. A tensor of either
        side that has no partner is left out by a rule of its own, under a comment.

    Raises:
        ReadError: The source cannot be read.

    >>> stored = {f"h.{n}.fc.weight": np.ones((6, 2), "float32") for n in range(3)}
    >>> stored["h.0.mask"] = np.ones((4, 4), "bool")
    >>> jm.draft_rules({"mlp": {"kernel": jm.TensorMeta((3, 2, 6), "float32")}}, stored)
    (
        # paired by shape and order, as the names share no word: mlp/kernel
        jm.Rule('h.{l}.fc.weight', 'mlp/kernel', 'o i -> l i o'),
        # the model has no place for h.0.mask [4,4]
        jm.Rule('h.0.mask', None),
    )
    """
    if not isinstance(decode, bool):
        raise TypeError(f"decode is a bool, found {decode!r}")
    derived = derive(open_sources(source), (), decode=decode)
    tree = with_stored_flags(with_stored_numbers(flatten_tree(metas), derived, ()), derived, ())
    model = tree.flat
    ours, theirs = model_entries(model), stored_entries(derived)
    sides = Seeking(ours, ours), Seeking(theirs, theirs)
    proposal = propose(*sides, derived.metadata, model.aliases, may_match_lone=True)

    drafted = []
    lone = [entry for entry in ours if entry not in proposal.partners]
    for entries, globs in _left_out(lone, ours, str):
        doubt = f"nothing stored fits {_shown(entries)}; if it is new, pass init= to load"
        drafted.append(DraftedRule(Rule(None, globs), [doubt]))
    drafted += proposal.rules
    used = {entry.name for entries in proposal.partners.values() for entry in entries}
    drafted += _unused([entry for entry in theirs if entry.name not in used], theirs, derived)
    return Draft.of(drafted)


def _unused(
    lone: Sequence[Entry], stored: Sequence[Entry], source: Source
) -> Iterator[DraftedRule]:
    by_key = {tensor.key: tensor for tensor in source.tensors}
    encoded = EncodedWeights(source, by_key.keys() - {x.name for x in lone}, is_saving=False)
    for entries, globs in _left_out(lone, stored, as_path):
        doubt = f"the model has no place for {_shown(entries)}"
        advice = encoded.advice_for(by_key[entries[0].name])
        if advice is None:
            yield DraftedRule(Rule(globs, None), [doubt])
        else:
            yield DraftedRule(Rule(globs, None), [f"{doubt}, which is {advice}"])


def _left_out(
    lone: Sequence[Entry], everything: Sequence[Entry], spelled: Callable[[str], str]
) -> Iterator[tuple[Sequence[Entry], list[str]]]:
    """Tensors that differ only in their numbers, and globs that match those and no other."""
    every_name = [spelled(entry.name) for entry in everything]
    lone_optimizers = {entry.optimizer for entry in lone if entry.optimizer}
    lone_optimizers -= {entry.optimizer for entry in set(everything).difference(lone)}
    families: dict[str, list[Entry]] = {}
    for entry in lone:
        glob = "*".join(map(literal_glob, split_numbers(entry.name)[0]))
        if entry.optimizer in lone_optimizers:
            glob = literal_glob(entry.optimizer) + "*"
        elif entry.holds == "other" and (last_key := _LAST_KEY.search(entry.name)):
            # Counters and random keys are no weights, and are alike wherever they are.
            glob = "*" + literal_glob(last_key[0])
        families.setdefault(glob, []).append(entry)
    for order, (glob, entries) in enumerate(families.items()):
        if len(entries) > 1 and order < _MOST_GLOBS and len(glob) <= MAX_LENGTH:
            regex = re.compile(fnmatch.translate(spelled(glob)))
            if len(list(filter(regex.match, every_name))) == len(entries):
                yield entries, [glob]
                continue
        for start in range(0, len(entries), MAX_LISTED):
            listed = entries[start : start + MAX_LISTED]
            yield listed, list(dict.fromkeys(_glob_of(entry.name) for entry in listed))


def _glob_of(name: str) -> str:
    glob = literal_glob(name)
    # Escaping makes at most three characters of one.
    return glob if len(glob) <= MAX_LENGTH else literal_glob(name[: MAX_LENGTH // 3]) + "*"


def _shown(entries: Sequence[Entry]) -> str:
    if entries[0].optimizer and len({entry.texts for entry in entries}) > 1:
        return f"{len(entries):,} tensors of the optimizer's state in {entries[0].optimizer[:-1]}"
    names = listing(entry.name for entry in entries)
    shapes = {entry.shape for entry in entries}
    if len(shapes) > 1 or not entries[0].shape:
        return names
    return f"{names} {format_shape(entries[0].shape)}"

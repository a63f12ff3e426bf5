"""`Match`: which stored tensors fill which of a model's, for `load`, `save` and `diff(rules=)`.

Each of the model's tensors is given to a rule (`assignment.py`). Each use of a rule then finds its
stored tensors and its sizes (`sizing.py`). Last come the dtypes (`dtypes.py`), and whatever has no
partner (`leftovers.py`). No step raises for a mismatch, so that one report can list them all.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..._check.report import Diff
from ..._files.source import Source, StoredTensor
from ..._meta.errors import MismatchError
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..._meta.tree import collision
from ..._meta.value import altered
from ..rules.fitting import Fit
from ..rules.rule import NameIndex, ParsedRule
from ..rules.templates import as_path
from .assignment import PendingUse, assign_rules
from .catalog import Catalog
from .dtypes import as_stored, cast_faults, conflict_faults, final_dtype
from .encoded import EncodedWeights
from .faults import Fault, Hints, report
from .growing import enlarge_stored
from .leftovers import (
    extra_tensor_fault,
    idle_rule_faults,
    left_out_by,
    out_of_range_faults,
    unused_part_faults,
)
from .new_parts import new_part_footnotes
from .renames import Leftovers, renaming_hints
from .sizing import size_uses
from .squares import square_footnotes
from .twins import find_twins

__all__ = ["Allowed", "Match", "NameIndex", "RuleUse", "match_for_loading", "match_for_saving"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Allowed:
    """What the user permits that would otherwise be a fault.

    Attributes:
        subset: Stored tensors, and parts of them, may go unused.
        unscaled: An encoded weight's values may be converted while its scale goes unread.
        cast: A tensor may be stored in another dtype than the model's.
    """

    subset: bool = False
    unscaled: bool = False
    cast: bool = True


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class RuleUse:
    """The tensors that a rule relates for one value of the variables that are in both its names.

    `Rule("h.{l}.{x}", "{x}", "d -> l d")` has one use for x="w", with `h.0.w`, `h.1.w` and so on
    as `stored`, and the position of `w` among the model's tensors as `model`.
    """

    rule: ParsedRule
    fit: Fit
    stored: Mapping[NameIndex, StoredTensor]
    model: Mapping[NameIndex, int]


@dataclasses.dataclass(frozen=True)
class Match:
    """A model's tensors, paired with stored ones.

    Attributes:
        model: The model.
        uses: The uses of rules that could be sized, which is all of them if there are no faults.
        metas: For each of the model's tensors, its final shape and dtype as a file holds them, or
            `None` if it is left out.
        faults: Everything that does not fit.
        unused: The stored tensors that no use of a rule names.
        named: The stored tensors of every use, sized or not. A tied one appears several times.
        twins: In a load, the uses that name a tensor again, and must have the same values for it.
            A save writes those, and so has them among `uses`.
        hints_for: Gives the advice in a report of some of the faults.
    """

    model: FlatTree
    uses: tuple[RuleUse, ...]
    metas: tuple[TensorMeta | None, ...]
    faults: tuple[Fault, ...]
    unused: tuple[StoredTensor, ...]
    named: tuple[StoredTensor, ...]
    twins: tuple[RuleUse, ...] = ()
    hints_for: Callable[[Sequence[Fault]], Hints] = Hints

    def tensors(self) -> list[StoredTensor]:
        """Each stored tensor that some use of a rule names, sized or not, once."""
        return list({tensor.key: tensor for tensor in self.named}.values())

    def diff(self, faults: Sequence[Fault] | None = None) -> Diff:
        """The report of these faults, or of all."""
        if faults is None:
            faults = self.faults
        hints = self.hints_for(faults) if faults else Hints(())
        return report(faults, hints, len(self.model.paths) + len(self.unused))

    def require(self) -> None:
        if self.faults:
            diff = self.diff()
            raise MismatchError(str(diff), diff)

    def both_names(self, position: int, key: str) -> str:
        """Names a tensor in an error: the model's path, and the stored name if that is another."""
        path = self.model.paths[position]
        return path if as_path(key) == as_path(path) else f"{path} (stored as {key})"


def match_for_loading(
    model: FlatTree, source: Source, rules: Sequence[ParsedRule], allowed: Allowed
) -> Match:
    return _match(model, source, rules, model.paths, (), allowed, is_saving=False)


def match_for_saving(
    model: FlatTree,
    like: Source | None,
    rules: Sequence[ParsedRule],
    *,
    own_keys: Sequence[str],
    empty_paths: Sequence[str],
    allowed: Allowed,
) -> Match:
    """The stored tensors are `like`'s. Without it, they are made up from the model and the rules.

    Args:
        own_keys: For each of the model's tensors, its stored name if no rule matches it.
        empty_paths: Where the model holds `None`. `load` gives that for what a rule leaves out, and
            such a rule must not count as idle when the result is saved.
    """
    if like is not None:
        # Keys are saved as their data, whichever implementation the old ones had.
        tensors = [tensor._replace(key_impl=None) for tensor in like.tensors]
        like = dataclasses.replace(like, tensors=tensors)
    return _match(model, like, rules, own_keys, empty_paths, allowed, is_saving=True)


def _match(
    model: FlatTree,
    source: Source | None,
    rules: Sequence[ParsedRule],
    own_keys: Sequence[str],
    empty_paths: Sequence[str],
    allowed: Allowed,
    *,
    is_saving: bool,
) -> Match:
    _require_distinct(model.paths)
    metas = list(map(as_stored, model.metas))
    tensors: Sequence[StoredTensor] = ()
    catalog = None
    if source is not None:
        tensors = _tensors_of(source, model, rules)
        catalog = Catalog(tensors)
    assignment = assign_rules(model, own_keys, rules, catalog)
    if source is None:
        for use in assignment.uses:
            use.rule = use.rule.as_saved
    sizing = size_uses(assignment.uses, model, metas, catalog)
    unused = [tensor for tensor in tensors if tensor.key not in sizing.claimed_keys]
    left_out = left_out_by(rules, catalog, empty_paths)
    twins = []
    if catalog is not None:
        left_over = itertools.filterfalse(left_out.includes, unused)
        twins = find_twins(
            assignment, left_over, model, metas, rules, catalog, is_subset=allowed.subset
        )
    for twin in twins:
        sizing.claimed_keys.update(tensor.key for tensor in twin.stored.values())
    unused = [tensor for tensor in unused if tensor.key not in sizing.claimed_keys]
    if is_saving:
        assignment.uses.extend(twins)

    faults = idle_rule_faults(rules, left_out, assignment, model, catalog)
    faults += sizing.faults
    if is_saving:
        faults += enlarge_stored(assignment.uses, model)
    for use in assignment.uses:
        faults += cast_faults(use, model, metas, is_saving=is_saving, may_cast=allowed.cast)
        is_cut_up = len(use.rule.model) > 1 or use.rule.variables.unstacked
        if use.fit is None or not is_cut_up:
            continue
        faults += out_of_range_faults(use, use.fit, model, metas)
        is_left_out = all(map(left_out.includes, use.stored.values()))
        if is_saving and not (is_left_out and all(x.data for x in use.stored.values())):
            faults += unused_part_faults(use, use.fit, advice="")
        elif not allowed.subset and not is_left_out:
            faults += unused_part_faults(use, use.fit, advice="   (subset=True allows that)")
    if source is None:
        faults += conflict_faults(assignment.uses, model, metas)
        _merge_spellings(assignment.uses)
    encoded = EncodedWeights(source, sizing.claimed_keys, is_saving=is_saving)
    if not allowed.unscaled:
        faults += encoded.unscaled_faults(assignment.uses, model, metas)
    if not allowed.subset:
        for tensor in unused:
            if not left_out.includes(tensor):
                faults.append(extra_tensor_fault(tensor, encoded.advice_for(tensor)))
    match = _frozen(model, metas, assignment.uses, faults, unused)
    if twins and not is_saving:
        match = dataclasses.replace(match, twins=_frozen(model, metas, twins, (), ()).uses)
    if not faults:
        return match

    def hints_for(reported: Sequence[Fault]) -> Hints:
        # A weight that is still encoded goes by other names and shapes, and is not new for that.
        footnotes = encoded.footnotes()
        if footnotes or source is None:
            return Hints(reported, footnotes)
        free = {x.key for x in unused if not left_out.includes(x) and not encoded.advice_for(x)}
        unruled = {model.paths[use.first_position] for use in assignment.uses if use.is_unruled}
        left = Leftovers(model, source, free, unruled, may_be_tied=not is_saving)
        hints = renaming_hints(reported, left)
        footnotes = [*hints.footnotes, *square_footnotes(reported, unruled, model)]
        if not is_saving:
            absent = [x for x in reported if x.mismatch.path not in hints.found_elsewhere]
            footnotes += new_part_footnotes(absent, assignment.uses, model)
        return hints._replace(footnotes=footnotes)

    return dataclasses.replace(match, hints_for=hints_for)


def _require_distinct(paths: Sequence[str]) -> None:
    if len(set(paths)) == len(paths):
        return
    for path, following in itertools.pairwise(sorted(paths)):
        if path == following:
            raise collision(path)


def _tensors_of(
    source: Source, model: FlatTree, rules: Sequence[ParsedRule]
) -> Sequence[StoredTensor]:
    """A file of one nameless tensor, such as a `.npy`, fills a lone meta whatever its name is."""
    tensors = source.tensors
    if model.is_lone and len(tensors) == 1 and not tensors[0].key and not rules:
        return [tensors[0]._replace(key=model.paths[0])]
    return tensors


def _merge_spellings(uses: Iterable[PendingUse]) -> None:
    """`a.w` and `a/w` are one name to `load`, so `save` must write them as one tensor."""
    by_path: dict[str, StoredTensor] = {}
    for use in uses:
        for index, tensor in use.stored.items():
            use.stored[index] = by_path.setdefault(as_path(tensor.key), tensor)


def _frozen(
    model: FlatTree,
    metas: Sequence[TensorMeta],
    pending: Iterable[PendingUse],
    faults: Iterable[Fault],
    unused: Iterable[StoredTensor],
) -> Match:
    uses = []
    named: list[StoredTensor] = []
    final_metas: list[TensorMeta | None] = [None] * len(metas)
    for use in pending:
        named += use.stored.values()
        if use.fit is None:
            continue
        uses.append(RuleUse(use.rule, use.fit, use.stored, use.model))
        for index, position in use.model.items():
            meta = metas[position]
            if meta.dtype is None or not meta.is_static:
                shape = use.fit.model_shapes[index.listed]
                meta = altered(meta, shape=shape, dtype=final_dtype(meta, use))
            final_metas[position] = meta
    return Match(model, tuple(uses), tuple(final_metas), tuple(faults), tuple(unused), tuple(named))

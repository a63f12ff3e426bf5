"""The one comparison behind `load`, `save` and `diff(rules=)`."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..._check.report import Diff, Mismatch
from ..._files.source import Source, StoredTensor
from ..._meta.dtypes import DType, dtype_name, traits
from ..._meta.errors import MismatchError, suggestions
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..._meta.tree import collision
from ..._meta.value import altered
from ..rules.fitting import Fit
from ..rules.rule import ParsedRule
from ..rules.templates import as_path
from .catalog import Catalog
from .dtypes import as_stored
from .faults import Fault, as_glob, report
from .groups import Assignment, Group, NameIndex
from .sizing import Sizer

__all__ = ["Match", "NameIndex", "RuleUse", "match_for_loading", "match_for_saving"]

_MOVABLE = ("bool", "int", "float", "complex")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class RuleUse:
    """One use of a rule: the tensors on both sides that agree in the variables that it carries.

    `model` gives positions among the model's tensors.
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
        named: What `tensors` gives.
    """

    model: FlatTree
    uses: tuple[RuleUse, ...]
    metas: tuple[TensorMeta | None, ...]
    faults: tuple[Fault, ...]
    unused: tuple[StoredTensor, ...]
    named: tuple[StoredTensor, ...]

    def tensors(self) -> list[StoredTensor]:
        """Each stored tensor that some use of a rule names, sized or not, once."""
        return list({tensor.key: tensor for tensor in self.named}.values())

    def diff(self, faults: Sequence[Fault] | None = None) -> Diff:
        """The report of these faults, or of all."""
        if faults is None:
            faults = self.faults
        return report(faults, self.unused, len(self.model.paths) + len(self.unused))

    def require(self) -> None:
        if self.faults:
            diff = self.diff()
            raise MismatchError(str(diff), diff)

    def both_names(self, position: int, key: str) -> str:
        """A place for a message: the model's path, and the stored name if that is another."""
        path = self.model.paths[position]
        return path if as_path(key) == as_path(path) else f"{path} (stored as {key})"


def match_for_loading(
    model: FlatTree, source: Source, rules: Sequence[ParsedRule], *, subset: bool
) -> Match:
    return _Matcher(model, source.tensors, rules, subset=subset).result()


def match_for_saving(
    model: FlatTree,
    like: Source | None,
    rules: Sequence[ParsedRule],
    *,
    own_keys: Sequence[str],
    empty_paths: Sequence[str],
) -> Match:
    tensors = None if like is None else like.tensors
    matcher = _Matcher(model, tensors, rules, own_keys=own_keys, empty_paths=empty_paths)
    # Two spellings of one name are one tensor, as they are to `load`.
    by_path: dict[str, StoredTensor] = {}
    for group in matcher.groups:
        for index, tensor in group.stored.items():
            group.stored[index] = by_path.setdefault(as_path(tensor.key), tensor)
    return matcher.result()


class _Matcher:
    def __init__(
        self,
        flat: FlatTree,
        entries: Sequence[StoredTensor] | None,
        rules: Sequence[ParsedRule],
        *,
        subset: bool = False,
        own_keys: Sequence[str] | None = None,
        empty_paths: Sequence[str] = (),
    ) -> None:
        self.flat, self.paths, self._is_saving = flat, flat.paths, own_keys is not None
        if len(set(self.paths)) < len(self.paths):
            raise collision(next(a for a, b in itertools.pairwise(sorted(self.paths)) if a == b))
        # A file of one nameless tensor is for the one tensor, whatever that is called.
        if flat.is_lone and entries and len(entries) == 1 and not entries[0].key and not rules:
            entries = [entries[0]._replace(key=self.paths[0])]
        catalog = None if entries is None else Catalog(entries)
        self._held = [as_stored(meta) for meta in flat.metas]
        assignment = Assignment(flat, own_keys or self.paths, rules, catalog)
        # `load` gives `None` for what a rule leaves out, and the same rule is to save that tree.
        for order, rule in enumerate(rules if empty_paths else ()):
            if not rule.stored and any(
                x.fullmatch(y) for x in rule.model_regexes for y in empty_paths
            ):
                assignment.used.add(order)
        sizer = Sizer(flat, self._held, catalog)
        sizer.size_all(assignment.groups)
        self.groups, self.faults = assignment.groups, sizer.faults

        excused = {} if catalog is None else _left_out_by(rules, catalog)
        self.faults[:0] = self._idle_rules(rules, assignment, excused, catalog)
        spared = {path for paths in excused.values() for path in paths}
        self.metas: list[TensorMeta | None] = [None] * len(self.paths)
        for group in self.groups:
            self._settle_dtypes(group)
            if group.fit is not None:
                self._require_members(group, None if subset else spared)
        if entries is None:
            self._require_one_type_each()
        self._unused = [entry for entry in entries or () if entry.key not in sizer.claimed]
        if not subset:
            self.faults += [self._extra(x) for x in self._unused if as_path(x.key) not in spared]

    def result(self) -> Match:
        uses = [RuleUse(x.rule, x.fit, x.stored, x.model) for x in self.groups if x.fit]
        named = [tensor for group in self.groups for tensor in group.stored.values()]
        return Match(
            self.flat,
            tuple(uses),
            tuple(self.metas),
            tuple(self.faults),
            tuple(self._unused),
            tuple(named),
        )

    def _idle_rules(
        self,
        rules: Sequence[ParsedRule],
        assignment: Assignment,
        excused: dict[int, list[str]],
        catalog: Catalog | None,
    ) -> Iterator[Fault]:
        hinted = 0
        for order, parsed in enumerate(rules):
            rule, first = parsed.rule, (parsed.model or parsed.stored)[0].text
            if rule.optional or order in assignment.used or excused.get(order):
                continue
            if not parsed.model and catalog is None:
                continue
            if order in assignment.shadowed:
                text = f"all that it matches is taken by {assignment.shadowed[order].rule!r}"
            else:
                known: Any = self.paths if parsed.model or catalog is None else catalog.by_path
                hint = suggestions(first, itertools.islice(known, 1000 if hinted < 20 else 0))
                text = f"it matches no {'path in the model' if parsed.model else 'stored tensor'}"
                text, hinted = text + (hint or "; mend it, or pass optional=True"), hinted + 1
            yield Fault(Mismatch(first, "rule", rule, None), text)

    def _settle_dtypes(self, group: Group) -> None:
        rule = group.rule.rule
        is_scaled = (rule.scale, rule.offset) != (1, 0)
        keys_of: dict[DType, list[str]] = {}
        for entry in group.stored.values():
            keys_of.setdefault(entry.meta.dtype, []).append(entry.key)
        for (slot, _), at in group.model.items():
            meta = self._held[at]
            dtype = next(iter(keys_of), None) if meta.dtype is None else meta.dtype
            if group.fit is not None:
                is_final = meta.dtype is not None and meta.is_static
                shape = group.fit.model_shapes[slot]
                self.metas[at] = meta if is_final else altered(meta, shape=shape, dtype=dtype)
            for stored, keys in keys_of.items():
                is_quantized = self.flat.metas[at].quant is not None
                reason = _refusal(dtype, stored, is_scaled=is_scaled, is_quantized=is_quantized)
                if meta.dtype is None and stored is not dtype and not self._is_saving:
                    reason = reason or "its sources differ in dtype; state the model's"
                if reason:
                    text = f"expected {dtype_name(dtype)}, found {dtype_name(stored)} in "
                    mismatch = Mismatch(self.paths[at], "dtype", dtype, stored)
                    self.faults.append(Fault(mismatch, text, keys, f"   ({reason})"))

    def _require_members(self, group: Group, spared: set[str] | None) -> None:
        """A stored tensor that is cut up needs a tensor in the model for each part, and no more."""
        rule = group.rule
        if group.fit is None or (len(rule.model) == 1 and not rule.unstacked):
            return
        counts = [group.fit.sizes[name] for name in rule.unstacked]
        entries, inside = list(group.stored.values()), 0
        for (_, index), at in group.model.items():
            beyond = [
                (x, n) for x, i, n in zip(rule.unstacked, index, counts, strict=True) if i >= n
            ]
            inside += not beyond
            for name, count in beyond[:1]:
                mismatch = Mismatch(self.paths[at], "missing", self._held[at], None)
                text = f"{name} only counts to {count - 1} in "
                self.faults.append(Fault(mismatch, text, [entry.key for entry in entries[:1]]))
        if not entries or inside == math.prod(counts) * len(rule.model):
            return
        if not self._is_saving and (
            spared is None or all(as_path(x.key) in spared for x in entries)
        ):
            return
        members = (
            (slot, index)
            for index in itertools.product(*(range(min(n, len(group.model) + 1)) for n in counts))
            for slot in range(len(rule.model))
        )
        slot, index = next(member for member in members if member not in group.model)
        path = rule.model[slot].filled(
            group.carried | dict(zip(rule.unstacked, index, strict=True))
        )
        mismatch = Mismatch(as_path(entries[0].key), "extra", None, entries[0].meta)
        text = "a part of it has no tensor in the model, such as "
        after = "" if self._is_saving else "   (subset=True allows that)"
        self.faults.append(Fault(mismatch, text, [path], after, entries[0].key))

    def _require_one_type_each(self) -> None:
        """With no `like`, nothing chooses between the types of the tensors that one is made of."""
        types: dict[str, tuple[str, TensorMeta]] = {}
        for group in self.groups:
            firsts = {self._held[at].dtype: at for at in group.model.values()}
            for entry, (dtype, at) in itertools.product(group.stored.values(), firsts.items()):
                meta = entry.meta if entry.meta.dtype is dtype else altered(entry.meta, dtype=dtype)
                path, first = types.setdefault(as_path(entry.key), (self.paths[at], meta))
                if first is not meta and first != meta:
                    field = "shape" if first.shape != meta.shape else "dtype"
                    sides = getattr(first, field), getattr(meta, field)
                    text = f"it gives {meta} and {path} gives {first}, both for "
                    mismatch = Mismatch(self.paths[at], field, *sides)
                    self.faults.append(Fault(mismatch, text, [entry.key]))

    def _extra(self, entry: StoredTensor) -> Fault:
        text = f"found {altered(entry.meta, name=None)}"
        advice = f"   (Rule({as_glob(entry.key)!r}, None) leaves it out)"
        mismatch = Mismatch(as_path(entry.key), "extra", None, entry.meta)
        return Fault(mismatch, text, (), advice, entry.key)


def _left_out_by(rules: Iterable[ParsedRule], catalog: Catalog) -> dict[int, list[str]]:
    """The paths of the stored tensors that each `Rule(glob, None)` matches."""

    def matching(rule: ParsedRule, slot: int) -> Iterable[str]:
        text = rule.stored[slot].text
        if set(text).isdisjoint("*?[{"):
            return [as_path(text)] if as_path(text) in catalog.by_path else []
        return filter(rule.stored_regexes[slot].fullmatch, catalog.by_path)

    return {
        order: [path for slot in range(len(rule.stored)) for path in matching(rule, slot)]
        for order, rule in enumerate(rules)
        if not rule.model
    }


def _refusal(model: DType, stored: DType, *, is_scaled: bool, is_quantized: bool) -> str | None:
    """Why values cannot pass between these dtypes."""
    if stored is None:
        return "the file does not say what its bytes are"
    kind = traits(stored).kind
    if kind not in _MOVABLE or model is None or traits(model).kind not in _MOVABLE:
        return "only numbers are moved; leave it out with a rule"
    if kind != traits(model).kind:
        return "only a float is cast to a float, and an integer to an integer"
    if is_quantized and kind == "float" and stored is not model:
        return "a quantized tensor holds stored values, which a cast would not give"
    return "scale and offset are for floats" if is_scaled and kind in ("bool", "int") else None

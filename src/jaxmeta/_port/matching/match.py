"""The one comparison behind `load`, `save` and `diff(rules=)`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..._check.report import Diff, Mismatch
from ..._files.source import StoredTensor
from ..._meta.dtypes import DType, as_dtype, dtype_name, traits
from ..._meta.errors import MismatchError, suggestions
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..._meta.tree import collision
from ..._meta.value import altered, per_value
from ..rules.rule import Parsed
from ..rules.templates import as_path
from .catalog import Catalog
from .faults import Fault, as_glob, report
from .groups import Assignment, Group
from .sizing import Sizer

_MOVABLE = ("bool", "int", "float", "complex")


@per_value
def as_held(meta: TensorMeta) -> TensorMeta:
    """The shape and dtype of a tensor as a file holds it: padded, and a key as its uint32 data."""
    shape, dtype = meta.storage_shape, meta.dtype
    if dtype is not None and traits(dtype).kind == "key":
        shape, dtype = (*((...,) if shape is None else shape), dtype.itemsize // 4), "uint32"
    return altered(_BLANK, shape=shape, dtype=None if dtype is None else as_dtype(dtype))


_BLANK = TensorMeta(None, None)


class Match:
    """A model's tensors against stored ones or, for a `save` with no `like`, against none.

    If there are no `faults`, each of `groups` is sized, and `metas` has each tensor's final shape
    and dtype as a file holds them, or `None` for one that is left out.
    """

    def __init__(
        self,
        flat: FlatTree,
        entries: Sequence[StoredTensor] | None,
        rules: Sequence[Parsed],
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
        self._held = [as_held(meta) for meta in flat.metas]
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
        self._total = len(self.paths) + len(self._unused)

    def diff(self, faults: Sequence[Fault] | None = None) -> Diff:
        return report(self.faults if faults is None else faults, self._unused, self._total)

    def require(self) -> None:
        if self.faults:
            found = self.diff()
            raise MismatchError(str(found), found)

    def both_names(self, position: int, key: str) -> str:
        """A place for a message: the model's path, and the stored name if that is another."""
        path = self.paths[position]
        return path if as_path(key) == as_path(path) else f"{path} (stored as {key})"

    def _idle_rules(
        self,
        rules: Sequence[Parsed],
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


def _left_out_by(rules: Iterable[Parsed], catalog: Catalog) -> dict[int, list[str]]:
    """The paths of the stored tensors that each `Rule(glob, None)` matches."""

    def matching(rule: Parsed, slot: int) -> Iterable[str]:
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

"""Finding a group's stored tensors, and the sizes at which they fit the model's."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..._check.dims import DimSolver
from ..._check.report import Mismatch
from ..._files.source import StoredTensor
from ..._meta.errors import MetaError, located
from ..._meta.flat import FlatTree
from ..._meta.shapes import format_shape, has_rank
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..rules.fitting import Fit, Partial, Sizes, fit
from ..rules.templates import as_path
from .catalog import MAX_NAMES, Catalog
from .faults import Fault, transposing
from .groups import Group, NameIndex


class Sizer:
    """Sizes groups one by one. Without a catalog, it invents their stored tensors."""

    def __init__(
        self, flat: FlatTree, metas: Sequence[TensorMeta], catalog: Catalog | None
    ) -> None:
        self.paths, self.metas, self.catalog = flat.paths, metas, catalog
        # As held by a file, a quantized meta has lost the scales that bear on its open dims.
        self._patterns = [x if x.quant else held for x, held in zip(flat.metas, metas, strict=True)]
        self.dims = DimSolver()
        self.faults: list[Fault] = []
        # Keys that some group has named, whether they fit or not.
        self.claimed: set[str] = set()
        self._names_left = MAX_NAMES

    def size_all(self, groups: list[Group]) -> None:
        """One group may bind a named dim that tells another's sizes, so this goes in rounds."""
        is_last = False
        while groups:
            waiting = [group for group in groups if not self._size(group, is_last=is_last)]
            before = len(self.dims.sizes)
            # Bound only now, so that each tensor has its own say, and a disagreement shows.
            for group in groups:
                for (slot, _), at in group.model.items() if group.fit else ():
                    if group.fit and not self.metas[at].is_static:
                        shape = group.fit.model_shapes[slot]
                        self.dims.match_meta(self.paths[at], self._patterns[at], shape)
            self.dims.settle()
            groups, is_last = waiting, len(self.dims.sizes) == before
        self.faults += [Fault(mismatch, text) for mismatch, text in self.dims.mismatches()]

    def _size(self, group: Group, *, is_last: bool) -> bool:
        """Whether the group is done with: sized, or at fault."""
        rule, faults = group.rule, list[Fault]()
        model = self._model_shapes(group, faults)
        given = rule.rule.sizes or ()
        if rule.stacked:
            given = self._with_counts(group, model, given)
        unseen = (None,) * len(rule.stored)
        alone = (
            fit(rule.pattern, unseen, model, given)
            if self.catalog
            else _fit_group(group, unseen, model, given)
        )
        result: Fit | None = alone
        if not alone.is_consistent or any(name not in alone.sizes for name in rule.stacked):
            self._claim_all(group)
        else:
            names = self._names(group, alone)
            if self.catalog is not None:
                self._find(group, self.catalog, names, alone, faults)
                result = self._fit_stored(group, model, given, alone, faults)
        if result and not result.is_consistent:
            shapes = ", ".join(format_shape(shape) for shape in model if shape is not None)
            text = f"{shapes} does not fit the model's side of {rule.pattern.text!r}"
            faults.append(self._shape_fault(group, None, text + _stated(rule.rule.sizes or ())))
        elif result and result.open_axes and not faults:
            if not is_last:
                return False
            faults.append(self._shape_fault(group, None, self._left_open(group, result)))
        elif result and not faults:
            group.fit = result
            if self.catalog is None:
                self._invent(group, result, names)
        self.faults += faults
        return True

    def _model_shapes(self, group: Group, faults: list[Fault]) -> tuple[Partial, ...]:
        shapes: list[Partial] = [None] * len(group.rule.model)
        firsts: dict[int, int] = {}
        for (slot, _), at in group.model.items():
            meta, first = self.metas[at], firsts.setdefault(slot, at)
            if first == at:
                shapes[slot] = self._partial(meta)
            elif meta.is_static and self.metas[first].is_static and meta.shape != shapes[slot]:
                mismatch = Mismatch(self.paths[at], "shape", shapes[slot], meta.shape)
                text = f"it is {format_shape(meta.shape)}, and is cut from the same stored tensor "
                faults.append(Fault(mismatch, f"{text}as {self.paths[first]} {self.metas[first]}"))
            elif meta.is_static and not self.metas[first].is_static:
                firsts[slot], shapes[slot] = at, self._partial(meta)
        return tuple(shapes)

    def _partial(self, meta: TensorMeta) -> Any:
        if meta.is_static or meta.shape is None:
            return meta.shape
        shape = self.dims.spread(meta.shape)
        if not has_rank(shape):
            return None
        sizes = [self.dims.value_of(dim) if isinstance(dim, str) else dim for dim in shape]
        return tuple(n if isinstance(n, int) else None for n in sizes)

    def _with_counts(self, group: Group, model: tuple[Partial, ...], given: Sizes) -> Sizes:
        """The model's shape says how many tensors are stacked. Where it is open, the file does."""
        rule, catalog = group.rule, self.catalog
        sizes = fit(rule.pattern, (None,) * len(rule.stored), model, given).sizes
        if catalog is None or all(name in sizes for name in rule.stacked):
            return given
        values = group.carried | dict.fromkeys(rule.stacked, 0)
        firsts = [catalog.find(rule, i, x.filled(values)) for i, x in enumerate(rule.stored)]
        shapes = tuple(self._partial(found[0].meta) if found else None for found in firsts)
        sizes = fit(rule.pattern, shapes, model, given).sizes
        counts = {name: sizes[name] for name in rule.stacked if name in sizes}
        for name in (name for name in rule.stacked if name not in sizes):
            if (count := catalog.count(rule, group.carried, name, counts)) is not None:
                # With none at all, the first is what is missing.
                counts[name] = max(count, 1)
        return tuple((dict(given) | counts).items())

    def _names(self, group: Group, sized: Fit) -> dict[NameIndex, str]:
        rule = group.rule
        if not rule.stacked:
            return {NameIndex(i, ()): x.filled(group.carried) for i, x in enumerate(rule.stored)}
        counts = [sized.sizes[name] for name in rule.stacked]
        self._names_left -= math.prod(max(count, 1) for count in counts) * len(rule.stored)
        if self._names_left < 0:
            error = MetaError(f"the rules stack over {MAX_NAMES:,} tensors, which is the limit")
            raise located(self._path(group), error)
        return {
            NameIndex(slot, index): template.filled(
                group.carried | dict(zip(rule.stacked, index, strict=True))
            )
            for index in itertools.product(*map(range, counts))
            for slot, template in enumerate(rule.stored)
        }

    def _find(
        self,
        group: Group,
        catalog: Catalog,
        names: dict[NameIndex, str],
        alone: Fit,
        faults: list[Fault],
    ) -> None:
        missing = collections.defaultdict(list)
        for member, name in names.items():
            found = catalog.find(group.rule, member[0], name)
            self.claimed.update(entry.key for entry in found)
            if len(found) == 1:
                group.stored[member] = found[0]
            elif found:
                text = f"it has two sources, {found[0].key!r} and {found[1].key!r}; rename one"
                faults.append(
                    Fault(Mismatch(self._path(group), "extra", None, found[1].meta), text)
                )
            else:
                missing[member[0]].append(name)
        for slot, keys in missing.items():
            for at in group.model.values():
                path, meta = self.paths[at], self.metas[at]
                text = f"expected {altered(meta, name=None)}, and nothing is stored as "
                mismatch = Mismatch(path, "missing", meta, None)
                faults.append(Fault(mismatch, text, keys, shape=alone.stored_shapes[slot]))

    def _claim_all(self, group: Group) -> None:
        """Keeps what a faulty group would have used from being reported as unused too."""
        if self.catalog is not None:
            self.claimed.update(self.catalog.keys_matching(group.rule, group.carried))

    def _fit_stored(
        self,
        group: Group,
        model: tuple[Partial, ...],
        given: Sizes,
        alone: Fit,
        faults: list[Fault],
    ) -> Fit | None:
        rule, slots = group.rule, range(len(group.rule.stored))
        by_shapes: dict[tuple[Partial, ...], list[list[StoredTensor | None]]] = {}
        for index in dict.fromkeys(index for _, index in group.stored):
            row = [group.stored.get(NameIndex(slot, index)) for slot in slots]
            shapes = tuple([entry and self._known(entry) for entry in row])
            by_shapes.setdefault(shapes, []).append(row)
        result = None
        # In a stack, it is the odd ones that are at fault.
        for shapes, rows in sorted(by_shapes.items(), key=lambda item: -len(item[1])):
            found = _fit_group(group, shapes, model, given)
            if found.is_consistent and result is None:
                result = found
                continue
            wanted = (result or alone).stored_shapes
            odd = [i for i in slots if shapes[i] is not None and _clash(wanted[i], shapes[i])]
            if found.is_consistent and not odd:
                continue
            pattern = rule.pattern if rule.rule.pattern else None
            better = None if found.is_consistent else transposing(pattern, shapes, model, given)
            for slot in odd or [i for i in slots if shapes[i] is not None]:
                keys = [entry.key for row in rows if (entry := row[slot])]
                faults.append(self._misfit(group, keys, wanted[slot], shapes[slot], better))
        return result if by_shapes else alone

    def _known(self, entry: StoredTensor) -> Any:
        """A stored shape. One that is not all sizes fits nothing."""
        return entry.meta.shape if entry.meta.is_static else (-1,) * 99

    def _misfit(
        self, group: Group, keys: list[str], wanted: Partial, found: Any, better: str | None
    ) -> Fault:
        found = None if -1 in found else found
        text = f"expected {format_shape(wanted)}, found {format_shape(found)}"
        if group.rule.rule.pattern:
            text = f"by {group.rule.pattern.text!r}, {text}"
        hint = f'   (the pattern "{better}" would transpose it)' if better else ""
        fault = self._shape_fault(group, found, text)._replace(after=hint)
        is_named = as_path(keys[0]) != as_path(fault.mismatch.path)
        return fault._replace(before=f"{text} in ", keys=keys) if is_named else fault

    def _shape_fault(self, group: Group, found: Partial, text: str) -> Fault:
        at = next(iter(group.model.values()))
        return Fault(Mismatch(self.paths[at], "shape", self.metas[at].shape, found), text)

    def _left_open(self, group: Group, result: Fit) -> str:
        names = result.open_axes
        fixes = [f'give the rule sizes={{"{names[-1]}": ...}}'] if names != ["..."] else []
        if self.catalog is None:
            fixes.append("pass like=")
        if not all(self.metas[at].is_static for at in group.model.values()):
            fixes.append("bind the model's dims")
        return (
            f"the shapes do not tell the size of {', '.join(names)} in {result.pattern.text!r}; "
            + ", or ".join(fixes)
        )

    def _invent(self, group: Group, result: Fit, names: dict[NameIndex, str]) -> None:
        dtype = self.metas[next(iter(group.model.values()))].dtype
        metas = [TensorMeta(shape, dtype) for shape in result.stored_shapes]
        for member, name in names.items():
            key = name if group.own_key is None else group.own_key
            group.stored[member] = StoredTensor(key, metas[member[0]])

    def _path(self, group: Group) -> str:
        return self.paths[next(iter(group.model.values()))]


def _fit_group(
    group: Group, stored: tuple[Partial, ...], model: tuple[Partial, ...], given: Sizes
) -> Fit:
    """An unstacked variable that the shapes leave open counts as far as the model's paths do."""
    rule = group.rule
    found = fit(rule.pattern, stored, model, given)
    if not found.is_consistent or all(name in found.sizes for name in rule.unstacked):
        return found
    columns = zip(rule.unstacked, *(index for _, index in group.model), strict=True)
    counts = [(name, max(seen) + 1) for name, *seen in columns if name not in found.sizes]
    return fit(rule.pattern, stored, model, (*given, *counts))


def _clash(wanted: Partial, found: Partial) -> bool:
    if wanted is None or found is None:
        return False
    return len(wanted) != len(found) or any(
        a is not None and a != b for a, b in zip(wanted, found, strict=True)
    )


def _stated(given: Sizes) -> str:
    return f" with {', '.join(f'{name}={size}' for name, size in given)}" if given else ""

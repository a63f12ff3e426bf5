"""Finding the stored tensors of each use of a rule, and the sizes at which they fit the model's."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._check.dims import DimSolver
from ..._check.report import Mismatch
from ..._files.source import StoredTensor
from ..._meta.errors import MetaError, located
from ..._meta.flat import FlatTree
from ..._meta.shapes import format_shape, has_rank
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..rules.fitting import Fit, GivenSizes, PartialShape, SideShapes, fit_shapes
from ..rules.patterns import ELLIPSIS
from ..rules.rule import NameIndex
from ..rules.templates import as_path
from .assignment import PendingUse
from .catalog import MAX_STACKED, Catalog
from .faults import Fault
from .prng_keys import key_faults, key_length_hint
from .stored_shapes import ShapeMisfit, fit_stored, fit_use, static_shape


class SizingResult(NamedTuple):
    """`claimed_keys` are the stored tensors that some use names, whether they fit or not."""

    faults: list[Fault]
    claimed_keys: set[str]


def size_uses(
    uses: list[PendingUse], model: FlatTree, metas: Sequence[TensorMeta], catalog: Catalog | None
) -> SizingResult:
    """Fills in each use's `stored` and `fit`. `metas` are the model's, as a file holds them.

    Without a catalog, as in a `save` without `like`, the stored tensors are made up to fit.
    """
    sizer = _Sizer(model, metas, catalog)
    sizer.size_all(uses)
    return SizingResult(sizer.faults, sizer.claimed_keys)


class _Sizer:
    def __init__(
        self, model: FlatTree, metas: Sequence[TensorMeta], catalog: Catalog | None
    ) -> None:
        self.faults: list[Fault] = []
        self.claimed_keys: set[str] = set()
        self._model = model
        self._metas = metas
        self._catalog = catalog
        self._named_dims = DimSolver()
        self._stacked_count = 0
        self._counted_uses: set[PendingUse] = set()

    def size_all(self, uses: list[PendingUse]) -> None:
        """One use may bind a named dim that tells another's sizes, so this goes in rounds."""
        is_last_round = False
        while uses:
            waiting = []
            for use in uses:
                if not self._try_to_size(use, is_last_round=is_last_round):
                    waiting.append(use)
            bound_before = len(self._named_dims.sizes)
            # Names are bound only after the round. Otherwise the first stack's length would be
            # imposed on the others, and a longer stack would be cut short and not reported.
            for use in uses:
                self._bind_named_dims(use)
            self._named_dims.settle()
            is_last_round = len(self._named_dims.sizes) == bound_before
            uses = waiting
        for mismatch, text in self._named_dims.mismatches():
            self.faults.append(Fault(mismatch, text))

    def _bind_named_dims(self, use: PendingUse) -> None:
        if use.fit is None:
            return
        for index, position in use.model.items():
            meta = self._metas[position]
            if meta.is_static:
                continue
            if self._model.metas[position].quant:
                # The number of scales limits the open dims too, and only the original has those.
                meta = self._model.metas[position]
            shape = use.fit.model_shapes[index.listed]
            self._named_dims.match_meta(self._model.paths[position], meta, shape)

    def _try_to_size(self, use: PendingUse, *, is_last_round: bool) -> bool:
        """Whether the use is done with, by being sized or at fault, or must wait for named dims."""
        faults_before = len(self.faults)
        model_shapes = self._model_shapes(use)
        given = use.rule.rule.sizes or ()
        fit: Fit | None
        if self._catalog is None:
            fit = self._fit_model_alone(use, model_shapes, given)
        else:
            fit = self._fit_both_sides(use, self._catalog, model_shapes, given)
        if fit is not None and not fit.is_consistent:
            self._report_model_misfit(use, model_shapes)
        if fit is None or len(self.faults) > faults_before:
            return True
        if fit.open_axes:
            if is_last_round:
                self._report_open_axes(use, fit)
            return is_last_round
        use.fit = fit
        if self._catalog is None:
            self._make_up_stored(use, fit)
        return True

    def _model_shapes(self, use: PendingUse) -> SideShapes:
        """A shape for each listed path. Tensors that are unstacked from one must share theirs."""
        shapes: list[PartialShape] = [None] * len(use.rule.model)
        examples: dict[int, int] = {}
        for (listed, _), position in use.model.items():
            meta = self._metas[position]
            example = examples.get(listed)
            if example is None or (meta.is_static and not self._metas[example].is_static):
                examples[listed] = position
                shapes[listed] = self._known_shape(meta)
            elif meta.is_static and meta.shape != shapes[listed]:
                paths = self._model.paths
                mismatch = Mismatch(paths[position], "shape", shapes[listed], meta.shape)
                text = (
                    f"it is {format_shape(meta.shape)}, and is cut from the same stored tensor "
                    f"as {paths[example]} {self._metas[example]}"
                )
                self.faults.append(Fault(mismatch, text))
        return tuple(shapes)

    def _known_shape(self, meta: TensorMeta) -> PartialShape:
        """A shape with the sizes that its named dims have so far."""
        sizes = static_shape(meta.shape)
        if sizes is not None:
            return sizes
        shape = self._named_dims.spread(meta.shape)
        if not has_rank(shape):
            return None
        known = []
        for dim in shape:
            size = self._named_dims.value_of(dim) if isinstance(dim, str) else dim
            known.append(size if isinstance(size, int) else None)
        return tuple(known)

    def _fit_model_alone(self, use: PendingUse, model_shapes: SideShapes, given: GivenSizes) -> Fit:
        fit = fit_use(use, (None,) * len(use.rule.stored), model_shapes, given)
        if _stack_sizes_are_known(use, fit):
            self._count_stacked(use, fit)
        return fit

    def _fit_both_sides(
        self, use: PendingUse, catalog: Catalog, model_shapes: SideShapes, given: GivenSizes
    ) -> Fit | None:
        """The fit, as far as it can be told, or `None` if no stored tensor has a right shape."""
        rule = use.rule
        unknown_shapes = (None,) * len(rule.stored)
        model_fit = fit_shapes(rule.pattern, unknown_shapes, model_shapes, given)
        if not model_fit.sizes.keys() >= set(rule.variables.stacked):
            given = self._with_stack_counts(use, catalog, model_shapes, given)
            model_fit = fit_shapes(rule.pattern, unknown_shapes, model_shapes, given)
        if not _stack_sizes_are_known(use, model_fit):
            # Otherwise what this use would have taken would be reported as unused too.
            for tensor in catalog.tensors_named(rule, use.carried):
                self.claimed_keys.add(tensor.key)
            return model_fit
        self._count_stacked(use, model_fit)
        self._find_stored(use, catalog, model_fit)
        if faults := key_faults(use, self._model):
            # Other keys may have another length too, which is then not worth a fault.
            self.faults += faults
            return None
        fit, misfits = fit_stored(use, model_fit, model_shapes, given)
        for misfit in misfits:
            self._report_stored_misfit(use, misfit)
        return fit

    def _with_stack_counts(
        self, use: PendingUse, catalog: Catalog, model_shapes: SideShapes, given: GivenSizes
    ) -> GivenSizes:
        """`given`, and how many tensors are stacked, where the model's shape leaves that open.

        The shape of the first stored tensor may tell it. Otherwise the stored names are counted.
        """
        rule = use.rule
        stacked = rule.variables.stacked
        first_values = use.carried | dict.fromkeys(stacked, 0)
        first_shapes = []
        for listed, template in enumerate(rule.stored):
            tensors = catalog.find(rule, listed, template.filled(first_values))
            first_shapes.append(self._known_shape(tensors[0].meta) if tensors else None)
        sizes = fit_shapes(rule.pattern, tuple(first_shapes), model_shapes, given).sizes
        counts = {name: sizes[name] for name in stacked if name in sizes}
        for name in stacked:
            if name in counts:
                continue
            count = catalog.count(rule, use.carried, name, counts)
            if count is not None:
                # If none is stored, the first is reported as missing.
                counts[name] = max(count, 1)
        return tuple((dict(given) | counts).items())

    def _count_stacked(self, use: PendingUse, fit: Fit) -> None:
        """Refuses a stack whose names would take too long to list."""
        # A use that waits for named dims comes here again in each round.
        if not use.rule.variables.stacked or use in self._counted_uses:
            return
        self._counted_uses.add(use)
        counts = [max(fit.sizes[name], 1) for name in use.rule.variables.stacked]
        self._stacked_count += math.prod(counts) * len(use.rule.stored)
        if self._stacked_count > MAX_STACKED:
            error = MetaError(f"the rules stack over {MAX_STACKED:,} tensors, which is the limit")
            raise located(self._model.paths[use.first_position], error)

    def _find_stored(self, use: PendingUse, catalog: Catalog, model_fit: Fit) -> None:
        missing: dict[int, list[str]] = {}
        for index, name in stored_names(use, model_fit):
            tensors = catalog.find(use.rule, index.listed, name)
            for tensor in tensors:
                self.claimed_keys.add(tensor.key)
            if len(tensors) == 1:
                use.stored[index] = tensors[0]
            elif tensors:
                first, second = tensors[:2]
                path = self._model.paths[use.first_position]
                text = f"it has two sources, {first.key!r} and {second.key!r}; rename one"
                self.faults.append(Fault(Mismatch(path, "extra", None, second.meta), text))
            else:
                missing.setdefault(index.listed, []).append(name)
        for listed, names in missing.items():
            shape = model_fit.stored_shapes[listed]
            for position in use.model.values():
                meta = self._metas[position]
                mismatch = Mismatch(self._model.paths[position], "missing", meta, None)
                text = f"expected {altered(meta, name=None)}, and nothing is stored as "
                self.faults.append(Fault(mismatch, text, names, shape=shape))

    def _make_up_stored(self, use: PendingUse, fit: Fit) -> None:
        dtype = self._metas[use.first_position].dtype
        metas = [TensorMeta(shape, dtype) for shape in fit.stored_shapes]
        for index, name in stored_names(use, fit):
            key = name if use.own_key is None else use.own_key
            use.stored[index] = StoredTensor(key, metas[index.listed])

    def _report_model_misfit(self, use: PendingUse, model_shapes: SideShapes) -> None:
        shapes = [format_shape(shape) for shape in model_shapes if shape is not None]
        text = f"{', '.join(shapes)} does not fit the model's side of {use.rule.pattern.text!r}"
        if use.rule.rule.sizes:
            text += " with " + ", ".join(f"{name}={size}" for name, size in use.rule.rule.sizes)
        self.faults.append(Fault(self._shape_mismatch(use, None), text))

    def _report_stored_misfit(self, use: PendingUse, misfit: ShapeMisfit) -> None:
        mismatch = self._shape_mismatch(use, misfit.found)
        text = f"expected {format_shape(misfit.expected)}, found {format_shape(misfit.found)}"
        if use.rule.rule.pattern:
            text = f"by {use.rule.pattern.text!r}, {text}"
        hint = key_length_hint(self._model.metas[use.first_position], misfit.found)
        if misfit.better_pattern:
            hint = f'   (the pattern "{misfit.better_pattern}" would transpose it)'
        if as_path(misfit.keys[0]) == as_path(mismatch.path):
            self.faults.append(Fault(mismatch, text, after=hint))
        else:
            self.faults.append(Fault(mismatch, f"{text} in ", misfit.keys, hint))

    def _report_open_axes(self, use: PendingUse, fit: Fit) -> None:
        fixes = []
        if fit.open_axes != (ELLIPSIS.text,):
            fixes.append(f'give the rule sizes={{"{fit.open_axes[-1]}": ...}}')
        if self._catalog is None:
            fixes.append("pass like=")
        if not all(self._metas[position].is_static for position in use.model.values()):
            fixes.append("bind the model's dims")
        axes = ", ".join(fit.open_axes)
        text = f"the shapes do not tell the size of {axes} in {fit.pattern.text!r}; "
        self.faults.append(Fault(self._shape_mismatch(use, None), text + ", or ".join(fixes)))

    def _shape_mismatch(self, use: PendingUse, found: PartialShape) -> Mismatch:
        position = use.first_position
        return Mismatch(self._model.paths[position], "shape", self._metas[position].shape, found)


def _stack_sizes_are_known(use: PendingUse, fit: Fit) -> bool:
    """Whether it is known how far each stacked variable counts."""
    return fit.is_consistent and fit.sizes.keys() >= set(use.rule.variables.stacked)


def stored_names(use: PendingUse, fit: Fit) -> Iterator[tuple[NameIndex, str]]:
    stacked = use.rule.variables.stacked
    ranges = [range(fit.sizes[name]) for name in stacked]
    values: dict[str, str | int] = dict(use.carried)
    for numbers in itertools.product(*ranges):
        values.update(zip(stacked, numbers, strict=True))
        for listed, template in enumerate(use.rule.stored):
            yield NameIndex(listed, numbers), template.filled(values)

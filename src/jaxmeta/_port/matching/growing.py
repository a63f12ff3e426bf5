"""Saving by a rule that grows, to a checkpoint like one that does not have the new rows yet."""

import operator
from collections.abc import Sequence

from ..._check.report import Mismatch
from ..._files.source import StoredTensor
from ..._meta.flat import FlatTree
from ..._meta.shapes import format_shape
from ..._meta.value import altered
from ..rules.fitting import Fit, fit_shapes
from ..rules.patterns import Axis, size_of
from ..rules.rule import NameIndex
from .assignment import PendingUse
from .faults import Fault
from .regrown import Growth
from .sizing import stored_names


def enlarge_stored(uses: Sequence[PendingUse], model: FlatTree) -> list[Fault]:
    """Gives the stored tensors of each sized use that grows the shapes that hold its new rows."""
    if not any(use.rule.grown_axes for use in uses):
        return []
    faults = []
    for use in uses:
        if use.fit is None or not use.rule.grown_axes:
            continue
        growth = Growth(use.fit, use.rule.grown_axes)
        fit = _enlarged_fit(use, use.fit, growth)
        if fit.is_consistent:
            use.rule, use.fit = use.rule.as_saved, fit
            use.stored = _enlarged_tensors(use, fit, growth)
        else:
            position = use.first_position
            mismatch = Mismatch(model.paths[position], "shape", model.metas[position].shape, None)
            text = f"by {use.rule.pattern.text!r}, one axis would grow by two amounts"
            faults.append(Fault(mismatch, text))
    return faults + _tie_faults(uses, model)


def _enlarged_fit(use: PendingUse, fit: Fit, growth: Growth) -> Fit:
    axis_sizes = growth.axis_sizes
    stored_shapes = []
    for tensor in fit.pattern.stored:
        stored_shapes.append(tuple(size_of(dim, axis_sizes) for dim in tensor.dims))
    given = dict(use.rule.rule.sizes or ())
    for axis, size in axis_sizes.items():
        if axis.text in fit.sizes:
            given[axis.text] = size
    pattern = use.rule.as_saved.pattern
    return fit_shapes(pattern, tuple(stored_shapes), fit.model_shapes, tuple(given.items()))


def _enlarged_tensors(use: PendingUse, fit: Fit, growth: Growth) -> dict[NameIndex, StoredTensor]:
    """A stack may gain tensors, each of which has the dtype of its last old one."""
    last_metas = {index.listed: tensor.meta for index, tensor in use.stored.items()}
    shifts = [growth.rows_before(Axis(name)) for name in use.rule.variables.stacked]
    tensors = {}
    for index, name in stored_names(use, fit):
        old = use.stored.get(index) or StoredTensor(name, last_metas[index.listed])
        meta = altered(old.meta, shape=fit.stored_shapes[index.listed])
        # New layers that come first move the old ones to later names.
        numbers = tuple(map(operator.sub, index.numbers, shifts))
        origin = use.stored.get(NameIndex(index.listed, numbers))
        if origin is None or origin.data is None:
            tensors[index] = StoredTensor(old.key, meta)
            continue
        data = growth.applied_to(origin.data, index.listed)
        tensors[index] = StoredTensor(old.key, meta, data, computed_in=origin.read_dtype)
    return tensors


def _tie_faults(uses: Sequence[PendingUse], model: FlatTree) -> list[Fault]:
    """Tensors that are saved under one name must grow alike."""
    faults = []
    firsts: dict[str, tuple[str, StoredTensor]] = {}
    for use in uses:
        path = model.paths[use.first_position]
        for tensor in use.stored.values() if use.fit else ():
            first_path, first = firsts.setdefault(tensor.key, (path, tensor))
            if first.meta.shape != tensor.meta.shape:
                mismatch = Mismatch(path, "shape", first.meta.shape, tensor.meta.shape)
                text = (
                    f"it would be saved as {format_shape(tensor.meta.shape)} and {first_path} as "
                    f"{format_shape(first.meta.shape)}, both named "
                )
                faults.append(Fault(mismatch, text, [tensor.key], "   (both must grow alike)"))
    return faults

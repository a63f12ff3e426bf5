"""The dtype that a file holds a tensor in, and which dtypes can be cast to which."""

from collections.abc import Iterable, Sequence

from ..._check.report import Mismatch
from ..._meta.dtypes import DType, as_dtype, dtype_name, traits
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered, per_value
from ..rules.rule import Rule, has_arithmetic
from ..rules.templates import as_path
from ..user_tree import NUMBER_METAS
from .assignment import PendingUse
from .faults import Fault

_BLANK = TensorMeta(None, None)
_NUMERIC_KINDS = ("bool", "int", "float", "complex")
_NO_CAST = "cast=False allows no change of dtype"


@per_value
def as_stored(meta: TensorMeta) -> TensorMeta:
    """The shape and dtype of a tensor as a file holds it: padded, and a key as its uint32 data."""
    shape = meta.storage_shape
    if meta.dtype is None or traits(meta.dtype).kind != "key":
        return altered(_BLANK, shape=shape, dtype=meta.dtype)
    leading = (...,) if shape is None else shape
    return altered(_BLANK, shape=(*leading, meta.dtype.itemsize // 4), dtype=as_dtype("uint32"))


def final_dtype(meta: TensorMeta, use: PendingUse) -> DType | None:
    """The dtype of a model's tensor. If it states none, that of its first stored tensor."""
    if meta.dtype is not None or not use.stored:
        return meta.dtype
    return next(iter(use.stored.values())).meta.dtype


def cast_faults(
    use: PendingUse,
    model: FlatTree,
    metas: Sequence[TensorMeta],
    *,
    is_saving: bool,
    may_cast: bool,
) -> list[Fault]:
    """A fault for each cast that this use may not make. `metas` are the model's, as stored."""
    keys_by_dtype: dict[DType | None, list[str]] = {}
    for tensor in use.stored.values():
        keys_by_dtype.setdefault(tensor.meta.dtype, []).append(tensor.key)
    faults = []
    for position in use.model.values():
        dtype = final_dtype(metas[position], use)
        is_quantized = model.metas[position].quant is not None
        takes_stored_dtype = metas[position].dtype is None and not is_saving
        for stored, keys in keys_by_dtype.items():
            reason = why_no_cast(dtype, stored, is_quantized=is_quantized, may_cast=may_cast)
            if reason == _NO_CAST and not is_saving and _is_python_number(model.metas[position]):
                reason = (
                    f"{reason}, and the model has a Python number here; make it an array, as with "
                    f"jnp.{dtype_name(stored)}(0), which also saves jit a second trace"
                )
            reason = reason or _why_no_arithmetic(stored, use.rule.rule)
            if reason is None and takes_stored_dtype and stored is not dtype:
                reason = "its stored tensors differ in dtype; give the model's tensor a dtype"
            if reason is not None:
                mismatch = Mismatch(model.paths[position], "dtype", dtype, stored)
                text = f"expected {dtype_name(dtype)}, found {dtype_name(stored)} in "
                faults.append(Fault(mismatch, text, keys, f"   ({reason})"))
    return faults


def why_no_cast(
    model: DType | None, stored: DType | None, *, is_quantized: bool, may_cast: bool
) -> str | None:
    if stored is None:
        return "the file does not say what its bytes are"
    kind = traits(stored).kind
    model_kind = None if model is None else traits(model).kind
    if kind not in _NUMERIC_KINDS or model_kind not in _NUMERIC_KINDS:
        return "only numbers can be loaded or saved; leave it out with a rule"
    if kind != model_kind:
        return "only a float is cast to a float, and an integer to an integer"
    if is_quantized and kind == "float" and stored is not model:
        return "the model's tensor is quantized, and a cast would not apply its scales"
    if not may_cast and stored is not model:
        return _NO_CAST
    return None


def _is_python_number(meta: TensorMeta) -> bool:
    return any(meta is number for number in NUMBER_METAS.values())


def _why_no_arithmetic(stored: DType | None, rule: Rule) -> str | None:
    is_whole = stored is not None and traits(stored).kind in ("bool", "int")
    if is_whole and has_arithmetic(rule):
        return "scale and offset are for floats"
    return None


def conflict_faults(
    uses: Iterable[PendingUse], model: FlatTree, metas: Sequence[TensorMeta]
) -> list[Fault]:
    """Tensors that are saved under one name must agree on its dtype and shape.

    This is for a `save` without `like`, where nothing else could choose between them.
    """
    faults = []
    firsts: dict[str, tuple[str, TensorMeta]] = {}
    for use in uses:
        position_by_dtype = {metas[position].dtype: position for position in use.model.values()}
        for tensor in use.stored.values():
            for dtype, position in position_by_dtype.items():
                path = model.paths[position]
                meta = tensor.meta
                if meta.dtype is not dtype:
                    meta = altered(meta, dtype=dtype)
                first_path, first = firsts.setdefault(as_path(tensor.key), (path, meta))
                if first is meta or first == meta:
                    continue
                if first.shape != meta.shape:
                    mismatch = Mismatch(path, "shape", first.shape, meta.shape)
                else:
                    mismatch = Mismatch(path, "dtype", first.dtype, meta.dtype)
                text = f"it would be saved as {meta} and {first_path} as {first}, both named "
                faults.append(Fault(mismatch, text, [tensor.key]))
    return faults

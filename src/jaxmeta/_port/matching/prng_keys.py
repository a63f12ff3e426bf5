"""PRNG keys, which a file holds as uint32, and which give other numbers under another generator."""

import jax

from ..._check.report import Mismatch
from ..._meta.dtypes import DType, as_dtype, key_impl, traits
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta, known_dtype
from ..rules.fitting import PartialShape
from .assignment import PendingUse
from .faults import Fault


def impl_of(meta: TensorMeta) -> str | None:
    """The name of the implementation, such as `"rbg"`, if the tensor is of PRNG keys."""
    if meta.dtype is None or traits(meta.dtype).kind != "key":
        return None
    return str(key_impl(meta.dtype))


def key_faults(use: PendingUse, model: FlatTree) -> list[Fault]:
    """A fault for each of the model's keys whose stored ones are known to be of another kind."""
    names_by_impl: dict[str, list[str]] = {}
    for tensor in use.stored.values():
        if tensor.key_impl is not None:
            names_by_impl.setdefault(tensor.key_impl, []).append(tensor.key)
    faults = []
    for found, names in names_by_impl.items():
        for position in use.model.values():
            expected = impl_of(model.metas[position])
            if expected is not None and expected != found:
                dtype = model.metas[position].dtype
                mismatch = Mismatch(model.paths[position], "dtype", dtype, _dtype_of(found))
                text = f"expected PRNG keys of {expected}, found keys of {found} in "
                advice = f"   (make the model's with jax.random.key(seed, impl={found!r}))"
                faults.append(Fault(mismatch, text, names, advice))
    return faults


def _dtype_of(impl: str) -> DType | None:
    try:
        return as_dtype(jax.eval_shape(lambda: jax.random.key(0, impl=impl)))
    except ValueError:  # The file is from a JAX that has more implementations.
        return None


def key_length_hint(meta: TensorMeta, found: PartialShape) -> str:
    """Words for a shape that may hold other keys, in a file that does not say what it holds."""
    impl = impl_of(meta)
    if impl is None or not found:
        return ""
    length = known_dtype(meta).itemsize // 4
    if found[-1] == length:
        return ""
    return f"   (a PRNG key of {impl} is {length} uint32; these may be keys of another impl)"

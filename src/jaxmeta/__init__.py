"""Describe a JAX program's tensors once; allocate, check, budget and compare them from that."""

from ._build.constructors import full, ones, zeros
from ._build.refill import refill
from ._meta.dtypes import as_dtype, convert_dtype
from ._meta.errors import MetaError, MismatchError, ReadError
from ._meta.quant import QuantParams
from ._meta.symbolic import abstract
from ._meta.tensor import TensorMeta
from ._meta.tree import TreeMeta, describe
from ._read.functions import eval_meta

__all__ = [
    "MetaError",
    "MismatchError",
    "QuantParams",
    "ReadError",
    "TensorMeta",
    "TreeMeta",
    "abstract",
    "as_dtype",
    "convert_dtype",
    "describe",
    "eval_meta",
    "full",
    "ones",
    "refill",
    "zeros",
]

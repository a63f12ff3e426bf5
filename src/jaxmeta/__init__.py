"""Describe a JAX program's tensors once; allocate, check, budget and compare them from that."""

from ._build.constructors import full, ones, zeros
from ._build.data import from_data, to_bytes
from ._build.quantization import calibrate, dequantize, fake_quant, quantize
from ._build.refill import refill
from ._build.storage import relayout
from ._check.checks import check, checked
from ._check.comparison import diff
from ._check.report import Diff, Mismatch
from ._meta.dtypes import as_dtype, convert_dtype
from ._meta.errors import MetaError, MismatchError, ReadError
from ._meta.graph import GraphMeta, OperationMeta
from ._meta.quant import QuantParams
from ._meta.symbolic import abstract
from ._meta.tensor import TensorMeta
from ._meta.tree import TreeMeta, describe
from ._read.formats import read, read_graph
from ._read.functions import eval_meta
from ._read.jaxprs import trace
from ._read.json_reader import from_json
from ._show.json_writer import to_json
from ._show.summary import summary

__all__ = [
    "Diff",
    "GraphMeta",
    "MetaError",
    "Mismatch",
    "MismatchError",
    "OperationMeta",
    "QuantParams",
    "ReadError",
    "TensorMeta",
    "TreeMeta",
    "abstract",
    "as_dtype",
    "calibrate",
    "check",
    "checked",
    "convert_dtype",
    "dequantize",
    "describe",
    "diff",
    "eval_meta",
    "fake_quant",
    "from_data",
    "from_json",
    "full",
    "ones",
    "quantize",
    "read",
    "read_graph",
    "refill",
    "relayout",
    "summary",
    "to_bytes",
    "to_json",
    "trace",
    "zeros",
]

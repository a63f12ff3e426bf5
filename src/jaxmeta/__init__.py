"""Describe a JAX program's tensors once; allocate, check, budget and compare them from that."""

from ._build.conversions import quantize, relayout
from ._build.data.collating.collate import collate
from ._build.data.from_data import from_data
from ._build.data.to_bytes import to_bytes
from ._build.fill.constructors import full, ones, zeros
from ._build.fill.refill import refill
from ._build.sample.sampling import sample
from ._check.checks import check
from ._check.decorator import checked
from ._check.report import Diff, Mismatch
from ._files.formats.json.reader import from_json
from ._files.formats.json.writer import to_json
from ._files.reading import read, read_graph
from ._meta.describing import describe
from ._meta.dtypes import as_dtype, convert_dtype
from ._meta.errors import MetaError, MismatchError, ReadError
from ._meta.graph import GraphMeta, OperationMeta
from ._meta.quant import QuantParams
from ._meta.sharding.shardings import shardings
from ._meta.symbolic import abstract
from ._meta.tensor import TensorMeta
from ._meta.tree import TreeMeta
from ._port.diffing import diff
from ._port.drafting.draft import draft_rules
from ._port.loading import load
from ._port.rules.rule import Rule
from ._port.saving.save import save
from ._quant.calibration import calibrate
from ._quant.container import Quantized
from ._quant.quantization import dequantize, fake_quant
from ._show.summary import summary
from ._trace.functions import eval_meta
from ._trace.jaxprs import trace
from ._trace.memory.report import StepMemory
from ._trace.memory.step_memory import step_memory
from ._trace.proving.compare import compare
from ._trace.proving.record import record

__version__ = "0.2.0"

__all__ = [
    "Diff",
    "GraphMeta",
    "MetaError",
    "Mismatch",
    "MismatchError",
    "OperationMeta",
    "QuantParams",
    "Quantized",
    "ReadError",
    "Rule",
    "StepMemory",
    "TensorMeta",
    "TreeMeta",
    "abstract",
    "as_dtype",
    "calibrate",
    "check",
    "checked",
    "collate",
    "compare",
    "convert_dtype",
    "dequantize",
    "describe",
    "diff",
    "draft_rules",
    "eval_meta",
    "fake_quant",
    "from_data",
    "from_json",
    "full",
    "load",
    "ones",
    "quantize",
    "read",
    "read_graph",
    "record",
    "refill",
    "relayout",
    "sample",
    "save",
    "shardings",
    "step_memory",
    "summary",
    "to_bytes",
    "to_json",
    "trace",
    "zeros",
]

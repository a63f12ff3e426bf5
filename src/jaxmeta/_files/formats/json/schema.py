"""What the writer and the reader agree on."""

from collections.abc import Mapping
from types import NoneType
from typing import NamedTuple

FORMAT = "jaxmeta"
# A document is written with the oldest version that can hold it.
VERSIONS = (1, 2)
MAX_LENGTH = 2**28
MAX_NESTING = 100


class ObjectSchema(NamedTuple):
    """The fields of one kind of JSON object, each with the Python types that it may parse to."""

    required: Mapping[str, tuple[type, ...]]
    optional: Mapping[str, tuple[type, ...]]


SCHEMAS = {
    "document": ObjectSchema(
        required={"format": (str,), "version": (int,), "value": (dict,)},
        optional={},
    ),
    "tensor": ObjectSchema(
        required={"shape": (list, NoneType), "dtype": (str, NoneType)},
        optional={
            "name": (str,),
            "sharding": (dict,),
            "layout": (str,),
            "quant": (dict,),
            "bounds": (list,),
            "weak_type": (bool,),
            "const": (bool,),
        },
    ),
    "sharding": ObjectSchema(
        required={
            "axis_names": (list,),
            "axis_sizes": (list,),
            "axis_types": (list,),
            "spec": (list,),
        },
        optional={"memory_kind": (str,)},
    ),
    "quant": ObjectSchema(
        required={"scale": (dict,)},
        optional={
            "zero_point": (dict,),
            "bits": (int,),
            "narrow": (bool,),
            "rounding": (str,),
            "axis": (int, list),
            "block_size": (int, list),
        },
    ),
    "array": ObjectSchema(
        required={"shape": (list,), "dtype": (str,), "values": (list,)},
        optional={},
    ),
    "operation": ObjectSchema(
        required={
            "name": (str,),
            "type": (str,),
            "order": (int,),
            "inputs": (list,),
            "outputs": (list,),
            "subgraphs": (list,),
        },
        optional={"flops": (int, str, NoneType)},
    ),
    "graph": ObjectSchema(
        required={
            "name": (str, NoneType),
            "operations": (list,),
            "inputs": (dict,),
            "outputs": (dict,),
            "constants": (dict,),
        },
        optional={},
    ),
}

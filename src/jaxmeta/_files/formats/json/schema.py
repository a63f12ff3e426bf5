"""What the writer and the reader agree on."""

from types import NoneType

FORMAT = "jaxmeta"
# A document has the oldest version that can hold it.
VERSIONS = (1, 2)
MAX_LENGTH = 2**28
MAX_NESTING = 100

Types = tuple[type, ...]

# For each object: its required fields, and its optional ones.
SCHEMAS: dict[str, tuple[dict[str, Types], dict[str, Types]]] = {
    "document": ({"format": (str,), "version": (int,), "value": (dict,)}, {}),
    "tensor": (
        {"shape": (list, NoneType), "dtype": (str, NoneType)},
        {"name": (str,), "sharding": (dict,), "layout": (str,), "quant": (dict,), "bounds": (list,)}
        | dict.fromkeys(("weak_type", "const"), (bool,)),
    ),
    "sharding": (
        dict.fromkeys(("axis_names", "axis_sizes", "axis_types", "spec"), (list,)),
        {"memory_kind": (str,)},
    ),
    "quant": (
        {"scale": (dict,)},
        {"zero_point": (dict,), "bits": (int,), "narrow": (bool,), "rounding": (str,)}
        | dict.fromkeys(("axis", "block_size"), (int, list)),
    ),
    "array": ({"shape": (list,), "dtype": (str,), "values": (list,)}, {}),
    "operation": (
        {"name": (str,), "type": (str,), "order": (int,)}
        | dict.fromkeys(("inputs", "outputs", "subgraphs"), (list,)),
        {"flops": (int, str, NoneType)},
    ),
    "graph": (
        {"name": (str, NoneType), "operations": (list,)}
        | dict.fromkeys(("inputs", "outputs", "constants"), (dict,)),
        {},
    ),
}

"""A `.json` file, which is jaxmeta's own or an index of shards."""

from ...._meta.errors import ReadError
from ...._meta.graph import GraphMeta
from ...._meta.tensor import TensorMeta
from ...._meta.tree import TreeMeta, as_tree
from ...file import File
from ...shards import ShardIndex, parse_index
from ...source import Source
from .parsing import parse_json
from .reader import from_document


def read_file(file: File) -> Source | ShardIndex:
    document = parse_json(file.read_range(0, file.size))
    if isinstance(document, dict) and "weight_map" in document:
        return parse_index(document)
    value = from_document(document)
    if not isinstance(value, TensorMeta | TreeMeta | GraphMeta):
        raise ReadError(f"it holds a lone {type(value).__name__}, which from_json reads")
    return Source.described(value if isinstance(value, GraphMeta) else as_tree(value))

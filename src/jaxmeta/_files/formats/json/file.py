"""A `.json` file, which is jaxmeta's own or an index of shards."""

from pathlib import Path

from ...._meta.errors import ReadError
from ...._meta.graph import GraphMeta
from ...._meta.tensor import TensorMeta
from ...._meta.tree import TreeMeta, as_tree
from ...shards import weight_map_of
from ...source import ReadOptions, Source
from .parsing import parse_file
from .reader import from_document


def read_file(file: Path, _: ReadOptions) -> Source:
    document = parse_file(file)
    if isinstance(document, dict) and "weight_map" in document:
        return Source([], weight_map=weight_map_of(document))
    value = from_document(document)
    if not isinstance(value, TensorMeta | TreeMeta | GraphMeta):
        raise ReadError(f"it holds a lone {type(value).__name__}, which from_json reads")
    return Source.described(value if isinstance(value, GraphMeta) else as_tree(value))

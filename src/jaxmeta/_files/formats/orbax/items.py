"""One item: a tree whose arrays are in TensorStore or, in older layouts, in an aggregate file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from ...._meta.dtypes import as_dtype
from ...._meta.errors import ReadError, import_extra
from ...._meta.paths import join
from ...._meta.placement import spec_of
from ...._meta.spellings import stored_box_key
from ...._meta.tensor import TensorMeta
from ...errors import reading
from ...file import require_file
from ...source import StoredTensor
from ..json.parsing import parse_json
from ..json.schema import MAX_LENGTH, MAX_NESTING
from ..leaves import InMemory
from .arrays import Arrays, damage

TREE_FILE, _AGGREGATE = "_METADATA", "checkpoint"
_PLACEHOLDER = "PLACEHOLDER://"
# The first byte of a map or a list in msgpack. TensorFlow has a text file of the same name.
_CONTAINERS = {*range(0x80, 0xA0), *range(0xDC, 0xE0)}
_PYTHON_TYPES = {"int64": int, "float64": float, "complex128": complex}
_ABSENT = object()


class Item(NamedTuple):
    stored: list[StoredTensor]
    tree: Any


def is_item(folder: Any) -> bool:
    return (folder / TREE_FILE).exists() or _has_aggregate(folder)


def read_record(file: Any) -> dict[str, Any]:
    with reading(file):
        if isinstance(file, Path):
            require_file(file, MAX_LENGTH)
        try:
            fields = parse_json(file.read_bytes())
        except ReadError as error:
            raise ReadError(f"it is damaged: {error}") from None
    return fields if isinstance(fields, dict) else {}


def read_item(folder: Any) -> Item:
    record = read_record(folder / TREE_FILE) if (folder / TREE_FILE).exists() else None
    orbax = import_extra("orbax.checkpoint", "orbax")
    place = import_extra("etils.epath", "orbax").Path(folder.resolve())
    with damage(f"Orbax cannot read {folder.name}"):
        arrays, aggregate = Arrays(place, record or {}), _ABSENT
        if _has_aggregate(folder):
            aggregate = orbax.aggregate_handlers.MsgpackHandler().deserialize(place / _AGGREGATE)
        tree = aggregate
        if record is not None:
            # Left to its default, this option makes Orbax start a JAX backend.
            handler = orbax.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
            tree = handler.metadata(place).tree
        converter = _Converter(arrays)
        described, entries = converter.convert(tree, aggregate, "", "", 0), converter.entries
        arrays.require_whole()
    return Item(entries, described)


def _has_aggregate(folder: Any) -> bool:
    file = folder / _AGGREGATE
    if not file.exists() or file.is_dir():
        return False
    with file.open("rb") as stream:
        return not _CONTAINERS.isdisjoint(stream.read(1))


class _Converter:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.entries: list[StoredTensor] = []

    def convert(self, node: Any, aggregate: Any, name: str, path: str, depth: int) -> Any:
        """The tree of metas for a node. `aggregate` is what that file has in the same place."""
        if depth > MAX_NESTING:
            raise ReadError(f"it nests over {MAX_NESTING} deep")

        def child(key: Any, *, is_named: bool = True) -> Any:
            below = join(path, str(key)) if is_named else path
            held = _child_of(aggregate, key)
            return self.convert(node[key], held, join(name, str(key)), below, depth + 1)

        if isinstance(node, dict):
            if depth and (box_key := stored_box_key(node)):
                return child(box_key, is_named=False)
            return {key: child(key) for key in node}
        if isinstance(node, list | tuple):
            return [child(index) for index in range(len(node))]
        if type(node).__name__ == "Metadata":
            if aggregate is _ABSENT:
                raise ReadError(f"it has lost the file {_AGGREGATE!r}, which held {name}")
            node = aggregate
        if node is None:
            return None
        meta, data, is_number = self._leaf(node, name)
        self.entries.append(StoredTensor(path, meta, data))
        if is_number and (kind := _PYTHON_TYPES.get(str(meta.dtype))):
            return TensorMeta((), as_dtype(kind), name=name, weak_type=True)
        return meta

    def _leaf(self, node: Any, name: str) -> tuple[TensorMeta, Any, bool]:
        """Its meta, its data, and whether it was a Python number."""
        kind = type(node).__name__
        if isinstance(node, str) and node.startswith(_PLACEHOLDER):
            data = self.arrays.named(node.removeprefix(_PLACEHOLDER))
            return (
                TensorMeta(data.store.shape, data.store.dtype.numpy_dtype, name=name),
                data,
                False,
            )
        if isinstance(node, str) or kind == "StringMetadata":
            return TensorMeta((), "string", name=name), None, False
        if isinstance(node, np.ndarray | np.generic | int | float | complex):
            values = np.asarray(node)
            meta = TensorMeta(values.shape, values.dtype, name=name)
            return meta, InMemory(values), not hasattr(node, "dtype")
        if not hasattr(node, "shape"):
            return TensorMeta(None, None, name=name), None, False
        meta = TensorMeta(node.shape, node.dtype, name=name, sharding=_sharding(node.sharding))
        return meta, self.arrays.named(node.name), kind == "ScalarMetadata"


def _child_of(aggregate: Any, key: Any) -> Any:
    if isinstance(aggregate, list | tuple):
        aggregate = {str(index): child for index, child in enumerate(aggregate)}
    if not isinstance(aggregate, dict):
        return _ABSENT
    return aggregate.get(key, aggregate.get(str(key), _ABSENT))


def _sharding(stored: Any) -> NamedSharding | None:
    if not hasattr(stored, "partition_spec"):
        return None
    mesh = AbstractMesh(tuple(map(int, stored.shape)), tuple(stored.axis_names), stored.axis_types)
    splits = [
        (axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in stored.partition_spec
    ]
    return NamedSharding(mesh, spec_of(splits))

"""One item: a saved tree, whose arrays are in TensorStore.

Its `_METADATA` file describes the tree. Older releases of Orbax wrote an *aggregate* file, beside
that or in its place: the tree as msgpack, with its small values in it and a placeholder for each
array that is in TensorStore.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from ...._meta.arrays import is_number
from ...._meta.dtypes import as_dtype
from ...._meta.errors import ReadError, import_extra
from ...._meta.paths import join
from ...._meta.placement import spec_of
from ...._meta.spellings import stored_box_key
from ...._meta.tensor import TensorMeta
from ...errors import reading
from ...file import require_content
from ...source import StoredTensor, TensorData
from ..json.parsing import parse_json
from ..json.schema import MAX_LENGTH, MAX_NESTING
from ..preloaded import PreloadedTensor
from .arrays import ItemStore, reporting_damage
from .outline import AGGREGATE_FILE, TREE_FILE
from .paths import StorePath, file_at

if TYPE_CHECKING:
    from orbax.checkpoint.metadata import ArrayMetadata, NamedShardingMetadata

# Every process writes such a file, and Orbax sees to it that they agree.
_ARRAYS_FOLDER, _ARRAYS_FILE = "array_metadatas", "process_0"
_PLACEHOLDER = "PLACEHOLDER://"
# The bytes that start a map or a list in msgpack.
_MSGPACK_CONTAINERS = {*range(0x80, 0xA0), *range(0xDC, 0xE0)}
# The Python numbers, by the dtypes in which Orbax stores them.
_PYTHON_TYPES = {"int64": int, "float64": float, "complex128": complex}


class OrbaxItem(NamedTuple):
    """`tree` has the saved tree's dicts and lists, with a meta for each leaf."""

    tensors: list[StoredTensor]
    tree: object


def is_item(folder: StorePath) -> bool:
    return (folder / TREE_FILE).exists() or _has_aggregate(folder)


def read_record(file: StorePath) -> Mapping[str, object]:
    """The fields of one of Orbax's JSON files."""
    with reading(file):
        content = file_at(file)
        require_content(content, MAX_LENGTH)
        text = content.read_range(0, content.size)
        try:
            fields = parse_json(text)
        except ReadError as error:
            raise ReadError(f"it is damaged: {error}") from None
    return fields if isinstance(fields, dict) else {}


def read_item(folder: StorePath) -> OrbaxItem:
    has_tree_file = (folder / TREE_FILE).exists()
    record = read_record(folder / TREE_FILE) if has_tree_file else {}
    orbax = import_extra("orbax.checkpoint", "orbax")
    with reporting_damage(f"Orbax cannot read {folder.name}"):
        store = ItemStore(folder, record)
        absolute = import_extra("etils.epath", "orbax").Path(store.local_folder)
        aggregate = None
        if _has_aggregate(folder):
            handler = orbax.aggregate_handlers.MsgpackHandler()
            aggregate = _AggregateNode(handler.deserialize(absolute / AGGREGATE_FILE))
        if aggregate is not None and not has_tree_file:
            root = aggregate.value
        else:
            # Left to its default, this option makes Orbax start a JAX backend.
            handler = orbax.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
            root = handler.metadata(absolute).tree
        describer = _ItemDescriber(orbax.metadata, store, _key_impls(folder))
        tree = describer.describe(root, aggregate, _ItemPosition(name="", path="", depth=0))
        store.require_whole()
    return OrbaxItem(describer.tensors, tree)


def _key_impls(folder: StorePath) -> dict[str, str]:
    """The implementation of each array of PRNG keys, by its name. Orbax's metadata omits it."""
    file = folder / _ARRAYS_FOLDER / _ARRAYS_FILE
    entries = read_record(file).get("array_metadatas") if file.exists() else None
    impls = {}
    for entry in entries if isinstance(entries, list) else ():
        match entry:
            case {
                "array_metadata": {
                    "param_name": str(name),
                    "ext_metadata": {"random_key_impl": str(impl)},
                }
            }:
                impls[name] = impl
    return impls


def _has_aggregate(folder: StorePath) -> bool:
    file = folder / AGGREGATE_FILE
    if not file.exists() or file.is_dir():
        return False
    # TensorFlow writes a text file of the same name.
    return not _MSGPACK_CONTAINERS.isdisjoint(file_at(file).read_range(0, 1))


class _AggregateNode(NamedTuple):
    """A node of the aggregate file. Its value may be a saved `None`, which is not a lost node."""

    value: object

    def child(self, key: object) -> "_AggregateNode | None":
        # A list in the tree may be a dict here, with "0" for the index 0.
        if isinstance(self.value, dict):
            for spelling in (key, str(key)):
                if spelling in self.value:
                    return _AggregateNode(self.value[spelling])
        elif isinstance(self.value, list | tuple):
            for index, child in enumerate(self.value):
                if str(index) == str(key):
                    return _AggregateNode(child)
        return None


class _ItemPosition(NamedTuple):
    """A node's place in an item. `name` has all its keys, and `path` is the one `read` gives."""

    name: str
    path: str
    depth: int

    def child(self, key: object) -> "_ItemPosition":
        return _ItemPosition(join(self.name, str(key)), join(self.path, str(key)), self.depth + 1)


class _ItemDescriber:
    """Turns Orbax's tree of metadata into a tree of metas, and collects the item's tensors."""

    def __init__(
        self, metadata: ModuleType, store: ItemStore, key_impls: Mapping[str, str]
    ) -> None:
        self.tensors: list[StoredTensor] = []
        self._metadata = metadata
        self._store = store
        self._key_impls = key_impls

    def describe(
        self, node: object, aggregate: _AggregateNode | None, position: _ItemPosition
    ) -> object:
        """The metas of a node. `aggregate` is what that file has in the same place, if anything."""
        if position.depth > MAX_NESTING:
            raise ReadError(f"it nests over {MAX_NESTING} deep")

        def describe_child(key: object, child: object, below: _ItemPosition) -> object:
            in_aggregate = None if aggregate is None else aggregate.child(key)
            return self.describe(child, in_aggregate, below)

        if isinstance(node, dict):
            box_key = stored_box_key(node)
            if box_key is not None and position.depth > 0:
                inside = position.child(box_key)._replace(path=position.path)
                return describe_child(box_key, node[box_key], inside)
            by_key = {}
            for key, child in node.items():
                by_key[key] = describe_child(key, child, position.child(key))
            return by_key
        if isinstance(node, list | tuple):
            in_order = []
            for index, child in enumerate(node):
                in_order.append(describe_child(index, child, position.child(index)))
            return in_order

        # Orbax uses the base class itself for a value that is in the aggregate file.
        if type(node) is self._metadata.Metadata:
            if aggregate is None:
                raise ReadError(
                    f"it has lost the file {AGGREGATE_FILE!r}, which held {position.name}"
                )
            node = aggregate.value
        if node is None:
            return None
        return self._describe_leaf(node, position)

    def _describe_leaf(self, leaf: object, position: _ItemPosition) -> TensorMeta:
        meta, data = self._meta_and_data(leaf, position.name)
        key_impl = None
        if isinstance(leaf, self._metadata.ArrayMetadata):
            key_impl = self._key_impls.get(leaf.name)
        self.tensors.append(StoredTensor(position.path, meta, data, key_impl=key_impl))
        # `read` shows a Python number as JAX would take it, such as a weak int32. It is stored
        # with all its digits, as int64.
        python_type = _PYTHON_TYPES.get(str(meta.dtype))
        if python_type is not None and self._is_python_number(leaf):
            return TensorMeta((), as_dtype(python_type), name=position.name, weak_type=True)
        return meta

    def _is_python_number(self, leaf: object) -> bool:
        return is_number(leaf) or isinstance(leaf, self._metadata.ScalarMetadata)

    def _meta_and_data(self, leaf: object, name: str) -> tuple[TensorMeta, TensorData | None]:
        if isinstance(leaf, self._metadata.ArrayMetadata):
            return self._array_meta(leaf, name), self._store.array(leaf.name)
        if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER):
            array = self._store.array(leaf.removeprefix(_PLACEHOLDER))
            return TensorMeta(array.store.shape, array.store.dtype.numpy_dtype, name=name), array
        if isinstance(leaf, str | self._metadata.StringMetadata):
            return TensorMeta((), "string", name=name), None
        if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
            values = np.asarray(leaf)
            return TensorMeta(values.shape, values.dtype, name=name), PreloadedTensor(values)
        return TensorMeta(None, None, name=name), None

    def _array_meta(self, array: "ArrayMetadata", name: str) -> TensorMeta:
        sharding = None
        if isinstance(array.sharding, self._metadata.NamedShardingMetadata):
            sharding = _abstract_sharding(array.sharding)
        return TensorMeta(array.shape, array.dtype, name=name, sharding=sharding)


def _abstract_sharding(stored: "NamedShardingMetadata") -> NamedSharding:
    """The sharding without its devices, which this machine may not have."""
    mesh = AbstractMesh(tuple(map(int, stored.shape)), tuple(stored.axis_names), stored.axis_types)
    splits: list[tuple[str, ...]] = []
    for axes in stored.partition_spec:
        if isinstance(axes, str):
            splits.append((axes,))
        else:
            splits.append(tuple(axes or ()))
    return NamedSharding(mesh, spec_of(splits))

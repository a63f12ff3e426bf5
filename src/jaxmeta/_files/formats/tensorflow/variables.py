"""The variables in a SavedModel's checkpoint."""

import functools
import re
import threading
from pathlib import Path

from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...errors import reading
from ...file import LocalFile, require_file
from ...source import StoredTensor
from ..protos.values import LibraryDecodedTensor, is_loadable
from .constants import plain_array
from .nodes import meta_from

INDEX = Path("variables", "variables.index")
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_BOOKKEEPING = ("_CHECKPOINTABLE_OBJECT_GRAPH", ".ATTRIBUTES/OBJECT_CONFIG_JSON")
_SHARD = re.compile(r"variables\.data-\d{5}-of-(\d{5})")


def variables_in(folder: Path) -> list[StoredTensor]:
    index = (folder / INDEX).absolute()
    variables = []
    total_bytes = 0
    with reading(index):
        require_file(index)
        checkpoint = _VariablesReader(index)
        for key in sorted(checkpoint.shapes):
            if key.endswith(_BOOKKEEPING):
                continue
            name = key.removesuffix(_VALUE_SUFFIX)
            meta = meta_from(checkpoint.shapes[key], checkpoint.dtypes[key], name)
            data = None
            if is_loadable(meta):
                data = LibraryDecodedTensor(index, meta, functools.partial(checkpoint.values, key))
                total_bytes += meta.nbytes
            variables.append(StoredTensor(name, meta, data))
    _require_shards(index.parent, total_bytes)
    return variables


class _VariablesReader:
    """TensorFlow's reader, which checks each tensor's checksum, and serves one thread at a time."""

    def __init__(self, index: Path) -> None:
        import tensorflow as tf

        self._errors = (tf.errors.OpError, RuntimeError, ValueError, IndexError)
        self._index = LocalFile(index)
        self._lock = threading.Lock()
        try:
            self._reader = tf.train.load_checkpoint(str(index.with_suffix("")))
            self.shapes = self._reader.get_variable_to_shape_map()
            self.dtypes = self._reader.get_variable_to_dtype_map()
        except self._errors as error:
            raise ReadError(f"TensorFlow cannot open it: {error}") from None

    def values(self, key: str) -> HostArray:
        # The index is opened only for the check, on closing, that it has not changed.
        with self._lock, self._index.open():
            try:
                return plain_array(self._reader.get_tensor(key))
            except self._errors as error:
                raise ReadError(f"TensorFlow cannot read {key}: {error}") from None


def _require_shards(folder: Path, least_bytes: int) -> None:
    """Refuses a folder with no whole set of files such as `variables.data-00000-of-00002`."""
    counts = set()
    for file in folder.glob("variables.data-*"):
        parts = _SHARD.fullmatch(file.name)
        if parts:
            counts.add(int(parts[1]))
    # A save over an older one may leave that one's shards behind, so any whole set will do.
    faults = []
    for count in sorted(counts or {1}):
        fault = _fault_in_shards(folder, count, least_bytes)
        if fault is None:
            return
        faults.append(fault)
    raise ReadError(faults[0])


def _fault_in_shards(folder: Path, count: int, least_bytes: int) -> str | None:
    stored_bytes = 0
    for number in range(count):
        shard = folder / f"variables.data-{number:05}-of-{count:05}"
        if not shard.is_file():
            return f"its variables' file {shard.name} is missing"
        stored_bytes += shard.stat().st_size
    if stored_bytes < least_bytes:
        return f"its variables are truncated, to {stored_bytes:,} bytes of {least_bytes:,}"
    return None

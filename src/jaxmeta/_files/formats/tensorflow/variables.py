"""The variables in a SavedModel's checkpoint."""

import functools
import re
import threading
from pathlib import Path
from typing import Any

from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...errors import reading
from ...file import LocalFile, require_file
from ...source import StoredTensor
from ..protos.values import Decoded, is_loadable
from .constants import plain_array
from .nodes import meta_from

INDEX = Path("variables", "variables.index")
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_BOOKKEEPING = ("_CHECKPOINTABLE_OBJECT_GRAPH", ".ATTRIBUTES/OBJECT_CONFIG_JSON")
_SHARD = re.compile(r"variables\.data-\d{5}-of-(\d{5})")


def variables_in(tf: Any, folder: Path) -> list[StoredTensor]:
    index = (folder / INDEX).absolute()
    with reading(index):
        require_file(index)
        checkpoint = _Checkpoint(tf, index)
        entries = []
        for key, (shape, dtype) in sorted(checkpoint.types.items()):
            if not key.endswith(_BOOKKEEPING):
                name = key.removesuffix(_VALUE_SUFFIX)
                meta = meta_from(tf, shape, dtype, name)
                data = Decoded(index, meta, functools.partial(checkpoint.values, key))
                entries.append(StoredTensor(name, meta, data if is_loadable(meta) else None))
    _require_shards(index.parent, sum(entry.meta.nbytes for entry in entries if entry.data))
    return entries


class _Checkpoint:
    """TensorFlow's reader, which checks each tensor's checksum, and serves one thread at a time."""

    def __init__(self, tf: Any, index: Path) -> None:
        self._errors = (tf.errors.OpError, RuntimeError, ValueError, IndexError)
        self._index, self._lock = LocalFile(index), threading.Lock()
        try:
            self._reader = tf.train.load_checkpoint(str(index.with_suffix("")))
            shapes = self._reader.get_variable_to_shape_map()
            dtypes = self._reader.get_variable_to_dtype_map()
        except self._errors as error:
            raise ReadError(f"TensorFlow cannot open it: {error}") from None
        self.types = {key: (shape, dtypes[key]) for key, shape in shapes.items()}

    def values(self, key: str) -> HostArray:
        with self._lock, self._index.open():
            try:
                return plain_array(self._reader.get_tensor(key))
            except self._errors as error:
                raise ReadError(f"TensorFlow cannot read {key}: {error}") from None


def _require_shards(folder: Path, least_bytes: int) -> None:
    names = filter(None, (_SHARD.fullmatch(x.name) for x in folder.glob("variables.data-*")))
    counts = {int(name[1]) for name in names} or {1}
    # A save over an older one may leave that one's shards behind, so any whole set will do.
    faults = []
    for count in sorted(counts):
        shards = [folder / f"variables.data-{at:05}-of-{count:05}" for at in range(count)]
        if absent := [shard.name for shard in shards if not shard.is_file()]:
            faults.append(f"its variables' file {absent[0]} is missing")
        elif (held := sum(shard.stat().st_size for shard in shards)) < least_bytes:
            faults.append(f"its variables are truncated, to {held:,} bytes of {least_bytes:,}")
        else:
            return
    raise ReadError(faults[0])

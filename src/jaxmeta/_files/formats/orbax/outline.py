"""An item's outline: its records and its arrays' descriptions, without their values.

Orbax opens only local paths and `gs://`. So it is shown an outline of an item that is in a store.
"""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from ...._meta.errors import ReadError
from .paths import PathInStore

if TYPE_CHECKING:
    from tensorstore import KvStore

TREE_FILE = "_METADATA"
AGGREGATE_FILE = "checkpoint"
_SHARDING_FILE = "_sharding"
_ZARR_FILES = (".zarray", "zarr.json")


def write_outline(
    item: PathInStore, record: Mapping[str, object], arrays: "KvStore", target: Path
) -> None:
    """`record` is the item's `_METADATA`, and `arrays` has its arrays' files by their paths."""
    if record:
        # In the outline, each array has a folder of its own.
        (target / TREE_FILE).write_text(json.dumps({**record, "use_ocdbt": False}))
    for name in (AGGREGATE_FILE, _SHARDING_FILE):
        if (item / name).exists() and not (item / name).is_dir():
            file = (item / name).file()
            (target / name).write_bytes(file.read_range(0, file.size))
    # All the reads start before any is awaited, so that they run together.
    reads = {}
    for key in map(bytes.decode, arrays.list().result()):
        if PurePosixPath(key).name in _ZARR_FILES:
            reads[key] = arrays.read(key)
    for key, read in reads.items():
        if PureWindowsPath(key).anchor or ".." in PureWindowsPath(key).parts:
            raise ReadError(f"the array {key!r} is outside its folder")
        (target / key).parent.mkdir(parents=True, exist_ok=True)
        (target / key).write_bytes(read.result().value)

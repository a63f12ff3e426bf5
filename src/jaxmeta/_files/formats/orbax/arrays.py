"""An item's arrays, through TensorStore, which Orbax keeps them in.

Each array is a zarr array of compressed chunks. Those are either files in a folder for each array,
or values in one OCDBT database: a tree of keys that points into a few large data files.
"""

import contextlib
import functools
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...._meta.errors import MetaError, ReadError, import_extra
from ...._meta.host import HostArray
from ...._meta.placement import Box
from ...errors import reading
from ...source import SEQUENTIAL, ReadBox
from .outline import write_outline
from .paths import StorePath, file_at

if TYPE_CHECKING:
    from tensorstore import KvStore, TensorStore

OCDBT_MANIFEST = "manifest.ocdbt"
_KEY_CACHE_BYTES = 2**25


@contextlib.contextmanager
def reporting_damage(failure: str) -> Iterator[None]:
    """Turns an error of Orbax or TensorStore into a `ReadError` that starts with `failure`."""
    try:
        yield
    except MetaError:
        raise
    except Exception as error:  # Orbax passes on whatever a damaged file makes its parts raise.
        # TensorStore appends its whole spec and its source lines, in square brackets.
        cause = f"{type(error).__name__}: {error}".partition(" [")[0]
        raise ReadError(f"{failure}, which may be damaged: {cause:.300}") from error


class ItemStore:
    """The arrays of the item in `folder`. `record` is the item's `_METADATA`, if it has one.

    `local_folder` is for Orbax to describe. For an item in a store it is temporary, and holds an
    outline or, where TensorStore cannot reach the store, a whole copy.
    """

    def __init__(self, folder: StorePath, record: Mapping[str, object]) -> None:
        self.folder = folder
        self._tensorstore = import_extra("tensorstore", "orbax")
        self._is_ocdbt = (folder / OCDBT_MANIFEST).exists()
        self._driver = "zarr3" if record.get("use_zarr3") else "zarr"
        # Without this option, zarr 3 stores no chunk that is all zeros. A lost chunk then cannot
        # be told from such a one.
        stores_zeros = bool(record.get("store_array_data_equal_to_fill_value"))
        self._has_every_chunk = stores_zeros or self._driver == "zarr"
        self._arrays: list[ZarrArray] = []
        if isinstance(folder, Path):
            self.local_folder, spec = folder.resolve(), None
        else:
            self.local_folder, spec = Path(tempfile.mkdtemp("-jaxmeta")), folder.kvstore_spec()
            weakref.finalize(self, shutil.rmtree, self.local_folder, ignore_errors=True)
            if spec is None:
                folder.download(self.local_folder)
        self._root = spec or {"driver": "file", "path": f"{self.local_folder}/"}
        if spec is not None and not isinstance(folder, Path):
            write_outline(folder, record, self._kvstore, self.local_folder)

    def array(self, name: str) -> "ZarrArray":
        """The array of that name, which `require_whole` will then check."""
        if ".." in name.split("/"):
            raise ReadError(f"the array {name!r} is outside its folder")
        array = ZarrArray(self, name)
        self._arrays.append(array)
        return array

    def open(self, name: str) -> "TensorStore":
        spec = {"driver": self._driver, "fill_missing_data_reads": not self._has_every_chunk}
        return self._tensorstore.open(spec, kvstore=self._kvstore / f"{name}/", read=True).result()

    def require_whole(self) -> None:
        """Refuses an item that has lost some of its arrays' data. It reads none of that data."""
        if self._is_ocdbt:
            self._require_data_files()
        elif self._has_every_chunk:
            self._require_chunks()

    def _require_data_files(self) -> None:
        for name, least_size in self._least_file_sizes().items():
            file = self.folder / name
            if not file.exists() or file_at(file).size < least_size:
                raise ReadError(f"{self.folder.name} is damaged: {name} is lost or cut short")

    def _require_chunks(self) -> None:
        # All the queries start before any is awaited, so that they run together.
        queries = []
        for array in self._arrays:
            queries.append(array.store.storage_statistics(query_fully_stored=True))
        for array, query in zip(self._arrays, queries, strict=True):
            if not query.result().fully_stored:
                raise ReadError(f"{self.folder.name} is damaged: a part of {array.name} is lost")

    @functools.cached_property
    def _kvstore(self) -> "KvStore":
        spec: object = self._root
        if self._is_ocdbt:
            spec = {"driver": "ocdbt", "base": self._root, "cache_pool": "cache_pool#keys"}
        # Without a cache, each array would read the tree of keys again.
        cache = {"cache_pool#keys": {"total_bytes_limit": _KEY_CACHE_BYTES}}
        context = self._tensorstore.Context(cache)
        return self._tensorstore.KvStore.open(spec, context=context).result()

    def _least_file_sizes(self) -> dict[str, int]:
        """How far into each of OCDBT's data files the newest tree of keys points."""
        base = self._tensorstore.KvStore.open(self._root).result()
        dump = self._tensorstore.ocdbt.dump
        versions = dump(base).result()["versions"]
        if not versions:
            return {}
        sizes: dict[str, int] = {}
        pending = [versions[-1]["root"].get("location")]
        while pending:
            location = pending.pop()
            if not location:
                continue
            # An entry points to a node below, or to a value in a data file, or holds a small value.
            for entry in dump(base, location).result()["entries"]:
                pending.append(entry.get("location"))
                if "indirect_value" in entry:
                    _, folder, name, offset, length = entry["indirect_value"].split(":")
                    file = folder + name
                    sizes[file] = max(sizes.get(file, 0), int(offset) + int(length))
        return sizes


class ZarrArray:
    # A chunk is compressed as a whole, so the boxes that lie in one are best read together.
    access = SEQUENTIAL

    def __init__(self, item: ItemStore, name: str) -> None:
        self._item = item
        self.name = name

    @functools.cached_property
    def store(self) -> "TensorStore":
        return self._item.open(self.name)

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        # The chunks of the last read are kept, since the next box often lies in them too.
        kept_box: Box = ()
        kept: HostArray | None = None

        def read(box: Box, out: HostArray) -> None:
            nonlocal kept_box, kept
            if kept is None or not _contains(kept_box, box):
                kept = None  # Its memory is freed before the next chunks take theirs.
                kept_box, kept = self._read_chunks(box)
            slices = []
            for (start, stop), (origin, _) in zip(box, kept_box, strict=True):
                slices.append(slice(start - origin, stop - origin))
            out[...] = kept[tuple(slices)]

        yield read

    def _read_chunks(self, box: Box) -> tuple[Box, HostArray]:
        """The box of the whole chunks that `box` touches, and its values."""
        with reading(self._item.folder), reporting_damage(f"TensorStore cannot read {self.name}"):
            chunk_shape = self.store.chunk_layout.read_chunk.shape or ()
            rounded = []
            for (start, stop), chunk, size in zip(box, chunk_shape, self.store.shape, strict=True):
                first_chunk = start // chunk
                end_chunk = (stop + chunk - 1) // chunk
                rounded.append((first_chunk * chunk, min(end_chunk * chunk, size)))
            slices = tuple(slice(start, stop) for start, stop in rounded)
            return tuple(rounded), self.store[slices].read().result()


def _contains(outer: Box, inner: Box) -> bool:
    for (outer_start, outer_stop), (start, stop) in zip(outer, inner, strict=True):
        if start < outer_start or stop > outer_stop:
            return False
    return True

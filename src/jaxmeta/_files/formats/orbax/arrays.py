"""An item's arrays, through TensorStore, which Orbax keeps them in."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ...._meta.errors import MetaError, ReadError, import_extra
from ...._meta.host import HostArray
from ...._meta.placement import Box
from ...errors import reading
from ...source import SEQUENTIAL, ReadBox


@contextlib.contextmanager
def damage(what: str) -> Iterator[None]:
    try:
        yield
    except MetaError:
        raise
    except Exception as error:  # Orbax passes on whatever a damaged file makes its parts raise.
        cause = f"{type(error).__name__}: {error}".split(" [")[0]
        raise ReadError(f"{what}, which may be damaged: {cause:.300}") from error


class Arrays:
    def __init__(self, folder: Any, record: dict[str, Any]) -> None:
        self.folder, self.library = folder, import_extra("tensorstore", "orbax")
        self._root = (
            f"{folder}/" if "://" in str(folder) else {"driver": "file", "path": f"{folder}/"}
        )
        self._is_ocdbt = (folder / "manifest.ocdbt").exists()
        self._driver = "zarr3" if record.get("use_zarr3") else "zarr"
        # Without that option, zarr 3 leaves out a chunk of zeros, and so cannot tell a lost one.
        self._has_every_chunk = (
            record.get("store_array_data_equal_to_fill_value") or self._driver == "zarr"
        )
        self._named: list[Array] = []

    def named(self, name: str) -> "Array":
        if ".." in name.split("/"):
            raise ReadError(f"the array {name!r} is outside its folder")
        self._named.append(Array(self, name))
        return self._named[-1]

    def open(self, name: str) -> Any:
        spec = {"driver": self._driver, "fill_missing_data_reads": not self._has_every_chunk}
        return self.library.open(spec, kvstore=self._keys / f"{name}/", read=True).result()

    def require_whole(self) -> None:
        """Refuses an item that has lost a file of its arrays' data. None of that is read."""
        if self._is_ocdbt:
            for file, end in self._extents().items():
                if not (self.folder / file).exists() or (self.folder / file).stat().length < end:
                    raise ReadError(f"{self.folder.name} is damaged: {file} is lost or cut short")
        elif self._has_every_chunk:
            asked = [x.store.storage_statistics(query_fully_stored=True) for x in self._named]
            for array, answer in zip(self._named, asked, strict=True):
                if not answer.result().fully_stored:
                    raise ReadError(
                        f"{self.folder.name} is damaged: a part of {array.name} is lost"
                    )

    @functools.cached_property
    def _keys(self) -> Any:
        # Without a cache, each array would read the tree of keys again.
        context = self.library.Context({"cache_pool#keys": {"total_bytes_limit": 2**25}})
        ocdbt = {"driver": "ocdbt", "base": self._root, "cache_pool": "cache_pool#keys"}
        return self.library.KvStore.open(
            ocdbt if self._is_ocdbt else self._root, context=context
        ).result()

    def _extents(self) -> dict[str, int]:
        """How far into each data file the tree of keys points."""
        base, dump = self.library.KvStore.open(self._root).result(), self.library.ocdbt.dump
        waiting = [
            version["root"].get("location") for version in dump(base).result()["versions"][-1:]
        ]
        extents: dict[str, int] = {}
        while waiting:
            location = waiting.pop()
            for entry in dump(base, location).result()["entries"] if location else ():
                waiting.append(entry.get("location"))
                if "indirect_value" in entry:
                    _, folder, file, offset, length = entry["indirect_value"].split(":")
                    end = int(offset) + int(length)
                    extents[folder + file] = max(extents.get(folder + file, 0), end)
        return extents


class Array:
    # A chunk is compressed as a whole, so the parts that lie in one are best read together.
    access = SEQUENTIAL

    def __init__(self, arrays: Arrays, name: str) -> None:
        self._arrays, self.name = arrays, name

    @functools.cached_property
    def store(self) -> Any:
        return self._arrays.open(self.name)

    @contextlib.contextmanager
    def open(self) -> Iterator[ReadBox]:
        last: dict[Box, HostArray] = {}

        def read(box: Box, out: HostArray) -> None:
            with reading(self._arrays.folder), damage(f"TensorStore cannot read {self.name}"):
                held = next((x for x in last if all(map(_holds, x, box))), None)
                if held is None:
                    last.clear()
                    held = self._whole_chunks(box)
                    last[held] = self.store[*(slice(*ends) for ends in held)].read().result()
            within: Any = (slice(a - c, b - c) for (a, b), (c, _) in zip(box, held, strict=True))
            out[...] = last[held][*within, ...]

        yield read

    def _whole_chunks(self, box: Box) -> Box:
        chunk = self.store.chunk_layout.read_chunk.shape or ()
        return tuple(
            (start - start % step, min(stop + -stop % step, size))
            for (start, stop), step, size in zip(box, chunk, self.store.shape, strict=True)
        )


def _holds(outer: tuple[int, int], inner: tuple[int, int]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]

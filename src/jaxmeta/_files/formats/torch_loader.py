"""The calls of PyTorch's `weights_only` loader, which alone unpickles, and their errors."""

import pickle
import re
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ..._meta.errors import MissingExtraError, ReadError, import_extra
from .torch_archive import StorageRecord, mappable_records
from .torch_refusals import why_refused

if TYPE_CHECKING:
    from torch import UntypedStorage

OLDEST = (2, 10)
_FILTERS_LOCK = threading.Lock()


class Unpickled(NamedTuple):
    """What a file holds. Its tensors are mapped from the file if possible, and else in memory.

    `offsets` has each mapped storage's offset in the file, under the storage's address.
    """

    root: object
    offsets: dict[int, int]


def import_torch() -> ModuleType:
    torch = import_extra("torch", "torch")
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release < OLDEST:
        raise MissingExtraError(
            f"this needs PyTorch 2.10 or later, found {torch.__version__}, in which a file can run "
            'code despite weights_only=True; run: pip install "torch>=2.10"'
        )
    return torch


def load_safely(path: Path, *, is_archive: bool) -> Unpickled:
    records = mappable_records(path) if is_archive else None
    torch = import_torch()
    try:
        if records is not None:
            mapped = _load_mapped(torch, path, records)
            if mapped is not None:
                return mapped
        return Unpickled(_load(torch, path, mmap=False, map_location="cpu"), {})
    except ReadError:
        raise
    except pickle.UnpicklingError as error:
        reason = why_refused(torch, path, error, is_archive=is_archive)
        raise ReadError(f"PyTorch's safe loader refuses it: {reason}") from None
    except Exception as error:  # PyTorch passes on whatever a damaged file makes its parts raise.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise ReadError(f"it is truncated, or its header is wrong: {cause:.300}") from error


def _load(
    torch: ModuleType,
    path: Path,
    *,
    mmap: bool,
    map_location: "str | Callable[[UntypedStorage, str], UntypedStorage]",
) -> object:
    try:
        return torch.load(path, map_location=map_location, weights_only=True, mmap=mmap)
    except Warning:
        # The user has made warnings errors, and PyTorch warns of its own deprecations when it
        # rebuilds, say, a quantized tensor. All threads share the filters, so only this rare case
        # touches them, one thread at a time, and only for PyTorch's warnings.
        with _FILTERS_LOCK, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\b")
            return torch.load(path, map_location=map_location, weights_only=True, mmap=mmap)


def _load_mapped(torch: ModuleType, path: Path, records: list[StorageRecord]) -> Unpickled | None:
    """Loads an archive with none of its storages read, or gives `None` if that cannot be done."""
    sizes: dict[int, int] = {}

    def note_size(storage: "UntypedStorage", _device: str) -> "UntypedStorage":
        if storage.nbytes():
            sizes[storage.data_ptr()] = storage.nbytes()
        return storage

    try:
        root = _load(torch, path, mmap=True, map_location=note_size)
    except RuntimeError:
        # Three things raise this: a file system that cannot map files, a tensor that takes no
        # function as `map_location` (one saved from XLA), and damage. Of these only damage makes
        # the next load raise, which spares reading a whole damaged file.
        if _can_map(torch, path):
            _load(torch, path, mmap=True, map_location="cpu")
        return None
    offsets = _offsets_by_address(sizes, records)
    if offsets is None:
        return None
    return Unpickled(root, offsets)


def _can_map(torch: ModuleType, path: Path) -> bool:
    try:
        torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)
    except RuntimeError:
        return False
    return True


def _offsets_by_address(
    sizes: dict[int, int], records: list[StorageRecord]
) -> dict[int, int] | None:
    """Pairs the mapped storages with the records, or gives `None` if they do not pair up.

    One mapping holds the whole file, so every address is the mapping's start plus an offset.
    """
    if len(sizes) != len(records):
        return None
    pairs = list(zip(sorted(sizes), records, strict=True))
    mapping_starts = {address - record.offset for address, record in pairs}
    if len(mapping_starts) > 1:
        return None
    offsets = {}
    for address, record in pairs:
        # When it maps a file, PyTorch lets a storage run on into whatever follows its record.
        if sizes[address] != record.nbytes:
            raise ReadError(
                f"its header is wrong: a storage claims {sizes[address]:,} bytes, "
                f"and has {record.nbytes:,}"
            )
        offsets[address] = record.offset
    return offsets

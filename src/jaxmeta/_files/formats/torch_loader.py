"""The calls of PyTorch's `weights_only` loader, which alone unpickles, and their errors."""

import pickle
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ..._meta.errors import MissingExtraError, ReadError, import_extra
from .torch_archive import StorageRecord, legacy_pickle_as_archive, mappable_records

if TYPE_CHECKING:
    from torch import UntypedStorage

OLDEST = (2, 10)
_MAX_NAMES_SHOWN = 3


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
        reason = _why_refused(torch, path, error, is_archive=is_archive)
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
    with warnings.catch_warnings():
        # They are about PyTorch's own deprecations, or say what the error then says.
        warnings.simplefilter("ignore")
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


def _why_refused(
    torch: ModuleType, path: Path, error: pickle.UnpicklingError, *, is_archive: bool
) -> str:
    # The error's own message tells how to turn the safety off, so it is not passed on. The
    # unpickler's error, which it replaced, has only the cause.
    cause = "it holds more than tensors and plain values"
    if isinstance(error.__context__, pickle.UnpicklingError):
        cause = f"{error.__context__!s:.300}"
    try:
        archive = path if is_archive else legacy_pickle_as_archive(path)
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(archive))
    except Exception:  # As in loading, a damaged pickle may make it raise anything.
        return (
            f"it cannot parse the pickle ({cause}); "
            "the file is damaged, or was saved with a pickle_protocol other than 2"
        )
    if not names:
        return cause
    shown = ", ".join(f"{name:.100}" for name in names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        shown += f" and {len(names) - _MAX_NAMES_SHOWN:,} more"
    return f"it calls for {shown}; save only tensors and plain values, as a state_dict"

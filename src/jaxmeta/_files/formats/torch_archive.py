"""Where the parts of a `torch.save` file lie. Nothing here unpickles, or needs PyTorch.

Since PyTorch 1.6 the file is a zip archive. Its `data.pkl` is the pickle, and each storage (the
bytes that one or more tensors view) is a record such as `data/0`. A legacy file has three small
pickles, then the main one, and then the storages.
"""

import io
import pickle
import pickletools
import struct
import sys
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

from ..._meta.errors import ReadError
from ..file import File

MAX_PICKLE_BYTES = 10**8
ZIP_MAGIC = b"PK\3\4"
# The record that ends an archive. A comment of up to 64 KiB may follow it.
_END_MAGIC = b"PK\5\6"
_MAX_END_BYTES = 22 + 2**16
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# Of the header before a zip member's data: the magic, and the lengths of its name and padding.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class StorageRecord(NamedTuple):
    offset: int
    nbytes: int


def is_legacy_start(start: bytes) -> bool:
    return start.startswith(pickle.PROTO) and _LEGACY_MAGIC in start


def is_unfinished_archive(file: File) -> bool:
    if file.read_range(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
        return False
    return _END_MAGIC not in file.read_range(max(file.size - _MAX_END_BYTES, 0), _MAX_END_BYTES)


def mappable_records(path: Path) -> list[StorageRecord] | None:
    """An archive's storages that are not empty, in the file's order.

    It is `None` if they cannot be used as they lie: compressed, in the other byte order, or
    listed twice, so that only PyTorch knows which it takes.
    """
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            _require_alone(archive)
            members = _members_of(archive)
            _require_checkpoint(members)
            if len(members) != len(archive.infolist()):
                return None
            if _byte_order(file, members) != sys.byteorder.encode():
                return None
            records = []
            for name, member in members.items():
                if not name.startswith("data/"):
                    continue
                if member.compress_type != zipfile.ZIP_STORED:
                    return None
                if member.file_size:
                    records.append(StorageRecord(_data_offset(file, member), member.file_size))
            return sorted(records)
    except (zipfile.BadZipFile, struct.error, UnicodeError, NotImplementedError) as error:
        raise ReadError(f"it is truncated or damaged: {error}") from None


def main_pickle(path: Path, *, is_archive: bool) -> bytes:
    with path.open("rb") as file:
        if not is_archive:
            head = io.BytesIO(file.read(MAX_PICKLE_BYTES))
            for _ in range(3):
                _next_pickle(head)
            return _next_pickle(head)
        with zipfile.ZipFile(file) as archive:
            member = _members_of(archive)["data.pkl"]
            if member.compress_type != zipfile.ZIP_STORED:
                return archive.read(member)
            return _stored_bytes(file, member, MAX_PICKLE_BYTES)


def as_archive(pickled: bytes) -> io.BytesIO:
    """An archive that has this pickle, and no storages."""
    archived = io.BytesIO()
    with zipfile.ZipFile(archived, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/version", "3\n")
    archived.seek(0)
    return archived


def _members_of(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    # All members are in one folder, which is named after the file as it was saved.
    return {info.filename.partition("/")[2]: info for info in archive.infolist()}


def _require_alone(archive: zipfile.ZipFile) -> None:
    """`zipfile` finds a file's last archive, and PyTorch reads the first by the last one's list."""
    start = min((info.header_offset for info in archive.infolist()), default=0)
    if start > 0:
        raise ReadError(
            f"it holds several archives, of which the last starts at byte {start:,}, as when "
            "torch.save is called twice on one open file; give each a file of its own"
        )


def _next_pickle(stream: io.BytesIO) -> bytes:
    """A pickle does not state its length, so its opcodes are listed, and not run, up to its end."""
    start = stream.tell()
    for _ in pickletools.genops(stream):
        pass
    return stream.getvalue()[start : stream.tell()]


def _require_checkpoint(members: dict[str, zipfile.ZipInfo]) -> None:
    if "data.pkl" not in members:
        raise ReadError("it is a zip file with no data.pkl, so torch.save did not write it")
    if "constants.pkl" in members:
        raise ReadError(
            "it is a TorchScript program, which PyTorch's safe loader refuses; "
            "if you trust it, save torch.jit.load(path).state_dict()"
        )
    size = members["data.pkl"].file_size
    if size > MAX_PICKLE_BYTES:
        raise ReadError(f"its pickle has {size:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}")


def _byte_order(file: IO[bytes], members: dict[str, zipfile.ZipInfo]) -> bytes:
    if "byteorder" not in members:
        return b"little"
    return _stored_bytes(file, members["byteorder"], 8)


def _stored_bytes(file: IO[bytes], member: zipfile.ZipInfo, limit: int) -> bytes:
    # `zipfile` would check a CRC, which PyTorch can be told not to write.
    file.seek(_data_offset(file, member))
    return file.read(min(member.compress_size, limit))


def _data_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    file.seek(member.header_offset)
    magic, name_length, padding = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if magic != ZIP_MAGIC:
        raise zipfile.BadZipFile(f"{member.filename} is not where the archive lists it")
    return int(member.header_offset + _LOCAL_HEADER.size + name_length + padding)

"""`.npy` and `.npz`, from their headers alone."""

import io
import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from .._meta.dtypes import as_dtype
from .._meta.errors import MetaError, ReadError, locating
from .._meta.tensor import TensorMeta

MAX_HEADER_BYTES = 10_000  # NumPy's own limit


def read_npy(path: Path) -> TensorMeta:
    with path.open("rb") as file:
        return _read_header(file, path.stat().st_size)


def read_npz(path: Path) -> list[TensorMeta]:
    metas = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                # macOS adds a shadow of each file to an archive that it makes.
                if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
                    name = member.filename.removesuffix(".npy")
                    if name in metas:
                        raise ReadError(f"it holds {name!r} twice")
                    with locating(name), archive.open(member) as file:
                        metas[name] = _read_header(file, member.file_size)._with(name=name)
            if archive.infolist() and not metas:
                raise ReadError("it is a zip file with no .npy file in it")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise ReadError(f"it is truncated, or is no .npz file: {error}") from None
    return list(metas.values())


def _read_header(file: IO[bytes], size: int) -> TensorMeta:
    # NumPy would read as much as the header claims before it applied its limit.
    head = file.read(12 + MAX_HEADER_BYTES)
    # NumPy saves float8_e5m2 under a name that it cannot read back.
    start = io.BytesIO(head.replace(b"'descr': '<f1'", b"'descr': '|V1'", 1))
    try:
        is_first_version = npy.read_magic(start) == (1, 0)
        reader = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, stored = reader(start)
    except (
        ValueError,
        TypeError,
        SyntaxError,
        RecursionError,
        MemoryError,
        tokenize.TokenError,
    ) as error:
        raise ReadError(
            f"its header is truncated, wrong or over {MAX_HEADER_BYTES:,} bytes: {error!s:.200}"
        ) from None
    if any(type(dim) is not int or dim < 0 for dim in shape):
        raise ReadError(f"its header gives the shape {shape}")
    needed, held = math.prod(shape) * stored.itemsize, size - start.tell()
    if needed > held and not stored.hasobject:
        raise ReadError(
            f"it is truncated: its header calls for {needed:,} bytes, and {held:,} follow"
        )
    try:
        return TensorMeta(shape, as_dtype(stored))
    except MetaError:
        # Objects are never unpickled, and NumPy saves bfloat16 and its kind as nameless bytes.
        return TensorMeta(shape, None)

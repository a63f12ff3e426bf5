"""What `torch.save` wrote. Only PyTorch's own `weights_only` loader unpickles it."""

import pickle
import re
import struct
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ..._meta.dtypes import BY_NAME
from ..._meta.errors import MetaError, MissingExtraError, ReadError, import_extra
from ..._meta.quant import QuantParams
from ..._meta.tensor import TensorMeta, meta_of
from ..file import LocalFile
from ..raw import RawTensor
from ..source import ReadOptions, Source
from . import gguf, msgpack
from .leaves import InMemory, Leaf, Unloadable, contents_in
from .strided import StridedTensor

OLDEST = (2, 10)
MAX_PICKLE_BYTES = 10**8
_ZIP = b"PK\3\4"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def is_start(start: bytes) -> bool:
    # A long name pushes `data.pkl` out of sight, but PyTorch's zip writer has flags of its own.
    is_archive = start.startswith(_ZIP) and (b"/data.pkl" in start or start[4:8] == b"\0\0\b\b")
    return is_archive or (start.startswith(pickle.PROTO) and _LEGACY_MAGIC in start)


def read_file(path: Path, options: ReadOptions) -> Source:
    seen = LocalFile(path)
    with path.open("rb") as file:
        start = file.read(64)
    # `.bin` and `.ckpt` are everyone's suffixes.
    if gguf.is_start(start):
        return gguf.read_file(path, options)
    if msgpack.is_start(start):
        return msgpack.read_file(path, options)
    if not start.startswith(_ZIP) and not is_start(start):
        raise ReadError("it does not start as PyTorch's files do; any other pickle is never opened")
    records = _plain_records(path) if start.startswith(_ZIP) else None
    torch = _import_torch()
    root, offsets = _load_mapped(torch, path, records) or (_load(torch, path), {})

    def leaf_of(key: str, value: Any) -> Leaf | None:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return Leaf(meta_of(value), InMemory(np.asarray(value)))
        return _leaf(torch, key, value, seen, offsets) if torch.is_tensor(value) else None

    return contents_in(root, leaf_of)


def _import_torch() -> Any:
    torch = import_extra("torch", "torch")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
        raise MissingExtraError(
            f"this needs PyTorch 2.10 or later, found {torch.__version__}, in which a file can run "
            'code despite weights_only=True; run: pip install "torch>=2.10"'
        )
    return torch


def _plain_records(path: Path) -> list[tuple[int, int]] | None:
    """The offset and size of each storage, in order, if all lie in the archive as in memory."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = {x.filename.partition("/")[2]: x for x in archive.infolist()}
            _require_checkpoint(members)
            storages = [x for name, x in members.items() if name.startswith("data/")]
            order = b"little"
            if "byteorder" in members:
                # `zipfile` would check a CRC, which PyTorch can be told not to write.
                file.seek(_data_offset(file, members["byteorder"]))
                order = file.read(min(members["byteorder"].compress_size, 8))
            if order != sys.byteorder.encode() or any(x.compress_type for x in storages):
                return None
            return sorted((_data_offset(file, x), x.file_size) for x in storages if x.file_size)
    except (zipfile.BadZipFile, struct.error, UnicodeError, NotImplementedError) as error:
        raise ReadError(f"it is truncated or damaged: {error}") from None


def _require_checkpoint(members: dict[str, zipfile.ZipInfo]) -> None:
    if "data.pkl" not in members:
        raise ReadError("it is a zip file with no data.pkl, so torch.save did not write it")
    if "constants.pkl" in members:
        raise ReadError(
            "it is a TorchScript program, which PyTorch's safe loader refuses; "
            "if you trust it, save torch.jit.load(path).state_dict()"
        )
    if (size := members["data.pkl"].file_size) > MAX_PICKLE_BYTES:
        raise ReadError(f"its pickle has {size:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}")


def _data_offset(file: Any, member: zipfile.ZipInfo) -> int:
    file.seek(member.header_offset)
    magic, name_length, padding = struct.unpack("<4s22xHH", file.read(30))
    if magic != _ZIP:
        raise zipfile.BadZipFile(f"{member.filename} is not where the archive lists it")
    return int(member.header_offset + 30 + name_length + padding)


def _load_mapped(
    torch: Any, path: Path, records: list[tuple[int, int]] | None
) -> tuple[Any, dict[int, int]] | None:
    """What the file holds, and each storage's offset in it by its address, if it can be mapped."""
    if records is None:
        return None
    sizes: dict[int, int] = {}

    def note(storage: Any, _: str) -> Any:
        if storage.nbytes():
            sizes[storage.data_ptr()] = storage.nbytes()
        return storage

    try:
        root = _load(torch, path, mmap=True, map_location=note)
    except ReadError as error:
        # Tensors from XLA take no function as `map_location`, and some file systems map nothing.
        if re.search("map_location|mmap", str(error)):
            return None
        raise
    # One mapping holds the whole file, so storages and records come in the same order.
    if len(sizes) != len(records):
        return None
    pairs = list(zip(sorted(sizes), records, strict=True))
    if len({address - offset for address, (offset, _) in pairs}) > 1:
        return None
    for address, (_, size) in pairs:
        # When it maps a file, PyTorch lets a storage run on into whatever follows its record.
        if sizes[address] != size:
            raise ReadError(
                f"its header is wrong: a storage claims {sizes[address]:,} bytes, and has {size:,}"
            )
    return root, {address: offset for address, (offset, _) in pairs}


def _load(torch: Any, path: Path, *, mmap: bool = False, map_location: Any = "cpu") -> Any:
    try:
        with warnings.catch_warnings():
            # They are about PyTorch's own deprecations, or say what the error then says.
            warnings.simplefilter("ignore")
            return torch.load(path, map_location=map_location, weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise ReadError(f"PyTorch's safe loader refuses it: {_reason(str(error))}") from None
    except Exception as error:  # PyTorch passes on whatever a damaged file makes its parts raise.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise ReadError(f"it is truncated, or its header is wrong: {cause:.300}") from error


def _reason(message: str) -> str:
    """The cause within PyTorch's message, most of which tells how to turn the safety off."""
    if name := re.search(r"GLOBAL (\S+)", message):
        return f"it calls for {name[1]:.100}; save only tensors and plain values, as a state_dict"
    if operand := re.search(r"Unsupported operand (\d+)", message):
        return (
            f"it does not take the pickle opcode {operand[1]}; "
            "the file is damaged, or was saved with a pickle_protocol other than 2"
        )
    lines = message.partition("Check the documentation")[0].strip().splitlines() or [""]
    return f"{lines[-1].rpartition('WeightsUnpickler error: ')[2]:.300}"


def _leaf(torch: Any, key: str, tensor: Any, file: LocalFile, offsets: dict[int, int]) -> Leaf:
    name = str(tensor.dtype).removeprefix("torch.")
    shape = None if tensor.is_nested else tuple(tensor.shape)
    meta = TensorMeta(shape, BY_NAME.get(_QUANTIZED.get(name, name)))
    if name in _QUANTIZED:
        meta = _with_scales(torch, tensor, meta)
    if reason := _why_unloadable(torch, tensor):
        return Leaf(meta, Unloadable(file.path, f"{key!r} {reason}"))
    # PyTorch has no fixed packing for its types of under a byte.
    if shape is None or meta.dtype is None or re.fullmatch(r"u?int[1-7]", name):
        return Leaf(TensorMeta(shape, None))
    storage = tensor.untyped_storage()
    strides = tuple(step * tensor.element_size() for step in tensor.stride())
    first = tensor.storage_offset() * tensor.element_size()
    last = first + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if tensor.numel() and last + tensor.element_size() > storage.nbytes():
        raise ReadError("its header is wrong: the tensor reaches past the end of its storage")
    offset = offsets.get(storage.data_ptr())
    if offset is None or tensor.is_conj() or tensor.is_neg():
        return Leaf(meta, InMemory(tensor.int_repr() if tensor.is_quantized else tensor.detach()))
    if tensor.is_contiguous():
        return Leaf(meta, RawTensor(file, offset + first, shape, meta.dtype))
    return Leaf(meta, StridedTensor(file, offset + first, strides))


def _why_unloadable(torch: Any, tensor: Any) -> str | None:
    if tensor.is_meta:
        return "was saved from PyTorch's meta device, so it has no values"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "is sparse or nested; save it as a plain tensor, or leave it out with a rule"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}; save it as a plain tensor"
    return None


def _with_scales(torch: Any, tensor: Any, meta: TensorMeta) -> TensorMeta:
    try:
        if tensor.qscheme() == torch.per_tensor_affine:
            return meta.replace(quant=QuantParams(tensor.q_scale(), tensor.q_zero_point()))
        scales, points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        axis = tensor.q_per_channel_axis()
        return meta.replace(quant=QuantParams(scales.tolist(), points.tolist(), axis=axis))
    except MetaError:
        # Such as for zero points that are no integers. Without scales, the codes would mislead.
        return meta.replace(dtype=None)

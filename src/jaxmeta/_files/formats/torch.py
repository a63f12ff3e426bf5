"""What `torch.save` wrote. Only PyTorch's own `weights_only` loader unpickles it."""

import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from ..._meta.dtypes import BY_NAME, DType
from ..._meta.errors import MetaError, ReadError
from ..._meta.quant import QuantParams
from ..._meta.tensor import TensorMeta, meta_of
from ..file import LocalFile
from ..raw import RawTensor
from ..source import ReadOptions, Source, StoredTensor, TensorData
from . import gguf, msgpack
from .leaves import source_of
from .preloaded import PreloadedTensor
from .strided import StridedTensor
from .torch_archive import ZIP_MAGIC, is_legacy_start
from .torch_loader import import_torch, load_safely
from .unloadable import UnloadableTensor

if TYPE_CHECKING:
    from torch import Tensor

# PyTorch's quantized dtypes, and those of the integers that they store.
_QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
_UNDER_A_BYTE = re.compile(r"u?int[1-7]")
# The version and the flags that PyTorch's zip writer puts after the magic.
_ARCHIVE_START = ZIP_MAGIC + b"\0\0\b\b"


def is_start(start: bytes) -> bool:
    if start.startswith(ZIP_MAGIC):
        # The first member is `NAME/data.pkl`, but a long NAME pushes that past these bytes.
        return b"/data.pkl" in start or start.startswith(_ARCHIVE_START)
    return is_legacy_start(start)


def read_file(path: Path, options: ReadOptions) -> Source:
    file = LocalFile(path)
    with path.open("rb") as stream:
        start = stream.read(64)
    # Other formats' files are named `.bin` and `.ckpt` too.
    if gguf.is_start(start):
        return gguf.read_file(path, options)
    if msgpack.is_start(start):
        return msgpack.read_file(path, options)
    is_archive = start.startswith(ZIP_MAGIC)
    if not is_archive and not is_legacy_start(start):
        raise ReadError("it does not start as PyTorch's files do; any other pickle is never opened")
    root, offsets = load_safely(path, is_archive=is_archive)
    torch = import_torch()

    def tensor_of(key: str, value: object) -> StoredTensor | None:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return StoredTensor(key, meta_of(value), PreloadedTensor(np.asarray(value)))
        if torch.is_tensor(value):
            return _stored_tensor(torch, key, value, file, offsets)
        return None

    return source_of(root, tensor_of)


def _stored_tensor(
    torch: ModuleType, key: str, tensor: "Tensor", file: LocalFile, offsets: dict[int, int]
) -> StoredTensor:
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    shape = None if tensor.is_nested else tuple(tensor.shape)
    meta = TensorMeta(shape, BY_NAME.get(_QUANTIZED.get(dtype_name, dtype_name)))
    if dtype_name in _QUANTIZED:
        meta = _with_scales(torch, tensor, meta)
    reason = _why_unloadable(torch, tensor)
    if reason is not None:
        return StoredTensor(key, meta, UnloadableTensor(file.path, f"{key!r} {reason}"))
    # PyTorch has no fixed packing for its types of under a byte.
    if meta.dtype is None or _UNDER_A_BYTE.fullmatch(dtype_name):
        return StoredTensor(key, TensorMeta(shape, None))
    return StoredTensor(key, meta, _data_of(tensor, meta.dtype, file, offsets))


def _data_of(
    tensor: "Tensor", dtype: DType, file: LocalFile, offsets: dict[int, int]
) -> TensorData:
    """The tensor's place in the file or, if its values do not lie there, the tensor itself."""
    shape = tuple(tensor.shape)
    itemsize = tensor.element_size()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    storage = tensor.untyped_storage()
    start = tensor.storage_offset() * itemsize
    end = start + itemsize
    for size, stride in zip(shape, strides, strict=True):
        end += (size - 1) * stride
    if tensor.numel() and end > storage.nbytes():
        raise ReadError("its header is wrong: the tensor reaches past the end of its storage")

    storage_offset = offsets.get(storage.data_ptr())
    # PyTorch conjugates and negates lazily, by a flag, so the file has other values than these.
    if storage_offset is None or tensor.is_conj() or tensor.is_neg():
        if tensor.is_quantized:
            return PreloadedTensor(tensor.int_repr())
        return PreloadedTensor(tensor.detach())
    if tensor.is_contiguous():
        return RawTensor(file, storage_offset + start, shape, dtype)
    return StridedTensor(file, storage_offset + start, strides)


def _why_unloadable(torch: ModuleType, tensor: "Tensor") -> str | None:
    if tensor.is_meta:
        return "was saved from PyTorch's meta device, so it has no values"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "is sparse or nested; save it as a plain tensor, or leave it out with a rule"
    # Such a subclass, as DTensor is, gives its own meaning to what its storage holds.
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}; save it as a plain tensor"
    return None


def _with_scales(torch: ModuleType, tensor: "Tensor", meta: TensorMeta) -> TensorMeta:
    try:
        if tensor.qscheme() == torch.per_tensor_affine:
            return meta.replace(quant=QuantParams(tensor.q_scale(), tensor.q_zero_point()))
        scales = tensor.q_per_channel_scales().tolist()
        zero_points = tensor.q_per_channel_zero_points().tolist()
        axis = tensor.q_per_channel_axis()
        return meta.replace(quant=QuantParams(scales, zero_points, axis=axis))
    except MetaError:
        # PyTorch allows what `QuantParams` does not, such as fractional zero points. The integers
        # would mislead without their scales, so the dtype is unknown, and they are not loaded.
        return meta.replace(dtype=None)

"""An ONNX tensor's values, in the model's file or in one beside it."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

import numpy as np

from ...._meta.dtypes import BY_ONNX, packed_bytes
from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...._meta.tensor import TensorMeta, known_dtype
from ...errors import reading
from ...file import LocalFile, require_file
from ...source import TensorData
from ..protos.skimming import SkimmedFile, SkimSchema
from ..protos.values import FileRegion, LazyRawTensor, LibraryDecodedTensor, is_loadable

if TYPE_CHECKING:
    from onnx import SparseTensorProto, TensorProto

# The numbers of the fields in onnx.proto. Fields 5, 6, 7 and 11 list integers or strings.
_FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA, _DOC_STRING = 4, 9, 10, 12
SCHEMA = SkimSchema(
    routes={
        "model": {7: "graph", 20: "training", 25: "function"},
        "training": {1: "graph", 2: "graph"},
        "function": {7: "node", 11: "attribute"},
        "graph": {1: "node", 5: "tensor", 15: "sparse"},
        "node": {5: "attribute"},
        "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
        "sparse": {1: "tensor", 2: "tensor"},
    },
    value_fields={_FLOAT_DATA, 5, 6, 7, _RAW_DATA, _DOUBLE_DATA, 11},
    mark_field=_DOC_STRING,
)
# For these data types, the packed list in this field has the same bytes as raw data would.
_PACKED_FIELDS = {
    1: _FLOAT_DATA,  # float32
    14: _FLOAT_DATA,  # complex64
    11: _DOUBLE_DATA,  # float64
    15: _DOUBLE_DATA,  # complex128
}
_EXTERNAL = 1  # TensorProto's data location
_MAX_OFFSET_DIGITS = 19


def meta_of_tensor(tensor: TensorProto | SparseTensorProto, name: str) -> TensorMeta:
    import onnx

    dense = tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor
    return TensorMeta(tuple(tensor.dims), BY_ONNX.get(dense.data_type), name=name, const=True)


class OnnxTensorReader:
    """Reaches the values of one model's tensors. `fetch_beside` is that of `ReadOptions`."""

    def __init__(self, skimmed: SkimmedFile, fetch_beside: Callable[[str], object]) -> None:
        self._skimmed = skimmed
        self._path = skimmed.file.path
        self._fetch_beside = fetch_beside
        self._external_files: dict[str, LocalFile] = {}

    def embedded(self, tensor: TensorProto) -> HostArray | None:
        """The tensor's values, read now, if the model's own file holds valid ones."""
        if tensor.data_location == _EXTERNAL:
            return None
        try:
            return self._decode(tensor)
        except (ValueError, TypeError, KeyError):
            return None

    def data(self, tensor: TensorProto | SparseTensorProto, meta: TensorMeta) -> TensorData | None:
        """A way to read the tensor's values later, if they are numbers."""
        import onnx

        if not is_loadable(meta):
            return None
        if isinstance(tensor, onnx.SparseTensorProto):
            return LibraryDecodedTensor(self._path, meta, functools.partial(self._densify, tensor))
        if tensor.data_location == _EXTERNAL:
            return LazyRawTensor(self._path, meta, functools.partial(self._external, tensor, meta))
        skipped = self._skimmed.skipped(tensor.doc_string)
        raw_fields = (_RAW_DATA, _PACKED_FIELDS.get(tensor.data_type))
        if skipped and skipped.values and skipped.values.number in raw_fields:
            region = self._skimmed.region_of(skipped.values)
            return LazyRawTensor(self._path, meta, lambda: region)
        return LibraryDecodedTensor(self._path, meta, functools.partial(self._decode, tensor))

    def _decode(self, tensor: TensorProto) -> HostArray:
        from onnx import numpy_helper

        whole = self._skimmed.with_values(tensor, tensor.doc_string)
        # `to_array` would open whatever file the tensor names, even outside the model's folder.
        if whole.data_location == _EXTERNAL:
            raise ValueError("they are in another file")
        return np.asarray(numpy_helper.to_array(whole))

    def _densify(self, sparse: SparseTensorProto) -> HostArray:
        values = self._read_whole(sparse.values)
        indices = self._read_whole(sparse.indices)
        shape = tuple(sparse.dims)
        if indices.ndim == 2:  # a row of coordinates for each value
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), shape))
        if indices.shape != values.shape or indices.min(initial=0) < 0:
            raise ValueError("a sparse tensor needs one index for each value, and no negative one")
        dense = np.zeros(math.prod(shape), values.dtype)
        dense[indices] = values
        return dense.reshape(shape)

    def _read_whole(self, tensor: TensorProto) -> HostArray:
        meta = meta_of_tensor(tensor, tensor.name)
        data = self.data(tensor, meta)
        if data is None:
            raise ValueError(f"a sparse tensor's values and indices must be numbers, found {meta}")
        values = np.empty(tuple(tensor.dims), meta.dtype)
        whole_box = tuple((0, size) for size in tensor.dims)
        with data.open() as read:
            read(whole_box, values)
        return values

    def _external(self, tensor: TensorProto, meta: TensorMeta) -> FileRegion:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        default_length = packed_bytes(meta.size, known_dtype(meta))
        offset = _byte_count(entries.get("offset", 0), "offset", meta)
        length = _byte_count(entries.get("length", default_length), "length", meta)

        location = entries.get("location", "")
        if location not in self._external_files:
            self._fetch_beside(location)
            # If two threads get here, both must go on with the same version of the file.
            self._external_files.setdefault(location, _file_beside(self._path, location))
        file = self._external_files[location]
        with reading(file.path):
            if offset + length > file.path.stat().st_size:
                raise ReadError(f"it is truncated: {meta} ends at byte {offset + length:,}")
        return FileRegion(file, offset, length)


def _byte_count(value: str | int, key: str, meta: TensorMeta) -> int:
    text = str(value)
    if not text.isdecimal() or len(text) > _MAX_OFFSET_DIGITS:
        raise ReadError(f"the external {key} of {meta} must be a number of bytes, found {value!r}")
    return int(text)


def _file_beside(model: Path, location: str | bytes) -> LocalFile:
    """The file that a model names for its weights, which must be within the model's folder."""
    refusal = ReadError(f"its weights are in {location!r}, which is not a file within its folder")
    if not isinstance(location, str) or not location or "\0" in location:
        raise refusal
    # A Windows path knows both separators and drive letters, so this check holds on any system.
    named = PureWindowsPath(location)
    if named.anchor or ".." in named.parts:
        raise refusal
    real = Path(os.path.realpath(model.parent / location))
    # In the hub's cache, the model and its weights are both links into one other folder.
    if not real.is_relative_to(model.parent.resolve()) and real.parent != model.resolve().parent:
        raise refusal
    with reading(model.parent / location):
        require_file(real)
        return LocalFile(real)

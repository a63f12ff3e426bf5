"""An ONNX tensor's values, in the model's file or in one beside it."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ...._meta.dtypes import BY_ONNX, packed_bytes
from ...._meta.errors import ReadError
from ...._meta.host import HostArray
from ...._meta.tensor import TensorMeta
from ...errors import reading
from ...file import LocalFile, require_file
from ...source import TensorData
from ..protos.skimming import Schema, Skimmed
from ..protos.values import Decoded, Located, is_loadable

# The numbers are those of onnx.proto.
_FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA, _DOC_STRING = 4, 9, 10, 12
SCHEMA = Schema(
    {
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
# A packed list of floats has the same bytes as raw data, for the dtypes that it is meant for.
_PACKED_FIELDS = {1: _FLOAT_DATA, 14: _FLOAT_DATA, 11: _DOUBLE_DATA, 15: _DOUBLE_DATA}
_EXTERNAL = 1  # TensorProto's data location


def meta_of_tensor(tensor: Any, name: str) -> TensorMeta:
    """`tensor` is dense or sparse."""
    dtype = BY_ONNX.get(getattr(tensor, "values", tensor).data_type)
    return TensorMeta(tuple(tensor.dims), dtype, name=name, const=True)


class Values:
    def __init__(self, skimmed: Skimmed, fetch_beside: Callable[[str], object]) -> None:
        self._fetch_beside = fetch_beside
        self._skimmed, self._path = skimmed, skimmed.file.path
        self._files: dict[str, LocalFile] = {}

    def embedded(self, tensor: Any) -> HostArray | None:
        """A dense tensor's values, if the model's own file holds valid ones."""
        try:
            return None if tensor.data_location == _EXTERNAL else self._decoded(tensor)
        except (ValueError, TypeError, KeyError):
            return None

    def data(self, tensor: Any, meta: TensorMeta) -> TensorData | None:
        if not is_loadable(meta):
            return None
        if hasattr(tensor, "indices"):
            return Decoded(self._path, meta, functools.partial(self._dense, tensor))
        if tensor.data_location == _EXTERNAL:
            return Located(self._path, meta, functools.partial(self._external, tensor, meta))
        gap = self._skimmed.gap(tensor.doc_string)
        field = gap and gap.values
        if field and field.number in (_RAW_DATA, _PACKED_FIELDS.get(tensor.data_type)):
            place = self._skimmed.file, field.payload, field.stop - field.payload
            return Located(self._path, meta, lambda: place)
        return Decoded(self._path, meta, functools.partial(self._decoded, tensor))

    def _decoded(self, tensor: Any) -> HostArray:
        from onnx import numpy_helper

        gap = self._skimmed.gap(tensor.doc_string)
        whole = self._skimmed.fill(tensor, gap) if gap else tensor
        # ONNX would open whatever file the tensor names.
        if whole.data_location == _EXTERNAL:
            raise ValueError("they are in another file")
        return np.asarray(numpy_helper.to_array(whole))

    def _whole(self, tensor: Any) -> HostArray:
        meta = meta_of_tensor(tensor, tensor.name)
        if (data := self.data(tensor, meta)) is None:
            raise ValueError(f"they hold {meta}")
        values = np.empty(tuple(tensor.dims), meta.dtype)
        with data.open() as read:
            read(tuple((0, size) for size in tensor.dims), values)
        return values

    def _dense(self, sparse: Any) -> HostArray:
        values, indices = self._whole(sparse.values), self._whole(sparse.indices)
        shape = tuple(sparse.dims)
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), shape))
        if indices.shape != values.shape or indices.min(initial=0) < 0:
            raise ValueError("their indices do not fit them")
        dense = np.zeros(math.prod(shape), values.dtype)
        dense[indices] = values
        return dense.reshape(shape)

    def _external(self, tensor: Any, meta: TensorMeta) -> tuple[LocalFile, int, int]:
        given = {entry.key: entry.value for entry in tensor.external_data}
        numbers = given.get("offset", "0"), given.get("length", packed_bytes(meta.size, meta.dtype))
        if not all(str(number).isdecimal() and len(str(number)) < 20 for number in numbers):
            raise ReadError(f"{meta} has an offset and a length of {numbers}")
        location, (offset, length) = given.get("location", ""), map(int, numbers)
        if location not in self._files:
            self._fetch_beside(location)
            self._files.setdefault(location, _beside(self._path, location))
        file = self._files[location]
        with reading(file.path):
            if offset + length > file.path.stat().st_size:
                raise ReadError(f"it is truncated: {meta} ends at byte {offset + length:,}")
        return file, offset, length


def _beside(model: Path, location: Any) -> LocalFile:
    """The file that a model names, which must be within its folder."""
    refusal = ReadError(f"its weights are in {location!r}, which is no file within its folder")
    if not isinstance(location, str) or not location or "\0" in location:
        raise refusal
    # That flavour of path knows both separators, and drives.
    if (named := PureWindowsPath(location)).anchor or ".." in named.parts:
        raise refusal
    real = Path(os.path.realpath(model.parent / location))
    # In the hub's cache, the model and its weights are both links into one other folder.
    if not real.is_relative_to(model.parent.resolve()) and real.parent != model.resolve().parent:
        raise refusal
    with reading(model.parent / location):
        require_file(real)
        return LocalFile(real)

"""`read_graph`: telling a model's format."""

import os

from .._meta.errors import ReadError
from .._meta.graph import GraphMeta
from .files import as_path, reading, require_file
from .onnx_model import read_onnx
from .tensorflow_model import read_graph_def, read_saved_model

SAVED_MODEL = "saved_model.pb"
MAX_PROTOBUF_BYTES = 2**31 - 1


def read_graph(path: str | os.PathLike[str], *, signature: str | None = None) -> GraphMeta:
    """The graph of an `.onnx` file, a frozen TensorFlow `.pb` file or a SavedModel's folder.

    `signature` chooses among a SavedModel's. Nothing runs, and no external weights are opened.
    """
    file = as_path(path)
    with reading(file):
        if file.is_dir():
            file /= SAVED_MODEL
            if not file.exists():
                raise ReadError(f"the folder has no {SAVED_MODEL}; name the model's file")
        require_file(file, MAX_PROTOBUF_BYTES)
        if file.name == SAVED_MODEL:
            return read_saved_model(file, signature)
        if signature is not None:
            raise ReadError("only a SavedModel has signatures")
        if file.suffix.lower() == ".onnx":
            return read_onnx(file)
        if file.suffix.lower() == ".pb":
            return read_graph_def(file)
        raise ReadError("unknown format; expected .onnx, .pb or a SavedModel's folder")

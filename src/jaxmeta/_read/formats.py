"""`read` and `read_graph`: telling a file's format, and handing it to its reader."""

import os
import re
from pathlib import Path
from typing import Any

from .._meta import json_format
from .._meta.errors import ReadError
from .._meta.graph import GraphMeta
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, as_tree
from . import numpy_files, safetensors_files
from .files import as_path, reading, require_file
from .json_reader import from_document, parse_json
from .nesting import nest
from .onnx_model import read_onnx
from .orbax_folders import read_orbax
from .safetensors_files import Progress
from .tensorflow_model import read_graph_def, read_saved_model

_SAVED_MODEL = "saved_model.pb"
_MAX_PROTOBUF_BYTES = 2**31 - 1
_LIMITS = {
    ".onnx": _MAX_PROTOBUF_BYTES,
    ".pb": _MAX_PROTOBUF_BYTES,
    ".json": json_format.MAX_LENGTH,
}
# What a model's folder is read by, the first that it has. Orbax comes between the two.
_SAFETENSORS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
)
_OTHER_FILES = (_SAVED_MODEL, "*.onnx", "*.npz")
_FORMATS = "safetensors or their index, Orbax, .npy, .npz, .onnx, .pb or jaxmeta's JSON"
_PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
# `Path` turns the two slashes into one.
_HUB = re.compile(r"hf://?(.*)", re.DOTALL)


def read(path: str | os.PathLike[str]) -> TreeMeta:
    """The metas of a checkpoint's tensors, without its weights.

    It takes safetensors (a file, an index, a folder or `hf://org/model`), Orbax (an item, a step
    or a manager's root), `.npy`, `.npz`, a graph's constants and jaxmeta's JSON.
    """
    return tensors_of(read_either(path))


def read_graph(path: str | os.PathLike[str], *, signature: str | None = None) -> GraphMeta:
    """The graph of an `.onnx` file, a frozen TensorFlow `.pb`, a SavedModel or jaxmeta's JSON.

    `signature` chooses among a SavedModel's. Nothing runs, and no external weights are opened.
    """
    found = read_either(path, signature=signature)
    with reading(path):
        if not isinstance(found, GraphMeta):
            raise ReadError("it holds tensors, and no graph")
    return found


def tensors_of(found: TreeMeta | GraphMeta) -> TreeMeta:
    if isinstance(found, TreeMeta):
        return found
    return nest(meta._with(name=path) for path, meta in found.constants.items())


def read_either(
    path: str | os.PathLike[str], *, signature: str | None = None, progress: Progress = iter
) -> TreeMeta | GraphMeta:
    place = as_path(path)
    with reading(path):
        if hub := _HUB.fullmatch(os.fspath(path)):
            _refuse_signature(signature)
            return nest(safetensors_files.read_hub(hub[1]))
        if "://" in os.fspath(path) or "\0" in str(place):
            raise ReadError("expected a local path, or hf://org/model")
        if place.is_dir():
            return _read_folder(place, signature, progress)
        return _read_file(place, signature, progress)


def _refuse_signature(signature: str | None) -> None:
    if signature is not None:
        raise ReadError("only a SavedModel has signatures")


def _read_folder(folder: Path, signature: str | None, progress: Progress) -> TreeMeta | GraphMeta:
    found = _read_first(folder, _SAFETENSORS, signature, progress)
    if found is None and signature is None:
        found = read_orbax(folder)
    if found is None:
        found = _read_first(folder, _OTHER_FILES, signature, progress)
    if found is None:
        _refuse_signature(signature)
        raise ReadError(
            f"the folder holds no Orbax checkpoint, safetensors, {_SAVED_MODEL} or .onnx"
        )
    return found


def _read_first(
    folder: Path, patterns: tuple[str, ...], signature: str | None, progress: Progress
) -> TreeMeta | GraphMeta | None:
    for pattern in patterns:
        # macOS leaves a hidden shadow of each file on other systems' disks.
        names = sorted(file.name for file in folder.glob(pattern) if file.name[0] != ".")
        if shards := safetensors_files.whole_set(names):
            _refuse_signature(signature)
            found = safetensors_files.read_shards(folder, shards, progress)
            return nest(meta for _, meta in found.values())
        if len(names) > 1:
            raise ReadError(f"it holds {len(names)} models; name one, such as {names[0]}")
        if names:
            with reading(folder / names[0]):
                return _read_file(folder / names[0], signature, progress)
    return None


def _read_file(file: Path, signature: str | None, progress: Progress) -> TreeMeta | GraphMeta:
    suffix = file.suffix.lower()
    require_file(file, _LIMITS.get(suffix))
    if file.name == _SAVED_MODEL:
        return read_saved_model(file, signature)
    _refuse_signature(signature)
    match suffix:
        case ".safetensors":
            return nest(safetensors_files.read_file(file))
        case ".npy":
            return as_tree(numpy_files.read_npy(file))
        case ".npz":
            return nest(numpy_files.read_npz(file))
        case ".onnx":
            return read_onnx(file)
        case ".pb":
            return read_graph_def(file)
        case ".json":
            return _read_json(file, progress)
    pickled = "it may be a pickle, which is never opened; " if suffix in _PICKLES else ""
    raise ReadError(f"unknown format: {pickled}expected {_FORMATS}")


def _read_json(file: Path, progress: Progress) -> TreeMeta | GraphMeta:
    document: Any = parse_json(file.read_bytes())
    if isinstance(document, dict) and "weight_map" in document:
        return nest(safetensors_files.read_index(file.parent, document["weight_map"], progress))
    value = from_document(document)
    if not isinstance(value, TensorMeta | TreeMeta | GraphMeta):
        raise ReadError(f"it holds a lone {type(value).__name__}, which from_json reads")
    return value if isinstance(value, GraphMeta) else as_tree(value)

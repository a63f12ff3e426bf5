"""The formats. A folder is read by the first of them that finds something in it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..source import ReadOptions, Source
from . import gguf, msgpack, numpy, safetensors, torch
from .json import file as json_file
from .json.schema import MAX_LENGTH
from .onnx import model as onnx
from .orbax import folders as orbax
from .tensorflow import files as tensorflow

_MAX_PROTOBUF_BYTES = 2**31 - 1


class Format(NamedTuple):
    """`names` are globs of a file's name in lower case, which `read_file` then takes.

    A folder goes to `read_folder`, which may pass with `None`, or stands for its one model among
    the files that match `in_folder` and their indexes. One with the `usual_name` comes first. The
    reader of a format that `reads_its_set` is given just one of a model's numbered files. A file
    that `may_be_stray` yields to another format's usual name, and is a choice beside another such.
    """

    label: str
    names: tuple[str, ...] = ()
    read_file: Callable[[Path, ReadOptions], Source] | None = None
    in_folder: str | tuple[str, ...] | None = None
    usual_name: str | None = None
    may_be_stray: bool = False
    reads_its_set: bool = False
    read_folder: Callable[[Path, ReadOptions], Source | None] | None = None
    max_bytes: int | None = None
    has_signatures: bool = False
    # Whether a file whose name tells nothing is of this format, by its first 64 bytes.
    is_start: Callable[[bytes], bool] | None = None


FORMATS = [
    Format(
        "safetensors",
        ("*.safetensors",),
        safetensors.read_file,
        in_folder="*.safetensors",
        usual_name=safetensors.SINGLE,
    ),
    Format("Orbax", read_folder=orbax.read_folder),
    Format(
        "a SavedModel",
        (tensorflow.SAVED_MODEL,),
        tensorflow.read_saved_model,
        in_folder=tensorflow.SAVED_MODEL,
        read_folder=tensorflow.read_versions,
        max_bytes=_MAX_PROTOBUF_BYTES,
        has_signatures=True,
    ),
    Format(".pb", ("*.pb",), tensorflow.read_graph_def, max_bytes=_MAX_PROTOBUF_BYTES),
    Format(".onnx", ("*.onnx",), onnx.read_file, in_folder="*.onnx", max_bytes=_MAX_PROTOBUF_BYTES),
    Format(".npy", ("*.npy",), numpy.read_npy),
    Format(".npz", ("*.npz",), numpy.read_npz, in_folder="*.npz", may_be_stray=True),
    Format("an index or jaxmeta's JSON", ("*.json",), json_file.read_file, max_bytes=MAX_LENGTH),
    Format(
        "PyTorch",
        ("*.pt", "*.pth", "*.bin", "*.ckpt"),
        torch.read_file,
        in_folder=("*.pt", "*.pth", "*.bin", "*.ckpt"),
        may_be_stray=True,
        usual_name="pytorch_model.bin",
        is_start=torch.is_start,
    ),
    Format(
        "GGUF",
        ("*.gguf",),
        gguf.read_file,
        in_folder="*.gguf",
        may_be_stray=True,
        reads_its_set=True,
        is_start=gguf.is_start,
    ),
    Format(
        "Flax msgpack",
        ("*.msgpack",),
        msgpack.read_file,
        in_folder="*.msgpack",
        usual_name="flax_model.msgpack",
        may_be_stray=True,
        is_start=msgpack.is_start,
    ),
]

"""The formats. A folder is read by the first of them that finds something in it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from ..._meta.paths import matches
from ..file import File
from ..shards import ShardIndex
from ..source import ReadOptions, Source
from . import equinox, gguf, msgpack, numpy, safetensors, torch
from .json import file as json_file
from .json.schema import MAX_LENGTH
from .onnx import model as onnx
from .orbax import folders as orbax
from .orbax.paths import StorePath
from .tensorflow import files as tensorflow

_MAX_PROTOBUF_BYTES = 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """How to tell a format's files, and how to read them.

    Attributes:
        label: What messages call it.
        names: Globs for the names of its files, in lower case.
        is_start: Whether a file whose name tells nothing is of this format, by its first 64 bytes.
        read_anywhere: Reads a `File`, which may be at any place.
        read_local: Reads a file on this machine, for a format whose library needs a path.
        read_folder: Reads a model that is a whole folder, or gives `None` for any other folder.
        max_bytes: The size past which a file is refused.
        counts_in_folder: Whether a folder that holds such a file stands for that file.
        usual_names: The names that win over a folder's other files of this format, best first.
        may_be_stray: Whether such files often lie beside a model and are not it, as `stats.npz`.
        reads_its_set: Whether the reader is given one numbered file, and finds the others itself.
        companion_folder: A folder beside the file that the reader opens too.
        has_signatures: Whether the reader takes `ReadOptions.signature`.
    """

    label: str
    names: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    is_start: Callable[[bytes], bool] | None = None
    read_anywhere: Callable[[File], Source | ShardIndex] | None = None
    read_local: Callable[[Path, ReadOptions], Source] | None = None
    read_folder: Callable[[StorePath, ReadOptions], Source | None] | None = None
    max_bytes: int | None = None
    counts_in_folder: bool = False
    usual_names: tuple[str, ...] = ()
    may_be_stray: bool = False
    reads_its_set: bool = False
    companion_folder: str | None = None
    has_signatures: bool = False

    def is_name(self, name: str) -> bool:
        return any(matches(glob, name.lower()) for glob in self.names)


SAFETENSORS = Format(
    "safetensors",
    ("*.safetensors",),
    read_anywhere=safetensors.read_file,
    counts_in_folder=True,
    usual_names=(safetensors.SINGLE, "diffusion_pytorch_model.safetensors"),
)
PYTORCH = Format(
    "PyTorch",
    ("*.pt", "*.pth", "*.bin", "*.ckpt"),
    is_start=torch.is_start,
    read_local=torch.read_file,
    counts_in_folder=True,
    usual_names=("pytorch_model.bin", "diffusion_pytorch_model.bin"),
    may_be_stray=True,
)
FORMATS = [
    SAFETENSORS,
    Format("Orbax", read_folder=orbax.read_folder),
    Format(
        "a SavedModel",
        (tensorflow.SAVED_MODEL,),
        read_local=tensorflow.read_saved_model,
        read_folder=tensorflow.read_versions,
        max_bytes=_MAX_PROTOBUF_BYTES,
        counts_in_folder=True,
        companion_folder="variables",
        has_signatures=True,
    ),
    Format(".pb", ("*.pb",), read_local=tensorflow.read_graph_def, max_bytes=_MAX_PROTOBUF_BYTES),
    Format(
        ".onnx",
        ("*.onnx",),
        read_local=onnx.read_file,
        max_bytes=_MAX_PROTOBUF_BYTES,
        counts_in_folder=True,
    ),
    Format(".npy", ("*.npy",), read_local=numpy.read_npy),
    Format(".npz", ("*.npz",), read_local=numpy.read_npz, counts_in_folder=True, may_be_stray=True),
    Format(
        "an index or jaxmeta's JSON",
        ("*.json",),
        read_anywhere=json_file.read_file,
        max_bytes=MAX_LENGTH,
    ),
    PYTORCH,
    Format(
        "GGUF",
        ("*.gguf",),
        is_start=gguf.is_start,
        read_local=gguf.read_file,
        counts_in_folder=True,
        may_be_stray=True,
        reads_its_set=True,
    ),
    Format(
        "Flax msgpack",
        ("*.msgpack",),
        is_start=msgpack.is_start,
        read_local=msgpack.read_file,
        counts_in_folder=True,
        usual_names=("flax_model.msgpack", "diffusion_flax_model.msgpack"),
        may_be_stray=True,
    ),
    Format(".eqx", ("*.eqx",), read_local=equinox.read_file, counts_in_folder=True),
]


def format_named(name: str) -> Format | None:
    for format in FORMATS:
        if format.is_name(name):
            return format
    return None


def format_by_start(file: File) -> Format | None:
    """The format that a file's first bytes tell, for one whose name tells none."""
    start = file.read_range(0, 64)
    for format in FORMATS:
        if format.is_start is not None and format.is_start(start):
            return format
    return None

"""What Equinox's `tree_serialise_leaves` wrote: a model's leaves as `.npy` files, end to end."""

from pathlib import Path

from numpy.lib.format import MAGIC_PREFIX

from ..._meta.errors import ReadError
from ..file import LocalFile
from ..source import ReadOptions, Source
from .numpy import read_npy


def read_file(path: Path, options: ReadOptions) -> Source:
    """The file has no names, so it is a list, even of one leaf."""
    if LocalFile(path).read_range(0, len(MAGIC_PREFIX)) != MAGIC_PREFIX:
        raise ReadError(
            "it does not start with an array, as Equinox's files do; if a line of settings comes "
            "first, open it, read that line, and pass it on to equinox.tree_deserialise_leaves"
        )
    leaves = read_npy(path, options).tensors
    return Source([leaf._replace(key=str(position)) for position, leaf in enumerate(leaves)])

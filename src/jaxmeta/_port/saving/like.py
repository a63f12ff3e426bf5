"""What `save` takes from its `like`: tensors to match against, and for a path, a revision."""

import dataclasses
import os
from collections.abc import Mapping

from ..._files.beside import small_files, stem_of
from ..._files.deriving import ALONE, derive
from ..._files.errors import reading
from ..._files.opening import PathLike, open_in_place, paths_in
from ..._files.source import Source
from ..._meta.errors import MetaError
from ..._meta.tree import TreeMeta
from ..in_memory import open_arrays
from ..matching.dtypes import as_stored
from .in_floats import files_in_floats, keys_to_transpose, source_in_floats

# What tools need of a header to use its tensors: their layout, and a diffusers LoRA's scale.
_KEPT_METADATA = ("format", "lora_adapter_metadata")


@dataclasses.dataclass(frozen=True)
class Like:
    """The checkpoint that a save takes after.

    Attributes:
        source: Its tensors, or `None` if there is no `like`. They have values only for a path.
        stem: What the names of the weights' files start with, if `like` says.
        beside: The small files to put beside the weights. A name may have folders, with `/`.
        too_large: The files that belong beside the weights, and are past the limit.
        transposed_keys: The tensors that are written with their last two dims exchanged.
        allows_unscaled: Whether an encoded weight's values may be written without its scale.
        metadata: The entries of its header that hold for the new weights too.
    """

    source: Source | None = None
    stem: str | None = None
    beside: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    too_large: tuple[str, ...] = ()
    transposed_keys: frozenset[str] = frozenset()
    allows_unscaled: bool = False
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def original(self) -> Source | None:
        """`source` if it was given by its path, so that what the model lacks is taken from it."""
        return self.source if self.source is not None and self.source.address else None


def open_like(like: TreeMeta | PathLike | None, decode: bool | None) -> Like:
    """It reads headers and small files, and no weight."""
    if not isinstance(decode, bool | None):
        raise TypeError(f"decode is True, False or None, found {decode!r}")
    if isinstance(like, str | os.PathLike):
        return _open_original(like, decode)
    if like is None:
        if decode:
            raise MetaError("decode=True decodes like, so pass like= the original's path")
        return Like()
    if paths_in(like):
        raise TypeError("a revision is of one path; for several, pass like=jm.read(paths)")
    described = [tensor._replace(data=None) for tensor in open_arrays(like).tensors]
    return Like(Source(described), allows_unscaled=decode is False)


def _open_original(path: PathLike, decode: bool | None) -> Like:
    opened, folder, name = open_in_place(path)
    stored = derive({ALONE: opened}, (), decode=False)
    if all(tensor.data is None for tensor in stored.tensors) and not stored.out_of_reach:
        # A file of metas, such as jaxmeta's JSON, tells no more than a `TreeMeta` does.
        return open_like(stored.tree(), decode)
    with reading(str(stored.address)):
        stem = stem_of(folder, name)
        files = small_files(folder, name)
    source, beside = stored, files.contents
    transposed_keys: frozenset[str] = frozenset()
    if decode:
        source, beside = source_in_floats(stored), files_in_floats(beside)
        transposed_keys = keys_to_transpose(stored)
    tensors = [tensor._replace(meta=as_stored(tensor.meta)) for tensor in source.tensors]
    source = dataclasses.replace(source, tensors=tensors)
    metadata = {key: stored.metadata[key] for key in _KEPT_METADATA if key in stored.metadata}
    too_large = tuple(files.too_large)
    return Like(source, stem, beside, too_large, transposed_keys, decode is False, metadata)

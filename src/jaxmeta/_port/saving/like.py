"""What `save` takes from its `like`: tensors to match against, and for a path, a revision."""

import dataclasses
import os
from collections.abc import Mapping

from ..._files.opening import PathLike, open_path
from ..._files.source import Source
from ..._meta.tree import TreeMeta
from ..in_memory import open_arrays


@dataclasses.dataclass(frozen=True)
class Like:
    """The checkpoint that a save takes after.

    Attributes:
        source: Its tensors, or `None` if there is no `like`. They have values only for a path.
        stem: What the names of the weights' files start with, if `like` says.
        beside: The small files to put beside the weights. A name may have folders, with `/`.
    """

    source: Source | None = None
    stem: str | None = None
    beside: Mapping[str, bytes] = dataclasses.field(default_factory=dict)


def open_like(like: TreeMeta | PathLike | None, decode: bool | None) -> Like:
    if decode is not None and not isinstance(decode, bool):
        raise TypeError(f"decode is a bool or None, found {decode!r}")
    if like is None:
        return Like()
    if isinstance(like, str | os.PathLike):
        return Like(open_path(like))
    return Like(Source([tensor._replace(data=None) for tensor in open_arrays(like).tensors]))

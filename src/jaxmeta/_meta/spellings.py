"""The other paths that one tensor goes by. Only this file knows of the `value` key that Flax adds.

Flax keeps a parameter in a box, whose one field is `value`. So `dense/kernel` in one tree or file
may be `dense/kernel/value` in another, and is the same tensor:

- In a Linen tree, the path has the box's key, and the path without it is the tensor's *alias*.
- In an NNX tree, the path never has it.
- Orbax stores it for both. `read` leaves it out of the path, and keeps it in the meta's `name`.
"""

from collections.abc import Mapping, Sequence

from .flax_boxes import linen_box_positions
from .types import TreeDef

_BOX_KEY = "value"
_BOX_SUFFIX = f"/{_BOX_KEY}"


def aliases_in(structure: TreeDef, paths: Sequence[str]) -> dict[str, str]:
    """For each leaf's path that ends in a Linen box's key, the path without that key."""
    if not any(path.endswith(_BOX_KEY) for path in paths):
        return {}
    aliases = {}
    for position in linen_box_positions(structure):
        parent, _, key = paths[position].rpartition("/")
        if key == _BOX_KEY:
            aliases[paths[position]] = parent
    return aliases


def other_spelling(path: str) -> str:
    """`path` without a box's key if it has one, and otherwise with one."""
    if path.endswith(_BOX_SUFFIX):
        return path.removesuffix(_BOX_SUFFIX)
    return path + _BOX_SUFFIX


def file_spelling(path: str, name: str | None) -> str:
    """The path that the file's own loader would give a tensor that `read` described.

    `name` is the meta's. The result has its dots, or the box's key that `read` left out.
    """
    if name is None:
        return path
    if name.endswith(path + _BOX_SUFFIX):
        return path + _BOX_SUFFIX
    tail = name[-len(path) :]
    if tail.replace(".", "/") == path:
        return tail
    return path


def key_as_source(path: str, name: str | None, alias: str | None) -> str:
    """The key of a tree's tensor when the tree stands for a file: with its dots, and no box."""
    spelling = file_spelling(path, name)
    if spelling == path + _BOX_SUFFIX:
        return path
    return spelling if alias is None else alias


def stored_box_key(node: Mapping[object, object]) -> str | None:
    """The one key of a dict in a checkpoint, if that dict is a box around a tensor."""
    if list(node) != [_BOX_KEY] or isinstance(node[_BOX_KEY], dict | list | tuple | None):
        return None
    return _BOX_KEY

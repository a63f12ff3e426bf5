"""Warning that a load changes a Python value with which the program built its model.

A Python number in a tree may be state, such as a count of steps, or a hyperparameter, such as a
dropout rate. `load` fills both from the file, and only the second is a surprise.
"""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from .._meta.arrays import is_number
from .._meta.errors import printable
from .matching.match import Match
from .matching.new_parts import globs_for
from .user_tree import UserTree, paths_in_equinox_modules


def hyperparameters_of(tree: UserTree) -> dict[str, object]:
    """The numbers and bools in Equinox's modules, and the numbers that a `TreeMeta` only carries.

    A count starts at zero, and so is none. In a module only the int is, since a rate may be 0.0.
    """
    if not tree.numbers and len(tree.flat.positions) == len(tree.flat.leaves):
        return {}
    in_modules = set(paths_in_equinox_modules(tree.flat))
    found: dict[str, object] = {}
    for path, leaf in zip(tree.flat.leaf_paths, tree.flat.leaves, strict=True):
        value = tree.values[path] if path in tree.numbers else leaf
        if path not in in_modules:
            if is_number(leaf) and leaf != 0:
                found[path] = leaf
        elif path in tree.flags or (is_number(value) and (type(value), value) != (int, 0)):
            found[path] = value
    return found


def warn_of_changes(
    hyperparameters: Mapping[str, object], loaded: Mapping[str, object], match: Match
) -> None:
    """`loaded` has the new value of each Python number and bool that has one, by path."""
    changed = []
    for path, value in hyperparameters.items():
        if path in loaded and not _is_same(value, loaded[path]):
            changed.append(path)
    if not changed:
        return
    first = changed[0]
    others = f", and {len(changed) - 1} more" if len(changed) > 1 else ""
    rules = [f"Rule(None, {globs_for(changed, match.model.leaf_paths)})"]
    if keys := _stored_keys(changed, match):
        rules.append(f"Rule({globs_for(keys, (tensor.key for tensor in match.tensors()))}, None)")
    message = (
        f"load changed {first} from the model's {hyperparameters[first]!r} to the "
        f"stored {loaded[first]!r}{others}. To keep the model's, put {', '.join(rules)} first in "
        "rules. If the stored value is meant, build the model with it, or hold it in an array"
    )
    warnings.warn(printable(message), stacklevel=4)


def _is_same(own: object, stored: object) -> bool:
    """A number that went through `jit` before it was saved has lost digits, and is no other."""
    if isinstance(own, float) and isinstance(stored, float):
        with np.errstate(over="ignore"):
            return bool(np.array_equal(np.float32(own), np.float32(stored), equal_nan=True))
    return own == stored


def _stored_keys(paths: Iterable[str], match: Match) -> list[str]:
    wanted = set(paths)
    keys: list[str] = []
    for use in match.uses:
        if any(match.model.paths[position] in wanted for position in use.model.values()):
            keys += [tensor.key for tensor in use.stored.values()]
    return keys

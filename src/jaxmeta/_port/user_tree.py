"""A tree that the user gave to `load`, `save` or `diff`, with all that one flattening tells."""

import dataclasses
from collections.abc import Mapping

import jax

from .._files.source import Source
from .._meta.arrays import Shaped, has_values, is_number, is_tensor
from .._meta.flat import FlatTree
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .._meta.types import PyTree
from .rules.templates import as_path

# A file holds a Python number in these types, whatever JAX would narrow it to.
NUMBER_METAS: dict[type, TensorMeta] = {
    int: TensorMeta((), "int64", weak_type=True),
    float: TensorMeta((), "float64", weak_type=True),
    complex: TensorMeta((), "complex64", weak_type=True),
}


@dataclasses.dataclass(frozen=True)
class UserTree:
    """Each field but `flat` goes by path.

    Attributes:
        flat: Its metas. A Python number has one of `NUMBER_METAS`.
        values: The arrays and numbers that it holds. A meta has none.
        numbers: The tensors that are Python numbers, and so are loaded as Python numbers.
        dotted_names: Each leaf's keys joined by dots, which is the name that it is saved under.
        empty_paths: Where it holds `None`.
    """

    flat: FlatTree
    values: Mapping[str, Shaped | complex]
    numbers: frozenset[str]
    dotted_names: Mapping[str, str]
    empty_paths: tuple[str, ...]

    def with_stored_numbers(self, source: Source) -> "UserTree":
        """Makes a tensor of each Python number that a `TreeMeta` carries, if the source has it."""
        carried = {}
        for path, leaf in zip(self.flat.leaf_paths, self.flat.leaves, strict=True):
            if is_number(leaf):
                carried[path] = leaf
        if not carried:
            return self
        stored_paths = {as_path(tensor.key) for tensor in source.tensors}
        stored = {path: x for path, x in carried.items() if as_path(path) in stored_paths}
        flat = _with_number_metas(self.flat, stored)
        values = {**self.values, **stored}
        numbers = self.numbers.union(stored)
        return dataclasses.replace(self, flat=flat, values=values, numbers=numbers)


def flatten_tree(tree: PyTree) -> UserTree:
    values: dict[str, Shaped | complex] = {}
    numbers: dict[str, complex] = {}
    dotted_names = {}
    empty_paths = []

    def note(keys: list[str], leaf: object) -> None:
        path = "/".join(keys)
        dotted_names[path] = ".".join(keys)
        if leaf is None:
            empty_paths.append(path)
        elif is_number(leaf):
            values[path] = numbers[path] = leaf
        elif is_tensor(leaf) and has_values(leaf):
            values[path] = leaf

    flat = _with_number_metas(flat_view(tree, on_end=note), numbers)
    return UserTree(flat, values, frozenset(numbers), dotted_names, tuple(empty_paths))


def flatten_arrays(arrays: PyTree) -> UserTree:
    """`flatten_tree`, which also takes a mapping that is no pytree, such as `np.load` gives."""
    is_plain_mapping = isinstance(arrays, Mapping) and not jax.tree_util.is_tree_node(type(arrays))
    return flatten_tree(dict(arrays) if is_plain_mapping else arrays)


def _with_number_metas(flat: FlatTree, numbers: Mapping[str, complex]) -> FlatTree:
    if not numbers:
        return flat
    leaves = list(flat.leaves)
    for index, path in enumerate(flat.leaf_paths):
        if path in numbers:
            leaves[index] = NUMBER_METAS[type(numbers[path])]
    return FlatTree(flat.structure, leaves, flat.leaf_paths)

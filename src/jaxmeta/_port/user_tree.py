"""A tree that the user gave to `load`, `save` or `diff`, with all that one flattening tells."""

import dataclasses
from collections.abc import Iterator, Mapping

import jax

from .._meta.arrays import Shaped, has_values, is_number, is_tensor
from .._meta.flat import FlatTree
from .._meta.imported import imported_class
from .._meta.nodes import nodes_in
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .._meta.types import PyTree

# A file holds a Python number in these types, whatever JAX would narrow it to.
NUMBER_METAS: dict[type, TensorMeta] = {
    bool: TensorMeta((), "bool"),
    int: TensorMeta((), "int64", weak_type=True),
    float: TensorMeta((), "float64", weak_type=True),
    complex: TensorMeta((), "complex64", weak_type=True),
}
_LARGE_INT = TensorMeta((), "uint64", weak_type=True)


@dataclasses.dataclass(frozen=True)
class UserTree:
    """Each field but `flat` goes by path.

    Attributes:
        flat: Its metas. A Python number has its `number_meta`.
        values: The arrays and numbers that it holds. A meta has none.
        numbers: The tensors that are Python numbers, and so are loaded as Python numbers.
        dotted_names: Each leaf's keys joined by dots, which is the name that it is saved under.
        empty_paths: Where it holds `None`.
        flags: The Python bools that are state, and that are no tensors.
    """

    flat: FlatTree
    values: Mapping[str, Shaped | complex]
    numbers: frozenset[str]
    dotted_names: Mapping[str, str]
    empty_paths: tuple[str, ...]
    flags: Mapping[str, bool]

    def with_scalar_tensors(
        self, metas: Mapping[str, TensorMeta], scalars: Mapping[str, Shaped | complex]
    ) -> "UserTree":
        """Makes a tensor of the Python scalar at each path of `metas`."""
        return dataclasses.replace(
            self,
            flat=_with_metas_at(self.flat, metas),
            values={**self.values, **{path: scalars[path] for path in metas}},
            numbers=self.numbers.union(metas),
            flags={path: flag for path, flag in self.flags.items() if path not in metas},
        )


def number_meta(number: complex) -> TensorMeta:
    if type(number) is int and number >= 2**63:
        return _LARGE_INT
    return NUMBER_METAS[type(number)]


def flatten_tree(tree: PyTree) -> UserTree:
    values: dict[str, Shaped | complex] = {}
    numbers: dict[str, TensorMeta] = {}
    dotted_names = {}
    empty_paths = []

    def note(keys: list[str], leaf: object) -> None:
        path = "/".join(keys)
        dotted_names[path] = ".".join(keys)
        if leaf is None:
            empty_paths.append(path)
        elif is_number(leaf):
            values[path] = leaf
            numbers[path] = number_meta(leaf)
        elif is_tensor(leaf) and has_values(leaf):
            values[path] = leaf

    flat = _with_metas_at(flat_view(tree, on_end=note), numbers)
    return UserTree(
        flat, values, frozenset(numbers), dotted_names, tuple(empty_paths), _flags_in(flat)
    )


def flatten_arrays(arrays: PyTree) -> UserTree:
    """`flatten_tree`, which also takes a mapping that is no pytree, such as `np.load` gives."""
    is_plain_mapping = isinstance(arrays, Mapping) and not jax.tree_util.is_tree_node(type(arrays))
    return flatten_tree(dict(arrays) if is_plain_mapping else arrays)


def _with_metas_at(flat: FlatTree, metas: Mapping[str, TensorMeta]) -> FlatTree:
    if not metas:
        return flat
    leaves = list(flat.leaves)
    for index, path in enumerate(flat.leaf_paths):
        if path in metas:
            leaves[index] = metas[path]
    return FlatTree(flat.structure, leaves, flat.leaf_paths)


def _flags_in(flat: FlatTree) -> dict[str, bool]:
    if len(flat.positions) == len(flat.leaves):
        return {}
    flags = {}
    for path, leaf in zip(flat.leaf_paths, flat.leaves, strict=True):
        if type(leaf) is bool:
            flags[path] = leaf
    # Equinox keeps in `inference` how a model is being run, which is for the program to say.
    for path in paths_in_equinox_modules(flat):
        if path.rpartition("/")[2] == "inference":
            flags.pop(path, None)
    return flags


def paths_in_equinox_modules(flat: FlatTree) -> Iterator[str]:
    for first, module in nodes_in(flat.structure, imported_class("equinox", "Module")):
        yield from flat.leaf_paths[first : first + module.num_leaves]

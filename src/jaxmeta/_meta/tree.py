"""`TreeMeta`: the description of a whole pytree, as one value."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from . import placement
from .arrays import Shaped, is_array, is_number, is_tensor
from .containers import refuse_tie, require_no_hidden_tensors
from .described import DescribedTree
from .display import Renderer, html_view, treescope_view
from .errors import MetaError, UnknownNameError, located, printable, suggestions
from .flat import FlatTree
from .flax_boxes import annotations_in
from .folding import natural_key, natural_order
from .lookup import PathIndex
from .paths import OnEnd, flatten_with_paths, flatten_without_paths, join, matches
from .shapes import as_bindings
from .sharding.logical import Axes
from .sharding.sharder import MAX_REPLICATED, Rules, Sharder
from .spaces import spaces_in
from .tensor import TensorMeta, as_float_dtype, loads_of, meta_of
from .transforms import bound
from .types import PyTree, TreeDef
from .value import KeyedChildren, altered, assemble, is_value, per_value

_LINES_SHOWN = 20


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class TreeMeta(DescribedTree):
    """A pytree's structure, with a `TensorMeta` for each array, as one immutable value.

    `len`, iteration, `in` and `[]` go by path: the keys that lead to a tensor, joined by `/`.

    Args:
        tree: Any pytree of metas, arrays and Python numbers. Other leaves are carried along.

    Raises:
        MetaError: JAX has no such dtype, or a container that holds tensors is no pytree.

    >>> layer = {"w": jm.TensorMeta(("d", "d"), "float32"), "b": jm.TensorMeta(("d",), "float32")}
    >>> model = jm.TreeMeta({"layers": [layer, layer]}).bind(d=4)
    >>> list(model["layers/0"]), model.size
    (['b', 'w'], 40)
    """

    _flat: FlatTree

    def __init__(self, tree: PyTree) -> None:
        vars(self).update(vars(as_tree(tree)))

    @property
    def tree(self) -> PyTree:
        """Your own structure, holding `TensorMeta`s, built anew.

        >>> jm.describe([np.zeros(2, "int8")]).tree
        [TensorMeta((2,), 'int8')]
        """
        return self._flat.structure.unflatten(self._flat.leaves)

    def keys(self) -> tuple[str, ...]:
        """Each tensor's path, in the pytree's order. So `dict` gives the metas by path.

        >>> dict(jm.describe({"a": [np.zeros(2, "int8")]}))
        {'a/0': TensorMeta((2,), 'int8')}
        """
        return self._flat.paths

    def values(self) -> tuple[TensorMeta, ...]:
        """Each tensor's meta, in the pytree's order.

        >>> jm.describe({"a": [np.zeros(2, "int8")]}).values()
        (TensorMeta((2,), 'int8'),)
        """
        return self._flat.metas

    def items(self) -> tuple[tuple[str, TensorMeta], ...]:
        """Each tensor's path and meta, in the pytree's order.

        >>> jm.describe({"a": [np.zeros(2, "int8")]}).items()
        (('a/0', TensorMeta((2,), 'int8')),)
        """
        return tuple(zip(self._flat.paths, self._flat.metas, strict=True))

    def __len__(self) -> int:
        return len(self._flat.metas)

    def __iter__(self) -> Iterator[str]:
        return iter(self._flat.paths)

    def __contains__(self, path: object) -> bool:
        return path in _index_of(self).spans

    def __getitem__(self, path: str) -> Any:
        """The `TensorMeta` at `path`, or the `TreeMeta` under it."""
        if not isinstance(path, str):
            raise TypeError(f'a path is a str such as "layers/0", found {path!r}')
        index = _index_of(self)
        if path not in index.spans:
            raise UnknownNameError(f"no tensor is at {path!r}{suggestions(path, index.spans)}")
        metas = index.metas.get(path)
        if metas is None:
            return self._subtree(path)
        if len(metas) > 1:
            raise collision(path)
        return metas[0]

    def map(self, fn: Callable[..., object], *, with_path: bool = False) -> TreeMeta:
        """Transforms each tensor's meta.

        Args:
            fn: Takes a meta, and gives a meta, an array, a tree of those or `None`.
            with_path: Whether `fn` takes the path first.

        Returns:
            The tree of the results.

        Raises:
            MetaError: `fn` raised one. It gains the tensor's path.

        >>> jm.describe([np.zeros(2)]).map(lambda meta: meta.replace(dtype="int8")).nbytes
        2
        """

        def apply(path: str, meta: TensorMeta) -> PyTree:
            result = fn(path, meta) if with_path else fn(meta)
            if isinstance(result, TensorMeta) or result is None:
                return result
            subtree = as_tree(result, scalars=False)
            if not subtree:
                raise TypeError(f"map's function must give metas or None, found {result!r}")
            return subtree.tree

        results = self._flat.each(apply)
        if all(isinstance(result, TensorMeta) for result in results):
            return tree_of(self._flat.with_metas(results))
        return as_tree(self._flat.rebuild(results), scalars=False)

    def filter(self, glob: str) -> TreeMeta:
        """Chooses tensors by path.

        Args:
            glob: What a whole path must match. `*` also matches `/`.

        Returns:
            The same structure, with `None` for each other tensor.

        >>> list(jm.describe({"a": {"w": 0.0, "b": 0.0}}).filter("*/w"))
        ['a/w']
        """
        return self.map(lambda path, meta: meta if matches(glob, path) else None, with_path=True)

    @property
    def is_static(self) -> bool:
        """Whether every dim of every tensor is a size.

        >>> jm.TreeMeta([jm.TensorMeta(("n",), "int8")]).is_static
        False
        """
        return all(meta.is_static for meta in self._flat.metas)

    @property
    def size(self) -> int:
        """The number of elements in all. It is a `MetaError` unless every dim is a size.

        >>> jm.describe([np.zeros(2), np.zeros(3)]).size
        5
        """
        return sum(self._flat.each(lambda _, meta: meta.size))

    @property
    def nbytes(self) -> int:
        """The bytes in all. It is a `MetaError` if a dim or a dtype does not tell them.

        >>> jm.describe([np.zeros(2, "int32"), np.zeros(3, "int8")]).nbytes
        11
        """
        return sum(self._flat.each(lambda _, meta: meta.nbytes))

    @property
    def nbytes_per_device(self) -> int:
        """The bytes on the device that holds most. Unplaced tensors count whole.

        >>> mesh = jax.sharding.AbstractMesh((4,), ("x",))
        >>> jm.describe([np.zeros(8, "int8")]).shard(mesh, fsdp="x").nbytes_per_device
        2
        """
        sizes = self._flat.each(lambda _, meta: meta.nbytes_per_device)
        shardings = [meta.sharding for meta in self._flat.metas]
        return placement.fullest_device(zip(shardings, sizes, strict=True))

    def nbytes_in(self, memory_kind: str) -> int:
        """The bytes in one kind of memory, for the device that has most there.

        Args:
            memory_kind: `"device"`, where unplaced tensors count whole, or `"pinned_host"`.

        Returns:
            A number of bytes.

        Raises:
            MetaError: There is no such kind, or a dim or a dtype does not tell the bytes.

        >>> mesh = jax.sharding.AbstractMesh((4,), ("x",))
        >>> state = jm.describe([np.zeros(8, "int8")]).shard(mesh, memory_kind="pinned_host")
        >>> state.nbytes_in("device"), state.nbytes_in("pinned_host")
        (0, 8)
        """
        loads = itertools.chain.from_iterable(self._flat.each(lambda _, meta: loads_of(meta)))
        return placement.fullest_device(loads, placement.as_memory_kind(memory_kind))

    def bind(
        self, mapping: Mapping[str, object] | Iterable[tuple[str, object]] = (), /, **dims: object
    ) -> TreeMeta:
        """Gives named dims their sizes, in every tensor.

        Args:
            mapping: Sizes or expressions, by name, and a tuple of them for a `"*name"`.
            dims: More of them, as keywords.

        Returns:
            The tree with those names replaced. Other names stay.

        Raises:
            MetaError: No dim has such a name, or a size does not fit a sharding or a scale.

        >>> jm.TreeMeta({"x": jm.TensorMeta(("n", "2*n"), "int8")}).bind(n=3)["x"].shape
        (3, 6)
        """
        bindings = as_bindings(dict(mapping, **dims), self._flat.dim_names())
        return tree_of(self._flat.transform(lambda meta: bound(meta, bindings)))

    def batched(self, *dims: object) -> TreeMeta:
        """Adds leading dims to every tensor.

        Args:
            dims: Sizes or names. They are unsplit, and share any scales.

        Returns:
            The tree with `dims` in front of every tensor's.

        Raises:
            MetaError: A dim is not valid.

        >>> jm.describe({"x": np.zeros(3)}).batched("batch")["x"].shape
        ('batch', 3)
        """
        return tree_of(self._flat.transform(lambda meta: meta.batched(*dims)))

    def cast_floats(self, dtype: object) -> TreeMeta:
        """Changes the precision.

        Args:
            dtype: A float dtype.

        Returns:
            The tree with its floats in `dtype`. Other tensors, and quantized ones, stay.

        Raises:
            MetaError: `dtype` is no float.

        >>> jm.describe({"w": np.zeros(3), "n": np.int8(0)}).cast_floats("bf16").nbytes
        7
        """
        dtype = as_float_dtype(dtype)
        return tree_of(self._flat.transform(lambda meta: meta.cast_floats(dtype)))

    def canonical(self) -> TreeMeta:
        """The tree with dtypes as JAX would now hold them: 32 bits wide, unless x64 is on.

        >>> print(jm.describe({"w": np.zeros(3, "float64")}).canonical()["w"])
        float32[3]
        """
        return tree_of(self._flat.transform(TensorMeta.canonical))

    def shard(
        self,
        mesh: Mesh | AbstractMesh,
        *,
        rules: Rules = (),
        axes: Axes | None = None,
        fsdp: str | Sequence[str] | None = None,
        max_replicated: int = MAX_REPLICATED,
        like: PyTree = None,
        uneven: str = "error",
        memory_kind: str | None = None,
    ) -> TreeMeta:
        """Chooses each tensor's sharding. Nothing is allocated.

        A tensor's spec comes from `rules`, or else from `like`, or else from its Flax annotation or
        its named dims through `axes`, or else is the one that it has.

        Args:
            mesh: A `Mesh`, or an `AbstractMesh` to plan for devices that are not here.
            rules: Pairs of a path's glob and a `PartitionSpec`. The first that matches counts.
            axes: The mesh axes for each logical name: a dict, or pairs as in Flax's
                `logical_axis_rules`, of which earlier ones win and unused ones are fine.
            fsdp: Mesh axes that then split the largest unsplit dim, unless the rule is `P()`.
            max_replicated: The most bytes of a tensor that `fsdp` may fail to split.
            like: A sharded tree, such as the parameters. A tensor whose path ends with one of its
                paths takes that one's splits, on the dims that can be told apart.
            uneven: `"replicate"` drops a split that does not divide its dim, and `"error"` raises.
            memory_kind: `"pinned_host"` offloads, and `"device"` brings back. `None` leaves it.

        Returns:
            The tree with a `NamedSharding` for each tensor.

        Raises:
            MetaError: A rule or a name applies nowhere, a split is uneven, or a tensor exceeds
                `max_replicated`.

        >>> mesh = jax.sharding.AbstractMesh((4,), ("x",))
        >>> jm.describe({"w": np.zeros((2, 8))}).shard(mesh, fsdp="x")["w"].sharding.spec
        P(None, 'x')
        """
        sharder = Sharder(mesh, rules, axes, fsdp, max_replicated, like, uneven, memory_kind)
        flat = self._flat
        annotations = annotations_in(flat.structure)
        sharder.require_used(
            [*flat.paths, *flat.aliases.values()], flat.metas, annotations.values()
        )
        sharded = flat.each(
            sharder.apply, map(annotations.get, flat.positions), map(flat.aliases.get, flat.paths)
        )
        return tree_of(flat.with_metas(sharded))

    def __repr__(self) -> str:
        if not self:
            return "TreeMeta()"
        lines = []
        for index in natural_order(self.keys())[:_LINES_SHOWN]:
            path, meta = self.keys()[index], self.values()[index]
            lines.append(f"  {printable(path)}: {altered(meta, name=None)}\n")
        if len(self) > _LINES_SHOWN:
            lines.append(f"  ... and {len(self) - _LINES_SHOWN:,} more\n")
        return f"TreeMeta(\n{''.join(lines)})"

    def _repr_html_(self) -> str | None:
        return html_view(self)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> object:
        return treescope_view(self, path, subtree_renderer)

    def _ipython_key_completions_(self) -> list[str]:
        return sorted(_index_of(self).spans, key=natural_key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TreeMeta):
            return NotImplemented
        ours, theirs = self._flat, other._flat
        return self is other or (
            hash(self) == hash(other)
            and ours.structure == theirs.structure
            and list(map(type, ours.leaves)) == list(map(type, theirs.leaves))
            and ours.leaves == theirs.leaves
        )

    def __hash__(self) -> int:
        return _hash_of(self)

    def __reduce__(self) -> tuple[object, ...]:
        return from_parts, (self._flat.structure, self._flat.leaves, self._flat.leaf_paths)

    def tree_flatten_with_keys(self) -> tuple[KeyedChildren, tuple[TreeMeta, tuple[int, ...]]]:
        indices = _quantized_indices(self)
        if not indices:
            return [], (self, indices)
        paths, metas = self._flat.paths, self._flat.metas
        keyed = [(jax.tree_util.DictKey(paths[index]), metas[index].quant) for index in indices]
        return keyed, (_without_quants(self), indices)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[TreeMeta, tuple[int, ...]], quants: Iterable[object]
    ) -> TreeMeta:
        plain, indices = static
        if not indices:
            return plain
        metas = list(plain._flat.metas)
        for index, quant in zip(indices, quants, strict=True):
            metas[index] = altered(metas[index], quant=quant)
        return tree_of(plain._flat.with_metas(metas))

    @property
    def _aliases(self) -> dict[str, str]:
        return self._flat.aliases

    def _subtree(self, prefix: str) -> TreeMeta:
        index = _index_of(self)
        paths, leaves = index.leaves_under(prefix)
        span = index.spans[prefix]
        if len(leaves) == len(span):
            for structure in index.structures_of(span):
                subtree = as_tree(structure.unflatten(leaves), scalars=False)
                if subtree._flat.leaf_paths == tuple(paths):
                    return subtree
        # No container stands for the prefix, as for "a" in `{"a/b": x, "a/c": y}`, so make one.
        if len(set(paths)) < len(paths):
            [(repeated, _)] = collections.Counter(paths).most_common(1)
            raise collision(join(prefix, repeated))
        return as_tree(collections.OrderedDict(zip(paths, leaves, strict=True)), scalars=False)


@per_value
def _hash_of(tree: TreeMeta) -> int:
    # Leaves that are not tensors are left out, as they need not be hashable.
    return hash((tree._flat.paths, tree._flat.metas))


@per_value
def _quantized_indices(tree: TreeMeta) -> tuple[int, ...]:
    indices = []
    for index, meta in enumerate(tree.values()):
        if meta.quant is not None:
            indices.append(index)
    return tuple(indices)


@per_value
def _without_quants(tree: TreeMeta) -> TreeMeta:
    return tree_of(tree._flat.with_metas([altered(meta, quant=None) for meta in tree.values()]))


@per_value
def _index_of(tree: TreeMeta) -> PathIndex:
    return PathIndex(tree._flat)


def tree_of(flat: FlatTree) -> TreeMeta:
    return assemble(TreeMeta, _flat=flat)


def from_parts(structure: TreeDef, leaves: Iterable[object], paths: Iterable[str]) -> TreeMeta:
    # Stored pickles name this function.
    return tree_of(FlatTree(structure, leaves, paths))


def collision(path: str) -> MetaError:
    return MetaError(f"two leaves have the path {path!r}; rename one of them")


def flatten(tree: PyTree) -> tuple[list[Any], TreeDef]:
    """The leaves and the structure of `tree`, in which a meta is a leaf."""
    return flatten_without_paths(tree, is_value)


def as_tree(
    tree: PyTree, *, scalars: bool = True, opaque: bool = False, on_end: OnEnd | None = None
) -> TreeMeta:
    """The `TreeMeta` of anything. A lone tensor is a tree of one leaf, with an empty path.

    With `scalars`, Python's numbers count as tensors. With `opaque`, any other leaf that is not an
    array or a meta is carried along unexamined, even if it holds tensors.
    """
    if isinstance(tree, TreeMeta):
        return tree
    paths, leaves, structure = flatten_with_paths(
        tree, is_value, on_tie=None if opaque else refuse_tie, on_end=on_end
    )
    if not opaque:
        require_no_hidden_tensors(paths, leaves)
    has_subtrees = False
    for index, leaf in enumerate(leaves):
        if not is_value(leaf):
            try:
                if is_array(leaf):
                    leaf = meta_of(leaf)
                elif (not opaque and is_tensor(leaf)) or (scalars and is_number(leaf)):
                    leaf = described(leaf)
            except MetaError as error:
                raise located(paths[index], error) from None
        if isinstance(leaf, TreeMeta):
            has_subtrees = True
            leaf = leaf.tree
        leaves[index] = leaf
    if has_subtrees:
        # JAX has no public way to graft one structure into another, other than to flatten both.
        return as_tree(structure.unflatten(leaves), scalars=False, opaque=True)
    return from_parts(structure, leaves, paths)


def described(leaf: Shaped | complex) -> TensorMeta | TreeMeta:
    """The meta of one leaf. It is a tree for Gymnasium's `Dict` and `Tuple` spaces."""
    spaces = spaces_in(leaf)
    if spaces is None:
        return meta_of(leaf)
    return as_tree(spaces)


def flat_view(metas: PyTree, *, on_end: OnEnd | None = None) -> FlatTree:
    """The flat view of a `metas` argument: a meta, an array, or a tree of them.

    The view has only metas. A caller that needs the arrays too gets them through `on_end`, which
    sees each leaf as the tree is flattened. A lone meta or `TreeMeta` has none to show.
    """
    if isinstance(metas, TreeMeta):
        return metas._flat
    if isinstance(metas, TensorMeta):
        return FlatTree.of_one(metas)
    flat = as_tree(metas, on_end=on_end)._flat
    if flat.is_lone and not flat.metas:
        raise TypeError(f"expected a meta, an array or a tree of them, found {metas!r}")
    # `zeros((2, 3))` would otherwise be a pair of scalars.
    if type(metas) in (tuple, list) and metas and all(type(item) is int for item in metas):
        raise TypeError(
            f"expected metas, found the shape {metas}; write TensorMeta({metas}, dtype)"
        )
    return flat

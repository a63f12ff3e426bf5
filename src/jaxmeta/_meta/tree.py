"""`TreeMeta`: the description of a whole pytree, as one value."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh

from . import placement
from .arrays import is_array, is_number
from .containers import require_no_hidden_tensors
from .errors import MetaError, UnknownNameError, located, printable, suggestions
from .paths import flatten_with_paths, join, matches
from .shapes import as_bindings
from .sharder import MAX_REPLICATED, Axes, Rules, Sharder
from .tensor import TensorMeta, as_float_dtype, meta_of
from .value import Value, assemble

T = TypeVar("T")
_LINES_SHOWN = 20


class Specs(tuple[Any, ...]):
    """The array type of each tensor in a tree, hashed once."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class TreeMeta(Value):
    """A pytree's structure, with a `TensorMeta` for each array. Other leaves are carried along.

    >>> layer = {"w": TensorMeta(("d", "d"), "float32"), "b": TensorMeta(("d",), "float32")}
    >>> model = TreeMeta({"layers": [layer, layer]}).bind(d=4)
    >>> list(model["layers/0"]), model.size
    (['b', 'w'], 40)
    """

    _treedef: Any
    _leaves: tuple[Any, ...]
    _leaf_paths: tuple[str, ...]

    def __init__(self, tree: Any) -> None:
        vars(self).update(vars(as_tree(tree)))

    @property
    def tree(self) -> Any:
        """The user's own structure, holding `TensorMeta`s, built anew."""
        return self._treedef.unflatten(self._leaves)

    def items(self) -> tuple[tuple[str, TensorMeta], ...]:
        """Each tensor's path and meta."""
        return tuple(zip(self._paths, self._metas, strict=True))

    def __len__(self) -> int:
        return len(self._metas)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __contains__(self, path: object) -> bool:
        return path in self._spans

    def __getitem__(self, path: str) -> Any:
        """The `TensorMeta` at `path`, or the `TreeMeta` under it."""
        if not isinstance(path, str):
            raise TypeError(f'a path is a str such as "layers/0", found {path!r}')
        if path not in self._spans:
            raise UnknownNameError(f"no tensor is at {path!r}{suggestions(path, self._spans)}")
        first, last = self._spans[path]
        span = list(
            zip(self._leaf_paths[first : last + 1], self._leaves[first : last + 1], strict=True)
        )
        exact = [leaf for at, leaf in span if at == path and isinstance(leaf, TensorMeta)]
        if len(exact) > 1:
            raise collision(path)
        return exact[0] if exact else self._subtree(path, span, first)

    def map(self, fn: Callable[..., Any], *, with_path: bool = False) -> TreeMeta:
        """The tree of `fn(meta)`, or of `fn(path, meta)`. `fn` gives metas, arrays or `None`."""

        def apply(path: str, meta: TensorMeta) -> Any:
            result = fn(path, meta) if with_path else fn(meta)
            if isinstance(result, TensorMeta) or result is None:
                return result
            described = as_tree(result, scalars=False)
            if not described:
                raise TypeError(f"map's function must give metas or None, found {result!r}")
            return described.tree

        results = self._each(apply)
        if all(isinstance(result, TensorMeta) for result in results):
            return self._with(results)
        return as_tree(self._rebuild(results), scalars=False)

    def filter(self, glob: str) -> TreeMeta:
        """The tree with `None` for each tensor whose path does not match `glob`."""
        return self.map(lambda path, meta: meta if matches(glob, path) else None, with_path=True)

    @property
    def is_static(self) -> bool:
        """Whether every dim of every tensor is a size."""
        return all(meta.is_static for meta in self._metas)

    @property
    def size(self) -> int:
        """The number of elements in all."""
        return sum(self._each(lambda _, meta: meta.size))

    @property
    def nbytes(self) -> int:
        """The bytes in all."""
        return sum(self._each(lambda _, meta: meta.nbytes))

    @property
    def nbytes_per_device(self) -> int:
        """The bytes on the device that holds most. Unplaced tensors count whole."""
        sizes = self._each(lambda _, meta: meta.nbytes_per_device)
        return placement.fullest_device(zip((m.sharding for m in self._metas), sizes, strict=True))

    def bind(
        self, mapping: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), /, **dims: Any
    ) -> TreeMeta:
        """The tree with these names replaced by sizes. Other names stay."""
        bindings = as_bindings(dict(mapping, **dims), self._dim_names())
        return self._transform(lambda meta: meta._bind(bindings))

    def batched(self, *dims: Any) -> TreeMeta:
        """The tree with `dims` in front of every tensor's."""
        return self._transform(lambda meta: meta.batched(*dims))

    def cast_floats(self, dtype: Any) -> TreeMeta:
        """The tree with its floats in this dtype."""
        dtype = as_float_dtype(dtype)
        return self._transform(lambda meta: meta.cast_floats(dtype))

    def canonical(self) -> TreeMeta:
        """The tree with dtypes as JAX would now hold them."""
        return self._transform(TensorMeta.canonical)

    def shard(
        self,
        mesh: Mesh | AbstractMesh,
        *,
        rules: Rules = (),
        axes: Axes | None = None,
        fsdp: str | Sequence[str] | None = None,
        max_replicated: int = MAX_REPLICATED,
    ) -> TreeMeta:
        """The tree placed on `mesh`.

        A tensor's spec comes from the first of `rules` (path glob, spec) that matches, or else
        `axes` (named dim to mesh axis), or else the spec that it has. Then `fsdp` splits its
        largest unsplit dim, unless its rule is `P()`. A tensor of over `max_replicated` bytes that
        `fsdp` cannot split is an error.
        """
        sharder = Sharder(mesh, rules, axes, fsdp, max_replicated)
        sharder.require_used(self._paths, self._metas)
        return self._with(self._each(sharder.apply))

    def __repr__(self) -> str:
        shown = itertools.islice(zip(self._paths, self._metas, strict=True), _LINES_SHOWN)
        lines = [f"  {printable(path)}: {meta._with(name=None)}\n" for path, meta in shown]
        if len(self) > _LINES_SHOWN:
            lines.append(f"  ... and {len(self) - _LINES_SHOWN:,} more\n")
        return f"TreeMeta(\n{''.join(lines)})" if lines else "TreeMeta()"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TreeMeta):
            return NotImplemented
        return self is other or (
            self._hash == other._hash
            and self._treedef == other._treedef
            and list(map(type, self._leaves)) == list(map(type, other._leaves))
            and self._leaves == other._leaves
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return from_parts, (self._treedef, self._leaves, self._leaf_paths)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        if not self._quantized:
            return (), (self, ())
        keyed = [
            (jax.tree_util.DictKey(self._paths[index]), self._metas[index].quant)
            for index in self._quantized
        ]
        return keyed, (self._unquantized, self._quantized)

    @classmethod
    def tree_unflatten(cls, static: tuple[TreeMeta, tuple[int, ...]], quants: Any) -> TreeMeta:
        plain, indices = static
        if not indices:
            return plain
        metas = list(plain._metas)
        for index, quant in zip(indices, quants, strict=True):
            metas[index] = metas[index]._with(quant=quant)
        return plain._with(metas)

    @functools.cached_property
    def _positions(self) -> tuple[int, ...]:
        """Where the tensors stand among the leaves."""
        return tuple(i for i, leaf in enumerate(self._leaves) if isinstance(leaf, TensorMeta))

    @functools.cached_property
    def _metas(self) -> tuple[TensorMeta, ...]:
        return tuple(map(self._leaves.__getitem__, self._positions))

    @functools.cached_property
    def _paths(self) -> tuple[str, ...]:
        return tuple(map(self._leaf_paths.__getitem__, self._positions))

    @functools.cached_property
    def _hash(self) -> int:
        # Carried leaves stay out, as they need not be hashable.
        return hash((self._paths, self._metas))

    @functools.cached_property
    def _spec(self) -> Specs:
        return Specs(meta._spec for meta in self._metas)

    @functools.cached_property
    def _is_encoded(self) -> bool:
        return any(meta._is_encoded for meta in self._metas)

    @functools.cached_property
    def _quantized(self) -> tuple[int, ...]:
        return tuple(i for i, meta in enumerate(self._metas) if meta.quant is not None)

    @functools.cached_property
    def _unquantized(self) -> TreeMeta:
        return self._with([meta._with(quant=None) for meta in self._metas])

    @functools.cached_property
    def _spans(self) -> dict[str, tuple[int, int]]:
        """For each tensor's path and each prefix of one, its first and its last leaf."""
        spans: dict[str, tuple[int, int]] = {}
        for position, path in enumerate(self._leaf_paths):
            for prefix in itertools.accumulate(path.split("/"), "{}/{}".format):
                spans[prefix] = spans.get(prefix, (position,))[0], position
        is_tensor = (isinstance(leaf, TensorMeta) for leaf in self._leaves)
        before = list(itertools.accumulate(is_tensor, initial=0))
        return {at: span for at, span in spans.items() if before[span[1] + 1] > before[span[0]]}

    def _subtree(self, prefix: str, span: list[tuple[str, Any]], first: int) -> TreeMeta:
        under = [(at[len(prefix) + 1 :], leaf) for at, leaf in span if at.startswith(f"{prefix}/")]
        paths, leaves = zip(*under, strict=True)
        node, start = self._treedef, 0
        while len(under) == len(span) and node.num_leaves >= len(span) and node.children():
            for node in node.children():  # noqa: B020
                if start + node.num_leaves > first:
                    break
                start += node.num_leaves
            if node.num_leaves == len(span):
                found = as_tree(node.unflatten(leaves), scalars=False)
                if found._leaf_paths == paths:
                    return found
        # Keys that hold slashes of their own make prefixes that no container stands for.
        if len(set(paths)) < len(paths):
            raise collision(join(prefix, collections.Counter(paths).most_common(1)[0][0]))
        return as_tree(collections.OrderedDict(under), scalars=False)

    def _dim_names(self) -> set[str]:
        return set().union(
            *(meta._dim_names() for meta in {id(m): m for m in self._metas}.values())
        )

    def _each(self, fn: Callable[[str, TensorMeta], T]) -> list[T]:
        """`fn(path, meta)` for each tensor. An error gains the path."""
        results = []
        for path, meta in zip(self._paths, self._metas, strict=True):
            try:
                results.append(fn(path, meta))
            except MetaError as error:
                is_located = path == meta.name and str(error).startswith(f"{printable(path)}: ")
                raise located(None if is_located else path, error) from None
        return results

    def _transform(self, fn: Callable[[TensorMeta], TensorMeta]) -> TreeMeta:
        """`map` for a pure `fn`, which runs once for a meta that several leaves share."""
        done: dict[int, TensorMeta] = {}
        return self._with(
            self._each(lambda _, meta: done.get(id(meta)) or done.setdefault(id(meta), fn(meta)))
        )

    def _merge(self, values: Sequence[Any]) -> Sequence[Any]:
        """The leaves, with `values` in place of the tensors."""
        if len(values) == len(self._leaves):
            return values
        leaves = list(self._leaves)
        for position, value in zip(self._positions, values, strict=True):
            leaves[position] = value
        return leaves

    def _rebuild(self, values: Sequence[Any]) -> Any:
        """The user's structure, with `values` in place of the tensors."""
        return self._treedef.unflatten(self._merge(values))

    def _with(self, metas: Sequence[TensorMeta]) -> TreeMeta:
        return from_parts(self._treedef, self._merge(metas), self._leaf_paths)


def from_parts(treedef: Any, leaves: Iterable[Any], paths: Iterable[str]) -> TreeMeta:
    return assemble(TreeMeta, _treedef=treedef, _leaves=tuple(leaves), _leaf_paths=tuple(paths))


def collision(path: str) -> MetaError:
    return MetaError(f"two leaves have the path {path!r}; rename one of them")


def is_value(node: Any) -> bool:
    return isinstance(node, Value)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves and the structure of `tree`, in which a meta is a leaf."""
    return jax.tree.flatten(tree, is_value)


def as_tree(tree: Any, *, scalars: bool = True, opaque: bool = False) -> TreeMeta:
    """The `TreeMeta` of anything. A lone tensor is a tree of one leaf, with an empty path.

    With `opaque`, objects that are no pytrees are carried along even if they hold arrays.
    """
    if isinstance(tree, TreeMeta):
        return tree
    paths, leaves, treedef = flatten_with_paths(tree, is_value)
    for index, leaf in enumerate(leaves):
        if not is_value(leaf) and (is_array(leaf) or (scalars and is_number(leaf))):
            try:
                leaves[index] = meta_of(leaf)
            except MetaError as error:
                raise located(paths[index], error) from None
    if not opaque:
        require_no_hidden_tensors(paths, leaves)
    if any(isinstance(leaf, TreeMeta) for leaf in leaves):
        opened = [leaf.tree if isinstance(leaf, TreeMeta) else leaf for leaf in leaves]
        return as_tree(treedef.unflatten(opened), scalars=False, opaque=True)
    return from_parts(treedef, leaves, paths)


def as_metas(metas: Any) -> TreeMeta:
    """A `metas` argument as a tree, with its paths set for messages."""
    if isinstance(metas, TensorMeta):
        return from_parts(_LEAF, [metas], [metas.name or ""])
    tree = as_tree(metas)
    if tree._treedef == _LEAF and not tree:
        raise TypeError(f"expected a meta, an array or a tree of them, found {metas!r}")
    # `zeros((2, 3))` would otherwise be a pair of scalars.
    if type(metas) in (tuple, list) and metas and all(type(item) is int for item in metas):
        raise TypeError(
            f"expected metas, found the shape {metas}; write TensorMeta({metas}, dtype)"
        )
    return tree


def unwrapped(tree: TreeMeta) -> TensorMeta | TreeMeta:
    """`tree`, or its one tensor if there is nothing around it."""
    return tree._metas[0] if tree and tree._treedef == _LEAF else tree


_LEAF = jax.tree.structure(0)


def describe(x: Any, *, name: str | None = None, scalars: bool = True) -> Any:
    """The `TensorMeta` of an array or a scalar, or the `TreeMeta` of a tree. No data moves.

    In a tree, `name` becomes the front of each tensor's name, and `scalars=False` carries Python
    ints and floats along as they are.

    >>> import numpy as np
    >>> print(describe(np.zeros((2, 3), "float16"), name="x"))
    x: float16[2,3]
    """
    if isinstance(x, TensorMeta | int | float | complex) or is_array(x):
        return meta_of(x) if name is None else meta_of(x).replace(name=name)
    tree = as_tree(x, scalars=scalars)
    if tree._treedef == _LEAF and not tree:
        raise TypeError(f"expected an array or a pytree, found {type(x).__name__}")
    if name is None:
        return tree
    return tree.map(lambda path, meta: meta.replace(name=join(name, path)), with_path=True)

"""`OperationMeta` and `GraphMeta`: a model's operations, with their inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import TypeVar

import jax

from .display import Renderer, treescope_view
from .errors import MetaError, UnknownNameError, locating, printable, suggestions
from .flops import Flops, as_flops, total
from .shapes import Bindings, as_bindings, as_int, bind_dim, dim_names
from .tensor import TensorMeta
from .transforms import bound, names_in
from .tree import TreeMeta, as_tree, flat_view, tree_of
from .types import PyTree
from .value import CHILD, Record, altered, per_value

T = TypeVar("T")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False)
class OperationMeta(Record):
    """One operation of a graph.

    Args:
        inputs: Its input tensors, parameters included. An omitted optional one is `None`.
        outputs: Its output tensors. An omitted optional one is `None`.
        name: Its name, which no other operation in the graph has.
        type: What it does, such as `"Relu"`.
        order: Its place in executing order.
        subgraphs: The bodies of a loop, a branch or a call.
        flops: Twice the multiply-adds of its matrix products and convolutions, with every run of
            its subgraphs: a size, an expression over named dims, or `None` for unknown.

    Raises:
        MetaError: `flops` is negative, or is no expression.
        TypeError: An input or an output is no `TensorMeta`.

    >>> x = jm.TensorMeta((2,), "float32", name="x")
    >>> print(jm.OperationMeta([x], [x.replace(name="y")], name="act", type="Relu", order=0))
    0 act = Relu(x: float32[2]) -> (y: float32[2])
    """

    inputs: tuple[TensorMeta | None, ...] = dataclasses.field(metadata=CHILD)
    outputs: tuple[TensorMeta | None, ...] = dataclasses.field(metadata=CHILD)
    name: str
    type: str
    order: int
    subgraphs: tuple[GraphMeta, ...] = dataclasses.field(default=(), metadata=CHILD)
    flops: Flops = 0

    def __init__(
        self,
        inputs: Iterable[TensorMeta | None],
        outputs: Iterable[TensorMeta | None],
        *,
        name: str,
        type: str,
        order: int,
        subgraphs: Iterable[GraphMeta] = (),
        flops: Flops = 0,
    ) -> None:
        if not isinstance(name, str) or not isinstance(type, str):
            raise TypeError(f"name and type are str, found {name!r} and {type!r}")
        vars(self).update(
            inputs=_tuple_of(TensorMeta | None, inputs, "inputs"),
            outputs=_tuple_of(TensorMeta | None, outputs, "outputs"),
            name=name,
            type=type,
            order=as_int(order, "order is an int"),
            subgraphs=_tuple_of(GraphMeta, subgraphs, "subgraphs"),
            flops=as_flops(flops),
        )

    @property
    def num_inputs(self) -> int:
        """The number of inputs, omitted ones included.

        >>> jm.trace(lambda x: x + x, jnp.ones(2)).operations[0].num_inputs
        2
        """
        return len(self.inputs)

    @property
    def num_outputs(self) -> int:
        """The number of outputs, omitted ones included.

        >>> jm.trace(lambda x: x + x, jnp.ones(2)).operations[0].num_outputs
        1
        """
        return len(self.outputs)

    def __str__(self) -> str:
        inputs = ", ".join(map(str, self.inputs))
        outputs = ", ".join(map(str, self.outputs))
        return printable(f"{self.order} {self.name} = {self.type}({inputs}) -> ({outputs})")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class GraphMeta(Record):
    """A model's operations, with its inputs, outputs and constants.

    Args:
        inputs: A meta or a tree, which is kept as a `TreeMeta`.
        outputs: A meta or a tree, which is kept as a `TreeMeta`.
        operations: `OperationMeta`s, which are kept in executing order.
        constants: A tree of the weights and other constants.
        name: The model's name.

    Raises:
        MetaError: Two operations have one name.

    >>> x, y = (jm.TensorMeta((2,), "float32", name=name) for name in "xy")
    >>> jm.GraphMeta([x], [y], [jm.OperationMeta([x], [y], name="act", type="Relu", order=0)])
    GraphMeta(inputs: 1, outputs: 1, constants: 0, operations: 1)
    """

    inputs: TreeMeta = dataclasses.field(metadata=CHILD)
    outputs: TreeMeta = dataclasses.field(metadata=CHILD)
    operations: tuple[OperationMeta, ...] = dataclasses.field(metadata=CHILD)
    constants: TreeMeta = dataclasses.field(metadata=CHILD)
    name: str | None = None

    def __init__(
        self,
        inputs: PyTree,
        outputs: PyTree,
        operations: Iterable[OperationMeta],
        *,
        constants: PyTree = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name is a str, found {name!r}")
        operations = _tuple_of(OperationMeta, operations, "operations")
        ordered = sorted(operations, key=lambda operation: operation.order)
        names = set()
        for operation in ordered:
            if operation.name in names:
                raise MetaError(f"two operations are named {operation.name!r}; rename one of them")
            names.add(operation.name)
        vars(self).update(
            inputs=as_tree(inputs),
            outputs=as_tree(outputs),
            operations=tuple(ordered),
            constants=as_tree({} if constants is None else constants),
            name=name,
        )

    @property
    def flops(self) -> Flops:
        """The sum of the operations' `flops`: a size, an expression, or `None` if one is unknown.

        >>> jm.trace(jnp.matmul, jm.TensorMeta(("b", 3), "float32"), jnp.ones((3, 4))).flops
        '24*b'
        """
        return _flops_of(self)

    def bind(
        self, mapping: Mapping[str, object] | Iterable[tuple[str, object]] = (), /, **dims: object
    ) -> GraphMeta:
        """Gives named dims their sizes, in every tensor, count of FLOPs and subgraph.

        Args:
            mapping: Sizes or expressions, by name, and a tuple of them for a `"*name"`.
            dims: More of them, as keywords.

        Returns:
            The graph with those names replaced. Other names stay.

        Raises:
            MetaError: No dim has such a name, or a size does not fit a sharding or a scale.

        >>> graph = jm.trace(jnp.matmul, jm.TensorMeta(("b", 3), "float32"), jnp.ones((3, 4)))
        >>> graph.bind(b=10).flops
        240
        """
        return _Binder(as_bindings(dict(mapping, **dims), _dim_names_in(self))).graph(self)

    def operation(self, name: str) -> OperationMeta:
        """Finds an operation, in constant time.

        Args:
            name: Its name, here or in a subgraph.

        Returns:
            Its `OperationMeta`.

        Raises:
            MetaError: There is none. The error is a `KeyError` too.

        >>> jm.trace(lambda x: -x, jnp.ones(2)).operation("neg").order
        0
        """
        return _look_up(_operations_by_name(self), name, "operation")

    def tensor(self, name: str) -> TensorMeta:
        """Finds a tensor, in constant time.

        Args:
            name: Its name, or its path among the inputs or outputs. An operation's name stands for
                its first output, as `"op"` does for `"op:0"`.

        Returns:
            Its `TensorMeta`.

        Raises:
            MetaError: There is none. The error is a `KeyError` too.

        >>> print(jm.trace(lambda x: -x, jnp.ones(2)).tensor("neg"))
        neg:0: float32[2]
        """
        tensors = _tensors_by_name(self)
        if name not in tensors and f"{name}:0" in tensors:
            return tensors[f"{name}:0"]
        return _look_up(tensors, name, "tensor")

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        return (
            f"GraphMeta({name}inputs: {len(self.inputs):,}, outputs: {len(self.outputs):,}, "
            f"constants: {len(self.constants):,}, operations: {len(self.operations):,})"
        )

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> object:
        return treescope_view(self, path, subtree_renderer)

    def __hash__(self) -> int:
        return _hash_of(self)


@per_value
def _hash_of(graph: GraphMeta) -> int:
    return hash(tuple(getattr(graph, field.name) for field in dataclasses.fields(graph)))


@per_value
def _flops_of(graph: GraphMeta) -> Flops:
    return total(operation.flops for operation in graph.operations)


@per_value
def _dim_names_in(graph: GraphMeta) -> set[str]:
    names: set[str] = set()
    for tree in (graph.inputs, graph.outputs, graph.constants):
        names |= flat_view(tree).dim_names()
    for operation in graph.operations:
        names |= dim_names([operation.flops])
        for meta in _tensors_of(operation):
            names |= names_in(meta)
        for subgraph in operation.subgraphs:
            names |= _dim_names_in(subgraph)
    return names


def _tensors_of(operation: OperationMeta) -> list[TensorMeta]:
    return [meta for meta in operation.inputs + operation.outputs if meta is not None]


class _Binder:
    """Binds a tensor or a subgraph once, however many operations share it."""

    def __init__(self, bindings: Bindings) -> None:
        self.bindings = bindings
        self.tensors: dict[int, TensorMeta] = {}
        self.graphs: dict[int, GraphMeta] = {}

    def graph(self, graph: GraphMeta) -> GraphMeta:
        if id(graph) not in self.graphs:
            self.graphs[id(graph)] = altered(
                graph,
                inputs=self.tree(graph.inputs),
                outputs=self.tree(graph.outputs),
                constants=self.tree(graph.constants),
                operations=tuple(map(self.operation, graph.operations)),
            )
        return self.graphs[id(graph)]

    def tree(self, tree: TreeMeta) -> TreeMeta:
        return tree_of(flat_view(tree).transform(self.tensor))

    def operation(self, operation: OperationMeta) -> OperationMeta:
        subgraphs = tuple(map(self.graph, operation.subgraphs))
        with locating(operation.name):
            inputs = tuple(map(self.optional_tensor, operation.inputs))
            outputs = tuple(map(self.optional_tensor, operation.outputs))
            (flops,) = bind_dim(operation.flops, self.bindings)
        return altered(operation, inputs=inputs, outputs=outputs, subgraphs=subgraphs, flops=flops)

    def optional_tensor(self, meta: TensorMeta | None) -> TensorMeta | None:
        return None if meta is None else self.tensor(meta)

    def tensor(self, meta: TensorMeta) -> TensorMeta:
        if id(meta) not in self.tensors:
            self.tensors[id(meta)] = bound(meta, self.bindings)
        return self.tensors[id(meta)]


def _graphs_in(root: GraphMeta) -> list[GraphMeta]:
    """A graph and all its subgraphs. Outer ones come last, so that their names win in a dict."""
    graphs: list[GraphMeta] = []
    level = [root]
    while level:
        graphs += level
        deeper = {}
        for graph in level:
            for operation in graph.operations:
                for subgraph in operation.subgraphs:
                    deeper[id(subgraph)] = subgraph
        level = list(deeper.values())
    return graphs[::-1]


@per_value
def _operations_by_name(root: GraphMeta) -> dict[str, OperationMeta]:
    by_name = {}
    for graph in _graphs_in(root):
        for operation in graph.operations:
            by_name[operation.name] = operation
    return by_name


@per_value
def _tensors_by_name(root: GraphMeta) -> dict[str, TensorMeta]:
    """Later entries win: a name over a path, and an input over any other tensor of that name."""
    by_name = {}
    for graph in _graphs_in(root):
        metas = []
        for operation in graph.operations:
            metas += _tensors_of(operation)
        for tree in (graph.outputs, graph.constants, graph.inputs):
            metas += tree.values()
            for path, meta in tree.items():
                if path:
                    by_name[path] = meta
        for meta in metas:
            if meta.name:
                by_name[meta.name] = meta
    return by_name


def _tuple_of(kind: type | UnionType, items: Iterable[T], label: str) -> tuple[T, ...]:
    listed = tuple(items)
    for item in listed:
        if not isinstance(item, kind):
            raise TypeError(f"{label} cannot hold {item!r}")
    return listed


def _look_up(known: dict[str, T], name: str, kind: str) -> T:
    if not isinstance(name, str):
        raise TypeError(f"a name is a str, found {name!r}")
    if name not in known:
        raise UnknownNameError(f"no {kind} is named {name!r}{suggestions(name, known)}")
    return known[name]

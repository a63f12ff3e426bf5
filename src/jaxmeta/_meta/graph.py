"""`OperationMeta` and `GraphMeta`: a model's operations, with their inputs and outputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax

from .errors import MetaError, UnknownNameError, printable, suggestions
from .shapes import as_int
from .tensor import TensorMeta
from .tree import TreeMeta, as_tree
from .value import Value, assemble

T = TypeVar("T")


class _Record(Value):
    """A dataclass whose `_CHILDREN` may hold scales, and whose `_STATIC` fields hold none."""

    _CHILDREN: tuple[str, ...]
    _STATIC: tuple[str, ...]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._CHILDREN]
        return keyed, tuple(getattr(self, name) for name in self._STATIC)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Any:
        names = (*cls._CHILDREN, *cls._STATIC)
        return assemble(cls, **dict(zip(names, (*children, *static), strict=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        keyed, static = self.tree_flatten_with_keys()
        return self.tree_unflatten, (static, [child for _, child in keyed])


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False)
class OperationMeta(_Record):
    """One operation. Parameters count as inputs, and an omitted optional tensor is `None`.

    >>> x = TensorMeta((2,), "float32", name="x")
    >>> print(OperationMeta([x], [x.replace(name="y")], name="act", type="Relu", order=0))
    0 act = Relu(x: float32[2]) -> (y: float32[2])
    """

    inputs: tuple[TensorMeta | None, ...]
    outputs: tuple[TensorMeta | None, ...]
    name: str
    type: str
    order: int
    subgraphs: tuple[GraphMeta, ...] = ()

    _CHILDREN = ("inputs", "outputs", "subgraphs")
    _STATIC = ("name", "type", "order")

    def __init__(
        self,
        inputs: Iterable[TensorMeta | None],
        outputs: Iterable[TensorMeta | None],
        *,
        name: str,
        type: str,
        order: int,
        subgraphs: Iterable[GraphMeta] = (),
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
        )

    @property
    def num_inputs(self) -> int:
        """The number of inputs, omitted ones included."""
        return len(self.inputs)

    @property
    def num_outputs(self) -> int:
        """The number of outputs, omitted ones included."""
        return len(self.outputs)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return printable(f"{self.order} {self.name} = {self.type}({inputs}) -> ({outputs})")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class GraphMeta(_Record):
    """A model's inputs, outputs and constants, and its operations in executing order."""

    inputs: TreeMeta
    outputs: TreeMeta
    operations: tuple[OperationMeta, ...]
    constants: TreeMeta
    name: str | None = None

    _CHILDREN = ("inputs", "outputs", "operations", "constants")
    _STATIC = ("name",)

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        operations: Iterable[OperationMeta],
        *,
        constants: Any = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name is a str, found {name!r}")
        ordered = sorted(_tuple_of(OperationMeta, operations, "operations"), key=lambda o: o.order)
        named: dict[str, int] = {}
        for index, operation in enumerate(ordered):
            if named.setdefault(operation.name, index) != index:
                raise MetaError(f"two operations are named {operation.name!r}; rename one of them")
        vars(self).update(
            inputs=as_tree(inputs),
            outputs=as_tree(outputs),
            operations=tuple(ordered),
            constants=as_tree({} if constants is None else constants),
            name=name,
        )

    def operation(self, name: str) -> OperationMeta:
        """The operation of this name, here or in a subgraph."""
        return _look_up(self._operations, name, "operation")

    def tensor(self, name: str) -> TensorMeta:
        """The tensor of this name, or of this path among the inputs or outputs.

        An operation's name stands for its first output, as `"op"` does for `"op:0"`.
        """
        is_short = name not in self._tensors and f"{name}:0" in self._tensors
        return _look_up(self._tensors, f"{name}:0" if is_short else name, "tensor")

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        parts = ("inputs", "outputs", "constants", "operations")
        return f"GraphMeta({name}{', '.join(f'{p}: {len(getattr(self, p)):,}' for p in parts)})"

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.outputs, self.operations, self.constants, self.name))

    def _graphs(self) -> Iterator[GraphMeta]:
        """This graph and all below it, the outer ones last, so that their names prevail."""
        levels = [[self]]
        while levels[-1]:
            below = (g for graph in levels[-1] for op in graph.operations for g in op.subgraphs)
            levels.append(list({id(graph): graph for graph in below}.values()))
        return (graph for level in reversed(levels) for graph in reversed(level))

    @functools.cached_property
    def _operations(self) -> dict[str, OperationMeta]:
        return {op.name: op for graph in self._graphs() for op in graph.operations}

    @functools.cached_property
    def _tensors(self) -> dict[str, TensorMeta]:
        found: dict[str, TensorMeta] = {}
        for graph in self._graphs():
            trees = (graph.outputs, graph.constants, graph.inputs)
            found.update(item for tree in trees for item in tree.items() if item[0])
            used = (meta for op in graph.operations for meta in (*op.inputs, *op.outputs))
            for metas in (used, *(tree._metas for tree in trees)):
                found.update((meta.name, meta) for meta in metas if meta and meta.name)
        return found


def _tuple_of(kind: Any, items: Any, label: str) -> tuple[Any, ...]:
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

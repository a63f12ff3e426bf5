"""A model's local functions. They are inlined in a copy of the model, to count a call's FLOPs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from .nodes import subgraphs_of

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# If each function calls the next one twice, a small file inlines to any number of nodes.
_MAX_NODES = 10**6
_MAX_DEPTH = 64

_FunctionKey: TypeAlias = tuple[str, str, str]  # the domain, the name and the overload


class _NodeCount(NamedTuple):
    """How many nodes there are after inlining: in the graph itself, and with its subgraphs'."""

    top_level: int
    total: int


_ONE_NODE = _NodeCount(top_level=1, total=1)


class LocalFunctions:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._bodies: dict[_FunctionKey, Iterable[NodeProto]] = {}
        for function in model.functions:
            self._bodies[function.domain, function.name, function.overload] = function.node
        self._counts: dict[_FunctionKey, _NodeCount] = {}

    def is_call(self, node: NodeProto) -> bool:
        return bool(self._bodies) and _callee_of(node) in self._bodies

    def inlined_length(self, node: NodeProto) -> int:
        """How many nodes take the place of this one in the inlined model."""
        return self._count([node], depth=0).top_level

    def inlined_model(self) -> ModelProto | None:
        """A copy of the model with every call inlined, if it has functions and ONNX can do that."""
        from onnx import checker, inliner

        if not self._bodies:
            return None
        try:
            if self._count(self._model.graph.node, depth=0).total > _MAX_NODES:
                return None
            inlined = inliner.inline_local_functions(self._model)
        except (RuntimeError, ValueError, checker.ValidationError):
            return None
        # The inliner keeps a function that it cannot inline, such as one for another operator set.
        if inlined.functions:
            return None
        return inlined

    def _count(self, nodes: Iterable[NodeProto], depth: int) -> _NodeCount:
        if depth > _MAX_DEPTH:
            raise ValueError("the functions nest too deep, or call themselves")
        top_level = total = 0
        for node in nodes:
            callee = _callee_of(node)
            if callee in self._bodies and callee not in self._counts:
                self._counts[callee] = self._count(self._bodies[callee], depth + 1)
            count = self._counts.get(callee, _ONE_NODE)
            top_level += count.top_level
            total += count.total
            for subgraph in subgraphs_of(node):
                total += self._count(subgraph.node, depth + 1).total
        return _NodeCount(top_level, total)


def _callee_of(node: NodeProto) -> _FunctionKey:
    return node.domain, node.op_type, node.overload

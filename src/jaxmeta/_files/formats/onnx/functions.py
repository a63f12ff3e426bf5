"""A model's own functions, which are opened in a copy of it so that their calls can be counted."""

from collections.abc import Iterable
from typing import Any

from .nodes import subgraphs_of

# Calls that each make several more can stand for any number of nodes.
_MAX_NODES = 10**6
_MAX_DEPTH = 64


class Functions:
    def __init__(self, model: Any) -> None:
        self.bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
        self._sizes: dict[Any, tuple[int, int]] = {}

    def is_call(self, node: Any) -> bool:
        return bool(self.bodies) and _callee(node) in self.bodies

    def width(self, node: Any) -> int:
        """How many nodes take the place of this one."""
        return self._size([node], 0)[0]

    def opened_in(self, model: Any) -> Any:
        """A copy of the model with no calls, or `None` if there can be none."""
        from onnx import checker, inliner

        try:
            if self.bodies and self._size(model.graph.node, 0)[1] <= _MAX_NODES:
                opened = inliner.inline_local_functions(model)
                # It keeps the functions that it passes over, as for another operator set.
                return None if opened.functions else opened
        except (RuntimeError, ValueError, checker.ValidationError):
            pass
        return None

    def _size(self, nodes: Iterable[Any], depth: int) -> tuple[int, int]:
        """The number of nodes once the calls are opened, without and with those of subgraphs."""
        if depth > _MAX_DEPTH:
            raise ValueError("the functions nest too deep, or call themselves")
        width = everything = 0
        for node in nodes:
            key = _callee(node)
            if key in self.bodies and key not in self._sizes:
                self._sizes[key] = self._size(self.bodies[key], depth + 1)
            own, below = self._sizes.get(key, (1, 1))
            width += own
            everything += below + sum(self._size(g.node, depth + 1)[1] for g in subgraphs_of(node))
        return width, everything


def _callee(node: Any) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload
